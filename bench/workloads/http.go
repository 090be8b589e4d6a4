// Serves one small page with the standard library. Its arguments are a port and the page's file.
package main

import (
	"log"
	"net/http"
	"os"
)

func main() {
	page, err := os.ReadFile(os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	serve := func(reply http.ResponseWriter, _ *http.Request) { reply.Write(page) }
	log.Fatal(http.ListenAndServe("127.0.0.1:"+os.Args[1], http.HandlerFunc(serve)))
}

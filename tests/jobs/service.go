// Listens on the loopback port in its argument. It keeps a sum in a file, and ends at /stop.
package main

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path"
	"strconv"
	"strings"
	"sync"
)

func main() {
	var turn sync.Mutex
	http.HandleFunc("/add/", func(reply http.ResponseWriter, request *http.Request) {
		turn.Lock()
		defer turn.Unlock()
		text, _ := os.ReadFile("data/sum")
		sum, _ := strconv.Atoi(string(text))
		number, _ := strconv.Atoi(path.Base(request.URL.Path))
		os.WriteFile("data/sum", []byte(strconv.Itoa(sum+number)), 0o600)
		fmt.Fprintf(reply, `{"sum":%d}`, sum+number)
	})
	http.HandleFunc("/work", func(reply http.ResponseWriter, _ *http.Request) {
		count := 0
		for number := 0; number < 500000; number++ {
			if strings.Count(strconv.Itoa(number), "7") > 1 {
				count++
			}
		}
		fmt.Fprint(reply, count)
	})
	http.HandleFunc("/child", func(reply http.ResponseWriter, _ *http.Request) {
		output, _ := exec.Command("/bin/echo", "from a child").Output()
		reply.Write(output)
	})
	http.HandleFunc("/stop", func(reply http.ResponseWriter, _ *http.Request) {
		reply.Header().Set("Content-Length", "0")
		reply.(http.Flusher).Flush()
		os.Exit(0)
	})
	panic(http.ListenAndServe("127.0.0.1:"+os.Args[1], nil))
}

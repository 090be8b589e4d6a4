// Goroutines, channels, preemption of a loop that makes no call, garbage collection, and a nil
// dereference that is recovered from.
package main

import (
	"fmt"
	"runtime"
	"sync"
	"time"
)

type tree struct{ left, right *tree }

func build(depth int) *tree {
	if depth == 0 {
		return &tree{}
	}
	return &tree{build(depth - 1), build(depth - 1)}
}

func (t *tree) size() int {
	if t.left == nil {
		return 1
	}
	return 1 + t.left.size() + t.right.size()
}

func sizeOfNothing() (problem any) {
	defer func() { problem = recover() }()
	var nothing *tree
	return nothing.size()
}

func main() {
	runtime.GOMAXPROCS(4)
	go func() {
		// Only a signal can stop this for the collector.
		for {
		}
	}()

	sizes := make(chan int)
	var builders sync.WaitGroup
	for worker := 0; worker < 50; worker++ {
		builders.Add(1)
		go func(depth int) {
			defer builders.Done()
			for round := 0; round < 4; round++ {
				sizes <- build(depth).size()
			}
		}(8 + worker%7)
	}
	go func() { builders.Wait(); close(sizes) }()
	total := 0
	for size := range sizes {
		total += size
	}

	time.Sleep(10 * time.Millisecond)
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	fmt.Println(total, memory.NumGC > 1, sizeOfNothing())
}

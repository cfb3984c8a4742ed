// Runs the jobs of benches/src/job.rs on the Go peers, with one client.
package main

import (
	"bufio"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"
)

// Waits for the lock on key, and returns a function that waits for its release.
type acquireFunc func(ctx context.Context, key string) (release func(), err error)

const (
	// This library's default, applied to every peer.
	lease = 30 * time.Second
	// A contended run ends this long after its duration, even if a waiter was never woken.
	drainTimeout = 2 * time.Second
)

var (
	connectors = map[string]func(url string) acquireFunc{
		"rueidis":  connectRueidis,
		"pglock":   connectPglock,
		"advisory": connectAdvisory,
	}
	lockClients = map[string]acquireFunc{}
	dataClients = map[string]rueidis.Client{}
)

func main() {
	runtime.GOMAXPROCS(max(1, runtime.NumCPU()/2))
	fmt.Println("ok")
	for jobs := bufio.NewScanner(os.Stdin); jobs.Scan(); {
		fields := strings.Fields(jobs.Text())
		workload, lock, url, dataURL, key := fields[0], fields[1], fields[2], fields[3], fields[4]
		var parameters []int
		for _, field := range fields[6:] {
			parameters = append(parameters, must(strconv.Atoi(field)))
		}
		if lockClients[lock+url] == nil {
			lockClients[lock+url] = connectors[lock](url)
		}
		acquire, duration := lockClients[lock+url], time.Duration(parameters[1])*time.Millisecond
		switch workload {
		case "key-per-cycle", "key-per-task":
			printReply(runCycles(acquire, key, workload == "key-per-cycle", parameters[0], duration))
		case "open-loop":
			printReply(runOpenLoop(acquire, key, parameters[0], duration))
		case "contended":
			hold := time.Duration(parameters[2]) * time.Millisecond
			printReply(runContended(acquire, getDataClient(dataURL), key, parameters[0], duration, hold))
		default:
			fmt.Println("error unknown workload", workload)
		}
	}
}

func printReply(numbers []int64) {
	fmt.Println("ok", strings.Trim(fmt.Sprint(numbers), "[]"))
}

// The critical section uses a separate connection, as in the Rust driver.
func getDataClient(url string) rueidis.Client {
	if dataClients[url] == nil {
		option := parseRedisURL(url)
		option.DisableCache = true
		dataClients[url] = must(rueidis.NewClient(option))
	}
	return dataClients[url]
}

func runCycles(acquire acquireFunc, prefix string, hasKeyPerCycle bool, taskCount int, duration time.Duration) []int64 {
	var cycleCount atomic.Int64
	startedAt := time.Now().UnixMicro()
	repeatFor(taskCount, duration, func(taskIndex, iteration int) {
		key := prefix + strconv.Itoa(taskIndex)
		if hasKeyPerCycle {
			key += ":" + strconv.Itoa(iteration)
		}
		must(acquire(context.Background(), key))()
		cycleCount.Add(1)
	})
	return []int64{cycleCount.Load(), startedAt, time.Now().UnixMicro()}
}

func runOpenLoop(acquire acquireFunc, prefix string, callsPerSecond int, duration time.Duration) []int64 {
	var offsets []time.Duration
	meanInterval := float64(time.Second) / float64(callsPerSecond)
	for offset := time.Duration(0); offset < duration; offset += time.Duration(rand.ExpFloat64() * meanInterval) {
		offsets = append(offsets, offset)
	}
	latencies := make([]int64, len(offsets))
	var group sync.WaitGroup
	start := time.Now()
	for index, offset := range offsets {
		time.Sleep(offset - time.Since(start))
		key, arrival := prefix+strconv.Itoa(index), time.Now()
		group.Go(func() {
			must(acquire(context.Background(), key))()
			latencies[index] = time.Since(arrival).Microseconds()
		})
	}
	group.Wait()
	return latencies
}

func runContended(acquire acquireFunc, data rueidis.Client, key string, taskCount int, duration, hold time.Duration) []int64 {
	sections := make([][]int64, taskCount)
	var stalledCallCount atomic.Int64
	// rueidislock sometimes never wakes a waiter. Cancelling it preserves the other tasks' samples.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer time.AfterFunc(duration+drainTimeout, cancel).Stop()
	repeatFor(taskCount, duration, func(taskIndex, _ int) {
		requestedAt := time.Now().UnixMicro()
		release, err := acquire(ctx, key)
		if err != nil && ctx.Err() != nil {
			stalledCallCount.Add(1)
			return
		}
		exitOnError(err)
		startedAt := time.Now().UnixMicro()
		incrementCounter(data, key+"counter")
		time.Sleep(hold)
		sections[taskIndex] = append(sections[taskIndex], 0, requestedAt, startedAt, time.Now().UnixMicro())
		release()
		time.Sleep(hold / 4)
	})
	return append([]int64{stalledCallCount.Load()}, slices.Concat(sections...)...)
}

func incrementCounter(data rueidis.Client, counter string) {
	ctx := context.Background()
	count, err := data.Do(ctx, data.B().Get().Key(counter).Build()).AsInt64()
	if !rueidis.IsRedisNil(err) {
		exitOnError(err)
	}
	set := data.B().Set().Key(counter).Value(strconv.FormatInt(count+1, 10))
	must(data.Do(ctx, set.Build()).ToString())
}

func repeatFor(taskCount int, duration time.Duration, step func(taskIndex, iteration int)) {
	deadline := time.Now().Add(duration)
	var group sync.WaitGroup
	for taskIndex := range taskCount {
		group.Go(func() {
			for iteration := 0; time.Now().Before(deadline); iteration++ {
				step(taskIndex, iteration)
			}
		})
	}
	group.Wait()
}

func must[T any](value T, err error) T {
	exitOnError(err)
	return value
}

func exitOnError(err error) {
	if err != nil {
		fmt.Println("error", strings.ReplaceAll(err.Error(), "\n", " "))
		os.Exit(1)
	}
}

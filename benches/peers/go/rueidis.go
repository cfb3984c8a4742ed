package main

import (
	"context"
	"strings"
	"time"

	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidislock"
)

func parseRedisURL(url string) rueidis.ClientOption {
	if addresses, isCluster := strings.CutPrefix(url, "redis+cluster://"); isCluster {
		return rueidis.ClientOption{InitAddress: strings.Split(addresses, ","), PipelineMultiplex: -1}
	}
	option := rueidis.MustParseURL(url)
	option.PipelineMultiplex = -1
	return option
}

func connectRueidis(url string) acquireFunc {
	locker := must(rueidislock.NewLocker(rueidislock.LockerOption{
		ClientOption:   parseRedisURL(url),
		KeyMajority:    1,
		NoLoopTracking: true,
		KeyValidity:    lease,
		// The timeout of each attempt. After a timeout, the waiter may never be woken.
		TryNextAfter: 5 * time.Second,
	}))
	return func(ctx context.Context, key string) (func(), error) {
		_, release, err := locker.WithContext(ctx, key)
		return release, err
	}
}

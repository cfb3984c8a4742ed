package main

import (
	"context"
	"database/sql"
	"errors"
	"math/rand/v2"
	"time"

	"cirello.io/pglock"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib"
)

const (
	poolSize = 64
	// A shorter delay lowers throughput, because each failed attempt writes the holder's row.
	maxRetryDelay = 500 * time.Millisecond
)

// pgx caches prepared statements, so each query takes one round trip, not lib/pq's two.
func connectPglock(url string) acquireFunc {
	database := must(sql.Open("pgx", url))
	database.SetMaxOpenConns(poolSize)
	database.SetMaxIdleConns(poolSize)
	// The first heartbeat follows each acquire immediately, and would add two queries to a cycle.
	client := must(pglock.UnsafeNew(database, pglock.WithLeaseDuration(lease), pglock.WithHeartbeatFrequency(0)))
	// Concurrent processes can conflict while creating the table. The second attempt finds it.
	if client.TryCreateTable() != nil {
		exitOnError(client.TryCreateTable())
	}
	return func(_ context.Context, key string) (func(), error) {
		for {
			// pglock's own wait sleeps for a whole lease between attempts.
			lock, err := client.Acquire(key, pglock.FailIfLocked())
			if !errors.Is(err, pglock.ErrNotAcquired) {
				return func() { exitOnError(lock.Close()) }, err
			}
			time.Sleep(rand.N(maxRetryDelay))
		}
	}
}

func connectAdvisory(url string) acquireFunc {
	config := must(pgxpool.ParseConfig(url))
	config.MaxConns = poolSize
	pool := must(pgxpool.NewWithConfig(context.Background(), config))
	return func(ctx context.Context, key string) (func(), error) {
		connection, err := pool.Acquire(ctx)
		if err != nil {
			return nil, err
		}
		_, err = connection.Exec(ctx, "SELECT pg_advisory_lock(hashtextextended($1, 0))", key)
		return func() {
			must(connection.Exec(context.Background(), "SELECT pg_advisory_unlock(hashtextextended($1, 0))", key))
			connection.Release()
		}, err
	}
}

import module java.base;

import io.netty.channel.epoll.Epoll;
import org.redisson.Redisson;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.config.Config;
import org.redisson.config.ReadMode;
import org.redisson.config.TransportMode;

/** Redisson's asynchronous API. The task index serves as its thread id. */
record RedissonLockClient(RedissonClient redisson, boolean isFair) implements LockClient {
    /** A connection carries one command at a time, so each task needs its own. */
    static final int POOL_SIZE = 256;

    private static final String CLUSTER_SCHEME = "redis+cluster://";

    static RedissonClient connect(String url, int leaseMs) {
        Config config = new Config()
                .setTcpNoDelay(true)
                .setUseScriptCache(true)
                .setCheckLockSyncedSlaves(false)
                .setNettyThreads(Math.max(1, Runtime.getRuntime().availableProcessors() / 2))
                .setTransportMode(Epoll.isAvailable() ? TransportMode.EPOLL : TransportMode.NIO)
                .setLockWatchdogTimeout(leaseMs);
        if (url.startsWith(CLUSTER_SCHEME)) {
            String[] addresses = url.substring(CLUSTER_SCHEME.length()).split(",");
            config.useClusterServers()
                    .addNodeAddress(Stream.of(addresses).map("redis://"::concat).toArray(String[]::new))
                    .setReadMode(ReadMode.MASTER)
                    .setMasterConnectionPoolSize(POOL_SIZE)
                    .setIdleConnectionTimeout(Integer.MAX_VALUE)
                    .setPingConnectionInterval(0);
        } else {
            config.useSingleServer()
                    .setAddress(url)
                    .setConnectionPoolSize(POOL_SIZE)
                    .setIdleConnectionTimeout(Integer.MAX_VALUE)
                    .setPingConnectionInterval(0);
        }
        return Redisson.create(config);
    }

    @Override
    public CompletionStage<Void> runLocked(String key, int taskIndex, Supplier<CompletionStage<Void>> body) {
        RLock lock = isFair ? redisson.getFairLock(key) : redisson.getLock(key);
        return lock.lockAsync(taskIndex)
                .thenCompose(_ -> body.get())
                .thenCompose(_ -> lock.unlockAsync(taskIndex));
    }

    @Override
    public boolean isBlocking() {
        return false;
    }

    @Override
    public void close() {
        redisson.shutdown();
    }
}

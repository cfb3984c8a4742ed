import module java.base;

import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;

/** Curator's InterProcessMutex. All tasks share one session, which pipelines their requests. */
final class CuratorLockClient implements LockClient {
    private final CuratorFramework curator;

    CuratorLockClient(String url) {
        curator = CuratorFrameworkFactory.builder()
                .connectString(URI.create(url).getAuthority())
                .sessionTimeoutMs(LEASE_MS)
                .retryPolicy(new ExponentialBackoffRetry(1000, 3))
                // It would replace the latency proxy's address with the server's.
                .ensembleTracker(false)
                .build();
        curator.start();
    }

    @Override
    public CompletionStage<Void> runLocked(String key, int taskIndex, Supplier<CompletionStage<Void>> body) {
        InterProcessMutex mutex = new InterProcessMutex(curator, "/curator/" + key);
        try {
            mutex.acquire();
            body.get().toCompletableFuture().join();
            mutex.release();
            return DONE;
        } catch (Exception error) {
            return CompletableFuture.failedStage(error);
        }
    }

    @Override
    public boolean isBlocking() {
        return true;
    }

    @Override
    public void close() {
        curator.close();
    }
}

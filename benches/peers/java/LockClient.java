import module java.base;

/** One independent client of a lock library, with its own connections. */
interface LockClient {
    /** This library's default, applied to every peer. */
    int LEASE_MS = 30_000;

    CompletionStage<Void> DONE = CompletableFuture.completedFuture(null);

    /** Waits indefinitely for the lock, runs the body, and waits for the release's reply. */
    CompletionStage<Void> runLocked(String key, int taskIndex, Supplier<CompletionStage<Void>> body);

    /** Whether runLocked blocks, so that each task needs a thread. */
    boolean isBlocking();

    void close();
}

import module java.base;

/** Runs concurrent loops, as chains of callbacks or on a thread each. */
final class Tasks {
    /** Starts one iteration of a task, or returns null to end the task. */
    interface Step {
        CompletionStage<?> start(int taskIndex, int iteration);
    }

    /** Reused between jobs, so that a timed run starts no threads. */
    private static final ExecutorService THREADS = Executors.newCachedThreadPool();

    static void runAll(int taskCount, boolean isBlocking, Step step) {
        CompletableFuture<?>[] completions = IntStream.range(0, taskCount)
                .mapToObj(taskIndex -> isBlocking ? startOnThread(taskIndex, step) : startChain(taskIndex, step))
                .toArray(CompletableFuture[]::new);
        CompletableFuture.allOf(completions).join();
    }

    private static CompletableFuture<?> startOnThread(int taskIndex, Step step) {
        return CompletableFuture.runAsync(() -> {
            CompletionStage<?> stage;
            for (int iteration = 0; (stage = step.start(taskIndex, iteration)) != null; iteration++) {
                stage.toCompletableFuture().join();
            }
        }, THREADS);
    }

    private static CompletableFuture<?> startChain(int taskIndex, Step step) {
        CompletableFuture<Void> completion = new CompletableFuture<>();
        startIteration(taskIndex, 0, step, completion);
        return completion;
    }

    private static void startIteration(int taskIndex, int iteration, Step step, CompletableFuture<?> completion) {
        CompletionStage<?> stage = step.start(taskIndex, iteration);
        if (stage == null) {
            completion.complete(null);
            return;
        }
        stage.whenComplete((_, error) -> {
            if (error == null) {
                startIteration(taskIndex, iteration + 1, step, completion);
            } else {
                completion.completeExceptionally(error);
            }
        });
    }
}

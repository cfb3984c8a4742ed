import module java.base;

import org.redisson.api.RBucket;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.client.codec.StringCodec;

/** Runs the jobs of benches/src/job.rs on the Java peers. */
public class Driver {
    private record Job(
            String workload, String lock, String url, String dataUrl, String key, int clientCount, int[] parameters) {
        static Job parse(String line) {
            String[] fields = line.split(" ");
            int[] parameters = Stream.of(fields).skip(6).mapToInt(Integer::parseInt).toArray();
            return new Job(
                    fields[0], fields[1], fields[2], fields[3], fields[4], Integer.parseInt(fields[5]), parameters);
        }
    }

    private final Map<String, List<LockClient>> lockClients = new HashMap<>();
    private final Map<String, RedissonClient> redisClients = new HashMap<>();
    private final List<RLock> held = new ArrayList<>();

    void main() {
        IO.println("ok");
        for (String line = IO.readln(); line != null; line = IO.readln()) {
            try {
                IO.println("ok " + (line.equals("disconnect") ? closeClients() : runJob(Job.parse(line))));
            } catch (RuntimeException error) {
                IO.println("error " + error.toString().replace('\n', ' '));
            }
        }
        System.exit(0);
    }

    private String runJob(Job job) {
        int[] parameters = job.parameters;
        return switch (job.workload) {
            case "key-per-cycle" -> runCycles(job, true, parameters[0], parameters[1]);
            case "key-per-task" -> runCycles(job, false, parameters[0], parameters[1]);
            case "open-loop" -> runOpenLoop(job, parameters[0], parameters[1]);
            case "contended" -> runContended(job, parameters[0], parameters[1], parameters[2]);
            case "hold" -> acquireMany(getRedisClient(job.url, parameters[1]), job.key, parameters[0]);
            case "release" -> releaseAll();
            default -> throw new IllegalArgumentException("unknown workload " + job.workload);
        };
    }

    private List<LockClient> getLockClients(Job job) {
        return lockClients.computeIfAbsent(job.lock + " " + job.url + " " + job.clientCount,
                _ -> Stream.generate(() -> connect(job)).limit(job.clientCount).toList());
    }

    private static LockClient connect(Job job) {
        return switch (job.lock) {
            case "redisson", "redisson-fair" -> new RedissonLockClient(
                    RedissonLockClient.connect(job.url, LockClient.LEASE_MS), job.lock.equals("redisson-fair"));
            case "shedlock" -> new ShedLockClient(job.url, job.clientCount);
            case "curator" -> new CuratorLockClient(job.url);
            default -> throw new IllegalArgumentException("unknown lock " + job.lock);
        };
    }

    private RedissonClient getRedisClient(String url, int leaseMs) {
        return redisClients.computeIfAbsent(url + " " + leaseMs, _ -> RedissonLockClient.connect(url, leaseMs));
    }

    private String closeClients() {
        lockClients.values().forEach(clients -> clients.forEach(LockClient::close));
        lockClients.clear();
        redisClients.values().forEach(RedissonClient::shutdown);
        redisClients.clear();
        return "";
    }

    private String runCycles(Job job, boolean hasKeyPerCycle, int taskCount, int durationMs) {
        List<LockClient> clients = getLockClients(job);
        LongAdder cycleCount = new LongAdder();
        long startedAt = readUnixMicros();
        repeatFor(clients, taskCount, durationMs, (taskIndex, iteration) -> {
            String key = hasKeyPerCycle ? job.key + taskIndex + ":" + iteration : job.key + taskIndex;
            return clients.get(taskIndex % clients.size()).runLocked(key, taskIndex, () -> {
                cycleCount.increment();
                return LockClient.DONE;
            });
        });
        return cycleCount + " " + startedAt + " " + readUnixMicros();
    }

    private String runOpenLoop(Job job, int callsPerSecond, int durationMs) {
        LockClient client = getLockClients(job).getFirst();
        List<CompletableFuture<Long>> latencies = new ArrayList<>();
        long start = System.nanoTime();
        for (long offset = 0; offset < durationMs * 1_000_000L;
                offset += (long) (ThreadLocalRandom.current().nextExponential() * 1e9 / callsPerSecond)) {
            LockSupport.parkNanos(start + offset - System.nanoTime());
            String key = job.key + latencies.size();
            long arrival = System.nanoTime();
            latencies.add(client.runLocked(key, 0, () -> LockClient.DONE)
                    .thenApply(_ -> (System.nanoTime() - arrival) / 1000)
                    .toCompletableFuture());
        }
        return latencies.stream().map(latency -> latency.join().toString()).collect(Collectors.joining(" "));
    }

    private String runContended(Job job, int taskCount, int durationMs, int holdMs) {
        List<LockClient> clients = getLockClients(job);
        // A Redisson client runs the body on its own event loop, which saves it a thread switch.
        List<RBucket<String>> counters = clients.stream()
                .map(client -> client instanceof RedissonLockClient(var redisson, _)
                        ? redisson
                        : getRedisClient(job.dataUrl, LockClient.LEASE_MS))
                .map(redis -> redis.<String>getBucket(job.key + "counter", StringCodec.INSTANCE))
                .toList();
        Queue<long[]> sections = new ConcurrentLinkedQueue<>();
        repeatFor(clients, taskCount, durationMs, (taskIndex, _) -> {
            int clientIndex = taskIndex % clients.size();
            RBucket<String> counter = counters.get(clientIndex);
            long requestedAt = readUnixMicros();
            return clients.get(clientIndex).runLocked(job.key, taskIndex, () -> {
                long startedAt = readUnixMicros();
                return counter.getAsync()
                        .thenApply(count -> count == null ? 0 : Long.parseLong(count))
                        .thenCompose(count -> counter.setAsync(Long.toString(count + 1)))
                        .thenCompose(_ -> sleep(holdMs))
                        .thenRun(() -> sections.add(new long[] {clientIndex, requestedAt, startedAt, readUnixMicros()}));
            }).thenCompose(_ -> sleep(holdMs / 4));
        });
        // Every call has completed, so the stalled call count is 0.
        return sections.stream()
                .flatMapToLong(LongStream::of)
                .mapToObj(Long::toString)
                .collect(Collectors.joining(" ", "0 ", ""));
    }

    private String acquireMany(RedissonClient client, String key, int count) {
        IntStream.range(0, count).forEach(index -> held.add(client.getLock(key + index)));
        forEachHeld(lock -> lock.lockAsync(1));
        return "";
    }

    private String releaseAll() {
        LongAdder lostCount = new LongAdder();
        forEachHeld(lock -> lock.unlockAsync(1).exceptionally(_ -> {
            lostCount.increment();
            return null;
        }));
        held.clear();
        return lostCount.toString();
    }

    private void forEachHeld(Function<RLock, CompletionStage<?>> action) {
        Tasks.runAll(RedissonLockClient.POOL_SIZE, false, (taskIndex, iteration) -> {
            int index = iteration * RedissonLockClient.POOL_SIZE + taskIndex;
            return index < held.size() ? action.apply(held.get(index)) : null;
        });
    }

    private static void repeatFor(List<LockClient> clients, int taskCount, int durationMs, Tasks.Step step) {
        long deadline = readUnixMicros() + durationMs * 1000L;
        Tasks.runAll(clients.size() * taskCount, clients.getFirst().isBlocking(),
                (taskIndex, iteration) -> readUnixMicros() < deadline ? step.start(taskIndex, iteration) : null);
    }

    private static CompletionStage<Void> sleep(int durationMs) {
        if (durationMs == 0) {
            return LockClient.DONE;
        }
        Executor delayedExecutor = CompletableFuture.delayedExecutor(durationMs, TimeUnit.MILLISECONDS, Runnable::run);
        return CompletableFuture.runAsync(() -> {}, delayedExecutor);
    }

    private static long readUnixMicros() {
        return ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now());
    }
}

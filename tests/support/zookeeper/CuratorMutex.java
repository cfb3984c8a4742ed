// Drives Apache Curator's InterProcessMutex. The argument is a connection string. Each line of stdin
// is a command, which gets one line on stdout:
//
//   acquire PATH TIMEOUT_MS    "true" or "false"
//   release PATH               "released"
//   increment PATH COUNT FILE  "done", after adding 1 to the number in FILE under the lock COUNT times

import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;

void main(String[] arguments) throws Exception {
    var retryPolicy = new ExponentialBackoffRetry(100, 3);
    try (var client = CuratorFrameworkFactory.newClient(arguments[0], retryPolicy)) {
        client.start();
        client.blockUntilConnected();
        var mutexes = new HashMap<String, InterProcessMutex>();
        for (String line; (line = IO.readln()) != null; ) {
            var fields = line.split(" ", 4);
            var mutex = mutexes.computeIfAbsent(fields[1], path -> new InterProcessMutex(client, path));
            IO.println(switch (fields[0]) {
                case "acquire" -> mutex.acquire(Long.parseLong(fields[2]), TimeUnit.MILLISECONDS);
                case "release" -> {
                    mutex.release();
                    yield "released";
                }
                case "increment" -> {
                    incrementCounter(mutex, Integer.parseInt(fields[2]), Path.of(fields[3]));
                    yield "done";
                }
                default -> throw new IllegalArgumentException("unknown command: " + line);
            });
        }
    }
}

void incrementCounter(InterProcessMutex mutex, int count, Path file) throws Exception {
    for (int index = 0; index < count; index++) {
        mutex.acquire();
        int value = Integer.parseInt(Files.readString(file));
        Thread.sleep(1);
        Files.writeString(file, Integer.toString(value + 1));
        mutex.release();
    }
}

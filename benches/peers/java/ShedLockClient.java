import module java.base;

import com.zaxxer.hikari.HikariConfig;
import com.zaxxer.hikari.HikariDataSource;
import net.javacrumbs.shedlock.core.LockConfiguration;
import net.javacrumbs.shedlock.core.LockProvider;
import net.javacrumbs.shedlock.core.SimpleLock;
import net.javacrumbs.shedlock.provider.jdbctemplate.JdbcTemplateLockProvider;
import org.springframework.jdbc.core.JdbcTemplate;

/** ShedLock on PostgreSQL. It cannot wait for a lock, so a caller retries after a random delay. */
final class ShedLockClient implements LockClient {
    /** Divided among the clients of a job. */
    private static final int CONNECTION_COUNT = 64;

    /** A shorter delay lowers throughput, because failed attempts delay the holder. */
    private static final int MAX_RETRY_DELAY_NS = 500_000_000;

    private final HikariDataSource pool;
    private final LockProvider provider;

    ShedLockClient(String url, int clientCount) {
        URI uri = URI.create(url);
        String[] credentials = uri.getUserInfo().split(":");
        HikariConfig config = new HikariConfig();
        config.setJdbcUrl("jdbc:postgresql://%s:%d%s".formatted(uri.getHost(), uri.getPort(), uri.getPath()));
        config.setUsername(credentials[0]);
        config.setPassword(credentials.length > 1 ? credentials[1] : null);
        config.setMaximumPoolSize(CONNECTION_COUNT / clientCount);
        // Opens every connection before the first job.
        System.setProperty("com.zaxxer.hikari.blockUntilFilled", "true");
        config.setInitializationFailTimeout(LEASE_MS);
        pool = new HikariDataSource(config);

        JdbcTemplate jdbc = new JdbcTemplate(pool);
        jdbc.execute("""
                CREATE TABLE IF NOT EXISTS shedlock (
                    name VARCHAR(64) PRIMARY KEY,
                    lock_until TIMESTAMP NOT NULL,
                    locked_at TIMESTAMP NOT NULL,
                    locked_by VARCHAR(255) NOT NULL)""");
        provider = new JdbcTemplateLockProvider(
                JdbcTemplateLockProvider.Configuration.builder().withJdbcTemplate(jdbc).usingDbTime().build());
    }

    @Override
    public CompletionStage<Void> runLocked(String key, int taskIndex, Supplier<CompletionStage<Void>> body) {
        Optional<SimpleLock> lock;
        while ((lock = tryLock(key)).isEmpty()) {
            LockSupport.parkNanos(ThreadLocalRandom.current().nextInt(MAX_RETRY_DELAY_NS));
        }
        body.get().toCompletableFuture().join();
        lock.get().unlock();
        return DONE;
    }

    private Optional<SimpleLock> tryLock(String key) {
        return provider.lock(new LockConfiguration(Instant.now(), key, Duration.ofMillis(LEASE_MS), Duration.ZERO));
    }

    @Override
    public boolean isBlocking() {
        return true;
    }

    @Override
    public void close() {
        pool.close();
    }
}

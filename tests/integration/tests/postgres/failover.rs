//! Standbys and their promotion. Replication is asynchronous unless a test changes that.

use fixtures::*;

use super::support::*;

struct Cluster {
    /// Connected to the primary, with the default settings.
    locks: Locks,
    standby: PostgresServer,
    replication: Proxy,
    primary: PostgresServer,
}

impl Cluster {
    async fn start() -> Cluster {
        let primary = PostgresServer::start();
        let replication = Proxy::start(primary.port());
        let standby = primary.start_standby_through(replication.port());
        let locks = connect_with_default_timeout(&primary.url()).await;
        Cluster { locks, standby, replication, primary }
    }

    fn disconnect_standby(&self) {
        self.replication.refuse_connections();
        wait_until("the standby is disconnected", || self.primary.count_standbys() == 0);
    }
}

#[tokio::test]
async fn holder_keeps_its_lock_across_a_failover_with_replication_lag() {
    let Cluster { primary, standby, replication, .. } = &Cluster::start().await;
    let ports = [standby.port(), primary.port()].map(|port| format!("127.0.0.1:{port}"));
    let url = format!("postgres://postgres@{}/postgres", ports.join(","));
    let locks = connect(&url).await;
    replication.delay_replies(ms(500));
    let guard = locks.lock("k").expire(LONG_LEASE).await.unwrap();
    replication.refuse_connections();
    primary.kill();
    standby.promote();

    let other = connect(&url).await;
    assert_busy(other.lock("k")).await;
    let fence = guard.fence();
    guard.release().await.unwrap();
    assert!(acquire_fence(&other).await > fence);
}

#[tokio::test]
async fn old_primary_stops_granting_and_renewing_after_a_promotion() {
    let Cluster { locks, standby, primary, .. } = &Cluster::start().await;
    let guard = locks.lock("k").expire(MEDIUM_LEASE).await.unwrap();
    standby.promote();
    let successor = connect(&standby.url()).await.lock("k").max_wait(TEST_TIMEOUT).await.unwrap();
    assert!(guard.is_lost() && successor.fence() > guard.fence());
    drop(guard);

    // Neither a restart nor a new client forgets the standby.
    primary.restart();
    let new_client = connect(&primary.url()).await;
    assert_contains(assert_fails(new_client.try_lock("other").await, Unavailable), "0 of 1");
}

#[tokio::test]
async fn nothing_is_granted_while_a_standby_is_disconnected() {
    let cluster = Cluster::start().await;
    let Cluster { locks, replication, primary, .. } = &cluster;
    cluster.disconnect_standby();
    assert_contains(assert_fails(locks.try_lock("k").await, Unavailable), "standby_count = 0");
    assert_fails(locks.try_lock("job").tick(1).run(fail_if_run()).await, Unavailable);
    assert_fails(locks.check_health().await, Unavailable);
    wait_until_async("the entry is withdrawn", async || !has_record(primary)).await;

    replication.restore();
    acquire_fence(locks).await;
    locks.lock("job").max_wait(TEST_TIMEOUT).tick(1).run(async {}).await.unwrap();
}

#[tokio::test]
async fn removed_standby_is_forgotten_by_replica_acks_or_by_the_documented_statement() {
    let cluster = Cluster::start().await;
    let Cluster { locks, primary, .. } = &cluster;
    let strict = connect(&format!("{}?replica_acks=2", primary.url())).await;
    assert_contains(assert_fails(strict.try_lock("strict").await, Unavailable), "1 of 2");
    cluster.disconnect_standby();
    acquire_fence(&connect(&format!("{}?replica_acks=0", primary.url())).await).await;
    assert_fails(locks.check_health().await, Unavailable);
    primary.query("UPDATE distributed_lock.state SET standby_count = 0");
    acquire_fence(locks).await;
}

#[tokio::test]
async fn nothing_is_granted_while_a_standby_does_not_acknowledge() {
    let Cluster { locks, replication, .. } = &Cluster::start().await;
    replication.stall();
    assert_fails(locks.try_lock("k").await, Unavailable);
    replication.resume();
    acquire_fence(locks).await;
}

#[tokio::test]
async fn cancelled_synchronous_commit_is_not_a_grant() {
    let Cluster { locks, replication, primary, .. } = &Cluster::start().await;
    primary.query("ALTER SYSTEM SET synchronous_standby_names = '*'");
    primary.query("SELECT pg_reload_conf()");
    wait_until("replication is synchronous", || {
        primary.query("SELECT sync_state FROM pg_stat_replication") == ["sync"]
    });
    acquire_fence(locks).await;
    replication.stall();
    let call = poll_and_spawn(locks.try_lock("k"));
    let sql = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    wait_until_async("the wait is cancelled", async || !primary.query(sql).is_empty()).await;
    assert_fails(call.await.unwrap(), Unavailable);
}

#[tokio::test]
async fn role_that_cannot_see_a_standby_is_told_what_to_grant() {
    let Cluster { primary, .. } = &Cluster::start().await;
    primary
        .query(&format!("CREATE ROLE app LOGIN; {}", lock_core::build_postgres_schema(&["app"])));
    let url = build_url("app", primary.port());
    assert_contains(assert_fails(try_connect(&url).await, Unavailable), "pg_read_all_stats");
    primary.query("GRANT pg_read_all_stats TO app");
    acquire_fence(&connect(&url).await).await;
}

#[tokio::test]
async fn confirmation_by_another_server_behind_a_pooler_is_not_a_grant() {
    let Cluster { primary, standby, replication, .. } = &Cluster::start().await;
    let upstream = Proxy::start(primary.port());
    let pooler = PgBouncer::start(upstream.port());
    let downstream = Proxy::start(pooler.port());
    let locks = connect(&build_url("postgres", downstream.port())).await;
    replication.refuse_connections();
    standby.promote();
    // The new primary's WAL gets ahead, and it has no standby to wait for.
    let other = connect(&standby.url()).await;
    let _guard = other.lock("k").await.unwrap();

    let confirmation = downstream.intercept_request("count_standbys");
    let call = poll_and_spawn(locks.try_lock("k"));
    wait_until_triggered(&confirmation).await;
    upstream.set_upstream_port(standby.port());
    upstream.close_connections();
    sleep(OBSERVATION_PERIOD).await;
    confirmation.deliver();
    assert!(call.await.unwrap().is_err());
}

#[tokio::test]
async fn client_with_several_hosts_leaves_a_deposed_primary() {
    let Cluster { primary, standby, .. } = &Cluster::start().await;
    let ports = [primary.port(), standby.port()].map(|port| format!("127.0.0.1:{port}"));
    let url = format!("postgres://postgres@{}/postgres", ports.join(","));
    let guard = connect(&url).await.lock("k").expire(2 * MEDIUM_LEASE).await.unwrap();
    standby.promote();
    sleep(2 * MEDIUM_LEASE + OBSERVATION_PERIOD).await;
    assert!(!guard.is_lost());
    assert_busy(connect(&url).await.lock("k")).await;
    guard.release().await.unwrap();
    assert!(!has_record(standby));
}

#[tokio::test]
async fn successful_job_is_not_repeated_after_a_failover() {
    let Cluster { primary, standby, replication, .. } = &Cluster::start().await;
    let body = async { replication.delay_replies(ms(500)) };
    connect(&primary.url()).await.try_lock("k").tick(1).retry_failed().run(body).await.unwrap();
    replication.refuse_connections();
    primary.kill();
    standby.promote();
    let job = connect(&standby.url()).await.try_lock("k").tick(1).retry_failed();
    let run = connect(&standby.url()).await.fetch_last_run("k").await.unwrap().unwrap();
    assert_eq!(run.outcome, lock_core::RunOutcome::Succeeded);
    assert!(assert_fails(job.run(fail_if_run()).await, Busy).is_already_run());
}

#[tokio::test]
async fn streaming_backup_is_not_a_standby_and_needs_no_privilege() {
    let server = PostgresServer::start();
    server.query(&format!("CREATE ROLE app LOGIN; {}", lock_core::build_postgres_schema(&["app"])));
    let directory = server.dir().join("archive");
    std::fs::create_dir(&directory).unwrap();
    let url = format!("{}?application_name=barman_receive_wal", server.url());
    let mut command = std::process::Command::new("pg_receivewal");
    let _backup =
        lock_test_support::Process::spawn(command.args(["-d", &url, "-D"]).arg(directory));
    wait_until("the backup streams", || {
        server.query("SELECT state FROM pg_stat_replication") == ["streaming"]
    });
    for user in ["app", "postgres"] {
        connect(&build_url(user, server.port())).await.check_health().await.unwrap();
    }
}

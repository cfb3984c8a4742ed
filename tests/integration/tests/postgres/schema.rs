//! The creation of the schema, its privileges and its version.

use fixtures::*;
use lock_core::build_postgres_schema;

use super::support::*;

#[tokio::test]
async fn racing_clients_create_the_schema_without_an_error() {
    let server = PostgresServer::start_with(&["default_transaction_isolation=serializable"]);
    let url = server.url();
    let clients = join_all((0..16).map(|_| connect(&url))).await;
    let attempts = join_all(clients.iter().map(|locks| locks.try_lock("k").into_future())).await;
    assert_eq!(attempts.iter().filter(|attempt| attempt.is_ok()).count(), 1);
    attempts.into_iter().filter(Result::is_err).for_each(|it| drop(assert_fails(it, Busy)));
    assert!(!server.read_log().contains("ERROR"), "{}", server.read_log());
}

#[tokio::test]
async fn role_without_ddl_rights_works_after_the_printed_sql() {
    let server = PostgresServer::start();
    server.query(r#"CREATE ROLE "App""; --" LOGIN"#);
    let url = build_url("App%22%3B%20--", server.port());
    assert_contains(assert_fails(try_connect(&url).await, Unavailable), "lockctl schema");
    server.query(&build_postgres_schema(&[]));
    assert_contains(assert_fails(try_connect(&url).await, Unavailable), "--grant");

    server.query(&build_postgres_schema(&[r#"App"; --"#]));
    let locks = connect(&url).await;
    locks.try_lock("k").tick(1).run(async { assert!(has_record(&server)) }).await.unwrap();
    assert_eq!(locks.list_runs("").await.unwrap().len(), 1);
    insert_idle_rows(&server, 20_000);
    wait_until_async("the role has deleted the idle rows", async || {
        count_rows(&server, "true") == 1
    })
    .await;
    // Only the table's owner may vacuum it.
    assert!(!server.read_log().contains("WARNING"), "{}", server.read_log());
}

#[tokio::test]
async fn owner_of_an_empty_schema_needs_no_right_on_the_database() {
    let server = PostgresServer::start();
    server.query("CREATE ROLE app LOGIN; CREATE SCHEMA distributed_lock AUTHORIZATION app");
    let _guard = connect(&build_url("app", server.port())).await.try_lock("k").await.unwrap();
    assert!(has_record(&server));
}

#[tokio::test]
async fn search_path_does_not_separate_locks() {
    let server = PostgresServer::start();
    server.query("CREATE SCHEMA tenant");
    let _guard = connect(&server.url()).await.try_lock("k").await.unwrap();
    let tenant = connect(&format!("{}?options=-c%20search_path%3Dtenant", server.url())).await;
    assert_busy(tenant.lock("k")).await;
}

#[tokio::test]
async fn other_schema_version_is_invalid_for_new_and_running_clients() {
    let server = PostgresServer::start();
    let locks = connect(&server.url()).await;
    server.query("UPDATE distributed_lock.state SET schema_version = 2");
    assert_contains(assert_fails(locks.try_lock("k").await, Invalid), "version 2");
    assert_contains(assert_fails(try_connect(&server.url()).await, Invalid), "version 2");
    assert!(!has_record(&server));
}

#[tokio::test]
async fn dropped_schema_is_created_again_and_fences_still_increase() {
    let server = PostgresServer::start();
    let locks = connect(&server.url()).await;
    let guard = locks.lock("k").expire(LONG_LEASE).await.unwrap();
    server.query("DROP SCHEMA distributed_lock CASCADE");
    await_with_timeout(guard.lost()).await;
    let fence = guard.fence();
    drop(guard);
    assert!(acquire_fence(&locks).await > fence);
}

#[tokio::test]
async fn missing_table_or_function_is_created_again() {
    let server = PostgresServer::start();
    let locks = connect(&server.url()).await;
    for object in ["TABLE distributed_lock.locks", "FUNCTION distributed_lock.execute_requests"] {
        server.query(&format!("DROP {object}"));
        acquire_fence(&locks).await;
    }
}

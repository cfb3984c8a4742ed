//! No node, session or connection accumulates.

use fixtures::*;

use crate::fixture::*;

#[tokio::test]
async fn distinct_keys_leave_no_nodes() {
    let fixture = Fixture::new_exclusive();
    let locks = fixture.connect().await;
    for group in 0..4 {
        let calls = (0..250).map(|index| locks.lock(format!("user/{group}-{index}/cart")));
        try_join_all(calls.map(|request| request.run(async {}))).await.unwrap();
    }
    let retained = (0..50).map(|index| locks.lock(index).min_hold(OBSERVATION_PERIOD));
    try_join_all(retained.map(|request| request.run(async {}))).await.unwrap();
    fixture.wait_until_empty().await;
}

#[tokio::test]
async fn node_of_an_application_survives_a_lock_on_its_path() {
    let fixture = Fixture::new();
    let locks = fixture.connect().await;
    for (key, data) in [("config", "settings"), ("empty", "")] {
        fixture.zookeeper.create_node(&format!("{}/{key}", fixture.chroot), data);
        locks.lock(key).run(async {}).await.unwrap();
    }
    locks.lock("k").run(async {}).await.unwrap();
    let list_nodes = || fixture.zookeeper.list_children(&fixture.chroot);
    wait_until_async("k is deleted", async || !list_nodes().contains(&"k".into())).await;
    assert_eq!(list_nodes(), ["config", "empty"]);
    assert_eq!(
        fixture.zookeeper.read_node(&format!("{}/config", fixture.chroot)).unwrap(),
        "settings"
    );
}

#[tokio::test]
async fn expired_nodes_of_an_exited_client_are_deleted_by_another() {
    let fixture = Fixture::new();
    // A recent scan keeps the worker from starting one.
    let (locks, marker_path) = (fixture.connect().await, format!("{}/~scan-", fixture.chroot));
    fixture.zookeeper.create_node(&marker_path, "");
    let worker = fixture.start_worker(&["min_hold=1000", "body_time=0"]);
    ["entered", "finished", "ok"].iter().for_each(|_| drop(worker.read_line()));
    let runs_path = format!("{}/~runs-", fixture.chroot);
    let run_of_1970 = r#"[["00000000-0000-0000-0000-000000000000",1,"succeeded","tick",1,1,2,null,2,"host",1],null]"#;
    fixture.zookeeper.create_node(&runs_path, "");
    fixture.zookeeper.create_node(&format!("{runs_path}/old"), run_of_1970);
    locks.lock("new").tick(1).run(async {}).await.unwrap();
    sleep(secs(1)).await;
    assert_eq!(fixture.list_entries("~runs-"), ["new", "old"]);

    assert!(fixture.zookeeper.delete_nodes(std::slice::from_ref(&marker_path)));
    let other_locks = fixture.connect().await;
    other_locks.lock("newer").tick(1).run(async {}).await.unwrap();
    let expected =
        [format!("{runs_path}/new"), format!("{runs_path}/newer"), runs_path, marker_path];
    let is_clean = async || fixture.zookeeper.list_descendants(&fixture.chroot) == expected;
    wait_until_async("only the new run records are left", is_clean).await;
}

#[tokio::test]
async fn similar_leases_share_a_session_and_an_idle_client_sends_nothing() {
    let fixture = Fixture::new();
    let proxy = fixture.start_proxy();
    let locks = fixture.connect_to_port(proxy.port()).await;
    let initial_count = proxy.accepted_connection_count();
    for lease_ms in (10_000..10_100).step_by(10) {
        locks.lock("k").expire(ms(lease_ms)).run(async {}).await.unwrap();
    }
    assert_eq!(proxy.accepted_connection_count(), initial_count + 1);

    wait_until_async("the client is silent", async || {
        let requests = proxy.count_requests("\0");
        sleep(secs(1)).await;
        !requests.is_triggered()
    })
    .await;
    locks.try_lock("k").run(async {}).await.unwrap();
}

#[tokio::test]
async fn retained_readers_do_not_accumulate() {
    let fixture = Fixture::new();
    let locks = fixture.connect().await;
    for min_hold in
        [2 * LONG_LEASE].into_iter().chain((0..20).map(|index| LONG_LEASE + secs(index)))
    {
        locks.lock("k").shared().min_hold(min_hold).run(async {}).await.unwrap();
    }
    assert_eq!(fixture.list_entries("k").len(), 2);
    assert!(locks.inspect("k").await.unwrap().unwrap().time_left.unwrap() > LONG_LEASE * 3 / 2);
}

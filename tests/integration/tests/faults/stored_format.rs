//! Stored format 1: records, the fence counter and notifications, as literal text.
//!
//! During a rolling deployment two versions of the library share a server. A change that breaks one
//! of these tests needs a new format tag, not a new test.

use fixtures::*;

const CLIENT_A: &str = "aaaaaaaaaaaa4aaa8aaaaaaaaaaaaaaa";
const CLIENT_B: &str = "bbbbbbbbbbbb4bbb8bbbbbbbbbbbbbbb";

/// Writes the record of `k` with a ten-minute TTL. In `lines`, `{future}` is replaced by its expiry
/// time and `{past}` by the time one minute ago.
fn write_record(fixture: &ProxyFixture, lines: &str) {
    let (seconds, _): (u64, u64) = fixture.server.query(&["TIME"]);
    let future = ((seconds + 600) * 1_000).to_string();
    let past = ((seconds - 60) * 1_000).to_string();
    let lines = lines.replace("{future}", &future).replace("{past}", &past);
    let record = format!("redis-lock/1\n{lines}");
    fixture.execute(&["SET", "lock:k", &record]);
    fixture.execute(&["PEXPIREAT", "lock:k", &future]);
}

#[apply(with_proxy)]
async fn reads_single_holder_record(fixture: ProxyFixture) {
    write_record(&fixture, &format!("{CLIENT_A}:7 H 0 41 9 X 1 0 {{past}} 4242 web 1\n"));
    let error = assert_fails(fixture.client.try_lock("k").await, Busy);
    assert_contains(error, "web 1 (pid 4242)");

    let info = fixture.client.inspect("k").await.unwrap().unwrap();
    let holder = &info.holders[0];
    assert_eq!((info.mode, holder.fence), (Mode::Exclusive, 41));
    assert!((60..120).contains(&holder.age.as_secs()));
    assert!((540..=600).contains(&holder.time_left.as_secs()));

    assert!(fixture.client.force_release("k").await.unwrap());
    assert!(!fixture.has_lock());
}

#[apply(with_proxy)]
async fn reads_permit_record_with_expired_holder_and_min_hold(fixture: ProxyFixture) {
    let lines = [
        format!("{CLIENT_A}:1 H {{past}} 10 0 5 5 0 {{past}} 1 dead\n"),
        format!("{CLIENT_A}:2 H {{future}} 11 0 5 2 9 {{past}} 2 holding\n"),
        format!("{CLIENT_B}:1 P {{future}} 12 0 5 1 0 {{past}} 3 pinned\n"),
        format!("{CLIENT_B}:2 K {{future}} 13 0 5 1 0 {{past}} 4 kept\n"),
    ];
    write_record(&fixture, &lines.concat());
    let _last = fixture.client.try_lock("k").permits(5).await.unwrap();
    assert_busy(fixture.client.lock("k").permits(5)).await;
}

#[apply(with_proxy)]
async fn stored_waiter_blocks_readers_and_is_notified_of_handoff(fixture: ProxyFixture) {
    let lines = [
        format!("{CLIENT_A}:1 H {{future}} 10 0 S 2 0 {{past}} 1 reader\n"),
        format!("{CLIENT_B}:7 W {{future}} 11 9 X 1 0 0 2 writer\n"),
    ];
    write_record(&fixture, &lines.concat());
    let info = fixture.client.inspect("k").await.unwrap().unwrap();
    assert_eq!((info.mode, info.holders[0].count, info.waiters), (Mode::Shared, 2, 1));
    assert_busy(fixture.client.lock("k").shared()).await;

    let mut connection = fixture.server.connect().unwrap();
    let mut subscriber = connection.as_pubsub();
    subscriber.psubscribe("*").unwrap();
    assert!(fixture.client.force_release("k").await.unwrap());
    let mut messages = [(); 2].map(|()| {
        let message = subscriber.get_message().unwrap();
        let text: String = message.get_payload().unwrap();
        format!("{} <- {text}", message.get_channel_name())
    });
    messages.sort();
    let expected = [
        format!("lock:inbox:{CLIENT_A} <- 1 E 0 0 0 lock:k"),
        // With its fencing token here, version 0.1.0 would start on less than its full lease.
        format!("lock:inbox:{CLIENT_B} <- 7 G 0 0 0 lock:k"),
    ];
    assert_eq!(messages, expected);
}

#[apply(with_proxy)]
async fn handoff_from_version_0_1_0_is_confirmed_before_the_body_starts(fixture: ProxyFixture) {
    write_record(&fixture, &format!("{CLIENT_A}:7 H 0 41 9 X 1 0 {{past}} 4242 web\n"));
    let waiter = poll_and_spawn(fixture.client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    let record: String = fixture.server.query(&["GET", "lock:k"]);
    let fields: Vec<_> = record.lines().last().unwrap().split(' ').collect();
    let [id, "W", _, token, extra_count, ..] = fields[..] else { panic!("{record:?}") };
    let (client_id, entry_id) = id.split_once(':').unwrap();

    // That version keeps the waiter's own deadline, and publishes its fencing tokens.
    let holder = format!("redis-lock/1\n{id} H 0 {token} {extra_count} X 1 0 1 1 web\n");
    fixture.execute(&["SET", "lock:k", &holder, "PX", "2000"]);
    let message = format!("{entry_id} G {token} {extra_count} 1 lock:k");
    fixture.execute(&["PUBLISH", &format!("lock:inbox:{client_id}"), &message]);

    let guard = await_guard(waiter).await;
    assert!(fixture.server.query::<u64>(&["PTTL", "lock:k"]) > 20_000);
    assert!(guard.time_left() > secs(20));
}

#[apply(with_proxy)]
async fn continues_from_counter_ahead_of_clock(fixture: ProxyFixture) {
    fixture.execute(&["SET", "lock:", "redis-lock-fence/1 8000000000000000"]);
    let guard = fixture.client.try_lock("k").await.unwrap();
    assert_eq!(guard.fence(), 8_000_000_000_000_001);
    let counter: String = fixture.server.query(&["GET", "lock:"]);
    assert_eq!(counter, "redis-lock-fence/1 8000000000000001");
}

#[apply(with_proxy)]
async fn foreign_value_at_counter_key_is_invalid_and_preserved(fixture: ProxyFixture) {
    fixture.execute(&["SET", "lock:", "17"]);
    assert_contains(assert_fails(fixture.client.lock("k").await, Invalid), "prefix");
    assert_eq!(fixture.server.query::<String>(&["GET", "lock:"]), "17");
}

#[apply(with_proxy)]
async fn writes_record_in_format_1(fixture: ProxyFixture) {
    let guard = fixture.client.try_lock("k").await.unwrap();
    let record: String = fixture.server.query(&["GET", "lock:k"]);
    let line = record.strip_prefix("redis-lock/1\n").unwrap();
    let fields: Vec<_> = line.strip_suffix('\n').unwrap().splitn(11, ' ').collect();
    let [id, "H", "0", first_token, extra_count, "X", "1", "0", since, pid, _host] = fields[..]
    else {
        panic!("{record:?}");
    };
    let parse_number = |text: &str| text.parse::<u64>().unwrap();
    let (client, token) = id.split_once(':').unwrap();
    assert!(client.len() == CLIENT_A.len() && parse_number(token) > 0);
    assert!(parse_number(first_token) == guard.fence() && parse_number(extra_count) < 1_024);
    assert_eq!(
        parse_number(since),
        (parse_number(first_token) + parse_number(extra_count)) / 1_000
    );
    assert_eq!(parse_number(pid), u64::from(std::process::id()));
}

#[apply(with_proxy)]
async fn malformed_records_do_not_break_list(fixture: ProxyFixture) {
    let far_deadline = "9".repeat(25);
    for (key, lines) in [
        ("lock:mode", "aa:1 H 0 1 0 Q 1 0 1 1 web\n".to_owned()),
        ("lock:deadline", format!("{}:1 H {far_deadline} 1 0 X 1 0 1 1 web\n", "a".repeat(32))),
        ("lock:queue", "aa:1 H 1 1 0 X 1 0 1 1 web\naa:2 W 1 1 0 X 1 0 0 1 web\njunk\n".to_owned()),
    ] {
        fixture.execute(&["SET", key, &format!("redis-lock/1\n{lines}")]);
    }
    let _guard = fixture.client.lock("k").await.unwrap();
    let keys: Vec<_> =
        fixture.client.list("").await.unwrap().into_iter().map(|info| info.key).collect();
    assert_eq!(keys, ["k"]);
}

#[apply(with_proxy)]
async fn hash_at_the_counter_key_is_invalid_and_names_the_prefix(fixture: ProxyFixture) {
    fixture.execute(&["DEL", "lock:"]);
    fixture.execute(&["HSET", "lock:", "field", "value"]);
    assert_contains(assert_fails(fixture.client.lock("k").await, Invalid), "prefix");
}

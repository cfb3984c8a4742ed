//! Exclusion against Apache Curator's `InterProcessMutex`.

use std::fs;

use fixtures::*;
use lock_test_support::Curator;

use crate::fixture::*;

#[tokio::test]
async fn curator_and_this_library_exclude_each_other() {
    let fixture = Fixture::new();
    let (locks, mut curator) = (fixture.connect().await, Curator::start(fixture.zookeeper));
    let path = format!("{}/orders/42", fixture.chroot);
    let (try_acquire, release) = (format!("acquire {path} 100"), format!("release {path}"));

    // Curator holds the lock.
    assert_eq!(curator.execute_command(&format!("acquire {path} 20000")), "true");
    assert_busy(locks.lock("orders/42")).await;
    assert_busy(locks.lock("orders/42").shared()).await;
    assert_busy(locks.lock("orders/42").permits(5)).await;
    assert_contains(assert_fails(locks.lock("/orders/42").await, Invalid), "leading slash");
    let info = locks.inspect("orders/42").await.unwrap().unwrap();
    assert_eq!((info.mode, info.holders.len()), (Mode::Foreign, 0));
    assert!(!locks.force_release("orders/42").await.unwrap());
    let waiter = poll_and_spawn(locks.lock("orders/42"));
    fixture.wait_for_entries("orders/42", 2).await;
    sleep(OBSERVATION_PERIOD).await;
    assert!(!waiter.is_finished());
    curator.execute_command(&release);

    // This library holds it.
    let guard = await_guard(waiter).await;
    assert_eq!(curator.execute_command(&try_acquire), "false");
    curator.send_command(&format!("acquire {path} 20000"));
    wait_for_waiters(&locks, "orders/42", 1).await;
    guard.release().await.unwrap();
    assert_eq!(curator.read_reply(), "true");
    curator.execute_command(&release);

    let reader = locks.lock("orders/42").shared().await.unwrap();
    assert_eq!(curator.execute_command(&try_acquire), "false");
    reader.release().await.unwrap();

    // A `min_hold` keeps Curator waiting, and its node is deleted when it ends.
    let start = Instant::now();
    locks.lock("orders/42").min_hold(secs(2)).run(async {}).await.unwrap();
    assert_eq!(curator.execute_command(&format!("acquire {path} 20000")), "true");
    assert_elapsed(start, secs(2));
}

#[tokio::test]
async fn increments_by_curator_and_this_library_are_never_lost() {
    const CURATOR_COUNT: u32 = 100;
    let fixture = Fixture::new();
    let (locks, mut curator) = (fixture.connect().await, Curator::start(fixture.zookeeper));
    let counter = tempfile::NamedTempFile::new().unwrap();
    let read_counter = || fs::read_to_string(&counter).unwrap().parse::<u32>().unwrap();
    fs::write(&counter, "0").unwrap();
    let command =
        format!("increment {}/k {CURATOR_COUNT} {}", fixture.chroot, counter.path().display());
    let peer = std::thread::spawn(move || curator.execute_command(&command));

    let mut own_count = 0;
    while !peer.is_finished() {
        let increment = async {
            let value = read_counter();
            sleep(ms(1)).await;
            fs::write(&counter, (value + 1).to_string()).unwrap();
        };
        locks.lock("k").run(increment).await.unwrap();
        own_count += 1;
    }
    assert_eq!(peer.join().unwrap(), "done");
    assert_eq!(read_counter(), CURATOR_COUNT + own_count);
}

//! Wall-clock jumps on the client do not affect waits or renewals.

use std::process::Command;

use fixtures::*;

const SECONDS_PER_HOUR: i32 = 3_600;

#[apply(with_proxy)]
async fn waits_and_renewals_ignore_wall_clock_jumps(fixture: ProxyFixture) {
    let file = |name| fixture.server.dir().join(name).display().to_string();
    let (library, shift) = (file("wall_clock.so"), file("shift"));
    // `cc` is available because rustc uses it as the linker.
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults/wall_clock.c");
    let build = Command::new("cc").args(["-shared", "-fPIC", "-o", &library, source]).status();
    assert!(build.unwrap().success());

    let set_clock_shift = |seconds: i32| std::fs::write(&shift, seconds.to_string()).unwrap();
    let url = fixture.server.url();
    let environment =
        [("LD_PRELOAD", &*library), ("WALL_CLOCK_SHIFT", &shift), ("REDIS_URL", &url)];
    let spawn_worker = |option| Worker::start(&["hold", option], &environment);

    set_clock_shift(-SECONDS_PER_HOUR);
    let shifted: u64 = Worker::start(&["clock"], &environment).read_line().parse().unwrap();
    assert!(std::time::UNIX_EPOCH.elapsed().unwrap() >= secs(shifted + 3_600));
    let holder = spawn_worker("expire=1500");
    holder.expect_line("entered");
    for seconds in [SECONDS_PER_HOUR, -SECONDS_PER_HOUR] {
        let wait_start = Instant::now();
        let waiter = spawn_worker("max_wait=2000");
        wait_for_waiters(&fixture.other_client, "k", 1).await;
        set_clock_shift(seconds);
        waiter.expect_line("Busy");
        assert_elapsed(wait_start, secs(2));
        wait_for_waiters(&fixture.other_client, "k", 0).await;
    }
    holder.expect_no_output(OBSERVATION_PERIOD);
    assert!(fixture.has_lock());
}

//! No process of a job runs after its lock is lost.

use lock_test_support::{Process, Proxy, wait_until};
use nix::sys::signal::{Signal, kill};

use crate::fixture::{
    BLOCK_SCRIPT, BUSY, Fixture, LOST, SYSTEM, process_exists, wait_for_exit_code,
};

/// Spawns a job whose child ignores SIGTERM and repeatedly appends "old" to the file `log`.
fn spawn_writer(fixture: &Fixture, options: &str) -> Process {
    let writer = r#"trap "" TERM; echo $$ > writer
        while [ -e hold ]; do echo old >> log; sleep 0.01; done"#;
    let script = format!("echo $PPID > supervisor; sh -c '{writer}' & wait");
    let holder = fixture.spawn_locked(options, &script);
    fixture.wait_for_file("log");
    holder
}

/// Queues a second job, calls `inject_fault` to end the first lease, and asserts that the jobs do
/// not overlap.
fn assert_no_overlap(fixture: &Fixture, inject_fault: impl FnOnce()) {
    let mut successor = fixture.spawn_waiter("echo new >> log; sleep 0.5");
    inject_fault();
    assert_eq!(wait_for_exit_code(&mut successor), 0);
    let log = fixture.read_file("log");
    assert_eq!(
        log.split_once("new\n").unwrap().1,
        "",
        "the old job wrote after the new job started"
    );
}

#[test]
fn partitioned_holder_kills_its_process_group_before_handoff() {
    let fixture = Fixture::new();
    let proxy = Proxy::start(fixture.server.port());
    let options = format!("job --expire-s 8 --url {}", proxy.url());
    let mut holder = spawn_writer(&fixture, &options);
    assert_no_overlap(&fixture, || proxy.black_hole());
    assert_eq!(wait_for_exit_code(&mut holder), LOST);
    assert!(fixture.read_file("stderr").contains("the command was terminated"));
}

#[test]
fn max_hold_kills_the_process_group_before_handoff() {
    let fixture = Fixture::new();
    let mut holder = spawn_writer(&fixture, "job --max-hold-s 5");
    assert_no_overlap(&fixture, || ());
    assert_eq!(wait_for_exit_code(&mut holder), LOST);
}

#[test]
fn killing_lockctl_terminates_the_job_before_the_lease_expires() {
    let fixture = Fixture::new();
    let mut holder = spawn_writer(&fixture, "job --expire-s 600");
    let writer = fixture.wait_for_pid_file("writer");
    holder.kill();
    wait_until("the job has exited", || !process_exists(writer));
    assert!(fixture.is_locked("job"));
}

#[test]
fn stopping_lockctl_terminates_the_job_before_handoff() {
    let fixture = Fixture::new();
    let mut holder = spawn_writer(&fixture, "job --expire-s 8");
    assert_no_overlap(&fixture, || holder.send_signal("STOP"));
    holder.send_signal("CONT");
    assert_eq!(wait_for_exit_code(&mut holder), LOST);
}

#[test]
fn killing_the_supervisor_terminates_the_job_before_handoff() {
    let fixture = Fixture::new();
    let mut holder = spawn_writer(&fixture, "job");
    let supervisor = fixture.wait_for_pid_file("supervisor");
    assert_no_overlap(&fixture, || kill(supervisor, Signal::SIGKILL).unwrap());
    assert_eq!(wait_for_exit_code(&mut holder), SYSTEM);
}

#[cfg(target_os = "linux")]
#[test]
fn lock_is_held_until_the_job_of_a_dead_supervisor_is_reaped() {
    let fixture = Fixture::new();
    // A zombie stays in its group until it is reaped, and its parent here is in another session.
    let daemon = "echo $$ > parent; sleep 60 & exec setsid sleep 60";
    let script = format!("(sh -c '{daemon}' &); echo $PPID > supervisor; {BLOCK_SCRIPT}");
    let mut holder = fixture.spawn_locked("job", &script);
    let parent = fixture.wait_for_pid_file("parent");
    wait_until("the parent starts a new session", || {
        nix::unistd::getsid(Some(parent)) == Ok(parent)
    });
    kill(fixture.wait_for_pid_file("supervisor"), Signal::SIGKILL).unwrap();
    fixture.run_locked("job --max-wait-ms 500", "true").assert_exit_code(BUSY);
    kill(parent, Signal::SIGKILL).unwrap();
    assert_eq!(wait_for_exit_code(&mut holder), SYSTEM);
    assert!(!fixture.is_locked("job"));
}

#[test]
fn stopped_supervisor_is_resumed_to_terminate_the_job() {
    let fixture = Fixture::new();
    let mut holder = spawn_writer(&fixture, "job");
    kill(fixture.wait_for_pid_file("supervisor"), Signal::SIGSTOP).unwrap();
    fixture.run_lockctl(&["release", "job"]).assert_exit_code(0);
    assert_eq!(wait_for_exit_code(&mut holder), LOST);
    assert!(!process_exists(fixture.wait_for_pid_file("writer")));
}

#[cfg(target_os = "linux")]
#[test]
fn lease_loss_kills_descendants_in_other_groups_and_sessions() {
    for launcher in ["timeout 60", "setsid", "setsid --fork"] {
        let fixture = Fixture::new();
        let script =
            format!("{launcher} sh -c 'echo $$ > descendant; {BLOCK_SCRIPT}'; {BLOCK_SCRIPT}");
        let mut holder = fixture.spawn_locked("job", &script);
        let descendant = fixture.wait_for_pid_file("descendant");
        fixture.run_lockctl(&["release", "job"]).assert_exit_code(0);
        assert_eq!(wait_for_exit_code(&mut holder), LOST);
        assert!(!process_exists(descendant), "{launcher}");
    }
}

#[test]
fn lock_is_held_until_background_children_exit() {
    let fixture = Fixture::new();
    let script = format!("({BLOCK_SCRIPT}; echo > finished) & echo $$ > leader; exit 3");
    let mut holder = fixture.spawn_locked("job", &script);
    let leader = fixture.wait_for_pid_file("leader");
    wait_until("the command exits", || !process_exists(leader));
    fixture.run_locked("job --max-wait-ms 500", "true").assert_exit_code(BUSY);
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut holder), 3);
    assert_eq!(fixture.read_file("finished"), "\n");
}

#[cfg(target_os = "linux")]
#[test]
fn daemon_survives_normal_exit_without_holding_the_lock() {
    let fixture = Fixture::new();
    let script = format!("setsid --fork sh -c 'echo $$ > daemon; {BLOCK_SCRIPT}'");
    assert_eq!(wait_for_exit_code(&mut fixture.spawn_locked("job", &script)), 0);
    assert!(process_exists(fixture.wait_for_pid_file("daemon")));
    assert!(!fixture.is_locked("job"));
}

#[test]
fn grace_period_allows_cleanup() {
    let fixture = Fixture::new();
    let script =
        format!("trap 'sleep 0.2; echo > cleaned_up; exit' TERM; echo > ready; {BLOCK_SCRIPT}");
    let mut holder = fixture.spawn_locked("job --grace-ms 60000", &script);
    fixture.wait_for_file("ready");
    fixture.run_lockctl(&["release", "job"]).assert_exit_code(0);
    assert_eq!(wait_for_exit_code(&mut holder), LOST);
    assert_eq!(fixture.read_file("cleaned_up"), "\n");
}

#[test]
fn job_is_killed_after_the_grace_period() {
    let fixture = Fixture::new();
    let mut holder = spawn_writer(&fixture, "job --grace-ms 200");
    fixture.run_lockctl(&["release", "job"]).assert_exit_code(0);
    assert_eq!(wait_for_exit_code(&mut holder), LOST);
    assert!(!process_exists(fixture.wait_for_pid_file("writer")));
}

#[test]
fn on_lost_finish_warns_and_returns_the_command_exit_code() {
    let script = r#""$LOCKCTL" release job; sleep 0.5; exit 3"#;
    Fixture::new()
        .run_locked("job --on-lost finish", script)
        .assert_exit_code(3)
        .assert_stderr_contains("ran to completion");
}

#[test]
fn on_lost_finish_keeps_the_command_running_after_lockctl_is_killed() {
    let fixture = Fixture::new();
    let script = format!("echo > ready; {BLOCK_SCRIPT}; sleep 0.5; echo > finished");
    let mut holder = fixture.spawn_locked("job --on-lost finish", &script);
    fixture.wait_for_file("ready");
    holder.kill();
    fixture.unblock_commands();
    fixture.wait_for_file("finished");
}

#[test]
fn loss_detected_at_release_is_reported() {
    let fixture = Fixture::new();
    let mut holder = fixture.spawn_holder("job --expire-s 600");
    fixture.server.query::<()>(&["DEL", "lock:job"]);
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut holder), LOST);
}

#[test]
fn command_that_exits_within_its_lease_succeeds_during_an_outage() {
    let fixture = Fixture::new();
    let mut holder = fixture.spawn_holder("job");
    fixture.server.kill();
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut holder), 0);
}

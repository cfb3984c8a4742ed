//! Signals sent to `lockctl run`.

use std::os::unix::process::ExitStatusExt;

use lock_test_support::{Process, wait_until};
use nix::sys::signal::Signal;

use crate::fixture::{BLOCK_SCRIPT, Fixture, process_exists, wait_for_exit, wait_for_exit_code};

#[test]
fn signals_are_forwarded_and_the_lock_is_held_while_they_are_handled() {
    let fixture = Fixture::new();
    let names = ["HUP", "INT", "TERM", "USR1", "USR2", "ALRM"];
    let traps = names.map(|name| format!("trap 'echo > {name}' {name}; ")).concat();
    let mut holder =
        fixture.spawn_locked("job", &format!("{traps} echo > ready; {BLOCK_SCRIPT}; exit 3"));
    fixture.wait_for_file("ready");
    for name in names {
        holder.send_signal(name);
        fixture.wait_for_file(name);
        assert!(fixture.is_locked("job"));
    }
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut holder), 3);
}

#[test]
fn child_in_another_group_is_signalled_only_after_the_command_exits() {
    let fixture = Fixture::new();
    let spawn_in_new_group =
        format!("bash -c 'set -m; sh -c \"{BLOCK_SCRIPT}\" & echo $! > child'");
    let mut holder = fixture.spawn_locked(
        "job",
        &format!("trap 'exit 3' TERM; {spawn_in_new_group}; echo $$ > leader; {BLOCK_SCRIPT}"),
    );
    let (child, leader) = (fixture.wait_for_pid_file("child"), fixture.wait_for_pid_file("leader"));
    holder.send_signal("TERM");
    wait_until("the command has exited", || !process_exists(leader));
    assert!(process_exists(child) && fixture.is_locked("job"));
    holder.send_signal("TERM");
    assert_eq!(wait_for_exit_code(&mut holder), 3);
}

#[test]
fn sigterm_terminates_a_stopped_group_and_releases_the_lock() {
    let fixture = Fixture::new();
    let script = format!("sh -c 'echo $$ > child; {BLOCK_SCRIPT}' & kill -STOP $$");
    let mut holder = fixture.spawn_locked("job", &script);
    let child = fixture.wait_for_pid_file("child");
    holder.send_signal("TERM");
    assert_eq!(wait_for_exit_code(&mut holder), 143);
    assert!(!process_exists(child));
    assert!(!fixture.is_locked("job"));
}

#[test]
fn sigint_is_reraised_after_the_lock_is_released() {
    let fixture = Fixture::new();
    let mut holder = fixture.spawn_holder("job");
    holder.send_signal("INT");
    assert_eq!(wait_for_exit(&mut holder).signal(), Some(Signal::SIGINT as i32));
    assert!(!fixture.is_locked("job"));
}

#[test]
fn signalled_waiter_leaves_the_queue_and_skips_the_command() {
    let fixture = Fixture::new();
    let _holder = fixture.spawn_holder("job");
    let mut waiter = fixture.spawn_waiter("echo > ran");
    waiter.send_signal("TERM");
    assert_eq!(wait_for_exit_code(&mut waiter), 143);
    assert_eq!(fixture.get_status("job")["waiters"], 0);
    assert_eq!(fixture.read_file("ran"), "");
}

#[test]
fn ignored_sighup_stays_ignored_in_lockctl_and_the_command() {
    let fixture = Fixture::new();
    let _holder = fixture.spawn_holder("job");
    let script = r#"trap '' HUP
        exec "$LOCKCTL" run job --max-wait-ms forever -- sh -c 'kill -HUP $$; exit 3'"#;
    let mut waiter = Process::spawn(fixture.build_command("sh").args(["-c", script]));
    fixture.wait_for_waiter();
    waiter.send_signal("HUP");
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut waiter), 3);
}

#[test]
fn lockctl_cannot_be_suspended_by_job_control() {
    let fixture = Fixture::new();
    let mut holder = fixture.spawn_holder("job");
    for name in ["TSTP", "TTIN", "TTOU"] {
        holder.send_signal(name);
    }
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut holder), 0);
}

//! The commands with a ZooKeeper URL.

use lock_test_support::ZooKeeper;

use crate::fixture::{BUSY, CommandOutput, Fixture};

#[test]
fn commands_work_on_zookeeper() {
    let (fixture, zookeeper) = (Fixture::new(), ZooKeeper::start());
    let url = zookeeper.url() + "/locks?response_timeout_ms=10000";
    let run_shell = |arguments: &str| {
        let mut command = fixture.build_command("sh");
        let script = format!("\"$LOCKCTL\" {arguments}");
        CommandOutput::capture(command.args(["-c", &script]).env("LOCK_URL", &url))
    };
    run_shell("health").assert_exit_code(0);
    let listed = run_shell(r#"run job --tick 1 -- "$LOCKCTL" list --json"#).assert_exit_code(0);
    assert_eq!(listed.parse_json()[0]["key"], "job");
    run_shell("run job --tick 1 -- true").assert_exit_code(BUSY);
    assert_eq!(run_shell("jobs --json").assert_exit_code(0).parse_json()[0]["tick"], 1);

    run_shell("run held --min-hold 1h -- true").assert_exit_code(0);
    assert_eq!(zookeeper.list_children("/locks/lock:held").len(), 1);
    run_shell("release held").assert_exit_code(0);
    assert_eq!(zookeeper.list_children("/locks/lock:held").len(), 0);
}

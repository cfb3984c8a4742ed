//! `lockctl` on a terminal.

use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread;

use lock_test_support::wait_until;
use pty_process::blocking::{Command, Pty, open};

use crate::fixture::{BLOCK_SCRIPT, Fixture, LOCKCTL};

/// A shell script running on a pseudoterminal that the test controls.
struct TerminalSession {
    terminal: Arc<Pty>,
    output: Arc<Mutex<String>>,
    shell: Child,
}

impl TerminalSession {
    fn start(fixture: &Fixture, script: &str) -> Self {
        let (terminal, device) = open().unwrap();
        let shell = Command::new("bash")
            .args(["-c", script])
            .current_dir(&fixture.directory)
            .env("LOCKCTL", LOCKCTL)
            .env("LOCK_URL", fixture.server.url())
            .spawn(device)
            .unwrap();
        let (terminal, output) = (Arc::new(terminal), Arc::new(Mutex::new(String::new())));
        let (source, sink) = (terminal.clone(), output.clone());
        thread::spawn(move || {
            let mut bytes = [0; 1024];
            while let Ok(count @ 1..) = (&*source).read(&mut bytes) {
                sink.lock().unwrap().push_str(&String::from_utf8_lossy(&bytes[..count]));
            }
        });
        Self { terminal, output, shell }
    }

    fn send_keys(&self, keys: &str) {
        (&*self.terminal).write_all(keys.as_bytes()).unwrap();
    }

    fn output_contains(&self, text: &str) -> bool {
        self.output.lock().unwrap().contains(text)
    }

    #[track_caller]
    fn wait_for_output(&self, text: &str) {
        wait_until(&format!("the terminal output contains {text:?}"), || {
            self.output_contains(text)
        });
    }
}

impl Drop for TerminalSession {
    fn drop(&mut self) {
        let _ = self.shell.kill();
        let _ = self.shell.wait();
        println!("Terminal output:\n{}", self.output.lock().unwrap());
    }
}

const READ_TWICE_SCRIPT: &str = r#"
    "$LOCKCTL" run job -- sh -c 'read a; echo "job got $a"; read b; echo "job got $b"'
    echo "code $?"; read c; echo "caller got $c""#;

#[test]
fn command_reads_the_terminal_and_the_foreground_is_restored() {
    let fixture = Fixture::new();
    let session = TerminalSession::start(&fixture, READ_TWICE_SCRIPT);
    session.send_keys("one\ntwo\n");
    session.wait_for_output("job got two");
    session.wait_for_output("code 0");
    session.send_keys("three\n");
    session.wait_for_output("caller got three");
}

#[test]
fn foreground_is_restored_after_lease_loss() {
    let fixture = Fixture::new();
    let session = TerminalSession::start(&fixture, READ_TWICE_SCRIPT);
    session.send_keys("one\n");
    session.wait_for_output("job got one");
    fixture.run_lockctl(&["release", "job"]).assert_exit_code(0);
    session.wait_for_output("code 76");
    session.send_keys("two\n");
    session.wait_for_output("caller got two");
}

#[test]
fn ctrl_z_does_not_suspend_the_job() {
    let fixture = Fixture::new();
    let session = TerminalSession::start(&fixture, READ_TWICE_SCRIPT);
    session.send_keys("one\n");
    session.wait_for_output("job got one");
    session.send_keys("\x1atwo\n");
    session.wait_for_output("job got two");
}

#[test]
fn password_prompt_works_with_piped_stdin() {
    let fixture = Fixture::new();
    let prompt =
        r#"{ stty -echo; echo Password:; read p; stty echo; } </dev/tty; echo "${#p} $(cat)""#;
    let script = format!(r#"echo piped | "$LOCKCTL" run job -- sh -c '{prompt}'"#);
    let session = TerminalSession::start(&fixture, &script);
    session.wait_for_output("Password:");
    session.send_keys("secret\n");
    session.wait_for_output("6 piped");
    assert!(!session.output_contains("secret"));
}

#[test]
fn background_job_reads_only_after_entering_the_foreground() {
    let fixture = Fixture::new();
    let script = r#"set -m
        "$LOCKCTL" run job -- sh -c 'echo > ready; read a; echo "job got $a"' &
        read b; echo "caller got $b"; fg"#;
    let session = TerminalSession::start(&fixture, script);
    fixture.wait_for_file("ready");
    session.send_keys("one\n");
    session.wait_for_output("caller got one");
    session.send_keys("two\n");
    session.wait_for_output("job got two");
}

#[test]
fn ctrl_c_terminates_the_command_and_calling_script_and_releases_the_lock() {
    let fixture = Fixture::new();
    let script =
        format!(r#""$LOCKCTL" run job -- sh -c 'echo ready; {BLOCK_SCRIPT}'; echo > continued"#);
    let mut session = TerminalSession::start(&fixture, &script);
    session.wait_for_output("ready");
    session.send_keys("\x03");
    wait_until("the script exits", || session.shell.try_wait().unwrap().is_some());
    assert!(!fixture.is_locked("job"));
    assert_eq!(fixture.read_file("continued"), "");
}

#[test]
fn release_all_prompts_for_confirmation_on_the_terminal() {
    let fixture = Fixture::new();
    let _holder = fixture.spawn_holder("job");
    let session = TerminalSession::start(&fixture, r#""$LOCKCTL" release --all"#);
    session.wait_for_output("Release every lock (1 lock now)? [y/N] ");
    assert!(fixture.is_locked("job"));
    session.send_keys("y\n");
    session.wait_for_output("released 1 lock");
    assert!(!fixture.is_locked("job"));
}

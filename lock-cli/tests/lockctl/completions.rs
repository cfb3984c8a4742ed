//! `completions`.

use crate::fixture::{Fixture, INVALID};

#[test]
fn scripts_need_no_server_and_omit_the_hidden_subcommand() {
    let fixture = Fixture::new();
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = format!(r#"unset REDIS_LOCK_URL; "$LOCKCTL" completions {shell}"#);
        let output = fixture.run_shell(&script).assert_exit_code(0);
        assert!(output.stdout.contains("once-per"), "{shell}");
        assert!(!output.stdout.contains("supervise"), "{shell}");
    }
    let output = fixture.run_lockctl(&["completions", "csh"]);
    output.assert_exit_code(INVALID).assert_stderr_contains("zsh");
}

#[test]
fn bash_script_completes_an_option() {
    let script = r#"bash -c 'eval "$("$LOCKCTL" completions bash)"
        COMP_WORDS=(lockctl run --once) COMP_CWORD=2
        _lockctl lockctl --once run
        echo "${COMPREPLY[@]}"'"#;
    assert_eq!(Fixture::new().run_shell(script).assert_exit_code(0).stdout, "--once-per\n");
}

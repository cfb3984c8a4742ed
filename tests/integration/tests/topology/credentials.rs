//! Credentials that rotate or expire.

use std::io;
use std::sync::Mutex;

use lock_core::Credentials;

use crate::support::*;

/// Gives the user `app` a new password on every node, and invalidates the previous one.
fn set_password(deployment: &Deployment, password: &str) {
    for node in deployment.nodes() {
        node.apply_acl(&[
            "ACL",
            "SETUSER",
            "app",
            "on",
            "resetpass",
            &format!(">{password}"),
            "~*",
            "&*",
            "+@all",
        ]);
    }
}

#[test]
fn rotated_password_is_used_after_reconnection() {
    for deployment in [Deployment::single, Deployment::sentinel, Deployment::cluster] {
        let (deployment, password) = (deployment(), Arc::new(Mutex::new("first")));
        set_password(&deployment, "first");
        let current_password = password.clone();
        let locks = create_builder(&deployment).credentials_provider(move || {
            std::future::ready(Ok::<_, io::Error>(Credentials::new(
                "app",
                *current_password.lock().unwrap(),
            )))
        });
        let locks = locks.connect_blocking().unwrap();
        let guard = acquire(&locks, "held");

        *password.lock().unwrap() = "second";
        set_password(&deployment, "second");
        let kill_connections =
            |node: &Server| node.query::<usize>(&["CLIENT", "KILL", "USER", "app"]);
        assert!(deployment.nodes().iter().map(kill_connections).sum::<usize>() >= 2);
        acquire_after_recovery(&locks, "k").release_blocking().unwrap();
        guard.release_blocking().unwrap();
    }
}

#[test]
fn open_connections_reauthenticate_before_a_token_expires() {
    let server = Server::start();
    for user in ["first", "second"] {
        server.apply_acl(&["ACL", "SETUSER", user, "on", ">token", "~*", "&*", "+@all"]);
    }
    let user = Arc::new(Mutex::new("first"));
    let current_user = user.clone();
    let builder = Locks::builder(server.url()).credentials_provider(move || {
        let credentials = Credentials::new(*current_user.lock().unwrap(), "token");
        async move { Ok::<_, io::Error>(credentials.expires_in(secs(1))) }
    });
    let _guard = acquire(&builder.connect_blocking().unwrap(), "k");
    let list_connection_ids = |user: &str| -> Vec<String> {
        let clients: String = server.query(&["CLIENT", "LIST"]);
        let lines = clients.lines().filter(|line| line.contains(&format!("user={user}")));
        lines.map(|line| line.split(' ').next().unwrap().into()).collect()
    };
    let connection_ids = list_connection_ids("first");
    assert_eq!(connection_ids.len(), 2);
    *user.lock().unwrap() = "second";
    wait_until("the same connections have the new user", || {
        list_connection_ids("second") == connection_ids
    });
}

#[test]
fn provider_failure_is_unavailable_and_names_no_password() {
    let server = Server::start_with(&["--requirepass", "correct"]);
    let builder = || Locks::builder(server.url()).response_timeout(ms(500));
    type Fetched = io::Result<Credentials>;
    for (builder, cause) in [
        (
            builder()
                .credentials_provider(async || Fetched::Err(io::Error::other("vault is sealed"))),
            "vault is sealed",
        ),
        (
            builder().credentials_provider(async || -> Fetched { panic!("expected") }),
            "credentials_provider panicked",
        ),
        (
            builder().credentials_provider(pending::<Fetched>),
            "credentials_provider did not complete",
        ),
        (
            builder()
                .credentials_provider(async || Fetched::Ok(Credentials::from_password("hunter2"))),
            "credentials",
        ),
    ] {
        let message = assert_connect_fails(builder, Unavailable);
        assert_contains(&message, cause);
        assert!(!message.contains("hunter2"), "{message}");
    }
    assert!(!format!("{:?}", Credentials::new("app", "hunter2")).contains("hunter2"));
}

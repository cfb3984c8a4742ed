//! Users with restricted ACL permissions.

use lock_test_support::{AclRule, read_documented_acl};

use crate::support::*;

fn assert_nothing_was_denied(server: &Server) {
    let denials: Vec<redis::Value> = server.query(&["ACL", "LOG"]);
    assert!(denials.is_empty(), "{denials:?}");
}

#[test]
fn documented_acl_permits_all_features() {
    let deployment = Deployment::replicated();
    let primary = &deployment.nodes()[0];
    primary.apply_acl(&read_documented_acl(AclRule::Locks));
    let url = primary.url().replace("://", "://locks:PASSWORD@");
    exercise_all_features(&format!("{url}/2"));
    let _guard = acquire_with_medium_lease(&connect(&url), "k");
    wait_for_renewal(primary, "lock:k");
    assert_nothing_was_denied(primary);
}

#[test]
fn documented_acl_suffices_on_cluster() {
    let deployment = Deployment::cluster();
    for node in deployment.nodes() {
        node.apply_acl(&read_documented_acl(AclRule::Locks));
        node.apply_acl(&read_documented_acl(AclRule::Cluster));
        if node.try_query::<redis::Value>(&["PUBSUB", "SHARDCHANNELS"]).is_ok() {
            node.apply_acl(&read_documented_acl(AclRule::ShardedChannels));
        }
    }
    let url = deployment.urls()[0].replace("://", "://locks:PASSWORD@");
    exercise_all_features(&url);
    let _guard = acquire_with_medium_lease(&connect(&url), "k");
    let migration = deployment.start_migration("lock:k");
    migration.move_key(b"lock:k");
    wait_for_renewal(migration.target, "lock:k");
    deployment.nodes().iter().for_each(assert_nothing_was_denied);
}

#[test]
fn documented_acl_suffices_on_sentinels() {
    let deployment = Deployment::sentinel();
    if !deployment.nodes()[0].has_version(6, 2) {
        let error = deployment.sentinels()[0].try_query::<()>(&["ACL", "USERS"]).unwrap_err();
        return assert_contains(error.to_string(), "unknown command");
    }
    for sentinel in deployment.sentinels() {
        sentinel.apply_acl(&read_documented_acl(AclRule::Sentinels));
    }
    let url =
        format!("{}?sentinel_username=locks&sentinel_password=PASSWORD", deployment.urls()[0]);
    let locks = connect(&url);
    deployment.nodes()[1].kill();
    acquire_after_recovery(&locks, "k").release_blocking().unwrap();
    for sentinel in deployment.sentinels() {
        assert!(sentinel.query::<String>(&["CLIENT", "LIST"]).contains("user=locks"));
        assert_nothing_was_denied(sentinel);
    }
}

#[test]
fn waiters_poll_without_channel_or_dangerous_permissions() {
    let server = Server::start();
    // Redis 6.0 can deny only the commands, not the channels.
    let denial = if server.has_version(6, 2) { "resetchannels" } else { "-@pubsub" };
    let url = set_acl_user(&server, &format!("~app:* +@all -@dangerous {denial}"));
    exercise_all_features(&format!("{url}?prefix=app:&allow_eviction=true"));
    assert_eq!(server.query::<Vec<String>>(&["KEYS", "*"]), ["app:"]);
}

#[test]
fn prefix_outside_permitted_keys_is_unavailable() {
    let server = Server::start();
    let url = set_acl_user(&server, "~app:* &* +@all");
    let locks = Locks::builder(url).connect_lazy().unwrap();
    let message = assert_rejected(locks.try_lock("k"), Unavailable);
    assert_contains(&message, "permissions");
}

#[test]
fn standalone_server_requires_info_or_wait() {
    let server = Server::start();
    exercise_all_features(&set_acl_user(&server, "~* &* +@all -info"));
    exercise_all_features(&set_acl_user(&server, "+@all -wait"));

    let neither = set_acl_user(&server, "+@all -info -wait");
    let message = assert_connect_fails(Locks::builder(&neither), Unavailable);
    for substring in ["+wait", "+info", "replica_acks=0"] {
        assert_contains(&message, substring);
    }
    acquire(&connect(&format!("{neither}?replica_acks=0")), "k").release_blocking().unwrap();
}

#[test]
fn denied_time_command_is_named_in_error() {
    let server = Server::start();
    let url = set_acl_user(&server, "~* &* +@all -time");
    let locks = Locks::builder(url).connect_lazy().unwrap();
    let message = assert_rejected(locks.try_lock("k"), Unavailable);
    assert!(message.to_uppercase().contains("TIME"), "{message}");
    assert!(!has_lock(&server, "k"));
}

#[test]
fn replica_count_without_info_fits_short_response_timeout() {
    let server = Server::start();
    let url = format!("{}?response_timeout_ms=100", set_acl_user(&server, "~* &* +@all -info"));
    wait_until("the client connects", || Locks::builder(&url).connect_blocking().is_ok());
}

#[test]
fn authentication_and_select_failures_are_not_retried() {
    let (passwordless, protected) = (Server::start(), Server::start());
    let without_select = format!("{}/2", set_acl_user(&passwordless, "~* &* +@all -select"));
    let unexpected_password = passwordless.url().replace("://", "://:secret@");
    protected.query::<()>(&["CONFIG", "SET", "requirepass", "secret"]);
    for url in [without_select, unexpected_password, format!("{}/2", protected.url())] {
        let locks = Locks::builder(&url).connect_lazy().unwrap();
        let message = assert_rejected_immediately(locks.lock("k"), Unavailable);
        assert!(!message.contains("secret"), "{message}");
    }
}

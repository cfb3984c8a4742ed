//! What a client verifies before its first grant, and `check_health`.

use lock_test_support::{Forward, start_command_proxy};
use redis::Value;

use crate::support::*;

#[test]
fn each_denied_command_is_named_before_any_grant() {
    let server = Server::start();
    for command in ["eval", "evalsha", "time", "get", "mget", "set", "del", "pttl", "pexpire"] {
        let url = set_acl_user(&server, &format!("~* &* +@all -{command}"));
        let lazy = Locks::builder(&url).connect_lazy().unwrap();
        for message in [
            assert_connect_fails(Locks::builder(&url), Unavailable),
            assert_rejected_immediately(lazy.lock("k"), Unavailable),
        ] {
            // The list of all required permissions follows the cause.
            assert_contains(message.to_lowercase().split("(locks need").next().unwrap(), command);
        }
        assert!(!has_lock(&server, "k"));
    }
}

#[test]
fn server_that_stops_permitting_releases_stops_granting() {
    let server = Server::start();
    let locks = connect(&set_acl_user(&server, "~* &* +@all"));
    let guard = acquire(&locks, "held");
    set_acl_user(&server, "-del");
    guard.release_blocking().unwrap();
    assert_contains(assert_rejected(locks.try_lock("k"), Unavailable), "DEL");
}

#[test]
fn self_test_leaves_only_the_fencing_counter() {
    let server = Server::start();
    block_on(connect(&server.url()).check_health()).unwrap();
    assert_eq!(server.query::<Vec<String>>(&["KEYS", "*"]), ["lock:"]);
}

#[test]
fn proxy_that_routes_by_first_key_is_invalid() {
    let shards = [Server::start(), Server::start()];
    let url = start_command_proxy(&[&shards[0], &shards[1]], |command, forward| {
        let key = if command[0].starts_with(b"EVAL") { command.get(3) } else { command.get(1) };
        forward(key.and_then(|key| key.last()).map_or(0, |byte| usize::from(byte % 2)), command)
    });
    assert_contains(assert_connect_fails(Locks::builder(url), Invalid), "first key");
}

#[test]
fn server_that_miscomputes_the_script_is_invalid() {
    let server = Server::start();
    let url = start_command_proxy(&[&server], |command, forward| {
        let mut command = command.to_vec();
        if command[0] == b"EVAL" {
            command[1] =
                String::from_utf8_lossy(&command[1]).replace("math.min", "math.missing").into();
        }
        forward(0, &command)
    });
    assert_contains(assert_connect_fails(Locks::builder(url), Invalid), "self-test");
}

#[test]
fn eviction_policy_that_info_omits_is_read_with_config_get_or_refused() {
    fn omit_memory_section(command: &[Vec<u8>], forward: &mut Forward) -> Value {
        match command {
            [name, section] if name == b"INFO" && section == b"memory" => {
                Value::BulkString(Vec::new())
            }
            _ => forward(0, command),
        }
    }
    let server = Server::start();
    connect(&start_command_proxy(&[&server], omit_memory_section));

    let without_config = Server::start_with(&["--rename-command", "CONFIG", ""]);
    let url = start_command_proxy(&[&without_config], omit_memory_section);
    assert_contains(assert_connect_fails(Locks::builder(&url), Invalid), "allow_eviction=true");
    acquire(&connect(&format!("{url}?allow_eviction=true")), "k").release_blocking().unwrap();
}

#[test]
fn health_check_fails_exactly_while_no_lock_could_be_granted() {
    let server = Server::start();
    let locks = connect(&server.url());
    let unused_port = lock_test_support::reserve_unused_port().to_string();
    server.query::<()>(&["CONFIG", "SET", "maxmemory", "100mb"]);
    for (break_command, repair_command, cause) in [
        (
            &["CONFIG", "SET", "maxmemory", "1"][..],
            &["CONFIG", "SET", "maxmemory", "100mb"][..],
            "memory",
        ),
        (
            &["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"],
            &["CONFIG", "SET", "maxmemory-policy", "noeviction"],
            "evict",
        ),
        (&["REPLICAOF", "127.0.0.1", &unused_port], &["REPLICAOF", "NO", "ONE"], "read-only"),
    ] {
        wait_until("the client is healthy", || block_on(locks.check_health()).is_ok());
        server.query::<()>(break_command);
        // The client may use a probe that is up to 100 ms old.
        std::thread::sleep(OBSERVATION_PERIOD);
        assert_contains(assert_fails(block_on(locks.check_health()), Unavailable), cause);
        server.query::<()>(repair_command);
    }
    let without_replica = connect(&format!("{}?replica_acks=1", server.url()));
    assert_contains(
        assert_fails(block_on(without_replica.check_health()), Unavailable),
        "replicas",
    );
    block_on(locks.shutdown());
    assert_contains(assert_fails(block_on(locks.check_health()), Unavailable), "shut down");
}

#[test]
fn health_check_covers_every_shard_and_a_majority_of_a_quorum() {
    for (deployment, tolerated_count) in [(Deployment::cluster(), 0), (Deployment::quorum(), 1)] {
        let locks = connect_to_deployment(&deployment);
        for node in deployment.nodes().iter().rev().take(tolerated_count + 1) {
            block_on(locks.check_health()).unwrap();
            node.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
        }
        assert_fails(block_on(locks.check_health()), Unavailable);
    }
}

#[test]
fn server_at_maxclients_is_named() {
    let server = Server::start();
    let mut connection = server.connect().unwrap();
    redis::cmd("CONFIG").arg(&["SET", "maxclients", "1"]).exec(&mut connection).unwrap();
    let message = assert_connect_fails(Locks::builder(server.url()), Unavailable);
    assert!(
        message.contains("maxclients") || message.contains("max number of clients"),
        "{message}"
    );
}

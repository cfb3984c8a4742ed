//! A client without locks or waiters sends almost nothing, and still works afterwards.

use std::thread::sleep;

use crate::support::*;

/// The documented time after which a client is idle.
const IDLE_TIMEOUT: Duration = secs(10);

/// Returns the `CLIENT LIST` line of each connection that is not part of the deployment itself.
fn list_library_connections(server: &Server) -> Vec<String> {
    let clients: String = server.query(&["CLIENT", "LIST"]);
    let is_library = |line: &&str| {
        // Only the harness connects through the Unix socket.
        ["name=sentinel-", "flags=S", "flags=M", "flags=U"].iter().all(|text| !line.contains(text))
    };
    clients.lines().filter(is_library).map(String::from).collect()
}

fn parse_idle_seconds(connection: &str) -> u64 {
    let field = connection.split(' ').find_map(|field| field.strip_prefix("idle="));
    field.unwrap().parse().unwrap()
}

#[test]
fn idle_client_sends_nothing() {
    let deployments = [Deployment::replicated(), Deployment::sentinel(), Deployment::cluster()];
    let clients = deployments.each_ref().map(connect_to_deployment);
    clients.iter().for_each(|locks| acquire(locks, "k").release_blocking().unwrap());
    sleep(IDLE_TIMEOUT + secs(5));
    for deployment in &deployments {
        let connections: Vec<_> = deployment
            .nodes()
            .iter()
            .chain(deployment.sentinels())
            .flat_map(list_library_connections)
            .collect();
        assert!(!connections.is_empty());
        for connection in connections {
            assert!(parse_idle_seconds(&connection) >= 4, "{connection}");
        }
    }
    clients.iter().for_each(|locks| acquire(locks, "k").release_blocking().unwrap());
}

#[test]
fn first_attempt_after_an_idle_failover_reaches_the_new_primary() {
    let deployment = Deployment::sentinel();
    let [old_primary, new_primary] = deployment.nodes() else { unreachable!() };
    let locks = connect_to_deployment(&deployment);
    sleep(IDLE_TIMEOUT);
    deployment.start_sentinel_failover();
    wait_until("the new primary is announced", || {
        deployment.find_announced_primary(old_primary).is_some()
    });
    old_primary.kill();
    let _guard = acquire(&locks, "k");
    assert!(has_lock(new_primary, "k"));
}

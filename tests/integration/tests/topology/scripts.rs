//! `SCRIPT FLUSH` can empty the script cache at any time.

use crate::support::*;

fn assert_operations_survive_flush(deployment: &Deployment, owner: &Server) {
    let locks = connect_to_deployment(deployment);
    acquire(&locks, "k").release_blocking().unwrap();
    let flush = || owner.query::<()>(&["SCRIPT", "FLUSH"]);

    flush();
    let guard = acquire_with_medium_lease(&locks, "k");
    flush();
    wait_for_renewal(owner, "lock:k");
    flush();
    guard.release_blocking().unwrap();
    assert!(!has_lock(owner, "k"));
}

#[test]
fn acquire_renewal_and_release_survive_script_flush() {
    let deployment = Deployment::single();
    assert_operations_survive_flush(&deployment, &deployment.nodes()[0]);
}

#[test]
fn script_flush_is_tolerated_with_another_cluster_node_down() {
    let deployment = Deployment::cluster();
    let owner = deployment.find_slot_owner("lock:k");
    let other = deployment.nodes().iter().find(|node| node.port() != owner.port());
    other.unwrap().kill();
    assert_operations_survive_flush(&deployment, owner);
}

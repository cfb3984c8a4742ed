//! Mutual exclusion with rslock, as a representative of `SET key token NX PX` locks.

use fixtures::*;
use rslock::LockManager;

const TTL: Duration = Duration::from_mins(1);

fn create_clients(deployment: &Deployment) -> (Locks, LockManager) {
    let mut rslock_client = LockManager::new(deployment.urls());
    rslock_client.set_retry(1, Duration::from_millis(10));
    (create_builder(deployment).prefix("").connect_lazy().unwrap(), rslock_client)
}

#[tokio::test]
async fn held_lock_blocks_rslock_until_released() {
    for deployment in [Deployment::single(), Deployment::quorum()] {
        let (client, rslock_client) = create_clients(&deployment);
        let guard = client.try_lock("k").await.unwrap();
        assert!(rslock_client.lock("k", TTL).await.is_err());
        guard.release().await.unwrap();
        wait_until_async("rslock gets the lock", async || {
            rslock_client.lock("k", TTL).await.is_ok()
        })
        .await;
    }
}

#[tokio::test]
async fn rslock_blocks_client_and_cannot_be_force_released() {
    for deployment in [Deployment::single(), Deployment::quorum()] {
        let (client, rslock_client) = create_clients(&deployment);
        let held = rslock_client.lock("k", TTL).await.unwrap();
        assert_fails(client.try_lock("k").await, Busy);
        assert!(!client.force_release("k").await.unwrap());

        let waiter = tokio::spawn(client.lock("k").max_wait(TEST_TIMEOUT).into_future());
        sleep(Duration::from_millis(300)).await;
        assert!(!waiter.is_finished());
        for node in deployment.nodes() {
            assert_eq!(node.query::<Vec<u8>>(&["GET", "k"]), held.val);
        }
        rslock_client.unlock(&held).await;
        waiter.await.unwrap().unwrap().release().await.unwrap();
    }
}

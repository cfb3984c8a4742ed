//! A chroot for each test, on a server that they share.

use std::any::Any;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, PoisonError, RwLock};

use fixtures::*;

static SERVER: LazyLock<ZooKeeper> = LazyLock::new(ZooKeeper::start);

/// Tests that load the machine or disturb their servers hold it exclusively.
static TEST_LOCK: RwLock<()> = RwLock::new(());

/// The amount by which a session's timeout exceeds its lease on the test servers.
pub(crate) const SESSION_MARGIN: Duration = secs(1);

pub(crate) struct Fixture {
    pub(crate) zookeeper: &'static ZooKeeper,
    pub(crate) chroot: String,
    _test_guard: Box<dyn Any>,
}

impl Fixture {
    pub(crate) fn new() -> Fixture {
        Fixture::with_guard(
            Box::new(TEST_LOCK.read().unwrap_or_else(PoisonError::into_inner)),
            &SERVER,
        )
    }

    /// No other test with a fixture runs at the same time.
    pub(crate) fn new_exclusive() -> Fixture {
        Fixture::with_guard(exclude_other_tests(), &SERVER)
    }

    pub(crate) fn with_guard(_test_guard: Box<dyn Any>, zookeeper: &'static ZooKeeper) -> Fixture {
        static NEXT_TEST_ID: AtomicU32 = AtomicU32::new(0);
        let chroot = format!("/tests/{}", NEXT_TEST_ID.fetch_add(1, Relaxed));
        Fixture { zookeeper, chroot, _test_guard }
    }

    /// With an empty prefix, so the lock `k` is at `<chroot>/k`.
    pub(crate) fn build_url(&self) -> String {
        format!("{}{}?prefix=", self.zookeeper.url(), self.chroot)
    }

    pub(crate) async fn connect(&self) -> Locks {
        connect(&self.build_url()).await
    }

    pub(crate) async fn connect_to_port(&self, port: u16) -> Locks {
        connect(&format!("zookeeper://127.0.0.1:{port}{}?prefix=", self.chroot)).await
    }

    pub(crate) fn start_proxy(&self) -> Proxy {
        Proxy::start(self.zookeeper.servers()[0].port())
    }

    /// Starts a process that acquires `k`.
    pub(crate) fn start_worker(&self, options: &[&str]) -> Worker {
        let url = self.build_url() + "&response_timeout_ms=10000";
        Worker::start(&[&["hold"], options].concat(), &[("LOCK_URL", &url)])
    }

    /// The names of the nodes in the queue of `key`.
    pub(crate) fn list_entries(&self, key: &str) -> Vec<String> {
        self.zookeeper.list_children(&format!("{}/{key}", self.chroot))
    }

    pub(crate) async fn wait_for_entries(&self, key: &str, expected_count: usize) {
        let description = format!("{key} has {expected_count} nodes");
        wait_until_async(&description, async || self.list_entries(key).len() == expected_count)
            .await;
    }

    /// Waits until a client has found `key` held, and has marked its node as a waiter.
    pub(crate) async fn wait_until_queued(&self, key: &str) {
        let read_entry = |name| self.zookeeper.read_node(&format!("{}/{key}/{name}", self.chroot));
        wait_until_async("a waiter is queued", async || {
            self.list_entries(key).into_iter().filter_map(read_entry).any(|it| it.contains("\nW "))
        })
        .await;
    }

    /// The one node that records the last scan may remain.
    pub(crate) async fn wait_until_empty(&self) {
        let start = Instant::now();
        while self.zookeeper.list_children(&self.chroot).iter().any(|name| name != "~scan-") {
            let list_nodes = || self.zookeeper.list_descendants(&self.chroot);
            assert!(start.elapsed() < TEST_TIMEOUT, "these nodes remain: {:?}", list_nodes());
            sleep(ms(50)).await;
        }
    }
}

pub(crate) async fn connect(url: &str) -> Locks {
    Locks::builder(url).response_timeout(TEST_TIMEOUT / 2).connect().await.unwrap()
}

pub(crate) fn exclude_other_tests() -> Box<dyn Any> {
    Box::new(TEST_LOCK.write().unwrap_or_else(PoisonError::into_inner))
}

//! A dedicated server, with one client connected through a proxy and one connected directly.

use futures_util::future::BoxFuture;
use lock_test_support::FaultHandle;

use crate::*;

/// The Redis key of the lock `k`, on which the methods of [`ProxyFixture`] operate.
const KEY: &str = "lock:k";

/// Turns `async fn name(fixture: ProxyFixture)` into a test.
#[macro_export]
macro_rules! with_proxy {
    ($(#[$meta:meta])* async fn $name:ident $($rest:tt)*) => {
        $(#[$meta])*
        #[test]
        fn $name() {
            async fn test $($rest)*
            $crate::block_on(async { test($crate::ProxyFixture::start().await).await });
        }
    };
}

pub struct ProxyFixture {
    /// Connected through the proxy.
    pub client: Locks,
    /// Connected directly to the server.
    pub other_client: Locks,
    pub proxy: Proxy,
    pub server: Server,
}

impl ProxyFixture {
    pub async fn start() -> Self {
        let server = Server::start();
        let proxy = Proxy::start(server.port());
        let client = Locks::connect(proxy.url()).await.unwrap();
        let other_client = Locks::connect(server.url()).await.unwrap();
        // Warm-up, so that faults affect steady-state traffic instead of connection setup.
        for locks in [&client, &other_client] {
            locks.lock("warm-up").run(async {}).await.unwrap();
        }
        wait_until("both clients are subscribed", || {
            server.query::<Vec<String>>(&["PUBSUB", "CHANNELS"]).len() == 2
        });
        Self { client, other_client, proxy, server }
    }

    #[track_caller]
    pub fn execute(&self, command: &[&str]) {
        self.server.query(command)
    }

    pub fn count_script_calls(&self) -> u64 {
        self.server.count_calls("eval") + self.server.count_calls("evalsha")
    }

    /// Polls `call` until the server has run its first script. The reply is stalled until
    /// `proxy.resume()`. No other client may run scripts meanwhile.
    pub async fn start_with_stalled_reply<F>(&self, call: F) -> BoxFuture<'static, F::Output>
    where
        F: IntoFuture<IntoFuture: Send + 'static>,
    {
        let before = self.count_script_calls();
        self.proxy.stall_replies();
        let mut call = call.into_future().boxed();
        wait_until_async("the script has run", async || {
            assert!((&mut call).now_or_never().is_none());
            self.count_script_calls() > before
        })
        .await;
        call
    }

    pub fn has_lock(&self) -> bool {
        self.server.has_key(KEY)
    }

    pub async fn wait_until_stored(&self) {
        wait_until_async("k is stored", async || self.has_lock()).await;
    }

    pub async fn wait_until_removed(&self) {
        wait_until_async("k is removed", async || !self.has_lock()).await;
    }

    pub fn delete_lock(&self) {
        assert!(self.server.query::<bool>(&["DEL", KEY]));
    }

    /// Counts the occurrences of the key in subsequent requests from `client`.
    pub fn count_requests(&self) -> FaultHandle {
        self.proxy.count_requests(KEY)
    }

    pub fn intercept_next_request(&self) -> FaultHandle {
        self.proxy.intercept_request(KEY)
    }

    pub fn drop_next_reply(&self) -> FaultHandle {
        self.proxy.drop_replies_after(KEY)
    }

    /// Starts a process that acquires and holds `k`. See `src/bin/worker.rs` for `options`.
    pub fn spawn_worker(&self, options: &[&str]) -> Worker {
        let environment = [("REDIS_LOCK_URL", &*self.server.url())];
        Worker::start(&[&["hold"], options].concat(), &environment)
    }
}

pub async fn wait_until_triggered(fault: &FaultHandle) {
    wait_until_async("the fault is triggered", async || fault.is_triggered()).await;
}

/// Delivers the intercepted data and waits for its effects.
pub async fn deliver_and_observe(fault: &FaultHandle) {
    assert!(fault.is_triggered());
    fault.deliver();
    sleep(OBSERVATION_PERIOD).await;
}

//! Reads and changes nodes without the library under test.

use std::sync::{LazyLock, Mutex, PoisonError, mpsc};

use tokio::runtime::{Builder, Runtime};
use zookeeper_client::{Acl, Acls, AuthId, Client, CreateMode, Error, Permission};

use super::ZooKeeper;
use crate::{TEST_TIMEOUT, wait_until};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).build().expect("cannot create a runtime")
});

/// Connects on first use, and again after a failure.
#[derive(Default)]
pub(super) struct NodeClient(Mutex<Option<Client>>);

impl ZooKeeper {
    /// Returns the sorted names of the children, which are none if the node does not exist.
    pub fn list_children(&self, path: &str) -> Vec<String> {
        let list = |client: Client, path: String| async move { client.list_children(&path).await };
        let mut children = self.call(path, list).unwrap_or_default();
        children.sort();
        children
    }

    /// Returns the paths of all nodes below `path`.
    pub fn list_descendants(&self, path: &str) -> Vec<String> {
        let children = self.list_children(path).into_iter();
        children
            .map(|child| format!("{}/{child}", path.trim_end_matches('/')))
            .flat_map(|child| self.list_descendants(&child).into_iter().chain([child]))
            .collect()
    }

    /// Returns `None` if the node does not exist.
    pub fn read_node(&self, path: &str) -> Option<String> {
        let read = |client: Client, path: String| async move { client.get_data(&path).await };
        self.call(path, read).map(|(data, _)| String::from_utf8_lossy(&data).into())
    }

    /// Creates a persistent node, whose parent must exist.
    pub fn create_node(&self, path: &str, data: &str) {
        let create = |client: Client, path: String| {
            let (data, options) =
                (data.to_owned(), CreateMode::Persistent.with_acls(Acls::anyone_all()));
            async move { client.create(&path, data.as_bytes(), &options).await }
        };
        self.call(path, create).unwrap_or_else(|| panic!("the parent of {path} does not exist"));
    }

    /// Deletes the nodes in one transaction. Returns `false`, and deletes none, if one is missing.
    pub fn delete_nodes(&self, paths: &[String]) -> bool {
        let delete = |client: Client, _| {
            let paths = paths.to_vec();
            async move {
                let mut writer = client.new_multi_writer();
                paths.iter().try_for_each(|path| writer.add_delete(path, None))?;
                Ok(writer.commit().await?)
            }
        };
        self.call(&paths.join(", "), delete).is_some()
    }

    /// Sets an ACL that permits everything, or only reading and changing the ACL.
    pub fn set_writable(&self, path: &str, is_writable: bool) {
        let permission =
            if is_writable { Permission::ALL } else { Permission::READ | Permission::ADMIN };
        let set_acl = |client: Client, path: String| async move {
            client.set_acl(&path, &[Acl::new(permission, AuthId::anyone())], None).await
        };
        self.call(path, set_acl).unwrap_or_else(|| panic!("{path} does not exist"));
    }

    /// Retries until a server responds. Returns `None` for a missing node.
    fn call<T: Send + 'static, F>(
        &self,
        path: &str,
        call: impl Fn(Client, String) -> F,
    ) -> Option<T>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let lock_client = || self.node_client.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut output = None;
        wait_until("ZooKeeper responds", || {
            let client = lock_client().clone().map_or_else(|| self.connect(), Ok);
            let result = client.and_then(|client| {
                *lock_client() = Some(client.clone());
                let request = call(client.clone(), path.into());
                block_on(async move {
                    client.sync("/").await?;
                    request.await
                })
            });
            match result {
                Ok(value) => output = Some(value),
                Err(Error::NoNode) => {}
                Err(error @ (Error::NoAuth | Error::NodeExists | Error::BadArguments(_))) => {
                    panic!("the request for {path} failed: {error}")
                }
                Err(_) => {
                    *lock_client() = None;
                    return false;
                }
            }
            true
        });
        output
    }

    fn connect(&self) -> Result<Client, Error> {
        let hosts = self.connection_string();
        let connector = Client::connector().with_session_timeout(TEST_TIMEOUT).with_fail_eagerly();
        block_on(async move { connector.connect(&hosts).await })
    }
}

/// Also works inside another runtime.
fn block_on<T: Send + 'static>(
    future: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = mpsc::channel();
    RUNTIME.spawn(async move { drop(sender.send(future.await)) });
    receiver.recv_timeout(TEST_TIMEOUT / 2).unwrap_or(Err(Error::Timeout))
}

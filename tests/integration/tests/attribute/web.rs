//! Locked handlers, over real HTTP.

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use lock_core::{Locks, redis_lock};
use lock_test_support::{Server, wait_until_async};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{LockResult, get_held_key, has_lock, start_redis};

/// A handler body that stays pending until cancelled, and records its start and its drop.
struct PendingBody {
    started: AtomicBool,
    dropped: AtomicBool,
}

impl PendingBody {
    const fn new() -> Self {
        Self { started: AtomicBool::new(false), dropped: AtomicBool::new(false) }
    }

    async fn run(&self) -> LockResult<String> {
        struct Local<'a>(&'a AtomicBool);
        impl Drop for Local<'_> {
            fn drop(&mut self) {
                std::thread::sleep(std::time::Duration::from_millis(20));
                self.0.store(true, SeqCst);
            }
        }
        let _local = Local(&self.dropped);
        self.started.store(true, SeqCst);
        std::future::pending().await
    }
}

mod with_axum {
    use axum::extract::{Path, State};
    use axum::http::StatusCode;
    use axum::response::{IntoResponse, Response};
    use axum::routing::get;
    use axum::{Router, debug_handler};

    use super::*;

    pub(super) static PENDING_BODY: PendingBody = PendingBody::new();

    #[debug_handler]
    #[redis_lock(key = "{key}", client = locks)]
    async fn above(
        State(locks): State<Locks>,
        Path(key): Path<String>,
    ) -> LockResult<impl IntoResponse> {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = "{key}", client = state)]
    #[debug_handler]
    async fn below(
        state: State<Locks>,
        Path((key,)): Path<(String,)>,
    ) -> axum::response::Result<String> {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = key.0, client = state)]
    async fn failing_with<E>(state: State<Locks>, key: Path<String>) -> Result<String, E>
    where
        E: From<lock_core::LockError>,
    {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = "hang", client = state)]
    async fn hang(state: State<Locks>) -> LockResult<String> {
        PENDING_BODY.run().await
    }

    pub(super) fn serve(locks: Locks, listener: TcpListener) {
        let app = Router::new()
            .route("/above/{key}", get(above))
            .route("/below/{key}", get(below))
            .route("/response/{key}", get(failing_with::<Response>))
            .route("/status/{key}", get(failing_with::<StatusCode>))
            .route("/pair/{key}", get(failing_with::<(StatusCode, String)>))
            .route("/hang", get(hang))
            .with_state(locks);
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        tokio::spawn(axum::serve(listener, app).into_future());
    }
}

mod with_actix {
    use actix_web::web::{Data, Path};
    use actix_web::{App, HttpServer, Responder, get};

    use super::*;

    pub(super) static PENDING_BODY: PendingBody = PendingBody::new();

    #[get("/above/{key}")]
    #[redis_lock(key = "{key}", client = locks)]
    async fn above(locks: Data<Locks>, key: Path<String>) -> LockResult<impl Responder> {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = "{key}", client = locks)]
    #[get("/below/{key}")]
    async fn below(locks: Data<Locks>, key: Path<String>) -> actix_web::Result<String> {
        Ok(get_held_key().await)
    }

    #[get("/hang")]
    #[redis_lock(key = "hang", client = locks)]
    async fn hang(locks: Data<Locks>) -> LockResult<String> {
        PENDING_BODY.run().await
    }

    pub(super) fn serve(locks: Locks, listener: TcpListener) {
        let app = move || {
            let services = (above, below, hang);
            App::new().app_data(Data::new(locks.clone())).service(services)
        };
        let server = HttpServer::new(app)
            .workers(1)
            .disable_signals()
            // By default, actix-web runs a handler to completion after the client disconnects.
            .h1_allow_half_closed(false);
        tokio::spawn(server.listen(listener).unwrap().run());
    }
}

async fn start_service(serve: fn(Locks, TcpListener)) -> (Server, Locks, SocketAddr) {
    let (server, locks) = start_redis().await;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    serve(locks.clone(), listener);
    (server, locks, address)
}

async fn send_request(address: SocketAddr, path: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    stream
}

/// Returns the status, whether `Retry-After` is present, and the body.
async fn fetch_response(address: SocketAddr, route: &str, key: &str) -> (u16, bool, String) {
    let mut stream = send_request(address, &format!("/{route}/{key}")).await;
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    assert!(!head.contains(key), "{head}");
    let status = head.split(' ').nth(1).unwrap().parse().unwrap();
    (status, head.contains("\r\nretry-after: "), body.to_owned())
}

async fn assert_errors_are_responses(serve: fn(Locks, TcpListener), routes: &[&str]) {
    let (server, locks, address) = start_service(serve).await;
    let assert_response = async |key: &str, status, retry_after, text: &str| {
        for &route in routes {
            let has_headers = !matches!(route, "status" | "pair");
            let has_text = route != "status" || status == 200;
            let text = if has_text { text } else { "" };
            let expected = (status, retry_after && has_headers, text.to_owned());
            assert_eq!(fetch_response(address, route, key).await, expected, "{route}");
        }
    };
    assert_response("secret", 200, false, "secret").await;
    assert_response(&"x".repeat(5000), 400, false, "The request is not valid.").await;
    let _held = locks.try_lock("secret").await.unwrap();
    assert_response("secret", 409, true, "The resource is busy. Try again.").await;
    server.kill();
    assert_response("other", 503, true, "The service is unavailable. Try again.").await;
}

async fn assert_disconnect_releases_lock(serve: fn(Locks, TcpListener), body: &PendingBody) {
    let (server, _locks, address) = start_service(serve).await;
    let client = send_request(address, "/hang").await;
    wait_until_async("the handler starts", async || body.started.load(SeqCst)).await;
    assert!(has_lock(&server, "hang"));
    drop(client);
    wait_until_async("the lock is free", async || !has_lock(&server, "hang")).await;
    assert!(body.dropped.load(SeqCst));
}

#[tokio::test]
async fn axum_maps_lock_errors_without_leaking_key() {
    let routes = ["above", "below", "response", "status", "pair"];
    assert_errors_are_responses(with_axum::serve, &routes).await;
}

#[tokio::test]
async fn actix_maps_lock_errors_without_leaking_key() {
    assert_errors_are_responses(with_actix::serve, &["above", "below"]).await;
}

#[tokio::test]
async fn client_disconnect_releases_axum_handler_lock() {
    assert_disconnect_releases_lock(with_axum::serve, &with_axum::PENDING_BODY).await;
}

#[tokio::test]
async fn client_disconnect_releases_actix_handler_lock() {
    assert_disconnect_releases_lock(with_actix::serve, &with_actix::PENDING_BODY).await;
}

//! Which client a locked function uses. Global and environment clients are tested in child
//! processes.

use fixtures::*;

#[redis_lock(key = "k", min_hold_s = 600)]
async fn leave_marker() -> Result<(), LockError> {
    Ok(())
}

fn has_marker(locks: &Locks) -> bool {
    pollster::block_on(locks.inspect("k")).unwrap().is_some()
}

#[test]
fn client_sources_follow_precedence_order() {
    let server = Server::start();
    let sources = ["client", "scope", "global", "LOCK_URL", "REDIS_LOCK_URL", "REDIS_URL"];
    let urls = sources.map(|source| format!("{}?prefix={source}:", server.url()));
    for first_index in 0..sources.len() {
        let configured = (first_index..sources.len()).map(|index| (sources[index], &*urls[index]));
        let (environment, options): (Vec<_>, Vec<_>) =
            configured.partition(|(source, _)| source.ends_with("_URL"));
        let options = Vec::from_iter(options.iter().map(|(name, url)| format!("{name}={url}")));
        let args = ["select-client"].into_iter().chain(options.iter().map(String::as_str));
        Worker::start(&Vec::from_iter(args), &environment).expect_line("ok");

        let markers: Vec<String> = server.query(&["KEYS", "*:k"]);
        assert_eq!(markers, [format!("{}:k", sources[first_index])]);
        server.query::<()>(&["FLUSHALL"]);
    }
}

#[test]
fn missing_client_error_names_set_global_and_variable() {
    let error = Worker::start(&["select-client"], &[]).read_line();
    for substring in ["Invalid", "set_global", "REDIS_LOCK_URL"] {
        assert_contains(&error, substring);
    }
}

#[test]
fn blank_variable_is_ignored_and_url_is_trimmed() {
    let environment = [("REDIS_LOCK_URL", " "), ("REDIS_URL", " memory://\n")];
    Worker::start(&["select-client"], &environment).expect_line("ok");
}

#[test]
fn invalid_variable_is_reported_without_fallback() {
    let environment = [("REDIS_LOCK_URL", "nonsense"), ("REDIS_URL", "memory://")];
    let error = Worker::start(&["select-client"], &environment).read_line();
    for substring in ["Invalid", "REDIS_LOCK_URL"] {
        assert_contains(&error, substring);
    }
}

#[test]
fn second_global_client_is_invalid() {
    let args = ["select-client", "global=memory://", "second_global=memory://"];
    Worker::start(&args, &[]).expect_line("Invalid");
}

#[test]
fn global_client_outlives_creating_runtime() {
    let server = Server::start();
    Worker::start(&["switch-runtimes"], &[("REDIS_URL", &server.url())]).expect_line("ok");
}

#[test]
fn innermost_scope_or_body_selects_client() {
    let [outer, inner, body] = [(); 3].map(|()| Locks::in_memory());
    block_on(outer.scope(async {
        inner.scope(leave_marker()).await.unwrap();
        assert!(has_marker(&inner) && !has_marker(&outer));
        body.lock("other").run(leave_marker()).await.unwrap().unwrap();
        assert!(has_marker(&body) && !has_marker(&outer));
        leave_marker().await.unwrap();
        assert!(has_marker(&outer));
    }));
}

#[test]
fn interleaved_scopes_on_one_thread_are_isolated() {
    let clients = [(); 2].map(|()| Locks::in_memory());
    let leave_marker_after_yield = || tokio::task::yield_now().then(|()| leave_marker());
    block_on(async {
        for result in
            join_all(clients.iter().map(|locks| locks.scope(leave_marker_after_yield()))).await
        {
            result.unwrap();
        }
    });
    assert!(clients.iter().all(has_marker));
}

#[test]
fn scope_blocking_selects_client() {
    let locks = Locks::in_memory();
    locks.scope_blocking(|| pollster::block_on(leave_marker())).unwrap();
    assert!(has_marker(&locks));
}

/// No other test in this process uses the global client.
#[test]
fn replaced_global_client_serves_later_calls() {
    let [first, second] = [(); 2].map(|()| Locks::in_memory());
    assert!(first.replace_global().is_none());
    let previous = second.replace_global().unwrap();
    block_on(leave_marker()).unwrap();
    assert!(has_marker(&second) && !has_marker(&previous));
}

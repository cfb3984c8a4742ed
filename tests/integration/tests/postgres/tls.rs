//! libpq's `sslmode`, and client certificates.

use fixtures::*;
use lock_test_support::Certificates;

use super::support::*;

fn start_with_tls(certificates: &Certificates) -> PostgresServer {
    let files = ["ca.crt", "server.crt", "server.key"].map(|name| certificates.path(name));
    PostgresServer::start_with_files(&["ssl=on", "ssl_ca_file=ca.crt"], &files)
}

#[tokio::test]
async fn sslmode_selects_encryption_and_verification() {
    let (certificates, unrelated) = (Certificates::generate(), Certificates::generate());
    let server = start_with_tls(&certificates);
    let [ca, other_ca] = [&certificates, &unrelated].map(|it| it.path("ca.crt"));
    let (ca, other_ca) = (ca.display(), other_ca.display());
    let wrong_host = "host=wrong.test&hostaddr=127.0.0.1";
    // Whether the connection is encrypted, or the cause of its failure.
    let cases = [
        ("sslmode=disable".into(), Ok("f")),
        ("keepalives=1".into(), Ok("t")),
        ("sslmode=require".into(), Ok("t")),
        (format!("sslmode=require&sslrootcert={other_ca}"), Err("certificate")),
        (format!("sslmode=verify-ca&sslrootcert={ca}&{wrong_host}"), Ok("t")),
        (format!("sslmode=verify-ca&sslrootcert={other_ca}"), Err("certificate")),
        (format!("sslmode=verify-full&sslrootcert={ca}"), Ok("t")),
        (format!("sslmode=verify-full&sslrootcert={ca}&{wrong_host}"), Err("wrong.test")),
        (format!("ca_cert={ca}&{wrong_host}"), Err("wrong.test")),
        (format!("ca_cert={ca}&{wrong_host}&tls_server_name=redis.test"), Ok("t")),
        ("sslmode=verify-full".into(), Err("UnknownIssuer")),
        ("sslrootcert=system".into(), Err("UnknownIssuer")),
        ("sslmode=verify-full#insecure".into(), Ok("t")),
    ];
    for (index, (parameters, expected)) in cases.into_iter().enumerate() {
        let url = format!("{}?application_name=case{index}&{parameters}", server.url());
        match (try_connect(&url).await, expected) {
            (Ok(_locks), Ok(is_encrypted)) => {
                let sql = format!(
                    "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) \
                     WHERE application_name = 'case{index}'"
                );
                assert_eq!(server.query(&sql), [is_encrypted], "{parameters}");
            }
            (Err(error), Err(cause)) => assert_contains(error, cause),
            (result, _) => panic!("{parameters}: {result:?}"),
        }
    }
}

#[tokio::test]
async fn client_certificate_and_channel_binding_authenticate() {
    let certificates = Certificates::generate();
    let server = start_with_tls(&certificates);
    server.query(
        "CREATE ROLE certificate_users LOGIN SUPERUSER; \
         CREATE ROLE password_users LOGIN SUPERUSER PASSWORD 'secret'",
    );
    let url = build_url("certificate_users", server.port());
    assert_contains(assert_fails(try_connect(&url).await, Unavailable), "client certificate");
    let [certificate, key] = ["client.crt", "client.key"].map(|name| certificates.path(name));
    let url = format!("{url}?sslcert={}&sslkey={}", certificate.display(), key.display());
    let _guard = connect(&url).await.lock("k").await.unwrap();

    let url = build_url("password_users:secret", server.port());
    assert_busy(connect(&format!("{url}?channel_binding=require")).await.lock("k")).await;
}

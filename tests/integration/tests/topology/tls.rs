//! TLS under a private CA, with client certificates.

use std::fs;

use lock_core::Builder;
use lock_test_support::Certificates;

use crate::support::*;

fn read_pem(certificates: &Certificates, file: &str) -> Vec<u8> {
    fs::read(certificates.path(file)).unwrap()
}

fn create_tls_builder(url: &str, trusted: &Certificates, identity: &Certificates) -> Builder {
    (Locks::builder(url).ca_cert(read_pem(trusted, "ca.crt")))
        .client_cert(read_pem(identity, "client.crt"), read_pem(identity, "client.key"))
}

fn build_base_url(deployment: &Deployment) -> String {
    format!("rediss://127.0.0.1:{}", deployment.nodes()[0].port())
}

fn create_tls_options() -> DeploymentOptions {
    DeploymentOptions {
        replica_count: 1,
        tls: Some(Certificates::generate()),
        password: Some("data-secret"),
        ..DeploymentOptions::default()
    }
}

#[test]
fn certificates_load_from_url_or_builder() {
    let deployment = Deployment::tls();
    exercise_all_features(&deployment.urls()[0]);

    let certificates = deployment.certificates().unwrap();
    let locks = create_tls_builder(&build_base_url(&deployment), certificates, certificates)
        .connect_blocking()
        .unwrap();
    let _guard = acquire(&locks, "k");
    assert!(has_lock(&deployment.nodes()[0], "k"));
}

#[test]
fn unverifiable_server_certificate_is_unavailable() {
    let deployment = Deployment::tls();
    let (url, certificates) = (build_base_url(&deployment), deployment.certificates().unwrap());
    let other_ca = create_tls_builder(&url, &Certificates::generate(), certificates);
    let other_name =
        create_tls_builder(&url.replace("127.0.0.1", "localhost"), certificates, certificates);
    for builder in [other_ca, other_name, Locks::builder(&url)] {
        let message = assert_connect_fails(builder, Unavailable);
        assert_contains(&message, "certificate");
    }
}

#[test]
fn untrusted_client_certificate_is_unavailable() {
    let deployment = Deployment::tls();
    let (url, certificates) = (build_base_url(&deployment), deployment.certificates().unwrap());
    assert_connect_fails(
        create_tls_builder(&url, certificates, &Certificates::generate()),
        Unavailable,
    );
    assert_connect_fails(
        Locks::builder(&url).ca_cert(read_pem(certificates, "ca.crt")),
        Unavailable,
    );
}

#[test]
fn unusable_certificate_configuration_is_invalid() {
    let deployment = Deployment::tls();
    let (url, certificates) = (build_base_url(&deployment), deployment.certificates().unwrap());
    let missing = deployment.urls()[0].replace("ca.crt", "missing.crt");
    let message = assert_connect_fails(Locks::builder(missing), Invalid);
    assert_contains(&message, "ca_cert");
    assert_connect_fails(Locks::builder(&url).ca_cert("not PEM"), Invalid);

    let unencrypted =
        create_tls_builder(&url.replace("rediss", "redis"), certificates, certificates);
    let message = assert_connect_fails(unencrypted, Invalid);
    assert_contains(&message, "rediss");
}

#[test]
fn sentinel_failover_works_over_tls() {
    let deployment = Deployment::sentinel_with(create_tls_options());
    exercise_all_features(&deployment.urls()[0]);

    let [old_primary, new_primary] = deployment.nodes() else { unreachable!() };
    let locks = connect_to_deployment(&deployment);
    deployment.start_sentinel_failover();
    wait_until("the new primary is announced", || {
        deployment.find_announced_primary(old_primary).is_some()
    });
    let _guard = acquire_after_recovery(&locks, "k");
    assert!(has_lock(new_primary, "k"));
}

#[test]
fn cluster_works_over_tls() {
    let deployment = Deployment::cluster_with(create_tls_options());
    exercise_all_features(&deployment.urls()[0]);
}

#[test]
fn tls_server_name_is_verified_on_every_node() {
    let deployment = Deployment::cluster_with(DeploymentOptions {
        tls: Some(Certificates::generate()),
        ..DeploymentOptions::default()
    });
    let url = deployment.urls()[0].clone();
    exercise_all_features(&format!("{url}&tls_server_name=Redis.Test"));
    let message =
        assert_connect_fails(Locks::builder(&url).tls_server_name("other.test"), Unavailable);
    assert_contains(message, "certificate");
    assert_contains(
        assert_connect_fails(Locks::builder(&url).tls_server_name("a b"), Invalid),
        "tls_server_name",
    );
}

#[test]
fn certificate_that_does_not_name_the_node_needs_tls_server_name_or_insecure() {
    let deployment = Deployment::tls();
    let url = deployment.urls()[0].replace("127.0.0.1", "localhost");
    assert_connect_fails(Locks::builder(&url), Unavailable);
    let named = Locks::builder(&url).tls_server_name("redis.test").connect_blocking().unwrap();
    let _guard = acquire(&named, "k");

    let insecure = Locks::builder(format!("{url}#insecure"))
        .ca_cert(read_pem(&Certificates::generate(), "ca.crt"));
    assert_rejected(insecure.connect_blocking().unwrap().try_lock("k"), Busy);
    assert_contains(
        assert_connect_fails(Locks::builder("redis://localhost#insecure"), Invalid),
        "rediss",
    );
}

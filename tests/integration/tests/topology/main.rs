//! The guarantees under TLS, ACLs, eviction, replication, Sentinel, Cluster and quorum faults.

mod acl;
mod cluster;
mod credentials;
mod eviction;
mod idle;
mod interoperability;
mod quorum;
mod replica_maintenance;
mod replicas;
mod restart;
mod scripts;
mod self_test;
mod sentinel;
mod support;
mod tls;

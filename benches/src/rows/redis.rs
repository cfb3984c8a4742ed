//! The exclusive lock compared with other Redis locks.

use anyhow::Result;
use lock_test_support::Deployment;

use super::Row;
use super::peers::PeerGroup;
use crate::endpoint::Endpoint;
use crate::harness::{Harness, Load, WARM_UP};
use crate::implementation::Implementation::{self, *};
use crate::job::KeyScope;
use crate::measurement::Measurement;

pub(crate) const UNCONTENDED_TABLE: &str = "uncontended";
pub(crate) const CONTENDED_TABLE: &str = "contended";

const CALLS_PER_SECOND: u64 = 5000;

const UNCONTENDED: &[Implementation] = &[LockCore, Fenced, SetNx, Rslock, Redisson, Rueidis];
const WITH_BACKGROUND_RELEASE: &[Implementation] =
    &[LockCore, LockCoreBackground, Fenced, SetNx, Rslock, Redisson, Rueidis];
const CLUSTER: &[Implementation] = &[LockCore, Fenced, SetNx, Redisson, Rueidis];
const CONTENDED: &[Implementation] =
    &[LockCore, Unlocked, Fenced, SetNx, Rslock, RslockEager, Redisson, RedissonFair, Rueidis];
const HANDOFF: &[Implementation] = &[LockCore, SetNx, RslockEager, Redisson, RedissonFair, Rueidis];

pub(super) fn define_rows() -> Vec<Row> {
    let define_uncontended = |name, implementations, load| {
        define_row(name, UNCONTENDED_TABLE, "own keys", implementations, move |group, harness| {
            group.measure_uncontended(harness, load, KeyScope::Cycle)
        })
    };
    let define_contended = |name, load| {
        define_row(name, CONTENDED_TABLE, "one key", CONTENDED, move |group, harness| {
            group.measure_contended(harness, load, WARM_UP)
        })
    };
    vec![
        define_uncontended("redis/uncontended-1x256", UNCONTENDED, Load::new(1, 256)),
        define_uncontended("redis/uncontended-1x16", UNCONTENDED, Load::new(1, 16)),
        define_uncontended("redis/uncontended-1x01", WITH_BACKGROUND_RELEASE, Load::new(1, 1)),
        define_uncontended("redis/uncontended-16x1", WITH_BACKGROUND_RELEASE, Load::new(16, 1)),
        define_row(
            "redis/open-loop",
            UNCONTENDED_TABLE,
            "own keys",
            UNCONTENDED,
            |group, harness| group.measure_open_loop(harness, CALLS_PER_SECOND),
        ),
        Row::new("redis/cluster-1x256", measure_cluster),
        define_contended("redis/contended-4x16", Load::new(4, 16)),
        define_contended("redis/contended-8x1", Load::new(8, 1)),
        define_row("wide/handoff", CONTENDED_TABLE, "one key", HANDOFF, |group, harness| {
            group.measure_handoff(harness)
        }),
        define_contended("extra/contended-4x128", Load::new(4, 128)),
    ]
}

fn define_row(
    name: &str,
    table: &'static str,
    label: &'static str,
    implementations: &'static [Implementation],
    measure: impl Fn(&PeerGroup<'_>, &mut Harness) -> Result<Vec<Measurement>> + 'static,
) -> Row {
    Row::new(name, move |harness| {
        let endpoint = &harness.redis.clone();
        measure(&PeerGroup { table, label, endpoint, implementations }, harness)
    })
}

fn measure_cluster(harness: &mut Harness) -> Result<Vec<Measurement>> {
    let endpoint = &Endpoint::from_redis(Deployment::cluster(), harness.delay)?;
    let (table, label) = (UNCONTENDED_TABLE, "Cluster, own keys");
    let group = PeerGroup { table, label, endpoint, implementations: CLUSTER };
    group.measure_uncontended(harness, Load::new(1, 256), KeyScope::Cycle)
}

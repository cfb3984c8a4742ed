//! The benchmark definitions.

mod attribute;
mod backends;
mod growth;
mod held;
mod matrix;
mod modes;
mod peers;
mod postgres_size;
mod redis;
mod scaling;
mod scheduled;

use anyhow::{Result, ensure};

use crate::harness::Harness;
use crate::measurement::Measurement;

pub(crate) use self::backends::{POSTGRES_TABLE, ZOOKEEPER_TABLE};
pub(crate) use self::redis::{CONTENDED_TABLE, UNCONTENDED_TABLE};
pub(crate) use self::scaling::{SIZE_COLUMNS, build_lockctl};

/// Rows in this group run only if a filter names the group.
const EXTRA_GROUP: &str = "extra/";

type MeasureFn = dyn Fn(&mut Harness) -> Result<Vec<Measurement>>;

/// One named benchmark. It produces one or more measurements.
pub(crate) struct Row {
    /// `<group>/<workload>`.
    pub(crate) name: String,
    measure: Box<MeasureFn>,
}

impl Row {
    fn new(
        name: impl ToString,
        measure: impl Fn(&mut Harness) -> Result<Vec<Measurement>> + 'static,
    ) -> Self {
        Self { name: name.to_string(), measure: Box::new(measure) }
    }

    pub(crate) fn measure(&self, harness: &mut Harness) -> Result<Vec<Measurement>> {
        let result = (self.measure)(harness);
        harness.drivers.disconnect_clients();
        let mut measurements = result?;
        // `--only` can exclude every column.
        measurements.retain(|measurement| !measurement.cells.is_empty());
        for measurement in &mut measurements {
            if measurement.server.is_empty() {
                measurement.server = harness.redis.server_name.clone();
            }
            measurement.environments = vec![harness.environment.clone()];
        }
        Ok(measurements)
    }

    fn matches_filter(&self, filter: &str) -> bool {
        self.name.contains(filter)
            && (!self.name.starts_with(EXTRA_GROUP) || filter.starts_with("extra"))
    }
}

pub(crate) fn define_rows() -> Vec<Row> {
    let definitions = [
        redis::define_rows,
        growth::define_rows,
        backends::define_rows,
        postgres_size::define_rows,
        matrix::define_rows,
        modes::define_rows,
        held::define_rows,
        scheduled::define_rows,
        scaling::define_rows,
        attribute::define_rows,
    ];
    let mut rows: Vec<Row> = definitions.iter().flat_map(|define_rows| define_rows()).collect();
    rows.sort_by_key(|row| row.name.starts_with(EXTRA_GROUP));
    rows
}

/// Returns the rows that match any of `filters`, or the default rows if `filters` is empty.
pub(crate) fn select_rows(filters: &[String]) -> Result<Vec<Row>> {
    let mut filters: Vec<_> = filters.iter().map(|filter| filter.trim().to_lowercase()).collect();
    if filters.is_empty() {
        filters.push(String::new());
    }
    let mut rows = define_rows();
    for filter in &filters {
        ensure!(
            rows.iter().any(|row| row.matches_filter(filter)),
            "no row matches {filter:?}: --list prints the names, and a filter for an extra row \
             must start with {EXTRA_GROUP}"
        );
    }
    rows.retain(|row| filters.iter().any(|filter| row.matches_filter(filter)));
    Ok(rows)
}

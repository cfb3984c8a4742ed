//! Overhead of the attribute: throughput, future size and compile time.

use std::fs;
use std::future::ready;
use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use lock_core::{LockError, redis_lock};

use super::Row;
use crate::harness::Harness;
use crate::implementation::Implementation::LockCore;
use crate::implementation::LockApi;
use crate::job::{KeyScope, Workload};
use crate::measurement::{Cell, Direction, Measurement};
use crate::process::{build_cargo_command, run_to_completion};
use crate::{get_output_directory, get_repository_root};

const TABLE: &str = "attribute";
const ATTRIBUTE: &str = "attribute";
const COLUMNS: [&str; 2] = [ATTRIBUTE, "baseline"];
const FUNCTION_COUNT: usize = 200;
/// Includes the first check, which also compiles the dependencies.
const CHECK_TIMEOUT: Duration = Duration::from_mins(10);

pub(super) fn define_rows() -> Vec<Row> {
    vec![
        Row::new("extra/attribute-run-redis", |harness| {
            compare_with_run(harness, "on Redis 1×256", &harness.redis.url.clone(), 256)
        }),
        Row::new("extra/attribute-run-memory", |harness| {
            compare_with_run(harness, "in memory 1×1", "memory://", 1)
        }),
        Row::new("extra/attribute-future-size", |_| {
            Ok(vec![measure_future_overhead::<16>(), measure_future_overhead::<16384>()])
        }),
        Row::new("extra/attribute-check-time", measure_check_time),
    ]
}

fn compare_with_run(
    harness: &mut Harness,
    description: &str,
    url: &str,
    task_count: u64,
) -> Result<Vec<Measurement>> {
    let duration_ms = harness.options.duration.as_millis() as u64;
    let [cells] = harness.run_interleaved(&COLUMNS, |harness, &column| {
        let api = if column == ATTRIBUTE { LockApi::Exclusive } else { LockApi::Run };
        let job = harness.create_job(
            LockCore.with_api(api),
            url,
            Workload::Cycles { key_scope: KeyScope::Cycle, task_count, duration_ms },
        );
        Ok([harness.measure_throughput(&job)?.into()])
    })?;
    let label = format!("vs. `run` {description}, cycles/s");
    Ok(vec![Measurement::new(TABLE, label, Direction::HigherIsBetter, cells)])
}

fn measure_future_overhead<const BYTES: usize>() -> Measurement {
    async fn plain<const BYTES: usize>(id: u64) -> Result<u64, LockError> {
        let buffer = [0_u8; BYTES];
        ready(()).await;
        Ok(id + u64::from(black_box(&buffer)[0]))
    }

    #[redis_lock(key = "order:{id}")]
    async fn locked<const BYTES: usize>(id: u64) -> Result<u64, LockError> {
        let buffer = [0_u8; BYTES];
        ready(()).await;
        Ok(id + u64::from(black_box(&buffer)[0]))
    }

    let added = size_of_val(&locked::<BYTES>(0)) as f64 - size_of_val(&plain::<BYTES>(0)) as f64;
    let label = format!("bytes added to a future that holds {BYTES} bytes");
    let cells = vec![Cell::new(ATTRIBUTE, [added.into()])];
    Measurement::new(TABLE, label, Direction::LowerIsBetter, cells)
}

fn measure_check_time(harness: &mut Harness) -> Result<Vec<Measurement>> {
    let directory = get_output_directory().join("check-time");
    fs::create_dir_all(directory.join("src"))?;
    fs::copy(get_repository_root().join("Cargo.lock"), directory.join("Cargo.lock"))?;
    let manifest = r#"
        package = { name = "annotated", edition = "2024" }
        dependencies = { lock-core.path = "../../../lock-core", tracing = "0.1" }
        workspace = {}
    "#;
    fs::write(directory.join("Cargo.toml"), manifest)?;
    time_cargo_check(&directory, "")?;

    let [cells] = harness.run_interleaved(&COLUMNS, |_, &column| {
        let attribute = match column {
            ATTRIBUTE => r#"#[lock_core::redis_lock(key = "order:{id}:{sku}", max_wait_ms = 500)]"#,
            _ => "#[tracing::instrument]",
        };
        Ok([time_cargo_check(&directory, attribute)?.as_secs_f64().into()])
    })?;
    let label = format!("`cargo check` of {FUNCTION_COUNT} functions, vs. `#[instrument]`, s");
    Ok(vec![Measurement::new(TABLE, label, Direction::LowerIsBetter, cells)])
}

fn time_cargo_check(directory: &Path, attribute: &str) -> Result<Duration> {
    let generate_function = |number| {
        format!(
            "{attribute}
            pub async fn order_{number}(id: u64, sku: &str) -> std::io::Result<u64> {{
                let count = std::future::ready(sku.len() as u64).await;
                Ok(id + count + {number})
            }}\n"
        )
    };
    let source: String = (0..FUNCTION_COUNT).map(generate_function).collect();
    fs::write(directory.join("src/lib.rs"), source)?;
    let mut cargo = build_cargo_command(directory, &["check", "--quiet"]);
    cargo.env("CARGO_INCREMENTAL", "0");
    let start = Instant::now();
    run_to_completion([cargo], CHECK_TIMEOUT)?;
    Ok(start.elapsed())
}

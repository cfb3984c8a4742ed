//! Workloads that compare the exclusive lock with its peers, on any backend.

use std::time::Duration;

use anyhow::Result;

use crate::endpoint::Endpoint;
use crate::harness::{Harness, Load, Totals};
use crate::implementation::Implementation::{self, Unlocked};
use crate::job::{Job, KeyScope, Workload};
use crate::measurement::Direction::{HigherIsBetter, LowerIsBetter};
use crate::measurement::{Cell, Direction, Measurement, compute_quantile};

const CPU_TABLE: &str = "cpu";
/// Long enough for the other process to start waiting.
const HANDOFF_HOLD_MS: u64 = 16;

pub(super) struct PeerGroup<'a> {
    pub(super) table: &'a str,
    /// The start of each label.
    pub(super) label: &'a str,
    pub(super) endpoint: &'a Endpoint,
    pub(super) implementations: &'a [Implementation],
}

impl PeerGroup<'_> {
    pub(super) fn measure_uncontended(
        &self,
        harness: &mut Harness,
        load: Load,
        key_scope: KeyScope,
    ) -> Result<Vec<Measurement>> {
        let (Load { client_count, task_count }, duration) = (load, harness.options.duration);
        let workload =
            Workload::Cycles { key_scope, task_count, duration_ms: duration.as_millis() as u64 };
        let columns = harness.filter_implementations(self.implementations);
        let [throughput, cpu] = harness.run_interleaved(&columns, |harness, &implementation| {
            let job = harness.create_job(implementation, &self.endpoint.url, workload);
            let job = Job { client_count, ..job };
            harness.warm_up(&job)?;
            let (replies, cpu_seconds) =
                self.endpoint.measure_cpu(|| harness.run_job(&job, duration))?;
            let totals = Totals::from_replies(&replies)?;
            Ok([
                totals.compute_rate().into(),
                divide_cpu(cpu_seconds, totals.count as usize).into(),
            ])
        })?;
        Ok(vec![
            self.build_measurement(&format!("{load}, cycles/s"), HigherIsBetter, throughput),
            self.build_cpu_measurement(&load.to_string(), cpu),
        ])
    }

    pub(super) fn measure_open_loop(
        &self,
        harness: &mut Harness,
        calls_per_second: u64,
    ) -> Result<Vec<Measurement>> {
        let duration = harness.options.duration;
        let workload =
            Workload::OpenLoop { calls_per_second, duration_ms: duration.as_millis() as u64 };
        let columns = harness.filter_implementations(self.implementations);
        let [p50, p99, cpu] = harness.run_interleaved(&columns, |harness, &implementation| {
            let job = harness.create_job(implementation, &self.endpoint.url, workload);
            harness.warm_up(&job)?;
            let (replies, cpu_seconds) =
                self.endpoint.measure_cpu(|| harness.run_job(&job, duration))?;
            let latencies_ms: Vec<f64> = replies[0].iter().map(|&us| us as f64 / 1e3).collect();
            let [p50, p99] = [0.5, 0.99].map(|q| compute_quantile(latencies_ms.clone(), q).into());
            Ok([p50, p99, divide_cpu(cpu_seconds, latencies_ms.len()).into()])
        })?;
        let load = format!("at {calls_per_second} calls/s");
        Ok(vec![
            self.build_measurement(&format!("{load}, p50, ms"), LowerIsBetter, p50),
            self.build_measurement(&format!("{load}, p99, ms"), LowerIsBetter, p99),
            self.build_cpu_measurement(&load, cpu),
        ])
    }

    pub(super) fn measure_contended(
        &self,
        harness: &mut Harness,
        load: Load,
        warm_up: Duration,
    ) -> Result<Vec<Measurement>> {
        let duration = harness.options.duration;
        let columns = harness.filter_implementations(self.implementations);
        let [throughput, mut max_wait, cpu] =
            harness.run_interleaved(&columns, |harness, &implementation| {
                let load = if implementation == Unlocked { Load::new(1, 1) } else { load };
                let (sections, cpu_seconds) = harness.run_contended(
                    implementation,
                    self.endpoint,
                    load,
                    warm_up + duration,
                    0,
                )?;
                let values = [
                    Some(sections.compute_throughput(warm_up, duration)),
                    sections.compute_max_wait(warm_up).map(|micros| micros / 1e3),
                    divide_cpu(cpu_seconds, sections.len()),
                ];
                Ok(values.map(|value| sections.to_sample(value)))
            })?;
        max_wait.retain(|cell| cell.column != Unlocked.to_string());
        Ok(vec![
            self.build_measurement(&format!("{load}, cycles/s"), HigherIsBetter, throughput),
            self.build_measurement(&format!("{load}, worst wait, ms"), LowerIsBetter, max_wait),
            self.build_cpu_measurement(&load.to_string(), cpu),
        ])
    }

    pub(super) fn measure_handoff(&self, harness: &mut Harness) -> Result<Vec<Measurement>> {
        let columns = harness.filter_implementations(self.implementations);
        let [cells] = harness.run_interleaved(&columns, |harness, &implementation| {
            let (load, duration) = (Load::new(2, 1), harness.options.duration);
            let (sections, _) = harness.run_contended(
                implementation,
                self.endpoint,
                load,
                duration,
                HANDOFF_HOLD_MS,
            )?;
            Ok([sections.to_sample(sections.compute_median_handoff().map(|micros| micros / 1e3))])
        })?;
        Ok(vec![self.build_measurement("2×1, handoff, ms", LowerIsBetter, cells)])
    }

    fn build_measurement(
        &self,
        suffix: &str,
        direction: Direction,
        cells: Vec<Cell>,
    ) -> Measurement {
        let label = format!("{} {suffix}", self.label);
        let server = self.endpoint.server_name.clone();
        Measurement { server, ..Measurement::new(self.table, label, direction, cells) }
    }

    fn build_cpu_measurement(&self, load: &str, mut cells: Vec<Cell>) -> Measurement {
        // Only Redis reports its CPU time.
        cells.retain(|cell| !cell.values.is_empty());
        let suffix = format!("{load}, server CPU, µs/cycle");
        let measurement = self.build_measurement(&suffix, LowerIsBetter, cells);
        Measurement { table: CPU_TABLE.to_owned(), ..measurement }
    }
}

/// Returns microseconds per cycle.
fn divide_cpu(cpu_seconds: Option<f64>, cycle_count: usize) -> Option<f64> {
    Some(cpu_seconds? * 1e6 / cycle_count as f64)
}

//! State shared by all rows, and the measurements that several of them use.

use std::rc::Rc;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail};
use lock_test_support::Deployment;

use crate::critical_sections::CriticalSections;
use crate::driver_pool::DriverPool;
use crate::endpoint::Endpoint;
use crate::implementation::{Implementation, Language, LockVariant};
use crate::job::{Job, KeyScope, Workload};
use crate::latency_proxy;
use crate::measurement::{Cell, Sample};
use crate::options::Options;
use crate::process::StallError;

/// The unmeasured start of a contended run, during which queues fill.
pub(crate) const WARM_UP: Duration = Duration::from_millis(100);

/// Clients times tasks for each client.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Load {
    pub(crate) client_count: u64,
    pub(crate) task_count: u64,
}

impl Load {
    pub(crate) const fn new(client_count: u64, task_count: u64) -> Self {
        Self { client_count, task_count }
    }
}

impl std::fmt::Display for Load {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}×{}", self.client_count, self.task_count)
    }
}

/// The totals of a `Cycles` or `Burst` job over all its processes.
pub(crate) struct Totals {
    pub(crate) count: u64,
    /// From the first start to the last end.
    pub(crate) elapsed: Duration,
}

impl Totals {
    pub(crate) fn from_replies(replies: &[Vec<u64>]) -> Result<Self> {
        let (mut total_count, mut first_start, mut last_end) = (0, u64::MAX, 0);
        for reply in replies {
            let [count, started_at, ended_at] = reply[..] else {
                bail!("expected a count and two timestamps, got {reply:?}");
            };
            total_count += count;
            (first_start, last_end) = (first_start.min(started_at), last_end.max(ended_at));
        }
        let elapsed = Duration::from_micros(last_end.saturating_sub(first_start));
        Ok(Self { count: total_count, elapsed })
    }

    pub(crate) fn compute_rate(&self) -> f64 {
        self.count as f64 / self.elapsed.as_secs_f64()
    }
}

pub(crate) struct Harness {
    pub(crate) options: Options,
    pub(crate) drivers: DriverPool,
    /// The default backend. It also stores the counter of every contended run.
    pub(crate) redis: Rc<Endpoint>,
    /// The delay of every latency proxy, or `None` on loopback.
    pub(crate) delay: Option<Duration>,
    pub(crate) environment: String,
    job_count: u64,
}

impl Harness {
    pub(crate) fn start(options: &Options) -> Result<Self> {
        let deployment = Deployment::single();
        let calibrate =
            || latency_proxy::calibrate_delay(deployment.nodes()[0].port(), options.rtt);
        let delay = (!options.rtt.is_zero()).then(calibrate).transpose()?;
        let redis = Rc::new(Endpoint::from_redis(deployment, delay)?);
        let environment = describe_environment(options, &redis)?;
        println!("{environment}");
        let drivers = DriverPool::new(options.workers);
        Ok(Self { options: options.clone(), drivers, redis, delay, environment, job_count: 0 })
    }

    /// Returns the `implementations` that `--only` selects.
    pub(crate) fn filter_implementations(
        &self,
        implementations: &[Implementation],
    ) -> Vec<Implementation> {
        let only = &self.options.only;
        let is_selected = |candidate: &Implementation| only.is_empty() || only.contains(candidate);
        implementations.iter().copied().filter(is_selected).collect()
    }

    /// Creates a job for one client, with a unique key prefix.
    pub(crate) fn create_job(
        &mut self,
        lock: impl Into<LockVariant>,
        url: &str,
        workload: Workload,
    ) -> Job {
        self.job_count += 1;
        Job {
            workload,
            lock: lock.into(),
            url: url.to_owned(),
            data_url: self.redis.url.clone(),
            key: format!("job{}:", self.job_count),
            client_count: 1,
        }
    }

    /// Runs each column once per round, rotating the order between rounds. `run` returns `N`
    /// samples.
    pub(crate) fn run_interleaved<C: ToString, const N: usize>(
        &mut self,
        columns: &[C],
        mut run: impl FnMut(&mut Self, &C) -> Result<[Sample; N]>,
    ) -> Result<[Vec<Cell>; N]> {
        let create_cells = || columns.iter().map(|column| Cell::new(column.to_string(), []));
        let mut measurements = [(); N].map(|()| create_cells().collect::<Vec<_>>());
        for round in 0..self.options.rounds.get() {
            for index in (0..columns.len()).map(|offset| (offset + round) % columns.len()) {
                let name = columns[index].to_string();
                let samples = match run(self, &columns[index]) {
                    Err(error) if error.is::<StallError>() => [Sample::STALL; N],
                    result => result.with_context(|| name.clone())?,
                };
                (measurements.iter_mut().zip(samples))
                    .for_each(|(cells, sample)| cells[index].push(sample));
            }
        }
        Ok(measurements)
    }

    /// Splits `job` into one job for each process. Unless they contend, each has its own keys.
    fn split_job(&self, job: &Job) -> Vec<Job> {
        let is_java = job.lock.implementation.get_language() == Language::Java;
        if job.client_count == 1 || (is_java && !self.options.jvm_per_client) {
            return vec![job.clone()];
        }
        let build_job = |index| match job.workload {
            Workload::Contended { .. } => Job { client_count: 1, ..job.clone() },
            _ => Job { client_count: 1, key: format!("{}{index}:", job.key), ..job.clone() },
        };
        (0..job.client_count).map(build_job).collect()
    }

    /// Runs `job`, which lasts about `duration`, with each client in its own process.
    pub(crate) fn run_job(&mut self, job: &Job, duration: Duration) -> Result<Vec<Vec<u64>>> {
        let jobs = self.split_job(job);
        self.drivers.run_jobs(&jobs, duration)
    }

    /// Warms up, then runs a `Cycles` job. Returns cycles per second.
    pub(crate) fn measure_throughput(&mut self, job: &Job) -> Result<f64> {
        self.warm_up(job)?;
        let replies = self.run_job(job, self.options.duration)?;
        Ok(Totals::from_replies(&replies)?.compute_rate())
    }

    /// Connects the clients of `job`, and fills their connection pools and caches.
    pub(crate) fn warm_up(&mut self, job: &Job) -> Result<()> {
        let jobs = self.split_job(job);
        self.drivers.warm_up_jvms(jobs)?;
        let workload = match job.workload {
            // A contended run has its own warm-up, so its clients only need to connect.
            Workload::Contended { task_count, .. } => {
                Workload::Cycles { key_scope: KeyScope::Task, task_count, duration_ms: 10 }
            }
            workload => workload.with_duration(WARM_UP / 2),
        };
        self.run_job(&job.with_workload(workload), WARM_UP).map(drop)
    }

    /// Runs a contended job for `duration`, and verifies its counter. Also returns
    /// the CPU seconds of a Redis endpoint.
    pub(crate) fn run_contended(
        &mut self,
        implementation: Implementation,
        endpoint: &Endpoint,
        Load { client_count, task_count }: Load,
        duration: Duration,
        hold_ms: u64,
    ) -> Result<(CriticalSections, Option<f64>)> {
        let workload =
            Workload::Contended { task_count, duration_ms: duration.as_millis() as u64, hold_ms };
        let job = Job { client_count, ..self.create_job(implementation, &endpoint.url, workload) };
        self.warm_up(&job)?;
        let (replies, cpu_seconds) = endpoint.measure_cpu(|| self.run_job(&job, duration))?;
        let counter =
            self.redis.get_redis_nodes()[0].try_query(&["GET", &job.format_counter_key()])?;
        Ok((CriticalSections::from_replies(&replies, counter)?, cpu_seconds))
    }
}

fn describe_environment(options: &Options, redis: &Endpoint) -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name"));
    let model = model.map_or(env::consts::ARCH, |name| name.trim_matches(['\t', ' ', ':']));
    let cores = thread::available_parallelism()?;
    Ok(format!(
        "{model}, {cores} cores, {} tokio workers. A `PING` to {} took {:.3} ms. \
         `--rounds {} --seconds {}{}`.{}",
        options.workers.unwrap_or(cores),
        redis.server_name,
        latency_proxy::measure_rtt(&redis.url)?.as_secs_f64() * 1e3,
        options.rounds,
        options.duration.as_secs_f64(),
        if options.jvm_per_client { " --jvm-per-client" } else { "" },
        if cfg!(debug_assertions) {
            " Debug build, so the figures are not representative."
        } else {
            ""
        },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_spans_the_first_start_to_the_last_end() {
        let replies = [vec![30, 1_000_000, 2_000_000], vec![50, 2_000_000, 3_000_000]];
        assert_eq!(Totals::from_replies(&replies).unwrap().compute_rate(), 40.0);
    }
}

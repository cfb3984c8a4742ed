//! Command-line arguments.

mod run;
mod values;

use std::slice;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Args as _, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use lock_core::{Builder, Locks};

use crate::error::{CliError, exit_code};
pub(crate) use run::{LossPolicy, RunArgs, SuperviseArgs};

const EXIT_CODES: &str = "\
Exit codes:
  1    status, release, reset: no such lock or run record, or the release was not confirmed
  64   invalid arguments or configuration
  69   the server is unavailable, or failed the health check
  71   operating system error
  75   run: the lock is busy, or the period or tick has already run
  76   run: the lock was lost; the command may have run partly or fully
  126  run: the command could not be executed
  127  run: the command was not found
Otherwise `run` returns the command's exit code.";

/// Run commands under a distributed lock, and inspect and release locks.
#[derive(Parser)]
#[command(name = "lockctl", version, after_help = EXIT_CODES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(crate) server: ServerArgs,
    #[command(subcommand)]
    pub(crate) command: CliCommand,
}

impl Args {
    /// Returns the command definition, in which `--url` may also follow the subcommand.
    pub(crate) fn build_definition() -> clap::Command {
        Self::command().mut_subcommands(ServerArgs::augment_args)
    }

    /// Merges the `--url` values from before and after the subcommand. A clap global option would
    /// keep only one group, silently dropping quorum members.
    pub(crate) fn parse_command_line() -> Result<Self, clap::Error> {
        let matches = Self::build_definition().try_get_matches()?;
        let mut args = Self::from_arg_matches(&matches)?;
        if let Some((_, subcommand_matches)) = matches.subcommand() {
            args.server.url.extend(ServerArgs::from_arg_matches(subcommand_matches)?.url);
        }
        if args.command.key_arguments().iter().any(|key| is_server_url(key)) {
            let message = "expected a key, found a URL; pass --url before each URL\n";
            return Err(clap::Error::raw(ErrorKind::InvalidValue, message));
        }
        Ok(args)
    }
}

/// A URL used as a key would expose its password and omit a quorum member.
fn is_server_url(text: &str) -> bool {
    let text = text.trim_start().to_ascii_lowercase();
    let Some((scheme, _)) = text.split_once("://") else { return false };
    let base = scheme.split('+').next().unwrap_or(scheme);
    ["redis", "rediss", "valkey", "valkeys", "unix", "postgres", "postgresql", "zookeeper"]
        .contains(&base)
}

#[derive(clap::Args)]
pub(crate) struct ServerArgs {
    /// The Redis, PostgreSQL or ZooKeeper URL; repeat it for a Redis quorum [default: $LOCK_URL, else $REDIS_LOCK_URL, else $REDIS_URL]
    #[arg(long, short, display_order = 100)]
    url: Vec<String>,
}

impl ServerArgs {
    pub(crate) async fn connect(&self) -> Result<Locks, CliError> {
        reject_in_memory_backend(self.builder()?.connect().await?)
    }

    /// Skips the self-test and the eviction check, which only an acquire needs.
    pub(crate) fn connect_lazy(&self) -> Result<Locks, CliError> {
        reject_in_memory_backend(self.builder()?.connect_lazy()?)
    }

    fn builder(&self) -> Result<Builder, CliError> {
        match self.url.as_slice() {
            [] => Builder::from_env().map_err(|_| {
                CliError::new(
                    exit_code::INVALID,
                    "no valid URL: pass --url, or set LOCK_URL, REDIS_LOCK_URL or REDIS_URL",
                )
            }),
            [url] => Ok(Locks::builder(url)),
            urls => Ok(Builder::quorum(urls)),
        }
    }
}

fn reject_in_memory_backend(locks: Locks) -> Result<Locks, CliError> {
    // Only the in-memory backend accepts this call.
    if locks.simulate_outage(false).is_ok() {
        let message = "memory:// locks are local to one process; pass the URL of a server";
        return Err(CliError::new(exit_code::INVALID, message));
    }
    Ok(locks)
}

#[derive(Subcommand)]
pub(crate) enum CliCommand {
    /// Run a command while holding a lock
    #[command(after_help = EXIT_CODES)]
    Run(RunArgs),
    /// List held locks
    List {
        /// List only keys with this prefix
        #[arg(default_value = "", hide_default_value = true)]
        prefix: String,
        /// Repeat the listing until interrupted
        #[arg(long, short)]
        watch: bool,
        /// Delay between listings
        #[arg(long, value_name = "DURATION", default_value = "1s", requires = "watch")]
        #[arg(value_parser = values::parse_interval)]
        interval: Duration,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Show the holders of a lock; exit with 1 if it is free
    Status {
        /// The lock key
        key: String,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Force-release a lock, revoking its holders
    #[command(override_usage = "lockctl release [OPTIONS] <KEY>
       lockctl release [OPTIONS] --all [PREFIX]")]
    Release(ReleaseArgs),
    /// List the last run of each job that uses --once-per or --tick
    Jobs {
        /// List only keys with this prefix
        #[arg(default_value = "", hide_default_value = true)]
        prefix: String,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Delete a job's run record, so that its period or tick can run again
    Reset {
        /// The job's lock key
        key: String,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Check that a lock could be granted now; exit with 69 if not
    Health {
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Print the SQL that creates the PostgreSQL schema, for a role that may not create it
    Schema {
        /// Also grant this role the privileges to use it; can be repeated
        #[arg(long, value_name = "ROLE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        grant: Vec<String>,
    },
    /// Print a shell completion script
    Completions {
        /// The shell to generate the script for
        #[arg(ignore_case = true)]
        shell: Shell,
    },
    /// The supervisor process that `run` spawns.
    #[command(hide = true)]
    Supervise(SuperviseArgs),
}

impl CliCommand {
    /// The arguments that are keys or key prefixes.
    fn key_arguments(&self) -> &[String] {
        match self {
            CliCommand::Run(run) => &run.keys,
            CliCommand::List { prefix: key, .. }
            | CliCommand::Jobs { prefix: key, .. }
            | CliCommand::Status { key, .. }
            | CliCommand::Reset { key, .. } => slice::from_ref(key),
            CliCommand::Release(release) => release.key.as_slice(),
            CliCommand::Health { .. }
            | CliCommand::Schema { .. }
            | CliCommand::Completions { .. }
            | CliCommand::Supervise(_) => &[],
        }
    }
}

#[derive(clap::Args, Clone, Copy)]
pub(crate) struct OutputFormat {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(clap::Args)]
pub(crate) struct ReleaseArgs {
    /// The lock key; with --all, a key prefix
    #[arg(required_unless_present = "all")]
    pub(crate) key: Option<String>,
    /// Release all matching locks, after confirmation
    #[arg(long)]
    pub(crate) all: bool,
    /// Skip the confirmation prompt
    #[arg(long, short)]
    pub(crate) yes: bool,
    #[command(flatten)]
    pub(crate) format: OutputFormat,
}

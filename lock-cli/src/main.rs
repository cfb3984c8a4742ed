//! `lockctl`: runs commands under a distributed lock, and inspects and releases locks.

mod admin;
mod args;
mod completions;
mod error;
mod escape;
mod output;
mod run;
mod watch;

use std::io::{self, Write};
use std::process::ExitCode;

use args::{Args, CliCommand};
use error::{CliError, exit_code};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = match Args::parse_command_line() {
        Ok(args) => args,
        Err(error) if error.use_stderr() => {
            let _ =
                io::stderr().write_all(escape::sanitize_usage_error(&error.to_string()).as_bytes());
            // clap's default exit code, 2, is ambiguous because many commands return it.
            return ExitCode::from(exit_code::INVALID);
        }
        Err(help) => {
            let _ = help.print();
            return ExitCode::SUCCESS;
        }
    };
    ExitCode::from(execute_command(args).await.unwrap_or_else(CliError::report))
}

async fn execute_command(Args { server, command }: Args) -> Result<u8, CliError> {
    match command {
        CliCommand::List { prefix, watch: true, interval, format } => {
            watch::watch_locks(&server.connect_lazy()?, &prefix, interval, format).await
        }
        CliCommand::List { prefix, format, .. } => {
            admin::list_locks(&server.connect_lazy()?, &prefix, format).await
        }
        CliCommand::Status { key, format } => {
            admin::show_status(&server.connect_lazy()?, &key, format).await
        }
        CliCommand::Release(release) => {
            admin::release_locks(&server.connect_lazy()?, release).await
        }
        CliCommand::Jobs { prefix, format } => {
            admin::list_jobs(&server.connect_lazy()?, &prefix, format).await
        }
        CliCommand::Reset { key, format } => {
            admin::reset_job(&server.connect_lazy()?, &key, format).await
        }
        CliCommand::Health { format } => admin::check_health(&server.connect_lazy()?, format).await,
        CliCommand::Schema { grant } => {
            let roles = Vec::from_iter(grant.iter().map(String::as_str));
            output::print_text(&lock_core::build_postgres_schema(&roles))?;
            Ok(0)
        }
        CliCommand::Completions { shell } => completions::print_completions(shell),
        CliCommand::Run(options) => run::run_command(&server, &options).await,
        CliCommand::Supervise(options) => run::supervise_job(&options).await,
    }
}

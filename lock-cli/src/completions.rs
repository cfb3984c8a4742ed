//! The `completions` subcommand.

use clap::Command;
use clap_complete::Shell;

use crate::args::Args;
use crate::error::CliError;
use crate::output;

pub(crate) fn print_completions(shell: Shell) -> Result<u8, CliError> {
    const NAME: &str = env!("CARGO_BIN_NAME");
    // The generators include hidden subcommands, so copy the definition without them.
    let definition = Args::build_definition();
    let mut visible = Command::new(NAME)
        .version(env!("CARGO_PKG_VERSION"))
        .args(definition.get_arguments())
        .subcommands(definition.get_subcommands().filter(|command| !command.is_hide_set()));
    // Buffered, because `generate` panics on a write error.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut visible, NAME, &mut script);
    output::print_text(&String::from_utf8_lossy(&script))?;
    Ok(0)
}

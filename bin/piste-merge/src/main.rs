//! The program `piste-merge`: the merge controller, or one command for it.

mod arguments;
mod dispatch;
mod spelling;

use std::process::ExitCode;

use clap::Parser;
use piste_home::{Home, ProcessKind};
use piste_merge_controller::{Commands, RunMode};
use piste_model::{Error, Result};
use piste_ops::output::Output;

use crate::arguments::Arguments;

fn main() -> ExitCode {
    let arguments: Arguments = match spelling::respell_command(std::env::args_os().collect()) {
        Some(words) => Arguments::parse_from(words),
        None => piste_ops::parse_arguments(),
    };
    let runs_controller = arguments.command.is_none() && !arguments.dry_run && !arguments.json;
    if runs_controller {
        return arguments.worker.run(ProcessKind::Merge, piste_merge_controller::run);
    }
    piste_ops::start_command();
    let mut output = Output::new(arguments.json);
    let outcome = run_command(arguments, &mut output);
    output.conclude("piste-merge", outcome)
}

fn run_command(arguments: Arguments, output: &mut Output) -> Result<()> {
    let Arguments { worker, dry_run, command, .. } = arguments;
    let Some(command) = command else {
        return Err(Error::usage("--dry-run and --json need a command"));
    };
    if worker.once || worker.log_file {
        return Err(Error::usage(
            "--once and --log-file are for the controller, which runs without a command",
        ));
    }
    let mode = if dry_run { RunMode::DryRun } else { RunMode::Live };
    let commands = Commands::new(Home::locate(worker.home)?, worker.id, mode);
    let result = dispatch::run(&commands, command)?;
    output.result(&result.json, &result.text)
}

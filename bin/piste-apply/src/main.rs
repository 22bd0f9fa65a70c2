//! The `piste-apply` program: runs the apply loop on the target that its settings name.

use std::process::ExitCode;

use clap::Parser;
use piste_apply_loop::RunEnd;
use piste_databases::with_target;
use piste_home::ProcessKind;
use piste_ops::WorkerArgs;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Reads a capture's trail and writes it to a target database, until it is stopped.
#[derive(Parser)]
#[command(name = "piste-apply", version, after_help = "Example:\n  piste-apply --id 2 --once")]
struct Arguments {
    #[command(flatten)]
    worker: WorkerArgs,
}

fn main() -> ExitCode {
    let arguments: Arguments = piste_ops::parse_arguments();
    arguments.worker.run(ProcessKind::Apply, async |worker| {
        loop {
            let config = worker.home.apply_config(worker.process.id)?;
            let capture = worker.home.capture_named(&config.capture_name)?;
            worker.home.check_apply(&config)?;
            let end = with_target!(worker.home, &config, connect => {
                piste_apply_loop::run(worker, &config, capture, connect).await?
            });
            if end == RunEnd::Done {
                return Ok(());
            }
        }
    })
}

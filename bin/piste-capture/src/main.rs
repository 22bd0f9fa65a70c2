//! The `piste-capture` program: runs the capture loop on the source that its settings name.

use std::process::ExitCode;

use clap::Parser;
use piste_databases::{find_lost_trail, with_source};
use piste_home::ProcessKind;
use piste_ops::WorkerArgs;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Reads a source database and writes its changes to a trail, until it is stopped.
#[derive(Parser)]
#[command(name = "piste-capture", version, after_help = "Example:\n  piste-capture --id 1 --once")]
struct Arguments {
    #[command(flatten)]
    worker: WorkerArgs,
}

fn main() -> ExitCode {
    let arguments: Arguments = piste_ops::parse_arguments();
    arguments.worker.run(ProcessKind::Capture, async |worker| {
        let config = worker.home.capture_config(worker.process.id)?;
        if let Some(lost) =
            worker.unless_stopped(find_lost_trail(&worker.home, &config)).await?.flatten()
        {
            return Err(lost.error());
        }
        with_source!(&config, connect => piste_capture_loop::run(worker, &config, connect).await)
    })
}

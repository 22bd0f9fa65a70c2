//! The `piste-capture` program: runs the capture loop on the source that its settings name.

use std::process::ExitCode;

use clap::Parser;
use piste_capture_loop::{run, run_with_store};
use piste_databases::{find_lost_trail, with_source};
use piste_home::{Flag, ProcessKind};
use piste_ops::WorkerArgs;
use piste_store::{DISPLACED, Store};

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
        let check_new_trail = async || {
            let lost = find_lost_trail(&worker.home, &config).await?;
            lost.map_or(Ok(()), |lost| Err(lost.error()))
        };
        let Some(store) = config.settings.store()? else {
            worker.unless_stopped(check_new_trail()).await?;
            return with_source!(&config, connect => run(worker, &config, connect).await);
        };
        let store = Store::open(&store)?;
        let outcome = with_source!(&config, connect => {
            run_with_store(worker, &config, &store, check_new_trail, connect).await
        });
        // If a supervisor started it again, the two captures would take turns.
        if outcome.as_ref().is_err_and(|error| error.has_code(DISPLACED)) {
            worker.home.set_flag(worker.process, Flag::Stopped)?;
        }
        outcome
    })
}

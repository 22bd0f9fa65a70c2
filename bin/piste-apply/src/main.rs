//! The `piste-apply` program: runs the apply loop on the target that its settings name.

use std::process::ExitCode;

use clap::Parser;
use piste_apply_loop::{RunEnd, run, run_with_store, while_store_stays};
use piste_databases::with_target;
use piste_home::ProcessKind;
use piste_ops::WorkerArgs;
use piste_store::Store;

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
            worker.home.check_apply(&config)?;
            let store = worker.home.store_for(ProcessKind::Apply, &config.settings)?;
            let work = async {
                with_target!(worker.home, &config, connect => match &store {
                    Some(store) => run_with_store(worker, &config, &Store::open(store)?, connect).await,
                    None => run(worker, &config, worker.home.capture_named(&config.capture_name)?, connect).await,
                })
            };
            let end = while_store_stays(worker, &config, store.as_ref(), work).await?;
            if end == RunEnd::Done {
                return Ok(());
            }
        }
    })
}

//! Removes all that a run has made. Only a second signal cuts this short.

use piste_databases::Role;
use piste_home::{Home, Process, SNOWFLAKE};
use piste_model::{Error, Result};
use piste_ops::ProcessStatus;
use serde::Deserialize;

use crate::context::Context;
use crate::preflight::ServerState;
use crate::processes::removal_command;
use crate::program::Program;
use crate::{schemas, shared_tables};

/// The part of the JSON of `piste remove` that says what it has left behind.
#[derive(Deserialize)]
struct Removal {
    warnings: Vec<String>,
}

/// Tries every step, also after one has failed. The error says what is left, and how to remove it.
pub(crate) fn remove_all(context: Context, server: &ServerState) -> Result<()> {
    let workers = context.processes.workers();
    let has_suspended_tables = workers
        .iter()
        .any(|(home, process)| !ProcessStatus::of(home, *process).suspended.is_empty());
    // The workers go first, since one that was killed may still hold locks on the scratch tables.
    let mut problems = remove_workers(&context, &workers);
    let needs_homes = workers.iter().any(|(home, process)| home.is_prepared(*process));
    if let Err(error) = schemas::drop_all(&context) {
        let names = context.schemas().join(" and ");
        problems.push(error.advice(format!("Drop the scratch schema yourself: {names}")));
    }
    // A login need not have the right to delete exceptions. Only a suspension logs one.
    if context.role == Role::Target
        && let Err(error) = shared_tables::delete_exceptions(&context)
        && has_suspended_tables
    {
        problems.push(error);
    }
    if context.dbtype() == SNOWFLAKE {
        problems.extend(shared_tables::restore_statistics(&context, server).err());
    }
    let folder = context.folder.keep();
    if !needs_homes && let Err(cause) = std::fs::remove_dir_all(&folder) {
        problems.push(Error::file("remove", &folder, &cause));
    }
    Error::all(problems)
}

/// Runs `piste remove` for all of them at the same time.
fn remove_workers(context: &Context, workers: &[(Home, Process)]) -> Vec<Error> {
    let start = |(home, process): &(Home, Process)| {
        let kind = format!("process={}", process.kind);
        let id = format!("id={}", process.id);
        Program::start(context, home, "piste", &["remove", &kind, &id, "--json"])
    };
    let programs: Vec<_> = workers.iter().map(start).collect();
    let mut problems = Vec::new();
    for ((home, process), program) in workers.iter().zip(programs) {
        let Err(error) = program.and_then(finish_removal) else { continue };
        if home.is_prepared(*process) {
            let command = removal_command(home, *process);
            problems.push(error.advice(format!("Run {command} and then delete that folder")));
        } else {
            problems.push(error);
        }
    }
    problems
}

fn finish_removal(program: Program) -> Result<()> {
    let output = program.finish_despite_signals()?;
    let removal = output.lines().find_map(|line| serde_json::from_str::<Removal>(line).ok());
    let removal = removal.ok_or_else(|| Error::internal("piste remove has printed no result"))?;
    Error::all(removal.warnings.into_iter().map(Error::data))
}

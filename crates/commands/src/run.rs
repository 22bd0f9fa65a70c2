//! `run` starts processes in the background, and `stop` stops them.

use piste_home::{Flag, Home, Process};
use piste_model::{Error, ErrorClass, Result};
use piste_ops::control;
use piste_ops::output::Output;
use serde_json::json;

use crate::hosts::record_elsewhere;
use crate::parameters::Parameters;
use crate::problems::{fail_if_any, find_problems, name_subject};
use crate::results::{json_about, messages_of};

/// What has become of one process.
struct ProcessOutcome {
    process: Process,
    result: &'static str,
    problems: Vec<Error>,
}

/// Checks and starts the selected processes. One that cannot start does not keep the others from it.
pub fn run(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let mut outcomes = Vec::new();
    for process in parameters.into_processes(home)? {
        outcomes.push(start(home, process)?);
    }
    print(&outcomes, output)
}

fn start(home: &Home, process: Process) -> Result<ProcessOutcome> {
    if home.is_running(process)? {
        return Ok(ProcessOutcome { process, result: "already running", problems: Vec::new() });
    }
    let mut problems = find_problems(home, process);
    if let Some(problem) = problems.iter().find(|problem| problem.class == ErrorClass::Data) {
        control::note_refused_start(home, process, problem)?;
    }
    if problems.is_empty()
        && let Err(error) = control::start(home, process)
    {
        problems.push(error);
    }
    let result = if problems.is_empty() { "started" } else { "not started" };
    Ok(ProcessOutcome { process, result, problems })
}

/// Stops the selected processes, and waits for them.
pub fn stop(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let is_named = parameters.has("id");
    let processes = parameters.into_processes(home)?;
    // All are asked before any is waited for, so that they stop at the same time.
    for &process in &processes {
        home.set_flag(process, Flag::Stopped)?;
    }
    let mut outcomes = Vec::new();
    for process in processes {
        outcomes.push(match control::stop(home, process) {
            Ok(()) => stopped_here(home, process, is_named),
            Err(error) => {
                ProcessOutcome { process, result: "still running", problems: vec![error] }
            }
        });
    }
    print(&outcomes, output)
}

/// The outcome for a process that does not run here. If it was named, it is not to run elsewhere.
fn stopped_here(home: &Home, process: Process, is_named: bool) -> ProcessOutcome {
    let record = record_elsewhere(home, process).unwrap_or_else(|error| {
        tracing::warn!("whether {process} runs on another host is not known: {error}");
        None
    });
    let Some(record) = record.filter(|record| record.is_running_at(home.machine().now())) else {
        return ProcessOutcome { process, result: "stopped", problems: Vec::new() };
    };
    let problem =
        Error::config(format!("it is running on {}", record.host)).advice("Stop it there");
    let problems = Vec::from_iter(is_named.then_some(problem));
    ProcessOutcome { process, result: "running on another host", problems }
}

/// Prints the outcomes, and fails if any process has a problem.
fn print(outcomes: &[ProcessOutcome], output: &mut Output) -> Result<()> {
    let mut results = Vec::new();
    let mut lines = Vec::new();
    let mut all_problems = Vec::new();
    for ProcessOutcome { process, result, problems } in outcomes {
        let details = json!({ "result": result, "problems": messages_of(problems) });
        results.push(json_about(*process, details));
        lines.push(format!("{process}: {result}"));
        all_problems.extend(name_subject(process, problems));
    }
    output.result(&json!({ "processes": results }), lines.join("\n"))?;
    output.flush()?;
    fail_if_any(all_problems)
}

//! Lists all that would keep a process from working. It changes nothing.

use std::sync::Arc;

use piste_apply_loop::{Routes, bind_table};
use piste_capture_loop::{is_full_reload_requested, read_position, stored_gap};
use piste_connector::Target;
use piste_databases::{Role, with_target};
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, ProcessKind};
use piste_model::{Error, ErrorClass, Result, TableDef};
use piste_ops::ProcessStatus;
use piste_ops::output::{Output, block_on};
use serde_json::json;
use uuid::Uuid;

use crate::databases::database;
use crate::parameters::Parameters;
use crate::preview::{inspect, trail_tables};
use crate::processes::result_for;
use crate::requests::capture_state;

pub(crate) fn problems(home: &Home, process: Process) -> Vec<Error> {
    let found = block_on(async {
        match process.kind {
            ProcessKind::Capture => of_capture(home, &home.capture_config(process.id)?).await,
            ProcessKind::Apply => of_apply(home, &home.apply_config(process.id)?).await,
            ProcessKind::Merge => piste_merge_controller::check(home, process.id).await,
        }
    });
    let channels = home.settings(process).map(|settings| settings.channels()).unwrap_or_default();
    let channels = channels.into_iter().filter_map(|id| {
        home.channel_settings(id).err().map(|error| error.context("notification"))
    });
    found.unwrap_or_else(|error| vec![error]).into_iter().chain(channels).collect()
}

/// Once a capture has started, a table that it cannot take no longer keeps it from running.
async fn of_capture(home: &Home, config: &CaptureConfig) -> Result<Vec<Error>> {
    let (first, mut selected) = (capture_state(home, config.id)?.tables.is_empty(), Vec::new());
    let mut problems = Vec::new();
    if first {
        let mut tables = inspect(config).await?;
        if tables.is_empty() && !config.settings.is_given("ddlinclude") {
            problems
                .push(Error::config("dmlinclude, less dmlexclude, matches no table of the source"));
        }
        tables.retain(|(listed, _)| config.dml.has(&listed.name));
        selected = tables.iter().map(|(listed, _)| listed.name.clone()).collect();
        problems.extend(
            tables.into_iter().filter_map(|(_, found)| found.refusal.or(found.side_effect)),
        );
    }
    let mut found =
        piste_databases::Database::of(&config.connection)?.check(Role::Source, &selected).await?;
    // A reload that has been asked for is the way past a gap, and the capture must start for it.
    let state = capture_state(home, config.id)?;
    if !first && found.is_empty() && !is_full_reload_requested(home, config.id, &state)? {
        found.extend(gap(home, config).await?);
    }
    Ok([found, problems].concat())
}

async fn gap(home: &Home, config: &CaptureConfig) -> Result<Option<Error>> {
    let state = capture_state(home, config.id)?;
    let (None, Some(trail)) = (&state.gap, started_trail(home, config.id)?) else {
        return Ok(stored_gap(&state));
    };
    let position = read_position(&state);
    let gap = piste_databases::Database::of(&config.connection)?
        .check_history(config.id, trail, &position)
        .await?;
    // A running capture may have confirmed more meanwhile, and it finds a gap by itself.
    let has_moved = capture_state(home, config.id)?.point != state.point;
    Ok(gap.filter(|_| !has_moved))
}

/// The identity of the capture's trail, once that has a place in the source.
fn started_trail(home: &Home, capture: u32) -> Result<Option<Uuid>> {
    let has_started = capture_state(home, capture)?.source.is_some();
    let end = home.trail(capture).end()?;
    Ok(end.map(|end| end.trail).filter(|_| has_started))
}

/// What does not keep a process from running, and is worth knowing.
fn warnings(home: &Home, process: Process) -> Vec<String> {
    if process.kind != ProcessKind::Capture {
        return Vec::new();
    }
    let found = block_on(async {
        let connection = home.capture_config(process.id)?.connection;
        piste_databases::Database::of(&connection)?
            .source_warnings(started_trail(home, process.id)?)
            .await
    });
    found.unwrap_or_else(|error| vec![format!("not everything could be checked: {error}")])
}

async fn of_apply(home: &Home, config: &ApplyConfig) -> Result<Vec<Error>> {
    let capture = home.capture_named(&config.capture_name);
    let mut problems: Vec<_> =
        capture.clone().err().into_iter().chain(home.check_apply(config).err()).collect();
    let mut tables = trail_tables(home, config)?;
    if let Some(capture) = capture.ok().filter(|_| tables.is_empty()) {
        // What is wrong with the source is the capture's to report.
        let config = home.capture_config(capture)?;
        let found = inspect(&config).await.unwrap_or_default().into_iter();
        tables = found
            .filter_map(|(_, found)| Some(config.mapping.project(&found.table).ok()??.table))
            .collect();
    }
    // Later on the target may be behind the trail's definitions, and policies decide about its tables.
    tables.retain(|_| {
        home.position(config.id)
            .is_ok_and(|position| position.is_none_or(|position| position.checkpoint.seq == 0))
    });
    let routes = Routes::new(config);
    let routed = tables
        .iter()
        .filter_map(|table| routes.of(table).map_err(|error| problems.push(error)).ok()?);
    let tables: Vec<_> = routed.map(|route| route.table.clone()).collect();
    let (missing, unfit) =
        with_target!(home, config, connect => survey(connect().await?, &tables).await)?;
    let names: Vec<_> = missing.iter().map(|table| routes.spelled(&table.name)).collect();
    unfit.iter().for_each(|error| tracing::warn!("{error}"));
    Ok([
        problems,
        piste_databases::Database::of(&config.connection)?.check(Role::Target, &names).await?,
    ]
    .concat())
}

/// The tables that the target lacks, and why others would not do unless a load replaces them.
async fn survey(
    target: impl Target,
    tables: &[Arc<TableDef>],
) -> Result<(Vec<Arc<TableDef>>, Vec<Error>)> {
    let described =
        target.describe(&tables.iter().map(|table| &table.name).collect::<Vec<_>>()).await;
    target.close().await;
    let (mut missing, mut unfit) = (Vec::new(), Vec::new());
    for (table, existing) in tables.iter().zip(described?) {
        match existing {
            Some(existing) => unfit.extend(bind_table(&target, table, existing).err()),
            None => missing.push(table.clone()),
        }
    }
    Ok((missing, unfit))
}

/// Logs each problem on a line of its own. The error is worth a retry only if they all are.
pub(crate) fn conclude<'a>(findings: impl Iterator<Item = (String, &'a [Error])>) -> Result<()> {
    let all: Vec<_> = findings
        .flat_map(|(subject, problems)| {
            problems.iter().map(move |problem| problem.clone().context(&subject))
        })
        .collect();
    let class = all
        .iter()
        .map(|problem| problem.class)
        .find(|&class| class != ErrorClass::Transient)
        .unwrap_or(ErrorClass::Transient);
    match &all[..] {
        [] | [_] => Error::all(all),
        _ => {
            all.iter().for_each(|problem| tracing::error!("{problem}"));
            Err(Error::new(class, format!("{} things are wrong", all.len())))
        }
    }
}

/// `subject` starts the line, and `place` ends it.
fn verdict(
    subject: &str,
    place: &str,
    problems: &[Error],
    warnings: &[String],
) -> (serde_json::Value, String) {
    let result = if problems.is_empty() { "Valid" } else { "Invalid" };
    let reasons: Vec<_> = problems.iter().map(Error::to_string).collect();
    let mut text = format!("{subject}: {result}{place}");
    for warning in warnings {
        text += &format!("\n  Warning: {warning}");
    }
    (json!({ "result": result, "problems": reasons, "warnings": warnings }), text)
}

pub(crate) fn print(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let mut findings = Vec::new();
    if parameters.has("database") {
        let (name, role, settings) = database(home, parameters)?;
        let connection = settings.connection()?;
        let found = block_on(piste_databases::Database::of(&connection)?.check(role, &[]))?;
        let warnings = match role {
            Role::Source if found.is_empty() => {
                block_on(piste_databases::Database::of(&connection)?.source_warnings(None))?
            }
            _ => Vec::new(),
        };
        let (json, text) = verdict(&name, "", &found, &warnings);
        output.result(&json, text)?;
        findings.push((name, found));
    } else {
        let (mut results, mut lines) = (Vec::new(), Vec::new());
        for process in parameters.into_processes(home)? {
            let found = problems(home, process);
            let warnings = if found.is_empty() { warnings(home, process) } else { Vec::new() };
            let position = ProcessStatus::of(home, process).position;
            let place = position.as_ref().map(|position| format!(", at {position}"));
            let (mut json, text) =
                verdict(&process.to_string(), &place.unwrap_or_default(), &found, &warnings);
            lines.push(text);
            json["position"] = json!(position);
            results.push(result_for(process, json));
            findings.push((process.to_string(), found));
        }
        output.result(&json!({ "processes": results }), lines.join("\n"))?;
    }
    output.flush()?;
    conclude(findings.iter().map(|(subject, problems)| (subject.clone(), &problems[..])))
}

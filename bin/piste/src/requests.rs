//! The commands that ask a worker for something: `reload`, `release`, `resume` and `reset`.

use piste_home::{Flag, Home, Process, ProcessKind, RequestKind};
use piste_model::{Checkpoint, Error, LoadOption, Position, Result, TableName};
use piste_ops::control;
use piste_rules::Masks;
use piste_trail::{CaptureState, Definition, Pause};
use serde_json::json;

use crate::parameters::Parameters;
use crate::preview;
use crate::processes::result_for;
use piste_ops::output::Output;

pub(crate) fn capture_state(home: &Home, capture: u32) -> Result<CaptureState> {
    let trail = home.trail(capture);
    Ok(trail.end()?.map(|end| trail.state(&end)).transpose()?.unwrap_or_default())
}

fn tables(parameters: &mut Parameters) -> Result<(Masks, String)> {
    parameters.take_tables()?.ok_or_else(|| Error::usage("table is missing"))
}

fn captured(
    state: &CaptureState,
    masks: &Masks,
    wanted: impl Fn(&Definition) -> bool,
) -> Vec<TableName> {
    let definitions = state
        .tables
        .values()
        .map(|table| &table.definition)
        .filter(|definition| wanted(definition));
    definitions
        .filter(|definition| {
            masks.matches(&definition.shape().name) || masks.matches(&definition.source().name)
        })
        .map(|definition| definition.shape().name.clone())
        .collect()
}

fn names(tables: &[TableName]) -> Vec<String> {
    tables.iter().map(ToString::to_string).collect()
}

fn ask(
    home: &Home,
    process: Process,
    wish: RequestKind,
    (verb, tables): (&str, &[TableName]),
    output: &mut Output,
) -> Result<()> {
    home.request(process, wish)?;
    let (names, when) =
        (names(tables), if home.is_running(process)? { "now" } else { "when it next starts" });
    output.result(
        &result_for(process, json!({ "tables": names })),
        format!("Asked {process} to {verb} {} {when}", names.join(", ")),
    )
}

pub(crate) fn reload(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let mut parameters = parameters.allow(&["process", "id", "table", "option", "apply"])?;
    let (masks, tables) = tables(&mut parameters)?;
    let option =
        parameters.take("option").map_or(Ok(LoadOption::Truncate), |letter| letter.parse());
    let option = option.map_err(|cause| Error::usage(format!("option: {cause}")))?;
    let (process, apply) =
        (parameters.take_prepared(home, ProcessKind::Capture)?, parameters.take_number("apply")?);
    if let Some(apply) = apply
        && home.capture_named(&home.apply_config(apply)?.capture_name)? != process.id
    {
        return Err(Error::config(format!("apply: apply {apply} does not read {process}")));
    }
    let mut names = captured(&capture_state(home, process.id)?, &masks, |_| true);
    if names.is_empty() {
        names = preview::selected_tables(&home.capture_config(process.id)?)
            .unwrap_or_default()
            .into_iter()
            .filter(|name| masks.matches(name))
            .collect();
    }
    if names.is_empty() {
        return Err(Error::config(format!(
            "table: {tables} matches no table that {process} has captured or selects"
        )));
    }
    ask(home, process, RequestKind::Reload { tables, option, apply }, ("reload", &names), output)
}

pub(crate) fn release(
    home: &Home,
    begin: bool,
    parameters: Parameters,
    output: &mut Output,
) -> Result<()> {
    let mut parameters = parameters.allow(&["process", "id", "table"])?;
    let ((masks, tables), process) =
        (tables(&mut parameters)?, parameters.take_prepared(home, ProcessKind::Capture)?);
    let found = captured(&capture_state(home, process.id)?, &masks, |table| {
        begin || table.metadata.pause == Some(Pause::Released)
    });
    if found.is_empty() {
        return Err(Error::config(format!(
            "table: {tables} matches no table that {process} has {}",
            if begin { "captured" } else { "released" }
        )));
    }
    if !begin {
        let tables = found.iter().map(TableName::mask).collect::<Vec<_>>().join(",");
        return ask(
            home,
            process,
            RequestKind::Reload { tables, option: LoadOption::Truncate, apply: None },
            ("restore and reload", &found),
            output,
        );
    }
    control::request_and_wait(home, process, RequestKind::Release { tables: tables.clone() })?;
    let text = format!(
        "Released {}. After the migration, run piste release end id={} 'table={tables}'",
        names(&found).join(", "),
        process.id
    );
    output.result(&result_for(process, json!({ "tables": names(&found) })), text)
}

pub(crate) fn resume(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let mut parameters = parameters.allow(&["process", "id", "table"])?;
    let (given, process) =
        (parameters.take_tables()?, parameters.take_prepared(home, ProcessKind::Apply)?);
    if given.is_none() && home.has_flag(process, Flag::Promoted) {
        home.clear_flag(process, Flag::Promoted)?;
        return output.result(
            &result_for(process, json!({ "tables": [] })),
            format!("{process} may write to its promoted target again"),
        );
    }
    let checkpoint =
        home.position(process.id)?.map(|position| position.checkpoint).unwrap_or_default();
    let suspended = checkpoint.suspended().map(|(_, suspension)| suspension.name.clone());
    let found: Vec<_> = suspended
        .filter(|name| given.as_ref().is_none_or(|(masks, _)| masks.matches(name)))
        .collect();
    let tables = given.map_or("%.%".to_owned(), |(_, typed)| typed);
    if found.is_empty() {
        return Err(Error::config(format!(
            "table: {tables} matches no table that {process} has suspended"
        )));
    }
    ask(home, process, RequestKind::Resume { tables }, ("resume", &found), output)
}

pub(crate) fn reset(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let mut parameters = parameters.allow(&["process", "id", "lsn", "skip"])?;
    let lsn = parameters.take("lsn").ok_or_else(|| Error::usage("lsn is missing"))?;
    let lsn: Position = lsn.parse().map_err(|cause| Error::usage(format!("lsn: {cause}")))?;
    let (skip, process) =
        (parameters.take_switch("skip")?, parameters.take_prepared(home, ProcessKind::Apply)?);
    let trail = home.trail(home.capture_named(&home.apply_config(process.id)?.capture_name)?);
    let end =
        trail.end()?.ok_or_else(|| Error::config("its capture has not written a trail yet"))?;
    let newest = trail.state(&end)?.point.unwrap_or_default().position;
    if lsn > newest || lsn.0.len() != newest.0.len() {
        return Err(Error::config(format!(
            "lsn: the trail has not reached {lsn}; it ends at {newest}"
        )));
    }
    let from = if skip { lsn.just_after() } else { lsn.clone() };
    // The apply does the same again, from the target's checkpoint.
    let mut checkpoint = home
        .position(process.id)?
        .map_or_else(|| Checkpoint::start(end.trail), |position| position.checkpoint);
    piste_apply_loop::reset(&trail, &end, &mut checkpoint, &from)?;
    home.request(process, RequestKind::Reset { from })?;
    let text = format!("Asked {process} to go on {} {lsn}", if skip { "after" } else { "at" });
    output.result(&result_for(process, json!({ "lsn": lsn, "skip": skip })), text)
}

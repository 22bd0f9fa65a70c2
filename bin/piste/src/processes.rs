//! `prepare`, `alter`, `show` and `remove` for one process.

use piste_connector::{Source, Target, TargetAdmin};
use piste_databases::{with_source, with_target};
use piste_home::{Home, Process, ProcessKind, SNOWFLAKE, Settings, Subject};
use piste_model::{Error, Result};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::databases::print_script;
use crate::parameters::Parameters;
use crate::preview;
use crate::requests::capture_state;
use piste_ops::output::Output;
use piste_ops::output::block_on;

pub(crate) fn result_for(process: Process, details: Value) -> Value {
    let mut result = json!(process);
    if let (Some(result), Value::Object(details)) = (result.as_object_mut(), details) {
        result.extend(details);
    }
    result
}

pub(crate) fn prepare(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    if !parameters.has("process") {
        return Err(Error::usage(
            "say what to prepare: database=source|target, process=capture|apply|merge or channel",
        ));
    }
    let process = parameters.take_process()?;
    if home.is_prepared(process) && !parameters.has("preview") {
        return Err(exists_already(process));
    }
    change(home, process, None, parameters, output)
}

fn exists_already(process: Process) -> Error {
    Error::config(format!(
        "{process} exists already. Change it with piste alter {}",
        process.selector()
    ))
}

pub(crate) fn alter(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    let process = parameters.take_process()?;
    change(home, process, Some(home.settings(process)?), parameters, output)
}

fn change(
    home: &Home,
    process: Process,
    before: Option<Settings>,
    mut parameters: Parameters,
    output: &mut Output,
) -> Result<()> {
    let (previewed, scripted) =
        (parameters.take_switch("preview")?, parameters.take_switch("script")?);
    let mut settings =
        before.clone().unwrap_or_else(|| home.new_settings(Subject::Process(process.kind)));
    parameters.apply_to(&mut settings)?;
    for name in ["name", "capturename"] {
        if let Some(fixed) = before
            .as_ref()
            .and_then(|before| before.get(name))
            .filter(|&fixed| settings.get(name) != Some(fixed))
        {
            return Err(Error::usage(format!("{name} can be set only once, and is {fixed}")));
        }
    }
    home.check_ddl_processing(&settings)?;
    if previewed {
        return if scripted {
            Err(Error::usage("give preview or script, not both"))
        } else {
            preview::print(home, process, &settings, output)
        };
    }
    preview::check(home, process, &settings)?;
    save(home, process, before.as_ref(), &settings)?;
    if scripted {
        tracing::info!("{process} is stored, and can run once a DBA has run this SQL");
        return print_script(&preview::script(home, process, &settings)?, output);
    }
    let file = home.config_file(process);
    let mut result = result_for(process, json!({ "file": file.to_string_lossy() }));
    let mut text = format!(
        "{} {process} in {}",
        if before.is_some() { "Altered" } else { "Prepared" },
        file.display()
    );
    if process.kind == ProcessKind::Apply && settings.get("dbtype") == Some(SNOWFLAKE) {
        let interval = settings.seconds("flushinterval")?;
        let hours = (piste_databases::warehouse_hours_per_day(SNOWFLAKE, interval).unwrap_or(0.0)
            * 100.0)
            .round()
            / 100.0;
        result["warehouse_hours_per_day"] = hours.into();
        text += &format!(
            "\nWith flushinterval={}, steady changes can keep the warehouse awake for {hours} hours a day: \
             each write wakes it for at least a minute. A longer flushinterval costs fewer credits.",
            interval.as_secs_f64()
        );
    }
    output.result(&result, text)
}

/// Unless someone else has changed the process since it was read as `before`.
fn save(
    home: &Home,
    process: Process,
    before: Option<&Settings>,
    settings: &Settings,
) -> Result<()> {
    let _lock = home.lock_configuration()?;
    if home.is_prepared(process).then(|| home.settings(process)).transpose()?.as_ref() != before {
        return Err(before.map_or_else(
            || exists_already(process),
            |_| Error::transient(format!("{process} was changed meanwhile")),
        ));
    }
    if let Some(name) = settings.get("name")
        && let Some(other) = home.find_capture(name)?.filter(|&other| other != process.id)
    {
        return Err(Error::config(format!("name: capture {other} is already named {name}")));
    }
    if home.is_running(process)? {
        tracing::info!("{process} is running; the change takes effect when it next starts");
    }
    home.save_settings(process, settings)
}

/// Takes out of its database what the process has put there. One that never ran has put nothing.
async fn remove_traces(home: &Home, process: Process) -> Result<()> {
    match process.kind {
        ProcessKind::Capture => {
            let Some(end) = home.trail(process.id).end()? else {
                return Ok(());
            };
            let config = &home.capture_config(process.id)?;
            with_source!(config, connect => connect(end.trail).await?.remove().await)
        }
        ProcessKind::Merge => piste_merge_controller::remove(home, process.id).await,
        ProcessKind::Apply if !home.status_file(process).exists() => Ok(()),
        ProcessKind::Apply => {
            let config = &home.apply_config(process.id)?;
            with_target!(home, config, connect => {
                let target = connect().await?;
                (target.remove().await, target.close().await).0
            })
        }
    }
}

/// The replication slot that a capture has made in its source, if it has.
fn slot_of(home: &Home, process: Process) -> Option<String> {
    if process.kind != ProcessKind::Capture {
        return None;
    }
    let end = home.trail(process.id).end().ok()??;
    piste_databases::Database::of(&home.capture_config(process.id).ok()?.connection)
        .ok()?
        .slot_name(end.trail)
}

/// A slot that is left behind makes the source keep its WAL until its disk is full, and once the
/// capture is removed, nothing knows the slot's name.
fn require_source(home: &Home, process: Process, slot: &str) -> Result<()> {
    let has_started = capture_state(home, process.id).is_ok_and(|state| state.source.is_some());
    if !has_started {
        return Ok(());
    }
    let config = &home.capture_config(process.id)?;
    let connected =
        block_on(async { with_source!(config, connect => connect(Uuid::nil()).await.map(drop)) });
    connected.map_err(|error| {
        error.advice(format!(
            "{process} was not removed, since its replication slot {slot} would go on holding WAL. \
             Try again when the source can be reached. If it is gone for good, add force=1"
        ))
    })
}

pub(crate) fn show(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let process = parameters.allow(&["process", "id"])?.take_process()?;
    let shown = home.settings(process)?.shown();
    output
        .result(&result_for(process, json!({ "parameters": shown })), shown.to_string().trim_end())
}

pub(crate) fn remove(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let mut parameters = parameters.allow(&["process", "id", "force"])?;
    let (forced, process) = (parameters.take_switch("force")?, parameters.take_process()?);
    if forced && process.kind != ProcessKind::Capture {
        return Err(Error::usage("force is for process=capture only"));
    }
    home.require_prepared(process)?;
    let _running = home.lock_process(process).map_err(|error| error.advice("Stop it first"))?;
    let slot = slot_of(home, process);
    if let Some(slot) = slot.as_ref().filter(|_| !forced) {
        require_source(home, process, slot)?;
    }
    let mut warnings = Vec::new();
    if let Err(error) = block_on(remove_traces(home, process)) {
        let left = match (process.kind, slot) {
            (ProcessKind::Capture, Some(slot)) => format!(
                "its replication slot and publication may be left in the source (to drop them: \
                 SELECT pg_drop_replication_slot('{slot}'); DROP PUBLICATION {slot};)"
            ),
            (ProcessKind::Capture, None) => {
                "its capture instances may be left in the source".into()
            }
            (ProcessKind::Merge, _) => "its tasks may be left running in Snowflake".into(),
            (ProcessKind::Apply, _) => {
                "its checkpoint may be left in the target's schema piste".into()
            }
        };
        warnings.push(format!("{left}: {error}"));
    }
    let settings = home.settings(process).ok();
    let setting = |name| settings.as_ref().and_then(|settings| settings.get(name));
    if let Some(name) = setting("name") {
        for (apply, _) in home.applies_of(name).unwrap_or_default() {
            tracing::warn!("apply {apply} reads this capture and will no longer work");
        }
    }
    let lock = home.lock_configuration()?;
    home.remove(process)?;
    drop(lock);
    // The files that only this apply held are free now.
    if let Some(name) = setting("capturename")
        && let Ok(Some(capture)) = home.find_capture(name)
    {
        let cleaned = piste_ops::clean_trail(home, name, &home.trail(capture));
        warnings.extend(cleaned.err().map(|error| format!("no trail file was deleted: {error}")));
    }
    let result = if warnings.is_empty() { "Completed" } else { "Warning" };
    let text = [vec![format!("{result}: removed {process}")], warnings.clone()].concat().join("; ");
    output.result(&result_for(process, json!({ "result": result, "warnings": warnings })), text)
}

//! `prepare process=` stores a new process, and `alter` changes one.

use piste_databases::SnapshotIsolation;
use piste_home::{Home, Process, ProcessKind, Settings, Subject};
use piste_model::{Error, Result};
use piste_ops::output::Output;
use serde_json::json;

use crate::parameters::Parameters;
use crate::prepare_checks::check_before_saving;
use crate::results::{json_about, print_script};
use crate::script::script_for;
use crate::store_checks::{register_apply, view_for_new_settings, warn_of_store_left};
use crate::{preview_apply, preview_capture};

pub fn prepare(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    if !parameters.has("process") {
        return Err(Error::usage(
            "say what to prepare: database=source|target, process=capture|apply|merge or channel",
        ));
    }
    let process = parameters.take_process()?;
    if home.is_prepared(process) && !parameters.has("preview") {
        if !is_repetition(home, process, parameters.clone()) {
            return Err(exists_already(process));
        }
        return change(
            home,
            process,
            Some(&home.settings(process)?),
            Verb::Prepare,
            parameters,
            output,
        );
    }
    change(home, process, None, Verb::Prepare, parameters, output)
}

/// Whether the process is stored with these very parameters and has never run, as after `script=1`.
fn is_repetition(home: &Home, process: Process, mut parameters: Parameters) -> bool {
    parameters.take("script");
    let mut settings = home.new_settings(Subject::Process(process.kind));
    !home.status_file(process).exists()
        && parameters.apply_to_new(&mut settings).is_ok()
        && home.settings(process).is_ok_and(|stored| stored == settings)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Prepare,
    Alter,
}

pub fn alter(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    let process = parameters.take_process()?;
    let before = home.settings(process)?;
    change(home, process, Some(&before), Verb::Alter, parameters, output)
}

fn exists_already(process: Process) -> Error {
    Error::config(format!("{process} exists already"))
        .advice(format!("Change it with piste alter {}", process.selector()))
}

/// Sets the parameters, and stores the settings, or with `preview=1` only shows what they would
/// do. `before` is what is stored now.
fn change(
    home: &Home,
    process: Process,
    before: Option<&Settings>,
    verb: Verb,
    mut parameters: Parameters,
    output: &mut Output,
) -> Result<()> {
    let wants_preview = parameters.take_switch("preview")?;
    let wants_script = parameters.take_switch("script")?;
    let mut settings = home.new_settings(Subject::Process(process.kind));
    if let Some(before) = before.filter(|_| verb == Verb::Alter) {
        settings = before.clone();
        parameters.apply_to(&mut settings)?;
        require_same_names(before, &settings)?;
    } else {
        parameters.apply_to_new(&mut settings)?;
    }
    let view = &view_for_new_settings(home, process, &mut settings)?;
    view.check_ddl_processing(&settings)?;
    if wants_preview && wants_script {
        return Err(Error::usage("give preview or script, not both"));
    }
    if wants_preview {
        return preview(view, process, &settings, output);
    }

    check_before_saving(view, process, before, &settings)?;
    save(home, process, before, &settings)?;
    if let Some(before) = before {
        warn_of_store_left(process, before, &settings);
    }
    if let Err(error) = register_apply(home, process, &settings) {
        tracing::warn!("the store keeps no files for {process} until it runs: {error}");
    }
    if wants_script {
        tracing::info!("{process} is stored, and can run once a DBA has run this SQL");
        return print_script(
            &script_for(home, process, &settings, SnapshotIsolation::Allow)?,
            output,
        );
    }
    let verb = if verb == Verb::Alter { "Altered" } else { "Prepared" };
    print_saved(home, process, &settings, verb, output)
}

/// Refuses a change of the names that tie an apply to its capture.
fn require_same_names(before: &Settings, after: &Settings) -> Result<()> {
    for name in ["name", "capturename"] {
        if let Some(fixed) = before.get(name)
            && after.get(name) != Some(fixed)
        {
            return Err(Error::usage(format!("{name} can be set only once, and is {fixed}")));
        }
    }
    Ok(())
}

fn preview(home: &Home, process: Process, settings: &Settings, output: &mut Output) -> Result<()> {
    match process.kind {
        ProcessKind::Capture => {
            preview_capture::print(&settings.capture_config(process.id)?, output)
        }
        ProcessKind::Apply => {
            preview_apply::print(home, &settings.apply_config(process.id)?, output)
        }
        ProcessKind::Merge => {
            Err(Error::usage("a merge process has no preview: give piste-merge --dry-run"))
        }
    }
}

/// Stores the settings, unless someone else has changed the process since it was read as `before`.
pub(crate) fn save(
    home: &Home,
    process: Process,
    before: Option<&Settings>,
    settings: &Settings,
) -> Result<()> {
    let _lock = home.lock_configuration()?;
    let stored = if home.is_prepared(process) { Some(home.settings(process)?) } else { None };
    if stored.as_ref() != before {
        return Err(match before {
            Some(_) => Error::transient(format!("{process} was changed meanwhile")),
            None => exists_already(process),
        });
    }
    if let Some(name) = settings.get("name")
        && let Some(other) = home.find_capture(name)?
        && other != process.id
    {
        return Err(Error::config(format!("name: capture {other} is already named {name}")));
    }
    if home.is_running(process)? {
        tracing::info!("{process} is running; the change takes effect when it next starts");
    }
    home.save_settings(process, settings)
}

/// Says where the process is stored, and for an apply what its target's warehouse may cost.
fn print_saved(
    home: &Home,
    process: Process,
    settings: &Settings,
    verb: &str,
    output: &mut Output,
) -> Result<()> {
    let file = home.config_file(process);
    let mut result = json_about(process, json!({ "file": file.to_string_lossy() }));
    let mut text = format!("{verb} {process} in {}", file.display());
    if process.kind == ProcessKind::Apply
        && let Some((hours, note)) = warehouse_cost(settings)?
    {
        result["warehouse_hours_per_day"] = hours.into();
        text += &format!("\n{note}");
    }
    output.result(&result, text)
}

/// For how many hours a day an apply can keep its warehouse awake, and the same in words.
pub(crate) fn warehouse_cost(apply: &Settings) -> Result<Option<(f64, String)>> {
    let flush_interval = apply.seconds("flushinterval")?;
    let dbtype = apply.get("dbtype").unwrap_or_default();
    let Some(hours) = piste_databases::warehouse_hours_per_day(dbtype, flush_interval) else {
        return Ok(None);
    };
    let hours = (hours * 100.0).round() / 100.0;
    let note = format!(
        "With flushinterval={}, steady changes can keep the warehouse awake for {hours} \
         hours a day: each write wakes it for at least a minute. \
         A longer flushinterval costs fewer credits.",
        flush_interval.as_secs_f64()
    );
    Ok(Some((hours, note)))
}

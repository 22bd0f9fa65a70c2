//! Fits a new pipeline in beside those of the home: which processes it reuses, and what it is named.

use piste_home::{Home, Process, ProcessKind, Settings};
use piste_model::{Error, Result};

use super::request::{InitRequest, set_default};
use crate::parameters::ALL_TABLES;

/// Well below the limit for a name, so that a number fits behind it.
const MAX_NAME_CHARS: usize = 24;

/// Takes a stored capture and apply in place of the requested ones, if they are the same, and
/// names the capture otherwise.
pub(super) fn place_in_home(home: &Home, request: &mut InitRequest) -> Result<()> {
    if request.capture.database_identity()? == request.apply.database_identity()?
        && request.apply.all("map").is_empty()
        && !request.apply.is_given("schemaprefix")
    {
        return Err(Error::usage("source and target are the same database")
            .advice("For a copy within it, give the tables other schemas with schemaprefix"));
    }
    let is_same = |stored: &Settings| {
        let differences = request.capture.differences_from(stored);
        // One that the apply was given too, such as `notification`, is no reason for a second capture.
        differences.iter().all(|name| {
            is_about_login(stored, name) || (*name != "map" && request.apply.is_given(name))
        })
    };
    match with_same_database(home, ProcessKind::Capture, &request.capture)?
        .into_iter()
        .find(|(_, stored)| is_same(stored))
    {
        Some((id, stored)) => {
            keep_stored_login(Process::capture(id), &request.capture, &stored);
            request.stored_capture = Some(id);
            request.capture = stored;
        }
        None => complete_new_capture(home, request)?,
    }
    let name = request.capture.capture_name().unwrap_or_default().to_owned();
    set_default(&mut request.apply, "capturename", &name)?;
    for (id, stored) in with_same_database(home, ProcessKind::Apply, &request.apply)? {
        if request.apply.differences_from(&stored).iter().all(|name| is_about_login(&stored, name))
        {
            keep_stored_login(Process::apply(id), &request.apply, &stored);
            request.stored_apply = Some(id);
            request.apply = stored;
            return Ok(());
        }
    }
    set_default(&mut request.apply, "autostart", "1")
}

fn is_about_login(settings: &Settings, name: &str) -> bool {
    settings.database_type().is_ok_and(|database| database.has_parameter(name))
}

fn keep_stored_login(process: Process, given: &Settings, stored: &Settings) {
    let names = given.differences_from(stored).join(", ");
    if !names.is_empty() {
        tracing::warn!(
            "{process} exists, and keeps its own {names}. To change that, run piste alter {}",
            process.selector()
        );
    }
}

/// The processes of one kind that lead to the same database. One that cannot be read does not.
fn with_same_database(
    home: &Home,
    kind: ProcessKind,
    settings: &Settings,
) -> Result<Vec<(u32, Settings)>> {
    let identity = settings.database_identity()?;
    let mut found = Vec::new();
    for process in home.processes()?.into_iter().filter(|process| process.kind == kind) {
        if let Ok(stored) = home.settings(process)
            && stored.database_identity().is_ok_and(|other| other == identity)
        {
            found.push((process.id, stored));
        }
    }
    Ok(found)
}

fn complete_new_capture(home: &Home, request: &mut InitRequest) -> Result<()> {
    if !request.capture.is_given("dmlinclude") {
        request.set_default_masks(ALL_TABLES)?;
    }
    let capture = &mut request.capture;
    set_default(capture, "autostart", "1")?;
    if let Some(name) = capture.get("name") {
        return match home.find_capture(name)? {
            Some(other) => {
                Err(Error::config(format!("name: capture {other} is already named {name}")))
            }
            None => Ok(()),
        };
    }
    let stem = name_after(capture.get("dbname").unwrap_or_default());
    let mut name = stem.clone();
    for number in 2.. {
        if home.find_capture(&name)?.is_none() && home.applies_of(&name)?.is_empty() {
            break;
        }
        name = format!("{stem}_{number}");
    }
    set_default(capture, "name", &name)
}

/// A capture's name that is like its database's.
fn name_after(database: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
    let name: String = database.chars().take(MAX_NAME_CHARS).map(plain).collect();
    if name.starts_with(|c: char| c.is_ascii_alphabetic()) { name } else { format!("db{name}") }
}

/// An id above that of every process of the kind.
pub(super) fn next_id(home: &Home, kind: ProcessKind) -> Result<u32> {
    let highest = home
        .processes()?
        .iter()
        .filter(|process| process.kind == kind)
        .map(|process| process.id)
        .max();
    highest
        .unwrap_or(0)
        .checked_add(1)
        .ok_or_else(|| Error::config(format!("no id is left for another {kind}")))
}

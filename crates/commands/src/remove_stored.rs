//! The part of `remove` that concerns a store, and processes on other hosts.

use piste_home::{Home, Process, ProcessKind, ProcessRecord, StoreSettings};
use piste_model::{Error, Result};
use piste_ops::Stores;
use piste_store::Store;

use crate::hosts::find_elsewhere;

/// Removes an apply that is not prepared here from its store, which frees the files that it holds.
/// Returns a warning of what is left.
pub(crate) fn remove_elsewhere(home: &Home, process: Process) -> Result<String> {
    let found = find_elsewhere(&Stores::new(home), process)?;
    let Some((store, view)) = found else {
        return home.require_prepared(process).map(|()| String::new());
    };
    let record = view.elsewhere(process).ok_or_else(|| Error::internal("a record has gone"))?;
    let host = &record.host;
    if process.kind == ProcessKind::Capture {
        return Err(Error::config(format!("{process} is on {host}")).advice(
            "Run this command there. If that host is gone, start the capture on another, and remove it there",
        ));
    }
    if view.is_running(process)? {
        return Err(Error::transient(format!("{process} is running on {host}"))
            .advice("Stop it first. One that has died counts as running for a minute"));
    }
    remove_record(&store, &record)?;
    Ok(format!("its files on {host} are left, and its checkpoint in the target's schema piste"))
}

/// The refusal for a stopped process whose last run was in another home, or in this one before it
/// lost its state. These files may be the last that know its database.
pub(crate) fn not_removed_from_here(process: Process, host: &str) -> Error {
    Error::config(format!("{process} has last run on {host}, with a state that this home lacks")).advice(format!(
        "To remove it for good, run this command there, or first run piste-{} --id {} --once here. To \
         remove only this home's files, add force=1",
        process.kind, process.id
    ))
}

fn remove_record(store: &StoreSettings, record: &ProcessRecord) -> Result<()> {
    let store = Store::open(store)?;
    store.block_on(store.remove_apply(record))
}

/// Takes what one of the home's own processes has put in its store out of that.
pub(crate) fn remove_from_store(home: &Home, process: Process) -> Result<()> {
    let Ok(Some(settings)) = home.store_of(process) else { return Ok(()) };
    let store = Store::open(&settings)?;
    let own_id = home.id()?;
    match store.block_on(store.record(process))?.filter(|record| record.home == own_id) {
        Some(_) if process.kind == ProcessKind::Capture => store.block_on(store.delete_trail()),
        Some(record) => remove_record(&settings, &record),
        None => Ok(()),
    }
}

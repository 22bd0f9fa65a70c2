//! Finds the process that a command is about, here or in a store, and says where to run what cannot
//! be done from here.

use std::sync::Arc;

use piste_home::{Home, Process, ProcessKind, ProcessRecord, StoreSettings};
use piste_model::{Error, Result};
use piste_ops::Stores;
use piste_store::Store;

/// The view of the one store that has this process elsewhere, with the store's settings.
pub(crate) fn find_elsewhere(
    stores: &Stores,
    process: Process,
) -> Result<Option<(StoreSettings, Home)>> {
    let mut views = stores.views()?;
    views.retain(|(_, view)| view.elsewhere(process).is_some());
    if let [(one, _), (other, _), ..] = &views[..] {
        let problem = format!("the stores {} and {} both have a {process}", one.url, other.url);
        let remedy = match process.kind {
            ProcessKind::Capture => "Say which with name=",
            _ => "Run this on a host that has processes in only one of them",
        };
        return Err(Error::config(problem).advice(remedy));
    }
    Ok(views.pop())
}

/// The record of a process that is prepared here, if it has last run on another host. This takes one
/// request, and needs no trail.
pub(crate) fn record_elsewhere(
    home: &Home,
    process: Process,
) -> Result<Option<Arc<ProcessRecord>>> {
    // A process whose settings cannot be read names no store.
    let Ok(Some(settings)) = home.store_of(process) else { return Ok(None) };
    let store = Store::open(&settings)?;
    let Some(record) = store.block_on(store.record(process))? else { return Ok(None) };
    let own = home.settings(process)?;
    let remote = home.as_remote(own.capture_name().unwrap_or_default(), record)?;
    Ok(remote.map(|(_, remote)| remote.record))
}

/// The error for a command that only the host of a process can carry out.
fn run_it_there(process: Process, host: &str) -> Error {
    Error::config(format!("{process} is on {host}")).advice("Run this command there")
}

/// Fails unless the process is prepared here, and says where it is instead.
pub(crate) fn require_prepared(home: &Home, process: Process) -> Result<()> {
    let Err(missing) = home.require_prepared(process) else { return Ok(()) };
    let found = find_elsewhere(&Stores::new(home), process).ok().flatten();
    Err(found
        .and_then(|(_, view)| view.elsewhere(process))
        .map_or(missing, |record| run_it_there(process, &record.host)))
}

/// The home as a prepared apply sees it. It fails if the apply has last run on another host.
pub(crate) fn view_of_own_apply(home: &Home, apply: Process) -> Result<Home> {
    let view = Stores::new(home).view_of(apply)?;
    if let Some(record) = view.elsewhere(apply) {
        return Err(run_it_there(apply, &record.host).advice("To move the apply, start it here"));
    }
    require_trail(&view, apply)?;
    Ok(view)
}

/// Fails if the apply reads a store, and the view has no trail from it.
fn require_trail(view: &Home, apply: Process) -> Result<()> {
    match view.store_of(apply)? {
        Some(store) if !view.has_pipeline() => {
            Err(Error::config(format!("no capture has stored a trail in {} yet", store.url)))
        }
        _ => Ok(()),
    }
}

/// Finds a capture by its id, or by its name, and returns it with the view that it is in.
pub(crate) fn find_capture(
    home: &Home,
    id: Option<u32>,
    name: Option<&str>,
) -> Result<(Home, Process)> {
    let stores = Stores::new(home);
    let own = match (name, id) {
        (Some(name), _) => home.find_capture(name)?,
        (None, id) => id.filter(|&id| home.is_prepared(Process::capture(id))),
    };
    if let Some(own) = own {
        return Ok((stores.view_of(Process::capture(own))?, Process::capture(own)));
    }
    let Some(name) = name else {
        let capture = Process::capture(id.map_or_else(|| only_capture(&stores), Ok)?);
        let view = if home.is_prepared(capture) {
            Some(stores.view_of(capture)?)
        } else {
            find_elsewhere(&stores, capture)?.map(|(_, view)| view)
        };
        return view
            .map_or_else(|| home.require_prepared(capture).map(|()| home.clone()), Ok)
            .map(|view| (view, capture));
    };
    for (_, view) in stores.views()? {
        if let Some(capture) = view.find_capture(name)? {
            return Ok((view, Process::capture(capture)));
        }
    }
    Ok((home.clone(), Process::capture(home.capture_named(name)?)))
}

/// The id of the home's only capture or, if it has none, of the only one in its stores.
fn only_capture(stores: &Stores) -> Result<u32> {
    let mut processes = stores.home().processes()?;
    if processes.iter().all(|process| process.kind != ProcessKind::Capture) {
        for (_, view) in stores.views()? {
            processes.extend(view.processes()?);
        }
    }
    processes.retain(|process| process.kind == ProcessKind::Capture);
    match processes[..] {
        [only] => Ok(only.id),
        _ => {
            Err(Error::usage(format!("id is missing, and there are {} captures", processes.len())))
        }
    }
}

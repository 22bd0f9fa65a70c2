//! What commands check in a process's store, and what they change of its record there.

use piste_home::{Flag, Home, Process, ProcessKind, ProcessRecord, Settings};
use piste_model::Result;
use piste_ops::{Publisher, Stores};
use piste_store::{CaptureIdentity, Store, UNSUITABLE};

use crate::parameters::current_folder;

/// Fails as the worker would at its store. It changes nothing but the probe of conditional writes.
pub(crate) fn check_store(home: &Home, process: Process, settings: &Settings) -> Result<()> {
    let Some(store) = home.store_for(process.kind, settings)? else { return Ok(()) };
    let store = Store::open(&store)?;
    if process.kind == ProcessKind::Capture {
        return store
            .block_on(store.check_claim(&CaptureIdentity::of(settings)?, &home.trail(process.id)));
    }
    store.block_on(store.require_capture_name(settings.capture_name().unwrap_or_default()))?;
    store.block_on(Publisher::new(home, process, settings, &store)?.stored_record()).map(drop)
}

/// Gives an apply the name of its store's capture, unless it has one. Then checks the store, and
/// returns the view in which to check the rest. A store that is out of reach gets a warning.
pub(crate) fn view_for_new_settings(
    home: &Home,
    process: Process,
    settings: &mut Settings,
) -> Result<Home> {
    if !settings.is_given("trailstore")
        && !matches!(home.store_for(process.kind, settings), Ok(Some(_)))
    {
        return Ok(home.clone());
    }
    let mut look = || {
        if process.kind == ProcessKind::Apply
            && settings.capture_name().is_none()
            && let Some(store) = settings.store()?
        {
            let store = Store::open(&store)?;
            let Some(name) = store.block_on(store.capture_name())? else { return Ok(home.clone()) };
            settings.update(&[("capturename".to_owned(), name)], &current_folder()?)?;
        }
        check_store(home, process, settings)?;
        if process.kind == ProcessKind::Apply {
            Stores::new(home).view_for(process.kind, settings)
        } else {
            Ok(home.clone())
        }
    };
    match look() {
        Err(error) if !error.has_code(UNSUITABLE) => {
            tracing::warn!("the store was not checked: {error}");
            Ok(home.clone())
        }
        outcome => outcome,
    }
}

/// Writes the record of an apply that has just been stored, so that the trail is kept for it from
/// now on. A running apply writes its own, and one that runs elsewhere keeps its record.
pub(crate) fn register_apply(home: &Home, process: Process, settings: &Settings) -> Result<()> {
    let Some(store) = settings.store()? else { return Ok(()) };
    if process.kind != ProcessKind::Apply || settings.apply_config(process.id).is_err() {
        return Ok(());
    }
    let store = Store::open(&store)?;
    let publisher = Publisher::new(home, process, settings, &store)?;
    let (own_id, is_running) = (home.id()?, home.is_running(process)?);
    store.block_on(async {
        let is_own = publisher.stored_record().await?.is_none_or(|record| record.home == own_id);
        if is_own && !is_running { publisher.publish(false).await } else { Ok(()) }
    })
}

/// Notes that an apply's target is promoted, or no longer. Its record in the store says so too, for
/// the apply may next be started on another host, or without its state.
pub(crate) fn set_promoted(home: &Home, apply: Process, promoted: bool) -> Result<()> {
    if let Some(store) = home.store_of(apply)? {
        let store = Store::open(&store)?;
        if let Some(record) = store.block_on(store.record(apply))? {
            store.block_on(store.write_record(&ProcessRecord { promoted, ..record }))?;
        }
    }
    if promoted {
        home.set_flag(apply, Flag::Promoted)
    } else {
        home.clear_flag(apply, Flag::Promoted)
    }
}

/// Says what stays behind in the store that a process is leaving.
pub(crate) fn warn_of_store_left(process: Process, before: &Settings, after: &Settings) {
    let url_of = |settings: &Settings| settings.store().ok().flatten().map(|store| store.url);
    let Some(old) = url_of(before).filter(|old| url_of(after).as_ref() != Some(old)) else {
        return;
    };
    if process.kind == ProcessKind::Capture {
        tracing::warn!(
            "once {process} restarts, applies that read {old} get no more changes. Alter each of \
             them too, and then delete that folder"
        );
    } else {
        tracing::warn!(
            "{process} goes on holding files in {old}. If a capture still writes there, run piste \
             remove {} on a host where this apply is not prepared",
            process.selector()
        );
    }
}

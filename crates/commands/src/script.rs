//! `script=1` on a process: the SQL that a DBA has to run before it can work.

use piste_capture_loop::first_tables_to_capture;
use piste_connector::{Catalog, Source};
use piste_databases::{Database, PrepareMode, Role, SnapshotIsolation, with_source};
use piste_home::{CaptureConfig, Home, Process, ProcessKind, Settings};
use piste_model::Result;
use piste_ops::Stores;
use piste_ops::output::block_on;
use piste_trail::Writer;
use uuid::Uuid;

/// All the statements that the process needs, those that prepare its database included.
pub(crate) fn script_for(
    home: &Home,
    process: Process,
    settings: &Settings,
    snapshots: SnapshotIsolation,
) -> Result<Vec<String>> {
    match process.kind {
        ProcessKind::Capture => {
            let config = settings.capture_config(process.id)?;
            // Some of the source's objects are named after the trail.
            let trail_id = existing_or_new_trail(home, &config)?;
            block_on(capture_script(&config, trail_id, snapshots))
        }
        ProcessKind::Apply => target_script(settings),
        ProcessKind::Merge => {
            let mut script = target_script(settings)?;
            script.push(piste_merge_controller::GRANTS.to_owned());
            Ok(script)
        }
    }
}

fn target_script(settings: &Settings) -> Result<Vec<String>> {
    let connection = settings.connection()?;
    block_on(Database::of(&connection)?.prepare(
        Role::Target,
        PrepareMode::Script,
        SnapshotIsolation::Allow,
    ))
}

/// The identity of the capture's trail, which is created if there is none.
fn existing_or_new_trail(home: &Home, config: &CaptureConfig) -> Result<Uuid> {
    let trail = home.trail(config.id);
    let in_store = || -> Result<_> {
        Ok(Stores::new(home)
            .view_for(ProcessKind::Capture, &config.settings)?
            .trail(config.id)
            .end()?)
    };
    if let Some(end) = trail.end()?.map_or_else(in_store, |end| Ok(Some(end)))? {
        return Ok(end.trail);
    }
    let _lock = home.lock_process(Process::capture(config.id))?;
    let writer = Writer::open(&trail, config.segment_bytes)?;
    Ok(writer.trail_id())
}

async fn capture_script(
    config: &CaptureConfig,
    trail_id: Uuid,
    snapshots: SnapshotIsolation,
) -> Result<Vec<String>> {
    let for_tables =
        with_source!(config, connect => tables_script(connect(trail_id).await?, config).await);
    let database = Database::of(&config.connection)?;
    let mut script = database.prepare(Role::Source, PrepareMode::Script, snapshots).await?;
    script.extend(for_tables?);
    Ok(script)
}

/// The statements that enable capture for the tables whose rows are selected.
async fn tables_script(mut source: impl Source, config: &CaptureConfig) -> Result<Vec<String>> {
    let listing = source.catalog().tables(&[]).await?;
    let mut tables = first_tables_to_capture(config, &listing)?;
    tables.retain(|table| config.dml.has(&table.name));
    source.script(&tables).await
}

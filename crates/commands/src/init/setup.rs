//! Carries a plan out: prepares the databases or writes their SQL, and stores the processes.

use std::collections::BTreeSet;

use piste_databases::{Database, PrepareMode, Role, SnapshotIsolation};
use piste_home::{Home, Process, RequestKind};
use piste_model::{Error, Result};
use piste_ops::output::block_on;

use super::plan::Plan;
use crate::parameters::ALL_TABLES;
use crate::prepare::save;
use crate::problems::{find_problems, name_subject};
use crate::script::script_for;
use crate::tables::capture_state;

/// Returns what it did, a line each. Each step is safe to repeat.
pub(super) fn prepare_and_store(home: &Home, plan: &Plan) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    // The target comes first, so that a failure there leaves the application's database alone.
    for (role, snapshots) in
        [(Role::Target, SnapshotIsolation::Allow), (Role::Source, plan.snapshots)]
    {
        let is_new_source = role == Role::Source && plan.is_new_capture;
        if plan.unprepared.contains(&role) || is_new_source {
            let prepared = block_on(Database::of(plan.connection(role))?.prepare(
                role,
                PrepareMode::Execute,
                snapshots,
            ));
            let actions =
                prepared.map_err(|error| error.context(format!("cannot prepare the {role}")))?;
            if !actions.is_empty() {
                lines.push(format!("Prepared the {role}: {}", actions.join(", ")));
            }
        }
    }
    lines.extend(store(home, plan)?);
    if lines.is_empty() {
        lines.push("All of this was set up already".to_owned());
    }
    Ok(lines)
}

/// Returns the SQL for both databases. Some of it is named after the stored capture's trail.
pub(super) fn store_and_script(home: &Home, plan: &Plan) -> Result<Vec<String>> {
    store(home, plan)?;
    let mut script = vec!["-- In the source database:".to_owned()];
    script.extend(script_for(
        home,
        Process::capture(plan.capture.id),
        &plan.capture.settings,
        plan.snapshots,
    )?);
    script.push("-- In the target database:".to_owned());
    script.extend(script_for(
        home,
        Process::apply(plan.apply.id),
        &plan.apply.settings,
        plan.snapshots,
    )?);
    let target = Database::of(&plan.apply.connection)?;
    let schemas: BTreeSet<_> = plan.target_names().into_iter().map(|name| name.schema).collect();
    script.extend(schemas.iter().flat_map(|schema| target.schema_script(schema)));
    Ok(script)
}

fn store(home: &Home, plan: &Plan) -> Result<Vec<String>> {
    let (capture, apply) = (Process::capture(plan.capture.id), Process::apply(plan.apply.id));
    let mut lines = Vec::new();
    let stored = |process| format!("Stored {process} in {}", home.config_file(process).display());
    if plan.is_new_capture {
        save(home, capture, None, &plan.capture.settings)?;
        lines.push(stored(capture));
    }
    if !plan.is_new_apply {
        return Ok(lines);
    }
    // The apply is stored first, since it keeps the trail's files of its load from being deleted.
    save(home, apply, None, &plan.apply.settings)?;
    lines.push(stored(apply));
    let has_started = !capture_state(home, capture.id)?.tables.is_empty();
    if has_started && !plan.is_way_back {
        home.request(capture, RequestKind::reload(ALL_TABLES.to_owned(), None, Some(apply.id)))?;
        lines.push(format!("Asked {capture} to load every table for {apply}"));
    }
    Ok(lines)
}

/// What only shows once the databases are prepared.
pub(super) fn remaining_problems(home: &Home, plan: &Plan) -> Vec<Error> {
    let processes = [Process::capture(plan.capture.id), Process::apply(plan.apply.id)];
    processes
        .into_iter()
        .flat_map(|process| name_subject(process, &find_problems(home, process)))
        .collect()
}

//! `promote` brings an apply's target up to date, and hands it to the application.

use std::time::Duration;

use piste_apply_loop::Routes;
use piste_connector::{Inventory, TargetAdmin};
use piste_databases::{Database, with_target};
use piste_home::{
    ApplyConfig, CaptureConfig, Connection, Flag, Home, Process, ProcessKind, RequestKind,
};
use piste_model::{Checkpoint, Error, Result, SourcePoint, TableState};
use piste_ops::output::{Output, block_on};
use piste_ops::{ProcessStatus, control};
use piste_trail::CaptureState;
use serde_json::json;

use crate::apply_checks::damaged_tables;
use crate::hosts::view_of_own_apply;
use crate::parameters::Parameters;
use crate::promote_inventory::ReplicatedTables;
use crate::results::json_about;
use crate::store_checks::set_promoted;
use crate::tables::capture_state;

/// A source that is silent for this long counts as out of reach.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(20);

/// The kinds of object that the application may miss in a promoted target.
const NEVER_COPIED: [&str; 4] = [
    "indexes other than each table's key",
    "defaults, check constraints and foreign keys, unless a replayed statement added them",
    "code: views, procedures, functions and triggers",
    "SQL Server's computed columns, sequences that no column owns, users and grants",
];

/// What a promotion has done, and what it has left.
struct Promotion {
    point: SourcePoint,
    /// Why the source's last transactions may be missing, if they may.
    not_caught_up: Option<Error>,
    actions: Vec<String>,
    incomplete: Vec<String>,
    /// What keeps tables from being captured, or is wrong with those in the target.
    problems: Vec<String>,
    /// The source's objects that the target lacks, if the source could be asked.
    lacking: Option<Vec<String>>,
}

pub fn run(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&["process", "id", "force"])?;
    let is_forced = parameters.take_switch("force")?;
    let process = parameters.take_prepared(home, ProcessKind::Apply)?;
    let home = &view_of_own_apply(home, process)?;
    let config = &home.apply_config(process.id)?;
    require_promotable(home, process)?;
    let capture = home.capture_config(home.capture_named(&config.capture_name)?)?;
    if !is_forced {
        require_only_current_rows(config, &capture_state(home, capture.id)?)?;
    }

    let is_promoted = home.has_flag(process, Flag::Promoted);
    let not_caught_up = if is_promoted {
        Some(Error::config("it was promoted before"))
    } else {
        match catch_up_with_source(home, &capture) {
            Ok(()) => None,
            Err(error)
                if (error.is_transient() && !error.has_code(control::STORE_OUTAGE))
                    || is_forced =>
            {
                Some(error)
            }
            Err(error) => {
                return Err(error.advice(
                    "The source's last changes could not be read, so the copy was not promoted. \
                     To promote it without them, add force=1",
                ));
            }
        }
    };
    control::stop(home, process)?;
    if !is_promoted
        && let Err(error) = control::run_once(home, process)
        && !is_forced
    {
        return Err(error.advice(
            "The copy lacks changes that the trail has, so it was not promoted. \
             To promote it without them, add force=1",
        ));
    }

    let _lock = home.lock_process(process)?;
    home.refresh()?;
    let checkpoint = home.checkpoint(process.id)?.unwrap_or_default();
    let state = capture_state(home, capture.id)?;
    let incomplete = incomplete_tables(config, &state, &checkpoint);
    let mut problems = damaged_tables(home, config, &checkpoint)?;
    if not_caught_up.is_none() {
        problems.extend(ProcessStatus::of(home, Process::capture(capture.id)).problems);
        if !is_forced {
            require_complete(&incomplete, &problems)?;
        }
    }
    let tables = ReplicatedTables::of(&state, &Routes::new(config));
    let source = source_inventory(&capture).ok();
    let issued = source.as_ref().map(|source| tables.issued(source)).unwrap_or_default();
    set_promoted(home, process, true)?;
    let actions = block_on(async {
        with_target!(home, config, connect => connect().await?.promote(&tables.in_target(), &issued).await)
    })?;
    let target = block_on(Database::of(&config.connection)?.inventory())?;
    let promotion = Promotion {
        incomplete,
        problems,
        point: checkpoint.point.unwrap_or_default(),
        not_caught_up,
        actions,
        lacking: source.map(|source| tables.lacking(&source, &target)),
    };
    print(process, &promotion, output)
}

/// Has all that the source has committed written to the trail. The error is transient if the
/// source is out of reach.
fn catch_up_with_source(home: &Home, capture: &CaptureConfig) -> Result<()> {
    // A source that refuses the login is out of reach too.
    if !matches!(capture.connection, Connection::Copied(_)) {
        source_inventory(capture).map_err(Error::transient)?;
    }
    control::request_and_wait(home, Process::capture(capture.id), RequestKind::Drain)
}

fn source_inventory(capture: &CaptureConfig) -> Result<Inventory> {
    block_on(async {
        let inventory = Database::of(&capture.connection)?.inventory();
        let outcome = tokio::time::timeout(SOURCE_TIMEOUT, inventory).await;
        outcome.map_err(|_| Error::transient("the source does not answer"))?
    })
}

fn require_promotable(home: &Home, process: Process) -> Result<()> {
    if home.settings(process)?.database_type()?.can_be_promoted {
        return Ok(());
    }
    let promotable = home.database_types().iter().filter(|database| database.can_be_promoted);
    let titles: Vec<_> = promotable.map(|database| database.title).collect();
    Err(Error::usage(format!("only a {} copy can be promoted", titles.join(" or "))))
}

/// Refuses a copy with past rows, which an application would take for current ones.
fn require_only_current_rows(config: &ApplyConfig, state: &CaptureState) -> Result<()> {
    let routes =
        Routes::new(config).all(state.tables.values().map(|table| &table.definition.table));
    let Some(route) = routes.iter().find(|route| route.mode.keeps_past()) else { return Ok(()) };
    Err(Error::config(format!(
        "{} has writemode={}, so an application would find rows in it that the source no longer \
         has. To promote the copy as it is, add force=1",
        route.name(),
        route.mode
    )))
}

/// Refuses a copy that lacks what the source could still give it.
fn require_complete(incomplete: &[String], problems: &[String]) -> Result<()> {
    let mut causes = problems.to_vec();
    if !incomplete.is_empty() {
        causes.push(format!("These tables are incomplete: {}", incomplete.join(", ")));
    }
    Error::all(causes.into_iter().map(Error::data)).map_err(|error| {
        error.advice("The copy was not promoted. To promote it as it is, add force=1")
    })
}

/// The sorted names of the tables that are not live in the target, or that need a reload.
fn incomplete_tables(
    config: &ApplyConfig,
    state: &CaptureState,
    checkpoint: &Checkpoint,
) -> Vec<String> {
    let mut names = Vec::new();
    for (id, table) in &state.tables {
        let name = &table.definition.table.name;
        let metadata = &table.definition.metadata;
        let is_complete = matches!(checkpoint.state(*id), TableState::Live { .. })
            && !checkpoint.needs_reload.contains_key(id)
            && metadata.needs_reload.is_none()
            && metadata.pause.is_none();
        if !is_complete && config.mapping.excluded_by(name).is_none() {
            names.push(name.to_string());
        }
    }
    names.sort();
    names
}

fn print(process: Process, promotion: &Promotion, output: &mut Output) -> Result<()> {
    let Promotion { point, not_caught_up, actions, incomplete, problems, lacking } = promotion;
    let time = point.time.format("%F %T");
    let mut lines = vec![format!(
        "Promoted the target of {process}. It has every transaction through {} ({time} UTC).",
        point.position
    )];
    if let Some(cause) = not_caught_up {
        lines.push(format!(
            "Whatever the source committed after that is missing, as it was not read: {cause}"
        ));
    }
    for action in actions {
        lines.push(format!("  {action}"));
    }
    if !incomplete.is_empty() {
        lines.push(format!("These tables are incomplete: {}", incomplete.join(", ")));
    }
    lines.extend(problems.iter().cloned());
    lines.push(match lacking {
        Some(lacking) if lacking.is_empty() => {
            "It lacks none of the source's indexes, constraints, defaults, triggers, views or \
             routines, going by their names. Users and grants were not compared."
                .to_owned()
        }
        Some(lacking) => format!(
            "It lacks users and grants, unless you made them, and:\n  {}",
            lacking.join("\n  ")
        ),
        None => format!(
            "Sequences have moved only past the rows here, and may issue a value that the source \
             has issued. Never copied:\n  {}",
            NEVER_COPIED.join("\n  ")
        ),
    });
    let result = json!({
        "position": point.position,
        "caught_up": not_caught_up.is_none(),
        "actions": actions,
        "incomplete": incomplete,
        "problems": problems,
        "lacking": lacking,
        "never_copied": NEVER_COPIED,
    });
    output.result(&json_about(process, result), lines.join("\n"))
}

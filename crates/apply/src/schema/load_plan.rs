//! Decides how a newly defined table is loaded, and in which state it goes on. No I/O.

use piste_connector::{ExistingTable, IfExists};
use piste_home::{ApplyConfig, MSSQL};
use piste_model::{
    Destination, Error, ErrorScope, LoadKey, LoadOption, Loading, Result, Role, TableState,
    WriteMode,
};
use piste_trail::Definition;

use crate::transform::route::Route;

/// What a definition asks of the target's table, beyond its DDL.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum TableStart {
    /// Nothing. The table goes on in this state.
    Continue(TableState),
    /// It has to be there, and is then loaded with this option, if any.
    Prepare { option: Option<LoadOption>, if_exists: IfExists },
}

/// What the target has under a table's name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    NoTable,
    EmptyTable,
    Rows,
}

pub(super) fn was_created(definition: &Definition) -> bool {
    definition.ddl.as_ref().is_some_and(|ddl| ddl.created)
}

/// `load` is the option of the load that this apply takes, if any. `earlier` is the table's state
/// before the definition, or `None` if it is new to this apply.
pub(super) fn table_start(
    config: &ApplyConfig,
    route: &Route,
    definition: &Definition,
    load: Option<LoadOption>,
    earlier: Option<&TableState>,
) -> TableStart {
    let on_create = config.on_create.option_for(route.name()).filter(|_| was_created(definition));
    let recreates_on_create = on_create == Some("recreate");
    let option = match (load, earlier) {
        // Its load was abandoned, and none takes its place.
        (None, Some(TableState::Loading(abandoned))) if abandoned.stays_live => {
            return TableStart::Continue(TableState::LiveUntilReload);
        }
        (None, Some(TableState::Loading(_))) => {
            return TableStart::Continue(TableState::AwaitingReload);
        }
        (None, Some(state)) => return TableStart::Continue(state.clone()),
        (None, None) => None,
        (Some(_), _) if recreates_on_create => Some(LoadOption::Recreate),
        (Some(_), _) if on_create.is_some() => Some(LoadOption::Append),
        // What an abandoned load has written, or was to replace, must go.
        (Some(option), Some(TableState::Loading(abandoned)))
            if abandoned.discards_earlier_rows() && !option.replaces_rows() =>
        {
            Some(LoadOption::Delete)
        }
        (Some(option), _) => Some(option),
    };
    let recreate = recreates_on_create || option == Some(LoadOption::Recreate);
    let if_exists = if recreate { IfExists::Replace } else { IfExists::Keep };
    TableStart::Prepare { option, if_exists }
}

/// The state in which a load starts. It refuses a load that could double or mix rows, and
/// then names the command to `reload` the table.
pub(super) fn loading_state(
    route: &Route,
    definition: &Definition,
    mut option: LoadOption,
    found: Found,
    existing: &ExistingTable,
    reload: &str,
) -> Result<Loading> {
    let name = route.name();
    let stays_live = route.mode.keeps_past();
    // The load has all that the table's own changes bring meanwhile, and must not add that again.
    let has_no_current_rows =
        found != Found::Rows || (was_created(definition) && option != LoadOption::Append);
    if stays_live && has_no_current_rows {
        option = LoadOption::Truncate;
    }
    if found == Found::Rows && !option.replaces_rows() && option != LoadOption::Append {
        let refusal = |message: String| Err(Error::data(message).within(ErrorScope::Table));
        if was_created(definition) {
            return refusal(format!(
                "{name} was created at the source, and its target table has rows already. \
                 Choose with ddlcreate={name}:skip or :recreate"
            ));
        }
        if route.table.is_keyless() {
            return refusal(format!(
                "{name} has no key and its target table has rows, so a load could double them. \
                 Choose: {reload} option=T replaces its rows, and option=A keeps them \
                 (:T and :A in loadinclude)"
            ));
        }
    }
    let needs_scratch = match found {
        Found::NoTable => false,
        // Its merge table may have rows.
        Found::EmptyTable => route.mode == WriteMode::Staging,
        Found::Rows => true,
    };
    let omits_changed_rows =
        existing.has_other_unique_index && !stays_live && can_replay_whole_rows(route);
    let into = if needs_scratch || route.upserts || omits_changed_rows || stays_live {
        Destination::Scratch
    } else {
        Destination::Table
    };
    let exact = option.replaces_rows() || !(needs_scratch || route.upserts);
    Ok(Loading {
        option,
        into,
        exact,
        generation: 0,
        rows_after: None,
        changes_after: None,
        omits_changed_rows,
        stays_live,
        key: LoadKey::Kept,
        ended: None,
    })
}

/// Whether a new table's key can be built after its load. It must be a plain copy of the source's
/// key, so that no two loaded rows have the same.
pub(super) fn can_build_key_later(route: &Route, definition: &Definition) -> bool {
    let table = &route.table;
    let source = definition.source();
    let is_in_source_key = |id| source.key.iter().any(|&index| source.columns[index].id == id);
    let is_copy_of_source_key = |&index: &usize| {
        let column = &table.columns[index];
        let keeps_values = column.role == Role::Copied && !column.retyped;
        is_in_source_key(column.id) && keeps_values && !column.nullable
    };
    route.mode == WriteMode::Replica
        && table.declared_key.is_none()
        && table.partitioning.is_none()
        && !table.is_keyless()
        && table.key.len() == source.key.len()
        && table.key.iter().all(is_copy_of_source_key)
}

/// Whether the replay after a load alone can bring every row that has changed meanwhile. A source
/// that leaves cells out reads a table with a second unique index from one snapshot instead.
fn can_replay_whole_rows(route: &Route) -> bool {
    let source = &route.projection.source;
    let has_computed_key =
        route.table.key.iter().any(|&index| route.table.columns[index].role != Role::Copied);
    source.dialect == MSSQL
        && !route.table.is_keyless()
        && !has_computed_key
        && route.filters.is_empty()
}

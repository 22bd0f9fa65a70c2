//! What the capture tells its operator about tables, while it goes on with the rest.

use piste_connector::{ListedTable, reload_command};
use piste_home::CaptureConfig;
use piste_model::Error;
use piste_trail::{CaptureState, Pause};

/// Tables that wait for a reload that cannot start by itself.
pub(crate) fn problems(
    config: &CaptureConfig,
    state: &CaptureState,
    listing: &[ListedTable],
) -> Vec<Error> {
    let definitions = state.tables.values().map(|table| &table.definition);
    let waiting = definitions.filter(|definition| {
        matches!(definition.metadata.pause, None | Some(Pause::UntilReloaded))
    });
    let problem = |definition: &piste_trail::Definition| {
        let (name, reason) = (&definition.shape().name, definition.metadata.needs_reload.as_ref()?);
        let meanwhile = if definition.metadata.pause.is_some() {
            "it is not replicated"
        } else {
            "some of its values are missing"
        };
        let problem =
            Error::data(format!("{name} needs a reload, because {reason}; until then {meanwhile}"));
        let listed = listing.iter().find(|listed| listed.object == definition.source().object);
        let limit = config.auto_reload_rows;
        if limit > 0 && listed.is_some_and(|listed| listed.rows <= limit) {
            return Some(problem.advice("It reloads by itself once it can be captured"));
        }
        Some(problem.advice(format!(
            "Only tables of up to autoreloadrows={limit} reload by themselves: run {}",
            reload_command(config.id, Some(name))
        )))
    };
    waiting.filter_map(problem).collect()
}

pub(crate) fn notices(
    config: &CaptureConfig,
    state: &CaptureState,
    listing: &[ListedTable],
) -> Vec<String> {
    let mut notices = Vec::new();
    for definition in state.tables.values().map(|table| &table.definition) {
        let (name, metadata) = (&definition.shape().name, &definition.metadata);
        notices.extend(match metadata.pause {
            Some(Pause::Gone) => Some(format!("{name} has drifted: it was dropped at the source, and is outside the DDL masks, so targets keep it")),
            Some(Pause::Released) => Some(format!("{name} is released, and not replicated until piste release end id={} table={}", config.id, name.shell_mask())),
            _ => (!metadata.drift.is_empty()).then(|| {
                format!(
                    "{name} has drifted: {}. It is outside the DDL masks, so targets keep its shape. To follow, run {} option=R",
                    metadata.drift.join(", "),
                    reload_command(config.id, Some(name))
                )
            }),
        });
    }
    let names = || listing.iter().map(|listed| &listed.name);
    for (parameter, masks) in
        [("dmlinclude", &config.dml.include), ("ddlinclude", &config.ddl.include)]
    {
        let idle = masks.iter().filter(|mask| !names().any(|name| mask.matches(name)));
        notices.extend(idle.map(|mask| format!("{parameter}: {mask} matches no table")));
    }
    let idle = config
        .load_include
        .iter()
        .filter(|mask| !names().any(|name| mask.matches(name) && config.dml.has(name)));
    notices.extend(
        idle.map(|mask| format!("loadinclude: {mask} matches no table that dmlinclude selects")),
    );
    // An excluded table is known only by its name.
    let excluded = names().filter(|name| config.mapping.excluded_by(name).is_some());
    let excluded = excluded
        .map(|name| piste_model::TableDef::new(0, name.clone(), Vec::new(), Vec::new()).into());
    let shapes: Vec<_> = state
        .tables
        .values()
        .map(|table| table.definition.shape().clone())
        .chain(excluded)
        .collect();
    notices.extend(config.mapping.idle_rules(&shapes));
    notices
}

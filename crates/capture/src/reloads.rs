//! What the operator's reload requests mean for each table. No I/O.

use piste_home::{Request, RequestKind};
use piste_model::{Error, LoadOption, LoadPlan, Result, TableName};
use piste_rules::Masks;
use piste_trail::CaptureState;
use uuid::Uuid;

use crate::define::{known_names, merge_loads};

/// The reloads that operators have requested and the trail has not carried out, oldest first.
pub(crate) struct Reloads(Vec<Reload>);

struct Reload {
    request: Uuid,
    tables: Masks,
    load: LoadPlan,
}

impl Reloads {
    pub(crate) fn new(state: &CaptureState, requests: &[Request]) -> Result<Self> {
        let mut reloads = Vec::new();
        for request in requests {
            if let RequestKind::Reload { tables, option, apply, is_implicit } = &request.action
                && !state.requests.contains(&request.id)
            {
                reloads.push(Reload {
                    request: request.id,
                    tables: tables.parse().map_err(Error::config)?,
                    load: LoadPlan {
                        option: *option,
                        applies: apply.map(|apply| vec![apply]),
                        is_implicit: *is_implicit,
                        exceptions: Vec::new(),
                    },
                });
            }
        }
        Ok(Self(reloads))
    }

    pub(crate) fn request_ids(&self) -> Vec<Uuid> {
        self.0.iter().map(|reload| reload.request).collect()
    }

    /// The one load that serves every request for a table with any of these names.
    pub(crate) fn load_for(&self, names: &[&TableName]) -> Option<LoadPlan> {
        let names_table = |reload: &&Reload| names.iter().any(|name| reload.tables.matches(name));
        self.0.iter().filter(names_table).map(|reload| reload.load.clone()).reduce(merge_loads)
    }
}

/// The tables whose changes would still be needed after the requested reloads: those that are
/// followed, that the source still has by their names, and whose rows the requests do not replace
/// for every apply.
pub(crate) fn not_reloaded(
    state: &CaptureState,
    is_present: impl Fn(&TableName) -> bool,
    requests: &[Request],
) -> Result<Vec<TableName>> {
    let reloads = Reloads::new(state, requests)?;
    let mut left_out = Vec::new();
    for table in state.tables.values() {
        let definition = &table.definition;
        let names = known_names(definition);
        let is_replaced = reloads
            .load_for(&names)
            .is_some_and(|load| load.is_for_all_with(LoadOption::replaces_rows));
        if definition.has_changes() && !is_replaced && names.iter().any(|name| is_present(name)) {
            left_out.push(definition.unmapped().name.clone());
        }
    }
    Ok(left_out)
}

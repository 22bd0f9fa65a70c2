//! Decides whether a reload may replace a table's rows, where no operator has said so. A target can
//! hold rows that exist nowhere else.

use std::collections::HashMap;

use piste_model::{LoadPlan, Op, Result, Seq, TableName};
use piste_trail::CapturedTable;

use crate::context::Context;
use crate::neighbors::{Neighbors, OtherWriter};
use crate::transform::route::Route;

/// What an apply does with a load that is to replace a table's rows.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ReloadVerdict {
    Replace,
    /// The table keeps every deleted row, so the load only has to add and update.
    KeepRows,
    /// Either option could lose these rows, so an operator has to choose.
    Ask {
        rows_at_risk: String,
    },
}

/// Judges the loads of one apply, by its filters and by the other pipelines of its home.
pub(crate) struct ReloadGuard<'a> {
    context: &'a Context<'a>,
    neighbors: Neighbors<'a>,
    other_writers: HashMap<TableName, Vec<OtherWriter>>,
}

impl<'a> ReloadGuard<'a> {
    pub(crate) fn new(context: &'a Context<'a>) -> Result<Self> {
        let neighbors = Neighbors::of(&context.worker.home, context.config)?;
        Ok(Self { context, other_writers: neighbors.writers_with_trail()?, neighbors })
    }

    /// The other applies of the home that write the target's table of this name.
    pub(crate) fn other_writers(&self, name: &TableName) -> &[OtherWriter] {
        let name = self.context.routes.catalog_name(name);
        self.other_writers.get(&name).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn verdict(&self, route: &Route, load: &LoadPlan) -> ReloadVerdict {
        if !load.is_implicit {
            return ReloadVerdict::Replace;
        }
        let ask = |rows_at_risk| ReloadVerdict::Ask { rows_at_risk };
        if let Some(apply) = self.neighbors.reverse_apply(&route.table.name) {
            return ask(format!("changes that apply {apply} has not taken back to the source"));
        }
        let is_reached = |other: &&OtherWriter| !route.has_other_shard_than(&other.route);
        if let Some(other) = self.other_writers(&route.table.name).iter().find(is_reached) {
            return ask(format!("the rows that apply {} writes", other.apply));
        }
        let keeping: Vec<_> = route.filters.iter().filter(|filter| filter.keeps_rows()).collect();
        let Some(first) = keeping.first() else { return ReloadVerdict::Replace };
        let keeps_all_deleted = keeping.iter().any(|filter| filter.condition.is_none());
        let keeps_old_values = keeping.iter().any(|filter| filter.ops.contains(&Op::Update));
        if keeps_all_deleted && !keeps_old_values && !route.table.is_keyless() {
            ReloadVerdict::KeepRows
        } else {
            ask(format!("the rows that filter={} has kept", first.id))
        }
    }

    /// The record that announces the table's last load for this apply, if that is sure to replace
    /// its rows. All that comes before it may then be passed over.
    pub(crate) fn replaced_at(&self, table: &CapturedTable, has_earlier_past: bool) -> Option<Seq> {
        let (seq, load) = table.last_load_for(self.context.config.id)?;
        let route = self.context.routes.of(&table.definition.table)?;
        let has_past = route.mode.keeps_past() || has_earlier_past;
        if has_past && !table.loses_past(self.context.config.id) {
            return None;
        }
        let replaces =
            load.option.replaces_rows() && self.verdict(&route, load) == ReloadVerdict::Replace;
        replaces.then_some(seq)
    }
}

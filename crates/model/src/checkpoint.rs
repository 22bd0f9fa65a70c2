use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Position, Seq, SourcePoint, Suspension, TableId, TableName, TableState};

/// Names one version of the checkpoint in a target. The fence compares it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommitId {
    /// Rises with each new owner.
    pub epoch: u64,
    /// Rises with each write.
    pub number: u64,
}

/// How far an apply has come. The target holds it, in the same transaction as the rows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub trail: Uuid,
    /// Everything through this number is in the target, except where `tables` says otherwise.
    pub seq: Seq,
    pub point: Option<SourcePoint>,
    /// Transactions before this position are passed over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skip_before: Option<Position>,
    /// Limits `skip_before` to the transactions from this position on. A table that is suspended
    /// or loading still needs the earlier ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skip_from: Option<Position>,
    /// The ranges that earlier resets have skipped, while such a table may still come by them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_skips: Vec<Range<Position>>,
    /// Per table, how many steps of its next DDL are done. The step after them is safe to repeat.
    /// Zero says that the DDL has begun: the table is being dropped or created, or its rows are retired.
    #[serde(rename = "ddl", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ddl_steps_done: BTreeMap<TableId, usize>,
    /// The rules under which a table's `ddl_steps_done` were counted, if those have changed since.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ddl_rules: BTreeMap<TableId, RecordedRules>,
    /// Tables that get their key and NOT NULL constraints once their rows are complete.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unconstrained: BTreeSet<TableId>,
    /// Tables whose DDL has failed or was skipped, so that their target table does not have the
    /// name in their definition: each with the name that it does have, or `None` if there is no
    /// such table. A table that has the defined name belongs to someone else.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub target_names: BTreeMap<TableId, Option<TableName>>,
    /// The rules that the rows are written under. Earlier releases did not record them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rules: Option<RecordedRules>,
    /// Tables that may lack rows or hold outdated values until they are reloaded. They go on
    /// taking changes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub needs_reload: BTreeMap<TableId, NeededReload>,
    /// By table: the names of columns that a new rule has left out. They keep their old values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub abandoned_columns: BTreeMap<TableId, BTreeSet<String>>,
    /// By table: the names of columns that a new rule gives it, and that are still to be added.
    /// A table is also listed until its `abandoned_columns` allow NULL.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub columns_to_add: BTreeMap<TableId, BTreeSet<String>>,
    /// By table: each name that a meta column may still have, the oldest first, with the one that
    /// it is to get.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub columns_to_rename: BTreeMap<TableId, Vec<(String, String)>>,
    /// By table: the names of the columns that mark past rows under a write mode which it has left.
    /// It is not written while its target table has one of them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub old_markers: BTreeMap<TableId, BTreeSet<String>>,
    /// The target's tables that were replicated once, and have missed all changes since.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub abandoned_tables: BTreeSet<TableName>,
    /// The target's tables that the source has dropped, and that stay since they keep their past.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub dropped_tables: BTreeSet<TableName>,
    /// Those of `dropped_tables` whose drop a suspended table has yet to come by, each with the
    /// number of that record.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drops: Vec<(TableName, Seq)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub substitute_names: Vec<SubstituteName>,
    /// A checksum of the trail's definitions at `seq`, by which `piste recover` knows them again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub definitions: Option<u32>,
    /// The last order number given to a staging row.
    #[serde(rename = "order", default)]
    pub last_staging_order: i64,
    /// The operator's request that was carried out last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Uuid>,
    /// A table that is absent here is live and exact, which keeps the usual checkpoint small.
    pub tables: BTreeMap<TableId, TableState>,
}

/// While a table that catches up is to have `name` in the target, it has `substitute`, because
/// a later record has given that name to another table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubstituteName {
    pub table: TableId,
    pub name: TableName,
    pub substitute: TableName,
}

/// Why a table needs a reload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NeededReload {
    pub cause: String,
    /// The table has to be created anew, since its key or a column's type differs.
    pub needs_new_table: bool,
    /// A load that was to keep the table's rows has been given up, so another of that kind will do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_keep_rows: bool,
    /// Tells the operator the cause and the command, by the table's present name.
    pub message: String,
}

/// An apply's values of the parameters that decide what its tables hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RecordedRules {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub map: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub filter: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub subset: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writemode: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metacolumns: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metanames: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schemaprefix: Option<String>,
    /// Recorded only if it is `lower`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identifiers: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cuttimes: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numerictype: Option<String>,
}

impl Checkpoint {
    pub fn start(trail: Uuid) -> Self {
        Self { trail, ..Self::default() }
    }

    pub fn position(&self) -> Option<&Position> {
        self.point.as_ref().map(|point| &point.position)
    }

    pub fn state(&self, table: TableId) -> &TableState {
        self.tables.get(&table).unwrap_or(&TableState::EXACT)
    }

    pub fn set_state(&mut self, table: TableId, state: TableState) {
        if state == TableState::EXACT {
            self.tables.remove(&table);
        } else {
            self.tables.insert(table, state);
        }
    }

    pub fn mark_inexact(&mut self, table: TableId) {
        self.tables.entry(table).or_insert(TableState::EXACT).mark_inexact();
    }

    /// Whether every table is live, and none needs a reload.
    pub fn is_complete(&self) -> bool {
        self.tables.values().all(|state| matches!(state, TableState::Live { .. }))
            && self.needs_reload.is_empty()
    }

    /// A message for each table that needs a reload. A suspended one has to be resumed first, and
    /// may be renamed or gone by then.
    pub fn reload_messages(&self) -> Vec<String> {
        let mut messages = Vec::new();
        for (&id, needed) in &self.needs_reload {
            if !matches!(self.state(id), TableState::Suspended(_)) {
                messages.push(needed.message.clone());
            }
        }
        messages
    }

    /// Removes all that it says about a table that has left the trail.
    pub fn forget_table(&mut self, table: TableId) {
        self.tables.remove(&table);
        self.unconstrained.remove(&table);
        self.target_names.remove(&table);
        self.substitute_names.retain(|used| used.table != table);
        self.needs_reload.remove(&table);
        self.abandoned_columns.remove(&table);
        self.columns_to_add.remove(&table);
        self.columns_to_rename.remove(&table);
        self.old_markers.remove(&table);
    }

    /// Whether the table is live, and no DDL on it is half done. Midway, its name may be another's.
    pub fn is_live_as_defined(&self, table: TableId) -> bool {
        matches!(self.state(table), TableState::Live { .. })
            && !self.ddl_steps_done.contains_key(&table)
    }

    /// Whether the table may have past rows from an earlier `writemode`.
    pub fn has_earlier_past(&self, table: TableId) -> bool {
        self.old_markers.contains_key(&table)
    }

    /// Whether the table is suspended, and is being read from where it stands. A load that has ended
    /// is published first, once the table has been brought in line with new settings.
    pub fn is_catching_up(&self, table: TableId) -> bool {
        let TableState::Suspended(suspension) = self.state(table) else { return false };
        let has_ended_load = suspension.state_to_resume.ended_load().is_some();
        suspension.resuming && (!has_ended_load || self.is_due_for_new_columns(table))
    }

    /// Whether new settings have yet to change the table's columns, and may do so now. Until its DDL
    /// has ended, its name in the target may be another table's.
    pub fn is_due_for_new_columns(&self, table: TableId) -> bool {
        let is_half_changed = self.ddl_steps_done.get(&table).is_some_and(|&done| done > 0);
        self.columns_to_add.contains_key(&table) && !is_half_changed
    }

    pub fn suspended(&self) -> impl Iterator<Item = (TableId, &Suspension)> {
        self.tables.iter().filter_map(|(&table, state)| match state {
            TableState::Suspended(suspension) => Some((table, suspension.as_ref())),
            _ => None,
        })
    }

    /// The trail is still needed after this number.
    pub fn lowest_cursor(&self) -> Seq {
        self.tables.values().map(TableState::lowest_cursor).fold(self.seq, Seq::min)
    }

    /// The number through which all tables have their changes, except those that are suspended or
    /// still being read from the source.
    pub fn applied_through(&self) -> Seq {
        let waiting_after = |state: &TableState| match state {
            TableState::Loading(loading) if loading.ended.is_some() => loading.changes_after,
            TableState::Replaying { cursor, .. } => Some(*cursor),
            TableState::Suspended(suspension) if suspension.is_part_of_load() => {
                Some(suspension.applied_through)
            }
            _ => None,
        };
        self.tables.values().filter_map(waiting_after).fold(self.seq, Seq::min)
    }
}

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Error, LoadOption, Moment, Position, Seq, SourcePoint, TableId, TableName};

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
    #[serde(rename = "ddl", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ddl_steps_done: BTreeMap<TableId, usize>,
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
    /// By table: the old and the new name of each meta column that is still to be renamed.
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

/// A table is *exact* if it was loaded while empty and nothing else has written to it since.
/// The target then holds a key exactly when the source did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum TableState {
    Live {
        exact: bool,
    },
    Loading(Loading),
    /// Loaded, and replaying the changes after `cursor`.
    #[serde(rename = "behind")]
    Replaying {
        cursor: Seq,
        overlap: Overlap,
        exact: bool,
    },
    /// Takes nothing until the trail defines it again.
    #[serde(rename = "superseded")]
    AwaitingReload,
    /// Waits for a reload too, but keeps its past, and so takes its changes meanwhile. It may lack
    /// rows, so none of those is a conflict.
    LiveUntilReload,
    Suspended(Box<Suspension>),
}

/// A table that stands still at an earlier place in the trail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspension {
    /// Its name in the trail, and in the target.
    pub name: TableName,
    pub target: TableName,
    pub reason: String,
    /// It has taken the records through this number.
    #[serde(rename = "at")]
    pub applied_through: Seq,
    /// The state in which those records have left it.
    #[serde(rename = "then")]
    pub state_to_resume: TableState,
    /// The last record that had been read when it failed. A reload after this one resumes it.
    #[serde(rename = "since")]
    pub failed_at: Seq,
    /// It is catching up.
    pub resuming: bool,
    #[serde(default)]
    pub cause: SuspensionCause,
}

/// What has suspended a table, which decides when it is tried again without `piste resume`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SuspensionCause {
    /// Its rows or its DDL. It waits for an operator.
    #[default]
    Data,
    /// What the target held when the table was first met. Each start of the apply tries again.
    Setup,
    /// A setting or a privilege. Each start of the apply tries again.
    Config,
    /// Another session's lock. The apply tries again after a pause.
    Lock,
    /// A reload would erase rows unasked. The next load that an operator asks for resumes it.
    UnchosenLoadOption,
    /// Its next definition has come while its load is still being published. It catches up by
    /// itself after that.
    Publishing,
    /// This suspended table still has the name that it needs. It goes on when that one does.
    NameOf(TableId),
}

impl Suspension {
    /// Whether it only waits for its own load, so that nothing is wrong.
    pub fn is_part_of_load(&self) -> bool {
        self.cause == SuspensionCause::Publishing
    }

    /// Whether it is being read from where it stands. A load that has ended is published first.
    pub fn is_catching_up(&self) -> bool {
        self.resuming && self.state_to_resume.ended_load().is_none()
    }

    /// The error to report, for a table that has this name at the trail's end, if it is still there.
    ///
    /// A reload goes by that name, whereas the apply knows the table by the one that it had.
    pub fn error(&self, latest_name: Option<&TableName>) -> Error {
        let reason = match latest_name {
            None => {
                format!("{}. It is no longer replicated, so it cannot be reloaded", self.reason)
            }
            Some(name) if *name == self.name => self.reason.clone(),
            Some(name) => {
                let [old, new] =
                    [&self.name, name].map(|name| format!("table={} apply=", name.shell_mask()));
                format!("{}. A reload needs its new name, {name}", self.reason.replace(&old, &new))
            }
        };
        match self.cause {
            SuspensionCause::Config => Error::config(reason),
            SuspensionCause::Lock => Error::transient(reason),
            _ => Error::data(reason),
        }
    }
}

impl TableState {
    pub const EXACT: Self = Self::Live { exact: true };

    pub fn mark_inexact(&mut self) {
        match self {
            Self::Live { exact }
            | Self::Replaying { exact, .. }
            | Self::Loading(Loading { exact, .. }) => *exact = false,
            Self::Suspended(suspension) => suspension.state_to_resume.mark_inexact(),
            Self::AwaitingReload | Self::LiveUntilReload => {}
        }
    }

    /// The table's load, if only publishing it is left. The table may be suspended.
    pub fn ended_load(&self) -> Option<&EndedLoad> {
        match self {
            Self::Loading(loading) if loading.is_ready_to_publish() => loading.ended.as_ref(),
            Self::Suspended(suspension) => suspension.state_to_resume.ended_load(),
            _ => None,
        }
    }

    /// Whether the target's table is without its key until its load ends.
    pub fn lacks_key(&self) -> bool {
        match self {
            Self::Loading(loading) => loading.key == LoadKey::Dropped,
            Self::Suspended(suspension) => suspension.state_to_resume.lacks_key(),
            _ => false,
        }
    }

    /// The state without the suspension, if the table is suspended.
    pub fn unsuspended_mut(&mut self) -> &mut Self {
        match self {
            Self::Suspended(suspension) => &mut suspension.state_to_resume,
            other => other,
        }
    }

    fn lowest_cursor(&self) -> Seq {
        match self {
            Self::Loading(loading) => {
                [loading.rows_after, loading.changes_after, loading.scratch_cursor()]
                    .into_iter()
                    .flatten()
                    .fold(Seq::MAX, Seq::min)
            }
            Self::Replaying { cursor, .. } => *cursor,
            Self::Suspended(suspension) => {
                suspension.applied_through.min(suspension.state_to_resume.lowest_cursor())
            }
            Self::Live { .. } | Self::AwaitingReload | Self::LiveUntilReload => Seq::MAX,
        }
    }
}

/// Where the rows of a load go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    /// The table itself, which was empty.
    Table,
    /// A scratch table, so that readers keep the old rows until the new ones are complete.
    Scratch,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loading {
    pub option: LoadOption,
    pub into: Destination,
    /// The table will be exact when the load ends.
    pub exact: bool,
    /// Zero until the capture begins to read the table.
    pub generation: u32,
    /// Load rows after this number have been passed but not yet written.
    pub rows_after: Option<Seq>,
    /// Changes after this number have been passed, to be replayed when the load ends.
    pub changes_after: Option<Seq>,
    /// The rows that changed during the load are not published, and come with the replay. Read at
    /// different moments, they could break a second unique index.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub omits_changed_rows: bool,
    /// The table goes on taking its changes until the load ends, as one that keeps its past must.
    /// The load is then compared with it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stays_live: bool,
    #[serde(default, skip_serializing_if = "LoadKey::is_kept")]
    pub key: LoadKey,
    /// Present once all its rows are written, until they are published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<EndedLoad>,
}

/// What becomes of a table's primary key during its load. To build one afterwards is faster than to
/// keep it up to date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoadKey {
    #[default]
    Kept,
    /// The table was created for this load, and loses its key if the load turns out to be large.
    Droppable,
    Dropped,
}

impl LoadKey {
    fn is_kept(&self) -> bool {
        *self == Self::Kept
    }
}

/// A load that waits to be published: to have its rows moved from the scratch table into the table,
/// or else to have its key built.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndedLoad {
    pub overlap: Overlap,
    /// Names the transaction on the apply's second connection that may have published it. That
    /// transaction stores the same id in the second checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempt: Option<Uuid>,
    /// Present if the table has stayed live.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reconciliation: Option<Reconciliation>,
}

/// How the load of a table that has stayed live is published. First the scratch table takes the
/// changes that were made during the load. It then has the source's rows as they were at the
/// load's end, and what differs from them in the table is changed as of that moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reconciliation {
    pub end: Moment,
    /// Present while the scratch table lacks the changes after this number.
    pub scratch_cursor: Option<Seq>,
}

impl Loading {
    pub fn reconciliation(&self) -> Option<&Reconciliation> {
        self.ended.as_ref()?.reconciliation.as_ref()
    }

    /// As in [`Reconciliation`].
    pub fn scratch_cursor(&self) -> Option<Seq> {
        self.reconciliation()?.scratch_cursor
    }

    /// Notes that the scratch table has the changes through this number.
    pub fn advance_scratch_cursor(&mut self, reached: Seq) {
        let reconciliation = self.ended.as_mut().and_then(|ended| ended.reconciliation.as_mut());
        if let Some(Reconciliation { end, scratch_cursor }) = reconciliation {
            *scratch_cursor =
                scratch_cursor.map(|cursor| cursor.max(reached)).filter(|&cursor| cursor < end.seq);
        }
    }

    /// Whether the table takes its changes just now.
    pub fn takes_changes(&self) -> bool {
        self.stays_live && self.ended.is_none()
    }

    /// Whether the scratch table is complete, so that only publishing is left.
    pub fn is_ready_to_publish(&self) -> bool {
        self.ended.is_some() && self.scratch_cursor().is_none()
    }

    /// The numbers of the changes whose rows are to be taken out of the scratch table, if any are.
    pub fn changes_to_omit(&self, overlap: &Overlap) -> Option<Range<Seq>> {
        match (self.changes_after, overlap) {
            (Some(after), &Overlap::UpsertThrough(last))
                if self.omits_changed_rows && after < last =>
            {
                Some(after + 1..last + 1)
            }
            _ => None,
        }
    }

    /// The table's state once the load's rows are in it.
    pub fn next_state(&self, overlap: Overlap) -> TableState {
        match self.changes_after {
            Some(cursor) => TableState::Replaying { cursor, overlap, exact: self.exact },
            None => TableState::Live { exact: self.exact },
        }
    }

    /// Whether the table will keep none of its earlier rows.
    pub fn discards_earlier_rows(&self) -> bool {
        self.option.replaces_rows() || self.into == Destination::Table
    }
}

/// The changes that a load may already show.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Overlap {
    /// It was read in key ranges: changes through this number are replayed as upserts.
    UpsertThrough(Seq),
    /// It was read from a snapshot: transactions through this position are in it.
    SkipThrough(Position),
}

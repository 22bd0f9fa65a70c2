//! Where one table stands in an apply's checkpoint: live, loading, behind or suspended.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Error, LoadOption, Moment, Position, Seq, TableId, TableName};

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

    /// The table's load, unless a suspension holds it up. One that is resuming does not.
    pub fn active_load(&self) -> Option<&Loading> {
        match self {
            Self::Loading(loading) => Some(loading),
            Self::Suspended(suspension) if suspension.resuming => {
                suspension.state_to_resume.active_load()
            }
            _ => None,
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

    pub(crate) fn lowest_cursor(&self) -> Seq {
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

impl Overlap {
    /// The overlap after a load that was given up: any change may meet a missing row until the next load.
    pub const UNTIL_RELOAD: Self = Self::UpsertThrough(Seq::MAX);
}

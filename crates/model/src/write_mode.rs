//! What a target's table holds, and the columns that piste adds to it for that.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Role, TableDef};

/// What an apply makes of a table's changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WriteMode {
    /// The table has the source's current rows.
    #[default]
    Replica,
    /// It also has the deleted rows, with a flag.
    Soft,
    /// It has one row for each change.
    Changelog,
    /// It has each version of each row, with the times between which that was current.
    History,
    /// `applymode=staging`: each change is appended to a staging table, for the merge controller.
    Staging,
}

impl WriteMode {
    /// Those that `writemode` can name.
    pub const CHOICES: [Self; 4] = [Self::Replica, Self::Soft, Self::Changelog, Self::History];

    pub fn name(self) -> &'static str {
        match self {
            Self::Replica => "replica",
            Self::Soft => "soft",
            Self::Changelog => "changelog",
            Self::History => "history",
            Self::Staging => "staging",
        }
    }

    /// Whether the table keeps rows that the source no longer has, and no reload could bring back.
    pub fn keeps_past(self) -> bool {
        self.marker().is_some()
    }

    /// The column that tells current rows from past ones, by which a table shows its mode.
    pub fn marker(self) -> Option<Meta> {
        match self {
            Self::Soft => Some(Meta::Deleted),
            Self::Changelog => Some(Meta::Op),
            Self::History => Some(Meta::ValidTo),
            Self::Replica | Self::Staging => None,
        }
    }

    /// Whether a row that the source removes stays, and is marked as no longer current.
    pub fn retires_rows(self) -> bool {
        matches!(self, Self::Soft | Self::History)
    }
}

impl fmt::Display for WriteMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A *meta column*: one that piste adds to a table, and that describes a row's last change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Meta {
    /// Whether the source has deleted the row.
    Deleted,
    /// The change's letter in a change log: see [`changelog`].
    Op,
    ValidFrom,
    /// NULL while the version is current.
    ValidTo,
    /// Whether the version is current.
    Active,
    /// The change's sequence number in the trail.
    Seq,
    CommittedAt,
    /// The source position of the change's transaction.
    Position,
    /// When piste last wrote the row.
    SyncedAt,
    /// When piste first wrote the row.
    InsertedAt,
    /// In a change log: the names of the columns whose values an update has not repeated, as a
    /// JSON array.
    Unchanged,
    /// In a change log: the value that the column at this place in the key had before an update.
    OldKey(usize),
}

impl Meta {
    /// All that have a name of their own, with that name less its prefix.
    pub const NAMED: [(Self, &'static str); 11] = [
        (Self::Deleted, "deleted"),
        (Self::Op, "op"),
        (Self::ValidFrom, "valid_from"),
        (Self::ValidTo, "valid_to"),
        (Self::Active, "active"),
        (Self::Seq, "seq"),
        (Self::CommittedAt, "committed_at"),
        (Self::Position, "position"),
        (Self::SyncedAt, "synced_at"),
        (Self::InsertedAt, "inserted_at"),
        (Self::Unchanged, "unchanged"),
    ];
    /// How the names of meta columns start, unless `metanames` gives others.
    pub const PREFIX: &'static str = "_piste_";

    /// The column's name unless `metanames` gives another. An old key is named after its column.
    pub fn default_name(self) -> String {
        let named = Self::NAMED.iter().find(|(meta, _)| *meta == self);
        format!("{}{}", Self::PREFIX, named.map_or("old_", |(_, name)| name))
    }

    /// Whether the column is set when a row of a table in this mode is retired.
    pub fn changes_on_retirement(self, mode: WriteMode) -> bool {
        match self {
            Self::Deleted | Self::ValidTo | Self::Active | Self::SyncedAt => true,
            // A version goes on describing the change that made it.
            Self::Seq | Self::CommittedAt | Self::Position => mode == WriteMode::Soft,
            Self::Op | Self::ValidFrom | Self::InsertedAt | Self::Unchanged | Self::OldKey(_) => {
                false
            }
        }
    }
}

/// What stands between its old name and a number in the name of a column that the source has
/// dropped, in a table that keeps its past.
pub const DROPPED_INFIX: &str = "__dropped_";

/// The values of [`Meta::Op`].
pub mod changelog {
    pub const INSERT: &str = "I";
    pub const UPDATE: &str = "U";
    pub const DELETE: &str = "D";
    /// Every row with a lower sequence number is gone.
    pub const TRUNCATE: &str = "T";
    /// A row that a load or a repair has brought.
    pub const LOAD: &str = "L";
}

impl TableDef {
    /// Its meta columns with their indices. They follow all the others.
    pub fn meta_columns(&self) -> impl Iterator<Item = (usize, Meta)> {
        self.columns.iter().enumerate().filter_map(|(index, column)| match column.role {
            Role::Meta(meta) => Some((index, meta)),
            _ => None,
        })
    }

    /// The index of a meta column, if the table has it.
    pub fn meta_column(&self, wanted: Meta) -> Option<usize> {
        self.meta_columns().find(|(_, meta)| *meta == wanted).map(|(index, _)| index)
    }

    /// The columns in which a change gives its row a value.
    pub fn incoming_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.columns.len()).filter(|&column| !self.is_set_once(column))
    }

    /// Whether an update of a row leaves this column as it is.
    pub fn is_set_once(&self, column: usize) -> bool {
        self.columns[column].role == Role::Meta(Meta::InsertedAt)
    }
}

//! The records that a trail holds. All but their rows is stored as JSON, so the names that serde
//! gives to these fields are part of the format.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{Changes, LoadPlan, OpaqueJson, Position, Rows, SourcePoint, TableDef, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::RecordKind;

/// One entry of a trail. Each change takes one sequence number, and so does each other record.
#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Source(SourceStart),
    Tables(Tables),
    Changes(Changes),
    Progress(Progress),
    LoadBegin(LoadBegin),
    LoadRows(LoadRows, Rows),
    LoadEnd(LoadEnd),
}

impl Record {
    pub(crate) fn kind(&self) -> RecordKind {
        match self {
            Self::Source(_) => RecordKind::Source,
            Self::Tables(_) => RecordKind::Tables,
            Self::Changes(_) => RecordKind::Changes,
            Self::Progress(_) => RecordKind::Progress,
            Self::LoadBegin(_) => RecordKind::LoadBegin,
            Self::LoadRows(..) => RecordKind::LoadRows,
            Self::LoadEnd(_) => RecordKind::LoadEnd,
        }
    }
}

/// The database that the records after it come from, and where reading it starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceStart {
    /// Names the database. It changes when the database is restored or replaced.
    pub identity: String,
    pub point: SourcePoint,
    /// The trail was lost, and this one goes on from the targets' checkpoints.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rebuilt: bool,
    /// For a rebuilt trail: the checksum of the definitions that the targets have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub definitions: Option<u32>,
}

/// Says that the source has come this far with nothing to replicate. Applies read only the point.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    #[serde(flatten)]
    pub point: SourcePoint,
    /// The last transaction that the source has sent, if it says so.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_commit: Option<SourcePoint>,
    /// Replaces [`crate::CaptureState::server_state`].
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "source_notes")]
    pub server_state: Option<serde_json::Value>,
    /// Replaces [`CaptureMetadata::source_state`] of tables whose definition stays as it is.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "bindings")]
    pub source_states: BTreeMap<TableId, OpaqueJson>,
    /// Why the source does not continue the trail after this point.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gap: Option<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Tables that join the trail, change their definition or leave it, all at once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tables {
    /// The tables that are new, or defined anew.
    pub defined: Vec<Definition>,
    /// Tables that leave the trail, and that targets keep.
    #[serde(rename = "dropped")]
    pub kept_in_targets: Vec<TableId>,
    /// Tables that leave the trail, and that targets drop too.
    #[serde(rename = "deleted", skip_serializing_if = "is_default")]
    pub dropped_in_targets: Vec<Deletion>,
    /// The operator's requests that this carries out, so that none is carried out twice.
    #[serde(skip_serializing_if = "is_default")]
    pub requests: Vec<Uuid>,
    /// The capture's parameters that the definitions follow from here on.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: BTreeMap<String, Vec<String>>,
}

impl Tables {
    /// Whether it defines a table, or takes one out of the trail.
    pub fn concerns_tables(&self) -> bool {
        self.table_ids().next().is_some()
    }

    /// The tables that it defines, or takes out of the trail.
    pub fn table_ids(&self) -> impl Iterator<Item = TableId> {
        let defined = self.defined.iter().map(|definition| definition.table.id);
        let dropped = self.dropped_in_targets.iter().map(|deletion| deletion.table);
        defined.chain(self.kept_in_targets.iter().copied()).chain(dropped)
    }

    /// The tables that DDL has created, altered or dropped. `earlier` gives one as it was before.
    pub fn changed<'a>(
        &'a self,
        earlier: impl Fn(TableId) -> Option<&'a Arc<TableDef>> + Copy,
    ) -> impl Iterator<Item = &'a Arc<TableDef>> {
        let is_changed_by_ddl = move |definition: &&Definition| {
            let new = &definition.table;
            let differs = |old: &Arc<TableDef>| {
                old.name != new.name || old.columns != new.columns || old.key != new.key
            };
            definition.ddl.is_some() && earlier(new.id).is_none_or(differs)
        };
        let created_or_altered =
            self.defined.iter().filter(is_changed_by_ddl).map(|definition| &definition.table);
        let dropped =
            self.dropped_in_targets.iter().filter_map(move |deletion| earlier(deletion.table));
        created_or_altered.chain(dropped)
    }
}

/// A table that was dropped at the source, and that targets are to drop.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deletion {
    pub table: TableId,
    /// What the user ran, as far as the source says.
    pub statements: Vec<String>,
}

/// A table's definition from this record on, with what is to be done about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    /// The table as its rows are in the trail, after the capture's rules.
    pub table: Arc<TableDef>,
    /// Present if a load of the table follows.
    pub load: Option<LoadPlan>,
    /// Present if targets are to change their tables to match.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ddl: Option<Ddl>,
    #[serde(rename = "notes")]
    pub metadata: CaptureMetadata,
}

/// How a table came to its new definition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ddl {
    /// The table was created, and not altered.
    pub created: bool,
    /// What the user ran, as far as the source says.
    pub statements: Vec<String>,
    /// Those statements, and nothing else, led from the last definition to this one.
    pub complete: bool,
    /// By column id: what the existing rows hold in an added column, if not NULL.
    pub fills: BTreeMap<u32, String>,
}

/// What the capture needs to go on with a table. An apply looks only at whether its changes are
/// captured.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CaptureMetadata {
    /// What the source needs to find the table's changes again. Only it reads this.
    #[serde(rename = "binding")]
    pub source_state: OpaqueJson,
    /// Changes whenever the source's definition does.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "stamp")]
    pub schema_fingerprint: Option<String>,
    /// The source's definition, if rules or drift make the trail's differ.
    #[serde(skip_serializing_if = "is_default")]
    pub source: Option<Arc<TableDef>>,
    /// The part of the source's definition that targets know, after *drift*: DDL that was not
    /// followed.
    #[serde(skip_serializing_if = "is_default")]
    pub frozen: Option<Arc<TableDef>>,
    /// That drift, in words.
    #[serde(skip_serializing_if = "is_default")]
    pub drift: Vec<String>,
    /// Its DDL is captured and its rows are not.
    #[serde(skip_serializing_if = "is_default")]
    pub schema_only: bool,
    /// Its first load has been planned, so that a load mask does not ask for another.
    #[serde(skip_serializing_if = "is_default")]
    pub loaded: bool,
    /// Present while its changes are not being captured.
    #[serde(skip_serializing_if = "is_default")]
    pub pause: Option<Pause>,
    /// Why the targets are wrong until the table is reloaded, if they are.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_reload: Option<String>,
}

/// Why a table's changes are not being captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pause {
    /// Its changes are of no use until the table is reloaded.
    UntilReloaded,
    /// An operator has run `piste release`.
    Released,
    /// It was dropped at the source, and targets keep it.
    Gone,
}

impl Definition {
    /// The table as the source defines it.
    pub fn source(&self) -> &Arc<TableDef> {
        self.metadata.source.as_ref().unwrap_or(&self.table)
    }

    /// The definition that the capture's rules are applied to: the source's, without any drift.
    pub fn unmapped(&self) -> &Arc<TableDef> {
        self.metadata.frozen.as_ref().unwrap_or(self.source())
    }

    /// Whether the table's changes are being captured.
    pub fn has_changes(&self) -> bool {
        self.metadata.pause.is_none() && !self.metadata.schema_only
    }
}

/// Starts a load of a table, and voids the rows of its earlier generations. The table's changes
/// from here on follow the load.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadBegin {
    pub table: TableId,
    /// Rises each time that a load of the table starts from the beginning.
    pub generation: u32,
    /// How far the source's log had been read.
    pub position: Position,
    /// The rows are sure to come from one snapshot.
    pub snapshot: bool,
}

/// Describes one batch of the rows of a load.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadRows {
    pub table: TableId,
    /// The version of the table's definition that the rows follow.
    pub version: u32,
    /// The last key read, in the source's own text, after which the load goes on following a
    /// restart. Absent when reading from a snapshot.
    #[serde(rename = "resume")]
    pub last_key: Option<Vec<String>>,
}

/// Ends a load. It is written once every change that the load could have seen is in the trail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadEnd {
    pub table: TableId,
    /// The exact position of the snapshot, if the rows came from one.
    pub snapshot: Option<Position>,
}

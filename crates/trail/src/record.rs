use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{Changes, LoadPlan, Position, Rows, SourcePoint, TableDef, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// What a trail says. Each change takes one sequence number, and so does each other record.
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

/// The database that the records after it come from, and where reading it starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceStart {
    /// Changes when the database is restored or replaced.
    pub identity: String,
    pub point: SourcePoint,
    /// The trail was lost, and this one goes on from the targets' checkpoints.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rebuilt: bool,
}

/// The source has come this far with nothing to replicate. Applies read only the point.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    #[serde(flatten)]
    pub point: SourcePoint,
    /// The last transaction that the source has sent, if it says so.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_commit: Option<SourcePoint>,
    /// Replaces what the source has noted about its server.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source_notes: Option<serde_json::Value>,
    /// Replaces [`CaptureMetadata::source_state`] of tables whose definition stays as it is.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "bindings")]
    pub source_states: BTreeMap<TableId, serde_json::Value>,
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
    pub defined: Vec<Definition>,
    /// They leave the trail, and targets keep them.
    #[serde(rename = "dropped")]
    pub kept_in_targets: Vec<TableId>,
    /// They leave the trail, and targets drop them too.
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
    /// The tables that DDL has created, altered or dropped. `earlier` gives one as it was before.
    pub fn changed<'a>(
        &'a self,
        earlier: impl Fn(TableId) -> Option<&'a Arc<TableDef>> + Copy,
    ) -> impl Iterator<Item = &'a Arc<TableDef>> {
        let differs = move |now: &TableDef| {
            earlier(now.id).is_none_or(|was| {
                (&was.name, &was.columns, &was.key) != (&now.name, &now.columns, &now.key)
            })
        };
        let defined = self
            .defined
            .iter()
            .filter(move |definition| definition.ddl.is_some() && differs(&definition.table));
        defined
            .map(|definition| &definition.table)
            .chain(self.dropped_in_targets.iter().filter_map(move |deleted| earlier(deleted.table)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deletion {
    pub table: TableId,
    pub statements: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub table: Arc<TableDef>,
    pub load: Option<LoadPlan>,
    /// Present if targets are to take this shape.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ddl: Option<Ddl>,
    #[serde(rename = "notes")]
    pub metadata: CaptureMetadata,
}

/// How a table came to its new definition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ddl {
    pub created: bool,
    /// What the user ran, as far as the source says.
    pub statements: Vec<String>,
    /// Those statements, and nothing else, led from the last definition to this one.
    pub complete: bool,
    /// By column id: what the existing rows hold in an added column, if not NULL.
    pub fills: BTreeMap<u32, String>,
}

/// What the capture needs to go on with a table. Applies have no use for it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CaptureMetadata {
    /// What the source needs to find the table's changes again. Only it reads this.
    #[serde(rename = "binding")]
    pub source_state: serde_json::Value,
    /// Changes whenever the source's definition does.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "stamp")]
    pub schema_fingerprint: Option<String>,
    /// The source's definition, if rules or drift make the trail's differ.
    #[serde(skip_serializing_if = "is_default")]
    pub source: Option<Arc<TableDef>>,
    /// The part of it that targets know, after DDL that was not followed.
    #[serde(skip_serializing_if = "is_default")]
    pub frozen: Option<Arc<TableDef>>,
    /// That DDL, in words.
    #[serde(skip_serializing_if = "is_default")]
    pub drift: Vec<String>,
    /// Its DDL is captured and its rows are not.
    #[serde(skip_serializing_if = "is_default")]
    pub schema_only: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub loaded: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub pause: Option<Pause>,
    /// Why only a load can make the targets right.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_reload: Option<String>,
}

/// Why a table's changes are not being captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pause {
    UntilReloaded,
    Released,
    Gone,
}

impl Definition {
    pub fn source(&self) -> &Arc<TableDef> {
        self.metadata.source.as_ref().unwrap_or(&self.table)
    }

    /// The definition that the capture's rules are applied to.
    pub fn shape(&self) -> &Arc<TableDef> {
        self.metadata.frozen.as_ref().unwrap_or(self.source())
    }

    pub fn has_changes(&self) -> bool {
        self.metadata.pause.is_none() && !self.metadata.schema_only
    }
}

/// Voids the rows of earlier generations. The table's changes from here on follow the load.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadBegin {
    pub table: TableId,
    pub generation: u32,
    pub position: Position,
    /// The rows are sure to come from one snapshot.
    pub snapshot: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadRows {
    pub table: TableId,
    pub version: u32,
    /// The last key read, in the source's own words. Absent when reading from a snapshot.
    #[serde(rename = "resume")]
    pub last_key: Option<Vec<String>>,
}

/// Written once every change that the load could have seen is in the trail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadEnd {
    pub table: TableId,
    /// The exact position of the snapshot, if the rows came from one.
    pub snapshot: Option<Position>,
}

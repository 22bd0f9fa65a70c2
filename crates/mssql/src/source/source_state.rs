//! What the trail stores about a table on this connector's behalf.

use std::sync::Arc;

use piste_connector::FollowedTable;
use piste_model::{Error, OpaqueJson, Position, Result, TableDef};
use serde::{Deserialize, Serialize};

use crate::catalog::ObjectId;

/// Which capture instance a table is read from, and how much of its DDL is known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SourceState {
    pub(super) instance: String,
    /// Differs if an instance of the same name is created again.
    pub(super) change_table: ObjectId,
    /// The instance's first position when capture was enabled. Cleanup overwrites the server's
    /// record of it.
    #[serde(rename = "from")]
    pub(super) instance_start: Position,
    /// DDL through this position is part of the table's definition.
    pub(super) ddl_through: Position,
    /// The positions of later DDL that is part of the definition too.
    #[serde(rename = "followed", default, skip_serializing_if = "Vec::is_empty")]
    pub(super) later_ddl: Vec<Position>,
    /// Each column's bit in the update mask. Earlier releases stored none unless some column is large.
    #[serde(rename = "ordinals", default, skip_serializing_if = "Vec::is_empty")]
    pub(super) mask_ordinals: Vec<usize>,
    /// The table is defined without a key, whatever keys it has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) keyless: bool,
    /// The ids of the partitions that held its rows when it was last listed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) partitions: Vec<i64>,
    /// The ids of the columns that DDL has made large while they were captured.
    #[serde(rename = "enlarged", default, skip_serializing_if = "Vec::is_empty")]
    pub(super) enlarged_columns: Vec<u32>,
}

impl SourceState {
    pub(super) fn of(followed: &FollowedTable) -> Result<Self> {
        followed.source_state.parse().ok_or_else(|| {
            let name = &followed.table.name;
            Error::config(format!("the trail's {name} was not captured from SQL Server"))
        })
    }

    /// Whether a table is read in the same way with both.
    pub(super) fn reads_like(&self, other: &Self) -> bool {
        *self == Self { partitions: self.partitions.clone(), ..other.clone() }
    }

    /// Pairs the state with a definition, as the capture loop takes them.
    pub(super) fn with_table(&self, table: &Arc<TableDef>) -> Result<FollowedTable> {
        Ok(FollowedTable {
            table: table.clone(),
            source_state: OpaqueJson::of(self)?,
            schema_fingerprint: None,
        })
    }
}

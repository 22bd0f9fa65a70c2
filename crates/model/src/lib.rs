//! Tables, types, changes and positions: the vocabulary every other crate shares. No I/O.

mod build;
mod cell_state;
mod changes;
mod checkpoint;
mod commit_clock;
mod error;
mod load;
mod opaque_json;
mod parse;
mod position;
mod rows;
pub mod staging;
mod table;
mod table_state;
pub mod text;
mod types;
mod warehouse;
mod write_mode;

pub use build::{ColumnBuilder, RowsBuilder};
pub use cell_state::{CellState, CellStates, encode_cell_states};
pub use changes::{Changes, Op, Origin, TableChanges, Transaction};
pub use checkpoint::{Checkpoint, CommitId, NeededReload, RecordedRules, SubstituteName};
pub use commit_clock::{CommitClock, Moment};
pub use error::{Error, ErrorClass, ErrorScope, Result, RowClue};
pub use load::{LoadOption, LoadPlan};
pub use opaque_json::OpaqueJson;
pub use position::{Position, Seq, SlotStatus, SourcePoint};
pub use rows::Rows;
pub use table::{
    Column, Dialect, EnumType, Generated, Identity, Partition, Partitioning, Role, TableDef,
    TableId, TableName, Term,
};
pub use table_state::{
    Destination, EndedLoad, LoadKey, Loading, Overlap, Reconciliation, Suspension, SuspensionCause,
    TableState,
};
pub use types::{Element, LogicalType, TICKS_PER_SECOND};
pub use warehouse::{SentStatement, WarehouseUse};
pub use write_mode::{DROPPED_INFIX, Meta, WriteMode, changelog};

//! Counts of what a worker has done to each table.

use std::collections::BTreeMap;

use piste_model::{Op, TableChanges, TableDef};
use serde::{Deserialize, Serialize};

/// How many operations of each kind one table has had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operations {
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
    /// Schema changes and truncations.
    pub ddl: u64,
    /// Rows that loads have brought.
    pub loaded: u64,
}

/// The source's changes by table name, counted before any is netted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity(pub BTreeMap<String, Operations>);

impl Activity {
    /// The table's counts, which start at zero.
    pub fn of(&mut self, table: &TableDef) -> &mut Operations {
        self.0.entry(table.name.to_string()).or_default()
    }

    pub fn add_changes(&mut self, table: &TableDef, changes: &TableChanges) {
        let ops = changes.ops.values();
        let count = |wanted: Op| ops.iter().filter(|&&op| op == wanted as u8).count() as u64;
        let counts = self.of(table);
        counts.inserts += count(Op::Insert);
        counts.updates += count(Op::Update);
        counts.deletes += count(Op::Delete);
        counts.ddl += count(Op::Truncate);
    }

    pub fn add(&mut self, other: Self) {
        for (table, more) in other.0 {
            let counts = self.0.entry(table).or_default();
            counts.inserts += more.inserts;
            counts.updates += more.updates;
            counts.deletes += more.deletes;
            counts.ddl += more.ddl;
            counts.loaded += more.loaded;
        }
    }

    /// The changed and loaded rows of all tables.
    pub(crate) fn rows(&self) -> u64 {
        self.0
            .values()
            .map(|table| table.inserts + table.updates + table.deletes + table.loaded)
            .sum()
    }
}

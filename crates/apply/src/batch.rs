use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{
    Destination, LoadOption, Op, Result, Rows, Seq, SourcePoint, TableChanges, TableDef, TableId,
};
use piste_netchange::Trust;
use piste_trail::StoredRows;

#[derive(Debug)]
pub(crate) enum LoadStep {
    /// Removes what an abandoned load has written.
    Clear(Destination),
    /// Says in a staging table that no row before this one counts.
    Cut(Destination),
    Rows(Destination, Vec<Rows>),
    Publish(LoadOption),
}

/// Changes of one table, in order.
#[derive(Clone, Debug)]
pub struct Piece {
    pub changes: TableChanges,
    pub trust: Trust,
}

impl Piece {
    /// Rows that come from no change, all with one operation.
    pub(crate) fn uniform(table: &TableDef, rows: Rows, op: Op, trust: Trust) -> Self {
        let (seqs, ops) = (vec![0; rows.len()].into(), vec![op as u8; rows.len()].into());
        Self {
            changes: TableChanges { table: table.id, version: table.version, seqs, ops, rows },
            trust,
        }
    }
}

enum Held {
    InMemory(Box<Piece>),
    /// A frame, and how far each of its parts is trusted if it is wanted at all.
    OnDisk(StoredRows, Vec<Option<Trust>>),
}

/// The changes of all tables, in order.
#[derive(Default)]
pub struct Gathered(Vec<Held>);

impl Gathered {
    /// Reads one frame at a time, so that what the netting drops is never in memory together.
    pub fn latest_first(self) -> impl Iterator<Item = Result<Vec<Piece>>> {
        self.0.into_iter().rev().map(|held| match held {
            Held::InMemory(piece) => Ok(vec![*piece]),
            Held::OnDisk(rows, trusts) => {
                let parts = rows.read()?.into_iter().zip(trusts);
                Ok(parts
                    .rev()
                    .filter_map(|(changes, trust)| Some(Piece { changes, trust: trust? }))
                    .collect())
            }
        })
    }
}

/// What has been read and not yet handed to the target, as the trail defines it.
#[derive(Default)]
pub struct Batch {
    /// A table takes changes only after its load has ended, so these come first.
    pub(crate) loads: Vec<(Arc<TableDef>, LoadStep)>,
    /// The tables that have changes, each with a sequence number near its first.
    pub changed: BTreeMap<TableId, (Arc<TableDef>, Seq)>,
    pub changes: Gathered,
    /// Each transaction by its first sequence number.
    pub(crate) commits: Vec<(Seq, SourcePoint)>,
    pub(crate) bytes: usize,
}

impl Batch {
    pub(crate) fn is_empty(&self) -> bool {
        self.loads.is_empty() && self.changed.is_empty()
    }

    pub(crate) fn push_load(&mut self, table: Arc<TableDef>, step: LoadStep, bytes: usize) {
        self.loads.push((table, step));
        self.bytes += bytes;
    }

    pub(crate) fn push(&mut self, table: &Arc<TableDef>, changes: TableChanges, trust: Trust) {
        self.note(
            table,
            changes.seqs.values().first().copied().unwrap_or_default(),
            changes.bytes(),
        );
        self.changes.0.push(Held::InMemory(Box::new(Piece { changes, trust })));
    }

    pub(crate) fn push_stored(
        &mut self,
        first_seq: Seq,
        rows: StoredRows,
        trusts: Vec<Option<Trust>>,
    ) {
        for (part, _) in rows.parts().iter().zip(&trusts).filter(|(_, trust)| trust.is_some()) {
            self.note(&part.table, first_seq, part.bytes);
        }
        if trusts.iter().any(Option::is_some) {
            self.changes.0.push(Held::OnDisk(rows, trusts));
        }
    }

    fn note(&mut self, table: &Arc<TableDef>, seq: Seq, bytes: usize) {
        self.changed.entry(table.id).or_insert_with(|| (table.clone(), seq));
        self.bytes += bytes;
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = &Arc<TableDef>> {
        self.loads
            .iter()
            .map(|(table, _)| table)
            .chain(self.changed.values().map(|(table, _)| table))
    }
}

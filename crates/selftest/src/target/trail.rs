//! Writes the trail that a capture of the cases' tables would write.

use std::sync::Arc;

use chrono::Utc;
use piste_model::{
    Changes, LoadOption, LoadPlan, Op, Position, Result, Seq, SourcePoint, TableChanges, TableDef,
    Transaction,
};
use piste_trail::{
    CaptureMetadata, Ddl, Definition, Deletion, LoadBegin, LoadEnd, LoadRows, Progress, Record,
    SourceStart, Tables, Trail, Writer,
};

use super::case::{Case, Change, Event, Redefinition};
use crate::row::{Cell, Row, to_columns};

const SEGMENT_BYTES: u64 = 16 << 20;

pub(super) struct SyntheticTrail {
    writer: Writer,
    /// The last position given out in the log of the source that it stands for.
    position: u64,
}

impl SyntheticTrail {
    pub(super) fn create(trail: &Trail) -> Result<Self> {
        let mut created = Self { writer: Writer::open(trail, SEGMENT_BYTES)?, position: 0 };
        let point = created.next_point();
        let start =
            SourceStart { identity: "selftest".into(), point, rebuilt: false, definitions: None };
        created.writer.append(Record::Source(start))?;
        Ok(created)
    }

    /// Defines the tables that exist from the start, and loads them.
    pub(super) fn write_first_loads(&mut self, cases: &[Case]) -> Result<()> {
        let exists = |case: &&Case| !matches!(case.event, Some(Event::Create(_)));
        let cases: Vec<_> = cases.iter().filter(exists).collect();
        let define = |case: &&Case| definition(&case.table, Some(LoadOption::Create), None);
        let defined = cases.iter().map(define).collect();
        self.writer.append(Record::Tables(Tables { defined, ..Tables::default() }))?;
        for case in cases {
            self.write_load(&case.table, &case.first_rows)?;
        }
        self.publish()
    }

    /// Writes the cases' events, and then all their changes as one transaction.
    pub(super) fn write_changes(&mut self, cases: &[Case]) -> Result<()> {
        self.write_events(cases)?;
        let first_seq = 1;
        let mut next_seq = first_seq;
        let changed = cases.iter().filter(|case| !case.changes.is_empty());
        let tables = changed.map(|case| table_changes(case, &mut next_seq)).collect();
        let commit = self.next_point();
        let transactions =
            vec![Transaction { changes: next_seq - first_seq, commit, origin: None }];
        let changes = Changes { first_seq, transactions, open: false, tables };
        self.writer.append(Record::Changes(changes))?;
        self.publish()
    }

    fn write_events(&mut self, cases: &[Case]) -> Result<()> {
        let mut record = Tables::default();
        let mut loads = Vec::new();
        for case in cases {
            let (new, ddl) = match &case.event {
                None => continue,
                Some(Event::Drop) => {
                    let deletion = Deletion { table: case.table.id, statements: Vec::new() };
                    record.dropped_in_targets.push(deletion);
                    continue;
                }
                Some(Event::Create(new)) => (new, Some(Ddl { created: true, ..ddl_of(new) })),
                Some(Event::Alter(new)) => (new, Some(ddl_of(new))),
                Some(Event::Reload(new)) => (new, None),
            };
            let option = new.load.as_ref().map(|(option, _)| *option);
            record.defined.push(definition(&new.table, option, ddl));
            loads.extend(new.load.as_ref().map(|(_, rows)| (&new.table, rows)));
        }
        if record.concerns_tables() {
            self.writer.append(Record::Tables(record))?;
        }
        loads.into_iter().try_for_each(|(table, rows)| self.write_load(table, rows))
    }

    /// Writes a load that was read from one snapshot.
    fn write_load(&mut self, definition: &TableDef, rows: &[Row]) -> Result<()> {
        let TableDef { id: table, version, .. } = *definition;
        let position = self.next_point().position;
        // No version of a table is loaded twice.
        let generation = version;
        let begin = LoadBegin { table, generation, position: position.clone(), snapshot: true };
        self.writer.append(Record::LoadBegin(begin))?;
        let rows = to_columns(&definition.columns, rows);
        self.writer.append(Record::LoadRows(LoadRows { table, version, last_key: None }, rows))?;
        self.writer.append(Record::LoadEnd(LoadEnd { table, snapshot: Some(position) }))?;
        Ok(())
    }

    /// Lets an apply read all that has been written.
    fn publish(&mut self) -> Result<()> {
        let point = self.next_point();
        self.writer.append(Record::Progress(Progress { point, ..Progress::default() }))?;
        self.writer.sync()?;
        Ok(())
    }

    fn next_point(&mut self) -> SourcePoint {
        self.position += 1;
        SourcePoint { position: Position(self.position.to_be_bytes().to_vec()), time: Utc::now() }
    }
}

fn definition(table: &TableDef, load: Option<LoadOption>, ddl: Option<Ddl>) -> Definition {
    Definition {
        table: Arc::new(table.clone()),
        load: load.map(LoadPlan::for_all),
        ddl,
        metadata: CaptureMetadata::default(),
    }
}

fn ddl_of(new: &Redefinition) -> Ddl {
    let statement =
        new.alter_clause.map(|clause| format!("ALTER TABLE {} {clause}", new.table.name));
    Ddl {
        created: false,
        complete: statement.is_some(),
        statements: Vec::from_iter(statement),
        fills: new.fill.iter().map(|&(column, value)| (column, value.to_owned())).collect(),
    }
}

/// Numbers a case's changes from `next_seq` on.
fn table_changes(case: &Case, next_seq: &mut Seq) -> TableChanges {
    let table = case.last_table();
    let nulls = vec![Cell::Null; table.columns.len()];
    let mut entries = Vec::new();
    for change in &case.changes {
        let mut add = |op: Op, row| entries.push((*next_seq, op as u8, row));
        match change {
            Change::Insert(row) => add(Op::Insert, row),
            Change::Update(row) => add(Op::Update, row),
            Change::Replace { old, new } => {
                add(Op::Before, old);
                add(Op::Update, new);
            }
            Change::Delete(row) => add(Op::Delete, row),
            Change::Truncate => add(Op::Truncate, &nulls),
        }
        *next_seq += 1;
    }
    TableChanges {
        table: table.id,
        version: table.version,
        seqs: entries.iter().map(|&(seq, ..)| seq).collect(),
        ops: entries.iter().map(|&(_, op, _)| op).collect(),
        rows: to_columns(&table.columns, entries.iter().map(|&(.., row)| row)),
    }
}

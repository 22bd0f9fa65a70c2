//! Turns the source's log into the events that a capture reads.

use std::collections::{BTreeMap, VecDeque};

use piste_connector::{Event, FollowedTable, SchemaChange, SchemaChangeKind};
use piste_model::{
    CellState, Changes, Op, RowsBuilder, Seq, SourcePoint, TableChanges, TableDef, Transaction,
};

use super::database::{Commit, Content, Lsn, Row, RowChange, SchemaEvent, SourceDatabase};

pub(super) struct Stream {
    /// The log has been turned into events through here.
    pub(super) lsn: Lsn,
    /// By object id. A table's source state is the commit at which its definition was read.
    pub(super) followed: BTreeMap<i64, FollowedTable>,
    pub(super) events: VecDeque<Event>,
}

impl Stream {
    /// Reads a few more commits. There must be one.
    pub(super) fn read(&mut self, database: &SourceDatabase) {
        let count = database.world.draw(|random| random.usize(1..=8));
        let last = database.last_lsn().min(self.lsn + count);
        let mut changes = Vec::new();
        let mut watermarks = Vec::new();
        for lsn in self.lsn + 1..=last {
            let commit = &database.log[lsn];
            self.lsn = lsn;
            match &commit.content {
                Content::Changes(all) => {
                    let wanted =
                        all.iter().filter(|change| self.followed_table(change.object).is_some());
                    changes.extend(wanted.map(|change| (&commit.point, change)));
                }
                Content::Watermark(watermark) => {
                    watermarks.push((*watermark, commit.point.position.clone()))
                }
                Content::Schema(events) => {
                    self.push_changes(database, &std::mem::take(&mut changes));
                    self.push_schema(commit, events);
                    break;
                }
            }
        }
        self.push_changes(database, &changes);
        let point = database.log[self.lsn].point.clone();
        let caught_up = self.lsn == database.last_lsn();
        self.events.push_back(Event::Reached { point, last_commit: None, watermarks, caught_up });
    }

    /// The table, if the commit being read comes after the one at which it was enabled.
    fn followed_table(&self, object: i64) -> Option<&FollowedTable> {
        self.followed.get(&object).filter(|table| table.source_state.parse() < Some(self.lsn))
    }

    /// Cuts the changes at any place, also within a transaction.
    fn push_changes(&mut self, database: &SourceDatabase, mut rest: &[(&SourcePoint, &RowChange)]) {
        while !rest.is_empty() {
            let count = database.world.draw(|random| random.usize(1..=24)).min(rest.len());
            let piece;
            (piece, rest) = rest.split_at(count);
            let open = rest.first().is_some_and(|(next, _)| *next == piece[count - 1].0);
            let transactions = piece.chunk_by(|one, next| one.0 == next.0).map(|run| Transaction {
                changes: run.len() as u64,
                commit: run[0].0.clone(),
                origin: None,
            });
            let tables = self.followed.values().map(|table| encode(&table.table, piece));
            self.events.push_back(Event::Changes(Changes {
                first_seq: 0,
                transactions: transactions.collect(),
                open,
                tables: tables.filter(|changes| !changes.rows.is_empty()).collect(),
            }));
        }
    }

    fn push_schema(&mut self, commit: &Commit, events: &[(i64, SchemaEvent)]) {
        let mut changes = Vec::new();
        for (object, event) in events {
            let now = commit.tables.get(object);
            let Some(known) = self.followed_table(*object).cloned() else {
                let schema_fingerprint =
                    now.map(|table| table.schema_fingerprint()).unwrap_or_default();
                self.events.push_back(Event::UnfollowedTableChanged {
                    object: *object,
                    schema_fingerprint,
                    created_by: None,
                });
                continue;
            };
            let table = known.table.id;
            self.followed.remove(object);
            let change_kind = match (event, now) {
                (SchemaEvent::Altered(fills), Some(now)) => {
                    let now = FollowedTable { table: now.definition(table), ..known };
                    self.followed.insert(*object, now.clone());
                    SchemaChangeKind::Altered {
                        now,
                        complete: false,
                        fills: fills.clone(),
                        unlogged: None,
                    }
                }
                (_, Some(_)) => SchemaChangeKind::NeedsReload("it was rewritten".into()),
                (_, None) => SchemaChangeKind::Dropped,
            };
            changes.push(SchemaChange { table, statements: Vec::new(), change_kind });
        }
        if !changes.is_empty() {
            self.events.push_back(Event::Schema(changes));
        }
    }
}

/// One table's changes among these, numbered by their place.
fn encode(table: &TableDef, changes: &[(&SourcePoint, &RowChange)]) -> TableChanges {
    let mut rows = RowsBuilder::new(&table.columns);
    let mut seqs = Vec::new();
    let mut ops = Vec::new();
    let mut push = |seq: Seq, op: Op, row: &Row, unchanged: Option<usize>| {
        for (column, cell) in row.iter().enumerate() {
            if unchanged == Some(column) {
                rows.push_cell_state(column, CellState::Unchanged);
            } else {
                rows.push_text(column, cell.as_deref());
            }
        }
        rows.end_row();
        seqs.push(seq);
        ops.push(op as u8);
    };
    for (seq, (_, change)) in (0..).zip(changes) {
        if change.object != table.object {
            continue;
        }
        if let Some(before) = &change.before {
            push(seq, Op::Before, before, None);
        }
        push(seq, change.op, &change.row, change.unchanged);
    }
    TableChanges {
        table: table.id,
        version: table.version,
        seqs: seqs.into(),
        ops: ops.into(),
        rows: rows.finish(),
    }
}

//! Applying net changes equals applying every change in order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, Int32Array};
use piste_model::{
    CellState, Column, LogicalType, Op, Rows, TableChanges, TableDef, TableName, encode_cell_states,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::{Batcher, KeyNumbers, NetChanges, NetOp, Trust};

type Cell = Option<i32>;
/// A key and two values.
type Row = [Cell; 3];
type Table = BTreeMap<Cell, Row>;

/// Cells are drawn from this many values, so that changes often meet on one key.
const VALUES: i32 = 5;
/// The key that a row gets in place of NULL, where a key may not be NULL.
const KEY_FOR_NULL: i32 = VALUES;

/// One row of a source's log.
#[derive(Clone, Debug)]
struct Change {
    op: Op,
    row: Row,
    unchanged_columns: Vec<usize>,
}

impl Change {
    fn new(op: Op, row: Row) -> Self {
        Self { op, row, unchanged_columns: Vec::new() }
    }
}

/// What a statement does if its key is there. If it is not, all but a truncate insert the row.
/// In a keyless table `Update` inserts, `ChangeKey` replaces a row, and the others delete one.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Truncate,
    Delete,
    ChangeKey,
    Update,
}

/// One statement of the application.
#[derive(Clone, Debug)]
struct Statement {
    verb: Verb,
    row: Row,
    new_key: Cell,
    /// For each of the two values: an update leaves it alone.
    leaves_value: [bool; 2],
    /// Which row it affects in a keyless table.
    keyless_row: Index,
}

fn statements() -> impl Strategy<Value = Vec<Statement>> {
    let cell = || proptest::option::weighted(0.85, 0..VALUES);
    let verb = prop_oneof![
        1 => Just(Verb::Truncate),
        11 => Just(Verb::Delete),
        12 => Just(Verb::ChangeKey),
        16 => Just(Verb::Update),
    ];
    let fields = (verb, [cell(), cell(), cell()], cell(), any::<[bool; 2]>(), any::<Index>());
    let statement = fields.prop_map(|(verb, row, new_key, leaves_value, keyless_row)| Statement {
        verb,
        row,
        new_key,
        leaves_value,
        keyless_row,
    });
    vec(statement, 0..60)
}

/// The table's key. The batcher numbers a plain integer key in another way than a nullable one.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Key {
    NotNull,
    Nullable,
    Absent,
}

fn definition(key: Key) -> Arc<TableDef> {
    let column = |id| Column::new(id, "c", LogicalType::Int32, "int", true);
    let mut columns: Vec<_> = (0..3).map(column).collect();
    columns[0].nullable = key != Key::NotNull;
    let key_columns = if key == Key::Absent { Vec::new() } else { vec![0] };
    Arc::new(TableDef::new(1, TableName::new("s", "t"), columns, key_columns))
}

/// Which updates the source logs without the values that they leave alone.
#[derive(Clone, Copy, PartialEq)]
enum Elides {
    Always,
    UnlessKeyChanges,
}

/// A keyed table at a source.
struct KeyedSource {
    rows: Table,
    key: Key,
    elides: Elides,
}

impl KeyedSource {
    /// A table as these statements leave it.
    fn after(statements: &[Statement], key: Key, elides: Elides) -> Self {
        let mut source = Self { rows: Table::new(), key, elides };
        for statement in statements {
            source.run(statement);
        }
        source
    }

    fn allowed_key(&self, key: Cell) -> Cell {
        if self.key == Key::NotNull { key.or(Some(KEY_FOR_NULL)) } else { key }
    }

    /// Runs one statement, and returns what the source logs for it.
    fn run(&mut self, statement: &Statement) -> Vec<Change> {
        if statement.verb == Verb::Truncate {
            self.rows.clear();
            return vec![Change::new(Op::Truncate, [None; 3])];
        }
        let mut new = statement.row;
        new[0] = self.allowed_key(new[0]);
        let Some(old) = self.rows.remove(&new[0]) else {
            self.rows.insert(new[0], new);
            return vec![Change::new(Op::Insert, new)];
        };
        if statement.verb == Verb::Delete {
            return vec![Change::new(Op::Delete, old)];
        }
        let new_key = self.allowed_key(statement.new_key);
        if statement.verb == Verb::ChangeKey && !self.rows.contains_key(&new_key) {
            new[0] = new_key;
        }
        let changes_key = old[0] != new[0];
        let elides = self.elides == Elides::Always || !changes_key;
        let mut update = Change::new(Op::Update, new);
        for column in 1..3 {
            if elides && statement.leaves_value[column - 1] {
                new[column] = old[column];
                update.row[column] = None;
                update.unchanged_columns.push(column);
            }
        }
        self.rows.insert(new[0], new);
        if changes_key { vec![Change::new(Op::Before, old), update] } else { vec![update] }
    }
}

/// Runs one statement on a keyless table, and returns what the source logs for it.
fn run_keyless(rows: &mut Vec<Row>, statement: &Statement) -> Vec<Change> {
    // Few distinct values, so that many rows are equal.
    let new = statement.row.map(|cell| cell.map(|value| value % 2));
    if rows.is_empty() || statement.verb == Verb::Update {
        rows.push(new);
        return vec![Change::new(Op::Insert, new)];
    }
    let old = rows.remove(statement.keyless_row.index(rows.len()));
    if statement.verb == Verb::ChangeKey {
        rows.push(new);
        return vec![Change::new(Op::Before, old), Change::new(Op::Update, new)];
    }
    vec![Change::new(Op::Delete, old)]
}

fn to_columns(changes: &[Change]) -> TableChanges {
    let column = |index: usize| -> ArrayRef {
        Arc::new(Int32Array::from_iter(changes.iter().map(|change| change.row[index])))
    };
    let cell_states = encode_cell_states(changes.len(), |row, out| {
        for &column in &changes[row].unchanged_columns {
            CellState::Unchanged.encode(column, out);
        }
    });
    TableChanges {
        table: 1,
        version: 1,
        seqs: (0..changes.len() as u64).collect(),
        ops: changes.iter().map(|change| change.op as u8).collect(),
        rows: Rows { cell_states, columns: (0..3).map(column).collect() },
    }
}

/// Nets a log that has an entry for each statement, giving the batcher `per_input` at a time.
fn net(key: Key, log: &[Vec<Change>], per_input: usize, trust: Trust) -> NetChanges {
    let mut batcher = Batcher::new(definition(key)).unwrap();
    for entries in log.chunks(per_input).rev() {
        batcher.prepend(to_columns(&entries.concat()), trust).unwrap();
    }
    batcher.finish().unwrap()
}

fn cell_at(column: &ArrayRef, row: usize) -> Cell {
    if column.is_null(row) { None } else { Some(column.as_primitive::<Int32Type>().value(row)) }
}

fn row_at(rows: &Rows, row: usize) -> Row {
    [0, 1, 2].map(|column| cell_at(&rows.columns[column], row))
}

/// Applies net changes as a real target does. It passes over an insert of a key that is there, an
/// update of one that is not, and a row whose unchanged cells it cannot find.
fn apply_keyed(before: &Table, net: &NetChanges) -> Table {
    let before = if net.truncated { &Table::new() } else { before };
    let mut after = before.clone();
    let mut touched_keys = BTreeSet::new();
    for chunk in &net.chunks {
        for (index, &op) in chunk.ops.iter().enumerate() {
            let mut row = row_at(&chunk.rows, index);
            let key = row[0];
            assert!(touched_keys.insert(key), "two net changes for one key");
            let is_there = before.contains_key(&key);
            let fits = match op {
                NetOp::Insert => !is_there,
                NetOp::Update | NetOp::Delete => is_there,
                NetOp::Upsert | NetOp::DeleteIfExists => true,
            };
            if net.trust == Trust::Exact {
                assert_eq!(is_there, op != NetOp::Insert, "{op:?} of {key:?} in an exact table");
            }
            if !fits {
                continue;
            }
            if op.removes() {
                after.remove(&key);
                continue;
            }
            if chunk.rows.unchanged_columns(index).next().is_some() {
                let old_key = cell_at(&chunk.pre_image_keys.as_ref().unwrap().columns[0], index);
                let Some(old) = before.get(&old_key) else { continue };
                for column in chunk.rows.unchanged_columns(index) {
                    row[column] = old[column];
                }
            }
            after.insert(key, row);
        }
    }
    after
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(2),
        ..Default::default()
    })]

    #[test]
    fn keyed_net_equals_every_change_in_order(
        earlier in statements(),
        batch in statements(),
        per_input in 1..20_usize,
        key in prop_oneof![Just(Key::NotNull), Just(Key::Nullable)],
        trust in prop_oneof![Just(Trust::Inexact), Just(Trust::Exact)],
    ) {
        let mut source = KeyedSource::after(&earlier, key, Elides::Always);
        let target = source.rows.clone();
        let log: Vec<_> = batch.iter().map(|statement| source.run(statement)).collect();
        prop_assert_eq!(apply_keyed(&target, &net(key, &log, per_input, trust)), source.rows);
    }

    /// A load in key ranges reads each key at its own moment. Replaying all the changes that were
    /// made meanwhile must bring the target level with the source.
    #[test]
    fn replaying_changes_corrects_a_load_that_overlaps_them(
        earlier in statements(),
        batch in statements(),
        per_input in 1..20_usize,
        read_moments in vec(any::<Index>(), KEY_FOR_NULL as usize + 1),
    ) {
        // An update that changes its key and leaves out a value makes the capture start the load
        // again from a snapshot, so a replay never meets one.
        let mut source = KeyedSource::after(&earlier, Key::NotNull, Elides::UnlessKeyChanges);
        let mut history = vec![source.rows.clone()];
        let mut log = Vec::new();
        for statement in &batch {
            log.push(source.run(statement));
            history.push(source.rows.clone());
        }
        let mut loaded = Table::new();
        for (key, moment) in (0..).map(Some).zip(read_moments) {
            if let Some(&row) = moment.get(&history).get(&key) {
                loaded.insert(key, row);
            }
        }
        let replay = net(Key::NotNull, &log, per_input, Trust::Unknown);
        prop_assert_eq!(apply_keyed(&loaded, &replay), source.rows);
        // Any other operation would be reported as a conflict if it did not fit.
        for op in [NetOp::Insert, NetOp::Update, NetOp::Delete] {
            prop_assert_eq!(replay.count(op), 0);
        }
    }

    #[test]
    fn keyless_net_equals_every_change_in_order(
        mut target in vec([0..2, 0..2].prop_map(|[a, b]| [Some(a), None, Some(b)]), 0..8),
        batch in statements(),
        per_input in 1..20_usize,
    ) {
        let mut source = target.clone();
        let log: Vec<_> =
            batch.iter().map(|statement| run_keyless(&mut source, statement)).collect();
        for chunk in net(Key::Absent, &log, per_input, Trust::Exact).chunks {
            for (index, &op) in chunk.ops.iter().enumerate() {
                let row = row_at(&chunk.rows, index);
                if op == NetOp::Delete {
                    let found = target.iter().position(|other| *other == row).unwrap();
                    target.remove(found);
                } else {
                    target.push(row);
                }
            }
        }
        source.sort();
        target.sort();
        prop_assert_eq!(target, source);
    }
}

#[test]
fn an_insert_cancels_against_its_delete_only_in_an_exact_table() {
    let log = [Op::Insert, Op::Delete].map(|op| vec![Change::new(op, [Some(7), Some(1), None])]);
    assert!(net(Key::NotNull, &log, 1, Trust::Exact).is_empty());
    assert_eq!(net(Key::NotNull, &log, 1, Trust::Inexact).count(NetOp::DeleteIfExists), 1);
}

#[test]
fn distinct_integer_keys_have_distinct_numbers_and_keep_them() {
    let keys = (-100..100).chain((7..50).map(|key| key << 20)).chain([i32::MIN, i32::MAX]);
    let rows = Rows::plain(vec![Arc::new(Int32Array::from_iter_values(keys))]);
    let mut numbers = KeyNumbers::new(&definition(Key::NotNull)).unwrap();
    let first = numbers.number(&rows).unwrap();
    assert_eq!(first.iter().collect::<BTreeSet<_>>().len(), rows.len());
    assert!(first.iter().all(|&number| number < numbers.limit()));
    assert_eq!(numbers.number(&rows).unwrap(), first);
}

//! Applying net changes equals applying every change in order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, BinaryArray, Int32Array};
use piste_model::{CellState, Column, LogicalType, Op, Rows, TableChanges, TableDef, TableName};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Batcher, KeyNumbers, NetChanges, NetOp, Trust};

type Cell = Option<i32>;
/// A key and two values.
type Row = [Cell; 3];
type Table = BTreeMap<Cell, Row>;

#[derive(Clone, Debug)]
struct Change {
    op: Op,
    row: Row,
    unchanged: Vec<usize>,
}

/// One thing an application tries; it takes effect where the table's rows allow it.
#[derive(Clone, Debug)]
struct Attempt {
    kind: u8,
    row: Row,
    new_key: Cell,
    unchanged: [bool; 2],
}

fn attempts() -> impl Strategy<Value = Vec<Attempt>> {
    let cell = || proptest::option::weighted(0.85, 0..5);
    let attempt = (0..40_u8, [cell(), cell(), cell()], cell(), any::<[bool; 2]>())
        .prop_map(|(kind, row, new_key, unchanged)| Attempt { kind, row, new_key, unchanged });
    vec(attempt, 0..60)
}

fn definition(key: Vec<usize>, nullable_key: bool) -> Arc<TableDef> {
    let column = |id| Column::new(id, "c", LogicalType::Int32, "int", id > 0 || nullable_key);
    let columns = (0..3).map(column).collect();
    Arc::new(TableDef::new(1, TableName::new("s", "t"), columns, key))
}

/// Carries out one attempt and returns what a source would log for it.
fn perform(table: &mut Table, attempt: &Attempt, nullable_key: bool, elide: bool) -> Vec<Change> {
    let allowed = |key: Cell| if nullable_key { key } else { key.or(Some(9)) };
    let plain = |op, row| Change { op, row, unchanged: Vec::new() };
    let mut row = attempt.row;
    row[0] = allowed(row[0]);
    if attempt.kind == 0 {
        table.clear();
        return vec![plain(Op::Truncate, [None; 3])];
    }
    let Some(old) = table.remove(&row[0]) else {
        table.insert(row[0], row);
        return vec![plain(Op::Insert, row)];
    };
    if attempt.kind < 12 {
        return vec![plain(Op::Delete, old)];
    }
    if attempt.kind < 24 && !table.contains_key(&allowed(attempt.new_key)) {
        row[0] = allowed(attempt.new_key);
    }
    let mut update = plain(Op::Update, row);
    for column in (1..3).filter(|column| elide && attempt.unchanged[column - 1]) {
        row[column] = old[column];
        update.row[column] = None;
        update.unchanged.push(column);
    }
    table.insert(row[0], row);
    let before = (old[0] != row[0]).then(|| plain(Op::Before, old));
    before.into_iter().chain([update]).collect()
}

fn columnar(changes: &[Change]) -> TableChanges {
    let column = |i: usize| Arc::new(Int32Array::from_iter(changes.iter().map(|c| c.row[i]))) as _;
    let cell_states = changes.iter().map(|change| {
        let mut cell_states = Vec::new();
        change
            .unchanged
            .iter()
            .for_each(|&column| CellState::Unchanged.encode(column, &mut cell_states));
        (!cell_states.is_empty()).then_some(cell_states)
    });
    TableChanges {
        table: 1,
        version: 1,
        seqs: (0..changes.len() as u64).collect(),
        ops: changes.iter().map(|change| change.op as u8).collect(),
        rows: Rows {
            cell_states: BinaryArray::from_iter(cell_states),
            columns: (0..3).map(column).collect(),
        },
    }
}

fn net(table: Arc<TableDef>, log: &[Vec<Change>], per_push: usize, exact: bool) -> NetChanges {
    let mut batcher = Batcher::new(table).unwrap();
    for changes in log.chunks(per_push).rev() {
        batcher
            .prepend(columnar(&changes.concat()), if exact { Trust::Exact } else { Trust::Inexact })
            .unwrap();
    }
    batcher.finish().unwrap()
}

fn cell(column: &ArrayRef, row: usize) -> Cell {
    column.is_valid(row).then(|| column.as_primitive::<Int32Type>().value(row))
}

fn row_of(rows: &Rows, row: usize) -> Row {
    [0, 1, 2].map(|column| cell(&rows.columns[column], row))
}

/// A target that checks what net changes promise: one change per key and, if exact, true ops.
fn apply_keyed(before: &Table, net: &NetChanges) -> Table {
    let before = if net.truncated { &Table::new() } else { before };
    let mut after = before.clone();
    let mut touched = Vec::new();
    for chunk in &net.chunks {
        for (index, &op) in chunk.ops.iter().enumerate() {
            let mut row = row_of(&chunk.rows, index);
            assert!(!touched.contains(&row[0]), "two net changes for one key");
            touched.push(row[0]);
            assert!(
                net.trust != Trust::Exact || before.contains_key(&row[0]) == (op != NetOp::Insert)
            );
            for (column, _) in chunk.rows.cell_states_of(index) {
                let donor = cell(&chunk.pre_image_keys.as_ref().unwrap().columns[0], index);
                row[column] = before[&donor][column];
            }
            match op {
                NetOp::Delete | NetOp::Purge => after.remove(&row[0]),
                _ => after.insert(row[0], row),
            };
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
        earlier in attempts(), batch in attempts(), per_push in 1..20_usize,
        nullable_key: bool, exact: bool,
    ) {
        let mut source = Table::new();
        earlier.iter().for_each(|a| drop(perform(&mut source, a, nullable_key, false)));
        let target = source.clone();
        let log: Vec<_> = batch.iter().map(|a| perform(&mut source, a, nullable_key, true)).collect();
        let net = net(definition(vec![0], nullable_key), &log, per_push, exact);
        prop_assert_eq!(apply_keyed(&target, &net), source);
    }

    /// A load reads each key at its own moment; replaying the whole stretch over it must mend that.
    #[test]
    fn inexact_net_mends_a_load_that_overlaps_it(
        earlier in attempts(), batch in attempts(), read_at in vec(0..60_usize, 5),
    ) {
        let mut source = Table::new();
        earlier.iter().for_each(|a| drop(perform(&mut source, a, false, false)));
        let (mut history, mut log) = (vec![source.clone()], Vec::new());
        for attempt in &batch {
            log.push(perform(&mut source, attempt, false, false));
            history.push(source.clone());
        }
        let read = |(key, at): (i32, usize)| history[at % history.len()].get(&Some(key)).copied();
        let keys = (0..5).zip(read_at).chain([(9, 0)]);
        let loaded = keys.filter_map(read).map(|row| (row[0], row)).collect();
        prop_assert_eq!(apply_keyed(&loaded, &net(definition(vec![0], false), &log, 7, false)), source);
    }

    #[test]
    fn keyless_net_equals_every_change_in_order(
        mut target in vec([0..2, 0..2].prop_map(|[a, b]| [Some(a), None, Some(b)]), 0..8),
        batch in attempts(), per_push in 1..20_usize,
    ) {
        let mut source = target.clone();
        let mut log = Vec::new();
        for attempt in batch {
            let plain = |op, row| Change { op, row, unchanged: Vec::new() };
            let new = attempt.row.map(|cell| cell.map(|value| value % 2));
            let victim = usize::from(attempt.kind) % source.len().max(1);
            log.push(match attempt.kind {
                ..12 if !source.is_empty() => vec![plain(Op::Delete, source.remove(victim))],
                ..24 if !source.is_empty() => {
                    let old = std::mem::replace(&mut source[victim], new);
                    vec![plain(Op::Before, old), plain(Op::Update, new)]
                }
                _ => {
                    source.push(new);
                    vec![plain(Op::Insert, new)]
                }
            });
        }
        for chunk in net(definition(Vec::new(), true), &log, per_push, true).chunks {
            for (index, &op) in chunk.ops.iter().enumerate() {
                let row = row_of(&chunk.rows, index);
                match op {
                    NetOp::Delete => _ = target.remove(target.iter().position(|r| *r == row).unwrap()),
                    _ => target.push(row),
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
    let change = |op| vec![Change { op, row: [Some(7), Some(1), None], unchanged: Vec::new() }];
    let log = [change(Op::Insert), change(Op::Delete)];
    assert!(net(definition(vec![0], false), &log, 1, true).is_empty());
    assert_eq!(net(definition(vec![0], false), &log, 1, false).count(NetOp::Purge), 1);
}

#[test]
fn distinct_integer_keys_have_distinct_numbers_and_keep_them() {
    let keys = (-100..100).chain((7..50).map(|key| key << 20)).chain([i32::MIN, i32::MAX]);
    let rows = Rows::plain(vec![Arc::new(Int32Array::from_iter_values(keys))]);
    let mut numbers = KeyNumbers::new(&definition(vec![0], false)).unwrap();
    let first = numbers.number(&rows).unwrap();
    assert_eq!(first.iter().collect::<BTreeSet<_>>().len(), rows.len());
    assert!(first.iter().all(|&number| number < numbers.limit()));
    assert_eq!(numbers.number(&rows).unwrap(), first);
}

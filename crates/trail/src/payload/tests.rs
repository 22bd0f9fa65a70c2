//! Payloads that pass their checksums and are wrong all the same, as from a faulty writer.

use piste_model::{CellState, Column, LogicalType, RowsBuilder, SourcePoint, TableDef, TableName};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;

/// Enough rows to be byte-shuffled.
const ROWS: u64 = 33;
const VALUES: [(LogicalType, &str); 5] = [
    (LogicalType::Int32, "7"),
    (LogicalType::TEXT, "naïve"),
    (LogicalType::Boolean, "true"),
    (LogicalType::Decimal { precision: 9, scale: 2 }, "NaN"),
    (LogicalType::TimestampOffset { digits: 7 }, "2024-02-29 12:00:00.5+01:00"),
];

/// A definition, and then changes and load rows of that table.
fn records() -> [Record; 3] {
    let column = |(id, (logical, _))| Column::new(id, &format!("c{id}"), logical, "native", true);
    let table = TableDef::new(
        1,
        TableName::new("s", "t"),
        (0..).zip(VALUES).map(column).collect(),
        vec![0],
    );
    let mut rows = RowsBuilder::new(&table.columns);
    for _ in 1..ROWS {
        rows.push_texts(VALUES.map(|(_, text)| Some(text)));
    }
    for column in 0..VALUES.len() {
        rows.push_cell_state(column, CellState::Unchanged);
    }
    rows.end_row();
    let rows = rows.finish();
    let changes = TableChanges {
        table: 1,
        version: table.version,
        seqs: (0..ROWS).collect(),
        ops: UInt8Array::from_value(Op::Update as u8, ROWS as usize),
        rows: rows.clone(),
    };
    let transactions =
        vec![Transaction { changes: ROWS, commit: SourcePoint::default(), origin: None }];
    let load = LoadRows { table: 1, version: table.version, last_key: None };
    let definition =
        Definition { table: table.into(), load: None, ddl: None, metadata: Default::default() };
    [
        Record::Tables(Tables { defined: vec![definition], ..Tables::default() }),
        Record::Changes(Changes { first_seq: 0, transactions, open: false, tables: vec![changes] }),
        Record::LoadRows(load, rows),
    ]
}

/// Encodes a record, lets `damage` change the payload, and decodes it again.
fn read_back(record: &Record, damage: impl FnOnce(&mut Vec<u8>)) -> Result<Record> {
    let mut state = CaptureState::default();
    state.advance(1, &records()[0]);
    let mut payload = Vec::new();
    encode(record, &mut payload)?;
    damage(&mut payload);
    let header = FrameHeader {
        kind: record.kind(),
        ending: Ending::BetweenTransactions,
        is_format_2: true,
        first_seq: 0,
        seq_count: ROWS as u32,
        stored_bytes: 0,
        decoded_bytes: 0,
        payload_crc: 0,
    };
    decode(&header, payload, &state)
}

#[test]
fn records_read_back() {
    for record in records() {
        assert_eq!(read_back(&record, |_| ()).unwrap(), record);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 5000,
        rng_seed: RngSeed::Fixed(6),
        ..Default::default()
    })]

    #[test]
    fn a_damaged_payload_is_refused_or_is_a_record_that_reads_back(
        record: Index,
        wrong_bytes in vec((any::<Index>(), prop_oneof![any::<u8>(), 0..9_u8]), 1..4),
    ) {
        let damage = |payload: &mut Vec<u8>| {
            for (place, byte) in &wrong_bytes {
                *place.get_mut(payload) = *byte;
            }
        };
        if let Ok(found) = read_back(record.get(&records()), damage) {
            prop_assert_eq!(read_back(&found, |_| ()).unwrap(), found);
        }
    }
}

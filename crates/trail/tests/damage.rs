//! Trail files cut or damaged at any byte: never a wrong record, never part of a transaction.
#![cfg(test)]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{StringArray, UInt8Array};
use chrono::{TimeDelta, Utc};
use piste_model::*;
use piste_trail::{
    Definition, DefinitionCache, FrameMetadata, LoadBegin, LoadRows, Overview, Progress, Record,
    Tables, Trail, TrailError, Writer,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

/// Small enough that transactions span segments.
const SEGMENT_BYTES: u64 = 1500;

/// The transactions of a test: each a list of parts, each part a number of rows.
type Plan = Vec<Vec<u64>>;

fn plans() -> impl Strategy<Value = Plan> {
    vec(vec(1..5_u64, 1..4), 1..6)
}

/// The record that defines the one table, which has one column of text.
fn definition() -> Record {
    let text = LogicalType::Text { max_chars: None };
    let columns = vec![Column::new(1, "v", text, "text", true)];
    let table = TableDef::new(1, TableName::new("s", "t"), columns, vec![]);
    let defined = vec![Definition {
        table: Arc::new(table),
        load: None,
        ddl: None,
        metadata: Default::default(),
    }];
    Record::Tables(Tables { defined, ..Tables::default() })
}

/// The values of one part. Each says where it belongs.
fn values(transaction: usize, part: usize, rows: u64) -> impl Iterator<Item = String> {
    (0..rows).map(move |row| format!("{transaction}/{part}/{row}"))
}

/// Appends one transaction, as a record for each of its parts.
fn append(writer: &mut Writer, transaction: usize, parts: &[u64]) {
    for (part, &rows) in parts.iter().enumerate() {
        let commit =
            SourcePoint { position: Position(vec![transaction as u8]), ..Default::default() };
        let column = StringArray::from_iter_values(values(transaction, part, rows));
        let table = TableChanges {
            table: 1,
            version: 1,
            seqs: (0..rows).collect(),
            ops: UInt8Array::from_value(Op::Insert as u8, rows as usize),
            rows: Rows::plain(vec![Arc::new(column)]),
        };
        let transactions = vec![Transaction { changes: rows, commit, origin: None }];
        let open = part + 1 < parts.len();
        let changes = Changes { first_seq: 0, transactions, open, tables: vec![table] };
        writer.append(Record::Changes(changes)).unwrap();
    }
}

/// Writes all of `plan`, and publishes its first `synced` transactions.
fn write(plan: &Plan, synced: usize) -> (TempDir, Trail) {
    let directory = TempDir::new().unwrap();
    let trail = Trail::at(directory.path());
    let mut writer = Writer::open(&trail, SEGMENT_BYTES).unwrap();
    writer.append(definition()).unwrap();
    writer.sync().unwrap();
    for (transaction, parts) in plan.iter().enumerate() {
        append(&mut writer, transaction, parts);
        if transaction < synced {
            writer.sync().unwrap();
        }
    }
    (directory, trail)
}

/// The values of these transactions, in order.
fn expected(plan: &[Vec<u64>]) -> Vec<String> {
    let mut all = Vec::new();
    for (transaction, parts) in plan.iter().enumerate() {
        for (part, &rows) in parts.iter().enumerate() {
            all.extend(values(transaction, part, rows));
        }
    }
    all
}

/// The values after `after`, and the error that ended the reading, if one did.
fn read(trail: &Trail, after: Seq) -> (Vec<String>, Option<TrailError>) {
    let mut found = Vec::new();
    let mut read_all = || {
        let mut reader = trail.read_after(&trail.end()?.unwrap(), after)?;
        while let Some(entry) = reader.next(|_| true)? {
            if let Record::Changes(changes) = entry.record {
                let column = changes.tables[0].rows.columns[0].as_string::<i32>();
                found.extend(column.iter().flatten().map(str::to_owned));
            }
        }
        Ok(())
    };
    let error = read_all().err();
    (found, error)
}

/// Every byte of every segment, in order.
fn places(directory: &Path) -> Vec<(PathBuf, u64)> {
    let entries = fs::read_dir(directory).unwrap();
    let mut segments: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    segments.retain(|path| path.extension().is_some());
    segments.sort();
    let mut places = Vec::new();
    for path in segments {
        let length = path.metadata().unwrap().len();
        places.extend((0..length).map(|offset| (path.clone(), offset)));
    }
    places
}

/// What is done to a file at some offset.
#[derive(Clone, Copy, Debug)]
enum Damage {
    CutOff,
    FlipBit(u8),
}

fn damages() -> impl Strategy<Value = Damage> {
    prop_oneof![Just(Damage::CutOff), (0..8_u8).prop_map(Damage::FlipBit)]
}

fn damage_file(path: &Path, offset: u64, damage: Damage) {
    let mut bytes = fs::read(path).unwrap();
    match damage {
        Damage::CutOff => bytes.truncate(offset as usize),
        Damage::FlipBit(bit) => bytes[offset as usize] ^= 1 << bit,
    }
    fs::write(path, bytes).unwrap();
}

/// Asserts that reading gives only right values, and then an error that names the damaged place.
fn assert_reported(trail: &Trail, plan: &Plan, path: &Path, offset: u64) {
    let (found, error) = read(trail, 0);
    assert!(expected(plan).starts_with(&found));
    let Some(TrailError::Damaged { path: named, offset: at, .. }) = error else {
        panic!("{} at {offset}: {error:?}", path.display());
    };
    assert_eq!(named, path);
    assert!(at <= offset);
}

#[test]
fn every_single_byte_before_the_durable_end_is_guarded() {
    let plan = vec![vec![2, 1], vec![3], vec![1]];
    let (directory, trail) = write(&plan, plan.len());
    assert!(trail.end().unwrap().unwrap().segment > 1);
    for (path, offset) in places(directory.path()) {
        let whole = fs::read(&path).unwrap();
        for damage in [Damage::CutOff, Damage::FlipBit(offset as u8 % 8)] {
            damage_file(&path, offset, damage);
            assert_reported(&trail, &plan, &path, offset);
            fs::write(&path, &whole).unwrap();
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(3),
        ..Default::default()
    })]

    #[test]
    fn reading_starts_after_any_sequence_number(plan in plans(), skip: prop::sample::Index) {
        let (_directory, trail) = write(&plan, plan.len());
        let all = expected(&plan);
        let skip = skip.index(all.len() + 1);
        // The definition has number 1.
        let (found, error) = read(&trail, 1 + skip as u64);
        prop_assert!(error.is_none(), "{error:?}");
        prop_assert_eq!(found, &all[skip..]);
    }

    #[test]
    fn metadata_and_stored_rows_read_as_records_do(
        plan in plans(), skip: prop::sample::Index, max_bytes in 0..2000_usize,
    ) {
        let (_directory, trail) = write(&plan, plan.len());
        let end = trail.end().unwrap().unwrap();
        let after = 1 + skip.index(expected(&plan).len() + 1) as u64;
        let mut reader = trail.read_after(&end, after).unwrap();
        let mut metadata_reader = trail.read_after(&end, after).unwrap();
        while let Some(entry) = reader.next(|_| true).unwrap() {
            let metadata = metadata_reader.next_metadata(Seq::MAX, max_bytes).unwrap();
            let Some(FrameMetadata { changes, rows }) = metadata else {
                // The frame is too large, or the reader starts within it.
                prop_assert!(max_bytes < 1500 || entry.seq == after + 1);
                prop_assert_eq!(metadata_reader.next(|_| true).unwrap(), Some(entry));
                continue;
            };
            let tables = rows.read().unwrap();
            prop_assert_eq!(rows.tables()[0].bytes, tables[0].bytes());
            prop_assert_eq!(Record::Changes(Changes { tables, ..changes }), entry.record);
        }
    }

    #[test]
    fn damage_is_fatal_before_the_durable_end_and_cut_off_beyond_it(
        plan in plans(), synced in 0..6_usize, place: prop::sample::Index,
        damage in damages(),
    ) {
        let synced = synced.min(plan.len());
        let (directory, trail) = write(&plan, synced);
        prop_assert_eq!(read(&trail, 0).0, expected(&plan[..synced]));
        let end = trail.end().unwrap().unwrap();
        let last = trail.segments(&end).unwrap().pop().unwrap().path;
        let (path, offset) = place.get(&places(directory.path())).clone();
        damage_file(&path, offset, damage);

        if (&path, offset) < (&last, end.offset) {
            assert_reported(&trail, &plan, &path, offset);
            prop_assert!(path != last || Writer::open(&trail, SEGMENT_BYTES).is_err());
        } else {
            let mut writer = Writer::open(&trail, SEGMENT_BYTES).unwrap();
            // A transaction's position is its index in the plan.
            let last_kept = writer.state().point.as_ref();
            let kept = last_kept.map_or(0, |point| point.position.0[0] as usize + 1);
            prop_assert!((synced..plan.len()).contains(&kept));
            prop_assert_eq!(read(&trail, 0).0, expected(&plan[..kept]));
            for (index, parts) in plan.iter().enumerate().skip(kept) {
                append(&mut writer, index, parts);
            }
            writer.sync().unwrap();
            prop_assert_eq!(read(&trail, 0).0, expected(&plan));
        }
    }

    #[test]
    fn one_damaged_slot_of_the_end_file_loses_nothing(plan in plans(), offset in 0..568_u64) {
        let (directory, trail) = write(&plan, plan.len());
        damage_file(&directory.path().join("end"), offset, Damage::FlipBit(0));
        Writer::open(&trail, SEGMENT_BYTES).unwrap();
        prop_assert_eq!(read(&trail, 0).0, expected(&plan));
    }

    #[test]
    fn cleanup_keeps_all_that_is_needed(plan in plans(), through: prop::sample::Index) {
        let (_directory, trail) = write(&plan, plan.len());
        let all = expected(&plan);
        let applied = through.index(all.len() + 1);
        let through = 1 + applied as u64;
        let yesterday = Utc::now() - TimeDelta::days(1);
        prop_assert_eq!(trail.delete_through(through, yesterday).unwrap(), 0);
        let deleted = trail.delete_through(through, Utc::now()).unwrap();
        prop_assert_eq!(read(&trail, through).0, &all[applied..]);
        let segments = trail.segments(&trail.end().unwrap().unwrap()).unwrap();
        prop_assert!(segments.get(1).is_none_or(|second| second.first_seq > through + 1));
        let gone = matches!(read(&trail, 0).1, Some(TrailError::Gone { wanted: 1, .. }));
        prop_assert_eq!(gone, deleted > 0);
    }
}

#[test]
fn the_overview_is_that_of_the_whole_state_after_each_record() {
    for segment_bytes in [SEGMENT_BYTES, u64::MAX] {
        let directory = TempDir::new().unwrap();
        let trail = Trail::at(directory.path());
        let mut writer = Writer::open(&trail, segment_bytes).unwrap();
        let begin =
            LoadBegin { table: 1, generation: 1, position: Position::default(), snapshot: true };
        let load_rows = Record::LoadRows(
            LoadRows { table: 1, version: 1, last_key: None },
            Rows::plain(vec![Arc::new(StringArray::from(vec!["a"]))]),
        );
        let progress =
            Record::Progress(Progress { gap: Some("gap".into()), ..Progress::default() });
        let records = [definition(), Record::LoadBegin(begin), load_rows, definition(), progress];
        for (transaction, record) in records.into_iter().enumerate() {
            writer.append(record).unwrap();
            for parts in [&[][..], &[2, 1]] {
                append(&mut writer, transaction, parts);
                let end = writer.sync().unwrap();
                assert_eq!(trail.overview(&end).unwrap(), Overview::from(writer.state().clone()));
            }
        }
    }
}

#[test]
fn the_overview_decodes_no_rows_and_still_verifies_their_checksums() {
    let directory = TempDir::new().unwrap();
    let trail = Trail::at(directory.path());
    let mut writer = Writer::open(&trail, u64::MAX).unwrap();
    // The table is not defined, so decoding its rows is an error.
    append(&mut writer, 0, &[1]);
    let first_end = writer.sync().unwrap();
    append(&mut writer, 1, &[1]);
    let end = writer.sync().unwrap();
    assert!(trail.state(&end).is_err());
    assert_eq!(trail.overview(&end).unwrap().point, writer.state().point);

    let path = trail.segments(&end).unwrap().pop().unwrap().path;
    damage_file(&path, first_end.offset - 1, Damage::FlipBit(0));
    assert!(matches!(trail.overview(&end), Err(TrailError::Damaged { .. })));
}

#[test]
fn cached_definitions_follow_the_trail_and_read_no_record_twice() {
    let (_directory, trail) = write(&Vec::new(), 0);
    let mut writer = Writer::open(&trail, SEGMENT_BYTES).unwrap();
    let mut cache = DefinitionCache::default();
    for transaction in 0..5 {
        append(&mut writer, transaction, &[1]);
        writer.append(definition()).unwrap();
        let end = writer.sync().unwrap();
        assert_eq!(cache.at(&trail, &end).unwrap().tables, writer.state().tables);
        // Reading this record again would now fail.
        let path = trail.segments(&end).unwrap().pop().unwrap().path;
        damage_file(&path, end.offset - 1, Damage::FlipBit(0));
    }
    assert!(trail.end().unwrap().unwrap().segment > 1);
}

#[test]
fn a_reader_keeps_the_checksum_of_its_definitions() {
    let (_directory, trail) = write(&Vec::new(), 0);
    let mut writer = Writer::open(&trail, SEGMENT_BYTES).unwrap();
    let removal = Record::Tables(Tables { kept_in_targets: vec![1], ..Tables::default() });
    for record in [definition(), removal, definition()] {
        writer.append(record).unwrap();
    }
    let mut reader = trail.read_all(&writer.sync().unwrap()).unwrap();
    let mut checksums = Vec::new();
    while reader.next(|_| true).unwrap().is_some() {
        checksums.push(reader.definitions_checksum());
    }
    let defined = writer.state().definitions_checksum();
    assert_eq!(checksums, [defined, defined, 0, defined]);
}

#[test]
fn a_lost_end_file_is_damage_and_not_a_new_trail() {
    let (directory, trail) = write(&vec![vec![1]], 1);
    fs::remove_file(directory.path().join("end")).unwrap();
    assert!(matches!(Writer::open(&trail, SEGMENT_BYTES), Err(TrailError::Damaged { .. })));
}

#[test]
fn a_trail_of_the_first_format_goes_on_in_this_one() {
    let stored =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/v1/home/state/capture-1/trail");
    let directory = TempDir::new().unwrap();
    for name in ["end", "0000000001.trail"] {
        fs::copy(Path::new(stored).join(name), directory.path().join(name)).unwrap();
    }
    let trail = Trail::at(directory.path());
    let last = trail.end().unwrap().unwrap().seq;
    let mut writer = Writer::open(&trail, u64::MAX).unwrap();
    writer.append(definition()).unwrap();
    append(&mut writer, 0, &[40]);
    writer.sync().unwrap();
    assert_eq!(read(&trail, last).0, expected(&[vec![40]]));
}

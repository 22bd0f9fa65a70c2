//! Streams as the server sends them, and the same with bytes changed, cut or out of order.

use piste_model::{Column, Op, OpaqueJson, TableDef, TableName};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::source::lsn::to_position;
use crate::types::logical;

const TABLE: [u8; 4] = 16_384_u32.to_be_bytes();
/// Each column's type, its oid and a value.
const COLUMNS: [(&str, u32, &str); 11] = [
    ("integer", 23, "-7"),
    ("text", 25, "naïve"),
    ("boolean", 16, "t"),
    ("numeric(38,9)", 1700, "-12345.678900000"),
    ("double precision", 701, "1.5e+300"),
    ("date", 1082, "2024-02-29"),
    ("time without time zone", 1083, "23:59:59.999999"),
    ("timestamp with time zone", 1184, "2024-02-29 12:00:00.5+00"),
    ("bytea", 17, "\\x00ff"),
    ("uuid", 2950, "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ("integer[]", 1007, "{1,NULL}"),
];

/// A kind of message, and for each column after the key whether it has a value.
type Change = (u8, Vec<bool>);

fn transactions() -> impl Strategy<Value = Vec<Vec<Change>>> {
    let change = (prop::sample::select(&b"IUDT"[..]), vec(any::<bool>(), COLUMNS.len() - 1));
    vec(vec(change, 1..4), 1..4)
}

fn table() -> TableDef {
    let column = |(id, (native, ..)): (u32, (&str, u32, &str))| {
        Column::new(id, &format!("c{id}"), logical(native), native, id > 0)
    };
    TableDef::new(1, TableName::new("s", "t"), (0..).zip(COLUMNS).map(column).collect(), vec![0])
}

/// A pgoutput message, behind the header that the stream gives each.
fn message(parts: &[&[u8]]) -> Vec<u8> {
    [&b"w"[..], &[0; 24], &parts.concat()].concat()
}

fn change((kind, present): &Change) -> Vec<u8> {
    let cell = |((.., text), &present): (&(&str, u32, &str), &bool)| {
        if present {
            [&b"t"[..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
        } else {
            b"n".to_vec()
        }
    };
    let cells: Vec<_> =
        COLUMNS.iter().zip([&true].into_iter().chain(present)).flat_map(cell).collect();
    match kind {
        b'T' => message(&[b"T\0\0\0\x01\0", &TABLE]),
        b'D' => message(&[b"D", &TABLE, b"O\0", &[COLUMNS.len() as u8], &cells]),
        _ => message(&[&[*kind], &TABLE, b"N\0", &[COLUMNS.len() as u8], &cells]),
    }
}

/// The table's description, and then the transactions.
fn stream(transactions: &[Vec<Change>]) -> Vec<Vec<u8>> {
    let column = |(id, (_, oid, _)): (u8, (&str, u32, &str))| {
        [&[u8::from(id == 0)][..], format!("c{id}\0").as_bytes(), &oid.to_be_bytes(), &[255; 4]]
            .concat()
    };
    let columns: Vec<_> = (0..).zip(COLUMNS).flat_map(column).collect();
    let mut messages =
        vec![message(&[b"R", &TABLE, b"s\0t\0d\0", &[COLUMNS.len() as u8], &columns])];
    for (lsn, changes) in (1_u64..).zip(transactions) {
        messages.push(message(&[b"B", &lsn.to_be_bytes(), &[0; 12]]));
        messages.extend(changes.iter().map(change));
        messages.push(message(&[b"C", &[0; 25]]));
    }
    messages
}

fn decode(messages: &[Vec<u8>]) -> Result<Vec<Changes>> {
    let source_state = json!({
        "from": to_position(0),
        "leaves": [u32::from_be_bytes(TABLE)],
        "types": COLUMNS.map(|(_, oid, _)| (oid, -1)),
        "last_column": COLUMNS.len(),
        "keyless": false,
    });
    let mut decoder = Decoder::new(SourcePoint::default(), None, HistoryProof::Done, None);
    decoder.follow(&[FollowedTable {
        table: table().into(),
        source_state: OpaqueJson::of(&source_state)?,
        schema_fingerprint: None,
    }])?;
    for message in messages {
        decoder.decode(message)?;
    }
    decoder.flush(Backlog::CaughtUp);
    let mut all_changes = Vec::new();
    while let Some(event) = decoder.take_event() {
        if let Event::Changes(changes) = event {
            all_changes.push(changes);
        }
    }
    Ok(all_changes)
}

#[test]
fn a_transaction_that_comes_twice_ends_the_connection() {
    let once = stream(&[vec![(b'I', vec![true; COLUMNS.len() - 1])]]);
    assert!(decode(&[once.clone(), once].concat()).unwrap_err().is_transient());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(5), ..Default::default() })]

    #[test]
    fn every_change_arrives_in_its_transaction(sent in transactions()) {
        let [changes] = &decode(&stream(&sent)).unwrap()[..] else { panic!("not one event") };
        let sizes: Vec<_> = changes.transactions.iter().map(|t| t.changes as usize).collect();
        prop_assert_eq!(sizes, sent.iter().map(Vec::len).collect::<Vec<_>>());
        let found = &changes.tables[0];
        for (row, (kind, present)) in sent.iter().flatten().enumerate() {
            let op = match kind { b'I' => Op::Insert, b'U' => Op::Update, b'D' => Op::Delete, _ => Op::Truncate };
            prop_assert_eq!(found.ops.value(row), op as u8);
            let valid: Vec<_> = found.rows.columns[1..].iter().map(|column| column.is_valid(row)).collect();
            prop_assert!(op == Op::Truncate || valid == *present);
        }
    }

    #[test]
    fn a_damaged_stream_is_refused_or_gives_sound_rows(
        sent in transactions(),
        damage in vec((any::<Index>(), any::<Index>(), option::weighted(0.9, any::<u8>())), 0..4),
        swap in option::of(any::<(Index, Index)>()),
    ) {
        let mut messages = stream(&sent);
        for (message, place, byte) in damage {
            let message = message.get_mut(&mut messages);
            match byte {
                Some(byte) => *place.get_mut(message) = byte,
                None => message.truncate(1 + place.index(message.len())),
            }
        }
        if let Some((one, other)) = swap {
            let count = messages.len();
            messages.swap(one.index(count), other.index(count));
        }
        for changes in decode(&messages).unwrap_or_default() {
            let counted: u64 = changes.transactions.iter().map(|t| t.changes).sum();
            for found in &changes.tables {
                prop_assert!(found.rows.fits(&table()));
                prop_assert_eq!(found.seqs.values().last().map(|last| last + 1), Some(counted));
            }
        }
    }
}

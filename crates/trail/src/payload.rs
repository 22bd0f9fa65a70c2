//! A frame's decoded payload: a section of JSON, then one Arrow IPC stream per table.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{UInt8Type, UInt32Type, UInt64Type};
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::MetadataVersion;
use arrow_ipc::reader::StreamDecoder;
use arrow_ipc::writer::{IpcWriteOptions, StreamWriter};
use piste_model::{Changes, Op, Rows, TableChanges, TableDef, TableId, Transaction};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::frame::{Header, RecordKind};
use crate::{CaptureState, LoadRows, Record, planes};

/// Sections start on multiples of this, so that arrays are used in place.
const ALIGNMENT: usize = 16;
const NO_BATCH: &str = "a section holds no rows";

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Serialize, Deserialize)]
struct ChangesMeta {
    transactions: Vec<Transaction>,
    tables: Vec<(TableId, u32)>,
    /// For each of `tables`. Format 1 has none.
    #[serde(default)]
    bytes: Vec<usize>,
}

/// One table's share of a frame of changes.
pub struct Part {
    pub table: Arc<TableDef>,
    /// What [`TableChanges::bytes`] gives for it.
    pub bytes: usize,
}

pub(crate) fn encode_state(state: &CaptureState, out: &mut Vec<u8>) -> Result<()> {
    write_json(out, state)
}

pub(crate) fn encode(record: &Record, out: &mut Vec<u8>) -> Result<RecordKind> {
    match record {
        Record::Source(start) => write_json(out, start).map(|()| RecordKind::Source),
        Record::Tables(tables) => write_json(out, tables).map(|()| RecordKind::Tables),
        Record::Progress(point) => write_json(out, point).map(|()| RecordKind::Progress),
        Record::LoadBegin(begin) => write_json(out, begin).map(|()| RecordKind::LoadBegin),
        Record::LoadEnd(end) => write_json(out, end).map(|()| RecordKind::LoadEnd),
        Record::LoadRows(load, rows) => {
            write_json(out, load)?;
            write_rows(out, Vec::new(), rows).map(|()| RecordKind::LoadRows)
        }
        Record::Changes(changes) => {
            let tables = changes.tables.iter().map(|table| (table.table, table.version)).collect();
            let bytes = changes.tables.iter().map(TableChanges::bytes).collect();
            write_json(
                out,
                &ChangesMeta { transactions: changes.transactions.clone(), tables, bytes },
            )?;
            for table in &changes.tables {
                let ordinals =
                    table.seqs.unary::<_, UInt32Type>(|seq| (seq - changes.first_seq) as u32);
                let leading: Vec<(_, ArrayRef)> =
                    vec![("ordinal", Arc::new(ordinals)), ("op", Arc::new(table.ops.clone()))];
                write_rows(out, leading, &table.rows)?;
            }
            Ok(RecordKind::Changes)
        }
    }
}

fn write_section(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
    let start = out.len();
    out.resize(start + ALIGNMENT, 0);
    write(out)?;
    let length = (out.len() - start - ALIGNMENT) as u64;
    out[start..start + 8].copy_from_slice(&length.to_le_bytes());
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    Ok(())
}

fn write_json(out: &mut Vec<u8>, value: &impl Serialize) -> Result<()> {
    write_section(out, |out| Ok(serde_json::to_writer(out, value)?))
}

fn write_rows(out: &mut Vec<u8>, mut leading: Vec<(&str, ArrayRef)>, rows: &Rows) -> Result<()> {
    leading.push(("marks", Arc::new(rows.cell_states.clone())));
    let leading = leading.into_iter().map(|(name, column)| (name.to_owned(), column, true));
    let values = rows.columns.iter().enumerate().map(|(i, c)| (format!("c{i}"), c.clone(), true));
    let batch = RecordBatch::try_from_iter_with_nullable(leading.chain(values))?;
    write_section(out, |out| {
        let (start, options) =
            (out.len(), IpcWriteOptions::try_new(ALIGNMENT, false, MetadataVersion::V5)?);
        let mut stream =
            StreamWriter::try_new_with_options(&mut *out, batch.schema_ref(), options)?;
        stream.write(&batch)?;
        stream.finish()?;
        Ok(planes::split(&mut out[start..]).ok_or(NO_BATCH)?)
    })
}

/// The section of JSON, and all after it.
pub(crate) fn halves(payload: &[u8]) -> (&[u8], &[u8]) {
    payload.split_at(section(payload, 0).map_or(0, |json| json.end.next_multiple_of(ALIGNMENT)))
}

pub(crate) fn decode_state(payload: &[u8]) -> Result<CaptureState> {
    let state: CaptureState = json(payload)?;
    state.tables.values().try_for_each(|table| check_definition(&table.definition))?;
    Ok(state)
}

/// Decodes a record and checks it against the tables in `state`, so that no later code has to.
pub(crate) fn decode(header: &Header, payload: Vec<u8>, state: &CaptureState) -> Result<Record> {
    Ok(match header.kind {
        RecordKind::State => return Err("a state frame stands in the middle of a segment".into()),
        RecordKind::Source => Record::Source(json(&payload)?),
        RecordKind::Progress => Record::Progress(json(&payload)?),
        RecordKind::LoadBegin => Record::LoadBegin(json(&payload)?),
        RecordKind::LoadEnd => Record::LoadEnd(json(&payload)?),
        RecordKind::Tables => {
            let tables: crate::Tables = json(&payload)?;
            tables.defined.iter().try_for_each(check_definition)?;
            Record::Tables(tables)
        }
        RecordKind::LoadRows => {
            let load: LoadRows = json(&payload)?;
            let rows = rows_of(
                batches(header, payload, 1)?[0].columns(),
                table_of(state, load.table, load.version)?,
            )?;
            Record::LoadRows(load, rows)
        }
        RecordKind::Changes => {
            let (changes, parts) = decode_outline(header, &payload, state)?;
            Record::Changes(Changes { tables: decode_parts(header, payload, &parts)?, ..changes })
        }
    })
}

fn check_definition(definition: &crate::Definition) -> Result<()> {
    let table = &definition.table;
    let sound = !table.columns.is_empty()
        && table.key.iter().chain(table.declared_key()).all(|&i| i < table.columns.len());
    if sound { Ok(()) } else { Err(format!("{} is defined wrongly", table.name).into()) }
}

/// Needs only the payload's section of JSON.
pub(crate) fn decode_outline(
    header: &Header,
    payload: &[u8],
    state: &CaptureState,
) -> Result<(Changes, Vec<Part>)> {
    let ChangesMeta { transactions, tables, bytes } = json(payload)?;
    let count = transactions.iter().try_fold(0_u64, |sum, t| sum.checked_add(t.changes));
    if count != Some(header.count.into()) {
        return Err("the transactions do not add up to the frame's changes".into());
    }
    let part = |((id, version), bytes): (_, usize)| {
        Ok(Part {
            table: table_of(state, id, version)?.clone(),
            bytes: bytes.min(u32::MAX as usize),
        })
    };
    let parts = tables.into_iter().zip(bytes.into_iter().chain(std::iter::repeat(0))).map(part);
    let changes = Changes {
        first_seq: header.first_seq,
        transactions,
        open: header.open,
        tables: Vec::new(),
    };
    Ok((changes, parts.collect::<Result<_>>()?))
}

pub(crate) fn decode_parts(
    header: &Header,
    payload: Vec<u8>,
    parts: &[Part],
) -> Result<Vec<TableChanges>> {
    let decode_part = |(Part { table, .. }, batch): (&Part, RecordBatch)| -> Result<TableChanges> {
        let [ordinals, ops, rest @ ..] = batch.columns() else {
            return Err("a change batch lacks columns".into());
        };
        let ordinals = ordinals.as_primitive_opt::<UInt32Type>().filter(|ordinals| {
            ordinals.values().is_sorted() && ordinals.values().last() < Some(&header.count)
        });
        let ops = ops.as_primitive_opt::<UInt8Type>().filter(|ops| {
            ops.null_count() == 0 && ops.values().iter().all(|&op| Op::from_byte(op).is_some())
        });
        let (ordinals, ops) =
            ordinals.zip(ops).ok_or("a change has a wrong number or operation")?;
        let seqs = ordinals.unary::<_, UInt64Type>(|n| header.first_seq.saturating_add(n.into()));
        let rows = rows_of(rest, table)?;
        Ok(TableChanges { table: table.id, version: table.version, seqs, ops: ops.clone(), rows })
    };
    parts.iter().zip(batches(header, payload, parts.len())?).map(decode_part).collect()
}

fn table_of(state: &CaptureState, id: TableId, version: u32) -> Result<&Arc<TableDef>> {
    let table = state.tables.get(&id).map(|table| &table.definition.table);
    let table = table.filter(|table| table.version == version);
    Ok(table.ok_or_else(|| format!("table {id}, version {version}, is not defined"))?)
}

fn rows_of(columns: &[ArrayRef], table: &TableDef) -> Result<Rows> {
    let rows = columns.split_first().and_then(|(cell_states, columns)| {
        Some(Rows { cell_states: cell_states.as_binary_opt()?.clone(), columns: columns.to_vec() })
    });
    let rows = rows.filter(|rows| rows.fits(table));
    Ok(rows.ok_or_else(|| format!("rows do not fit the definition of {}", table.name))?)
}

/// Where the content is of the section that follows offset `after`.
fn section(payload: &[u8], after: usize) -> Result<Range<usize>> {
    let start = after.next_multiple_of(ALIGNMENT) + ALIGNMENT;
    let length = payload.get(start - ALIGNMENT..).and_then(<[u8]>::first_chunk);
    let end = length.and_then(|length| start.checked_add(u64::from_le_bytes(*length) as usize));
    let padded = |end: &usize| end.div_ceil(ALIGNMENT) <= payload.len() / ALIGNMENT;
    Ok(start..end.filter(padded).ok_or("a section is longer than its frame")?)
}

fn json<T: DeserializeOwned>(payload: &[u8]) -> Result<T> {
    Ok(serde_json::from_slice(&payload[section(payload, 0)?])?)
}

/// The sections after the JSON. Their arrays share the payload's memory.
fn batches(header: &Header, mut payload: Vec<u8>, count: usize) -> Result<Vec<RecordBatch>> {
    let (mut streams, mut last) = (Vec::new(), section(&payload, 0)?);
    for _ in 0..count {
        last = section(&payload, last.end)?;
        if header.planes {
            planes::join(&mut payload[last.clone()]).ok_or(NO_BATCH)?;
        }
        streams.push(last.clone());
    }
    let payload = Buffer::from_vec(payload);
    let decode = |stream: Range<usize>| {
        let mut stream = payload.slice_with_length(stream.start, stream.len());
        Ok(StreamDecoder::new().decode(&mut stream)?.ok_or(NO_BATCH)?)
    };
    streams.into_iter().map(decode).collect()
}

#[cfg(test)]
mod tests;

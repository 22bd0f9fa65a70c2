//! Turns a record into a frame's uncompressed payload, and back.
//!
//! A payload is a section of JSON, then one section with an Arrow IPC stream for each table.
//! Decoding checks all that later code relies on.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{UInt8Type, UInt32Type, UInt64Type};
use arrow_array::{Array, ArrayRef, RecordBatch, UInt8Array, UInt32Array};
use arrow_buffer::Buffer;
use arrow_ipc::MetadataVersion;
use arrow_ipc::reader::StreamDecoder;
use arrow_ipc::writer::{IpcWriteOptions, StreamWriter};
use piste_model::{Changes, Op, Rows, SourcePoint, TableChanges, TableDef, TableId, Transaction};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::frame::{Ending, FrameHeader, RecordKind};
use crate::{CaptureState, Definition, LoadRows, Record, Tables, section, shuffle};

const NO_BATCH: &str = "a section holds no rows";

/// The error says what is wrong. The caller adds the file and the offset.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The JSON section of a frame of changes.
#[derive(Serialize, Deserialize)]
struct ChangesJson {
    transactions: Vec<Transaction>,
    /// For each Arrow section: its table, and the version of that table's definition.
    tables: Vec<(TableId, u32)>,
    /// For each of `tables`: the size of its changes in memory. Format 1 has none.
    #[serde(default)]
    bytes: Vec<usize>,
}

/// One table's share of a frame of changes.
pub struct Part {
    pub table: Arc<TableDef>,
    /// What [`TableChanges::bytes`] gives for it.
    pub bytes: usize,
}

/// Appends the payload of the frame that opens a segment.
pub(crate) fn encode_state(state: &CaptureState, out: &mut Vec<u8>) -> Result<()> {
    write_json(out, state)
}

/// Appends the payload of a record's frame.
pub(crate) fn encode(record: &Record, out: &mut Vec<u8>) -> Result<()> {
    match record {
        Record::Source(start) => write_json(out, start),
        Record::Tables(tables) => write_json(out, tables),
        Record::Changes(changes) => write_changes(out, changes),
        Record::Progress(progress) => write_json(out, progress),
        Record::LoadBegin(begin) => write_json(out, begin),
        Record::LoadRows(load, rows) => {
            write_json(out, load)?;
            write_rows(out, Vec::new(), rows)
        }
        Record::LoadEnd(end) => write_json(out, end),
    }
}

fn write_json(out: &mut Vec<u8>, value: &impl Serialize) -> Result<()> {
    Ok(section::write(out, |out| serde_json::to_writer(out, value))?)
}

fn write_changes(out: &mut Vec<u8>, changes: &Changes) -> Result<()> {
    let json = ChangesJson {
        transactions: changes.transactions.clone(),
        tables: changes.tables.iter().map(|table| (table.table, table.version)).collect(),
        bytes: changes.tables.iter().map(TableChanges::bytes).collect(),
    };
    write_json(out, &json)?;
    for table in &changes.tables {
        let ordinals = table.seqs.unary::<_, UInt32Type>(|seq| (seq - changes.first_seq) as u32);
        let leading: Vec<(&str, ArrayRef)> =
            vec![("ordinal", Arc::new(ordinals)), ("op", Arc::new(table.ops.clone()))];
        write_rows(out, leading, &table.rows)?;
    }
    Ok(())
}

/// Appends a section with one Arrow batch: the `leading` columns, the cell states and the values.
fn write_rows(out: &mut Vec<u8>, mut leading: Vec<(&str, ArrayRef)>, rows: &Rows) -> Result<()> {
    const NULLABLE: bool = true;
    const LEGACY_IPC: bool = false;
    // `marks` is the stored name of the cell states.
    leading.push(("marks", Arc::new(rows.cell_states.clone())));
    let leading = leading.into_iter().map(|(name, column)| (name.to_owned(), column, NULLABLE));
    let values = rows.columns.iter().enumerate();
    let values = values.map(|(index, column)| (format!("c{index}"), column.clone(), NULLABLE));
    let batch = RecordBatch::try_from_iter_with_nullable(leading.chain(values))?;
    let options = IpcWriteOptions::try_new(section::ALIGNMENT, LEGACY_IPC, MetadataVersion::V5)?;
    section::write(out, |out| {
        let start = out.len();
        let mut stream =
            StreamWriter::try_new_with_options(&mut *out, batch.schema_ref(), options)?;
        stream.write(&batch)?;
        stream.finish()?;
        shuffle::shuffle(&mut out[start..]).ok_or(NO_BATCH)?;
        Ok(())
    })
}

/// Decodes the frame that opens a segment.
pub(crate) fn decode_state(payload: &[u8]) -> Result<CaptureState> {
    let state: CaptureState = read_json(payload)?;
    for table in state.tables.values() {
        check_definition(&table.definition)?;
    }
    Ok(state)
}

/// Decodes a record and checks it against the tables in `state`, so that no later code has to.
pub(crate) fn decode(
    header: &FrameHeader,
    payload: Vec<u8>,
    state: &CaptureState,
) -> Result<Record> {
    Ok(match header.kind {
        RecordKind::State => return Err("a state frame stands in the middle of a segment".into()),
        RecordKind::Source => Record::Source(read_json(&payload)?),
        RecordKind::Progress => Record::Progress(read_json(&payload)?),
        RecordKind::LoadBegin => Record::LoadBegin(read_json(&payload)?),
        RecordKind::LoadEnd => Record::LoadEnd(read_json(&payload)?),
        RecordKind::Tables => {
            let tables: Tables = read_json(&payload)?;
            for definition in &tables.defined {
                check_definition(definition)?;
            }
            Record::Tables(tables)
        }
        RecordKind::LoadRows => {
            let load: LoadRows = read_json(&payload)?;
            let batches = read_batches(header, payload, 1)?;
            let table = defined_table(state, load.table, load.version)?;
            let rows = checked_rows(batches[0].columns(), table)?;
            Record::LoadRows(load, rows)
        }
        RecordKind::Changes => {
            let (mut changes, parts) = decode_metadata(header, &payload, state)?;
            changes.tables = decode_parts(header, payload, &parts)?;
            Record::Changes(changes)
        }
    })
}

/// Checks that a table has columns, and that its keys name only those.
fn check_definition(definition: &Definition) -> Result<()> {
    let table = &definition.table;
    let mut key_columns = table.key.iter().chain(table.declared_key());
    if table.columns.is_empty() || key_columns.any(|&index| index >= table.columns.len()) {
        return Err(format!("{} is defined wrongly", table.name).into());
    }
    Ok(())
}

/// Decodes a frame of changes without its rows, for which the JSON section is enough.
/// The changes that it returns have no `tables`.
pub(crate) fn decode_metadata(
    header: &FrameHeader,
    payload: &[u8],
    state: &CaptureState,
) -> Result<(Changes, Vec<Part>)> {
    let json: ChangesJson = read_json(payload)?;
    let total_changes = json
        .transactions
        .iter()
        .try_fold(0_u64, |total, transaction| total.checked_add(transaction.changes));
    if total_changes != Some(header.seq_count.into()) {
        return Err("the transactions do not add up to the frame's changes".into());
    }
    let mut parts = Vec::with_capacity(json.tables.len());
    for (index, &(id, version)) in json.tables.iter().enumerate() {
        let table = defined_table(state, id, version)?.clone();
        // Format 1 gives no sizes. The limit keeps a sum of wrong ones from overflowing.
        let bytes = json.bytes.get(index).map_or(0, |&bytes| bytes.min(u32::MAX as usize));
        parts.push(Part { table, bytes });
    }
    let changes = Changes {
        first_seq: header.first_seq,
        transactions: json.transactions,
        open: header.ending == Ending::WithinTransaction,
        tables: Vec::new(),
    };
    Ok((changes, parts))
}

/// The commit of the last transaction in a frame of changes.
pub(crate) fn decode_last_commit(payload: &[u8]) -> Result<SourcePoint> {
    let mut json: ChangesJson = read_json(payload)?;
    Ok(json.transactions.pop().ok_or("a frame of changes has no transaction")?.commit)
}

/// Decodes the rows of a frame of changes, whose parts [`decode_metadata`] has given.
pub(crate) fn decode_parts(
    header: &FrameHeader,
    payload: Vec<u8>,
    parts: &[Part],
) -> Result<Vec<TableChanges>> {
    let batches = read_batches(header, payload, parts.len())?;
    parts.iter().zip(batches).map(|(part, batch)| decode_part(header, part, &batch)).collect()
}

fn decode_part(header: &FrameHeader, part: &Part, batch: &RecordBatch) -> Result<TableChanges> {
    const WRONG_CHANGE: &str = "a change has a wrong number or operation";
    let [ordinals, ops, row_columns @ ..] = batch.columns() else {
        return Err("a change batch lacks columns".into());
    };
    let ordinals = checked_ordinals(ordinals, header.seq_count).ok_or(WRONG_CHANGE)?;
    let ops = checked_ops(ops).ok_or(WRONG_CHANGE)?;
    let seq_of = |ordinal: u32| header.first_seq.saturating_add(ordinal.into());
    Ok(TableChanges {
        table: part.table.id,
        version: part.table.version,
        seqs: ordinals.unary::<_, UInt64Type>(seq_of),
        ops: ops.clone(),
        rows: checked_rows(row_columns, &part.table)?,
    })
}

/// The column as ordinals, if they are in order and all below `limit`.
fn checked_ordinals(column: &ArrayRef, limit: u32) -> Option<&UInt32Array> {
    let ordinals = column.as_primitive_opt::<UInt32Type>()?;
    let values = ordinals.values();
    let are_valid = values.is_sorted() && values.last().is_none_or(|&last| last < limit);
    if are_valid { Some(ordinals) } else { None }
}

/// The column as operations, if each is the number of an [`Op`].
fn checked_ops(column: &ArrayRef) -> Option<&UInt8Array> {
    let ops = column.as_primitive_opt::<UInt8Type>()?;
    let are_valid =
        ops.null_count() == 0 && ops.values().iter().all(|&op| Op::from_byte(op).is_some());
    if are_valid { Some(ops) } else { None }
}

/// Makes rows of a column of cell states and the columns of values, if they fit the table.
fn checked_rows(columns: &[ArrayRef], table: &TableDef) -> Result<Rows> {
    if let [cell_states, values @ ..] = columns
        && let Some(cell_states) = cell_states.as_binary_opt()
    {
        let rows = Rows { cell_states: cell_states.clone(), columns: values.to_vec() };
        if rows.fits(table) {
            return Ok(rows);
        }
    }
    Err(format!("rows do not fit the definition of {}", table.name).into())
}

/// The definition that a frame's rows follow, which must be the one in force.
fn defined_table(state: &CaptureState, id: TableId, version: u32) -> Result<&Arc<TableDef>> {
    match state.tables.get(&id).map(|table| &table.definition.table) {
        Some(table) if table.version == version => Ok(table),
        _ => Err(format!("table {id}, version {version}, is not defined").into()),
    }
}

fn read_json<T: DeserializeOwned>(payload: &[u8]) -> Result<T> {
    Ok(serde_json::from_slice(&payload[section::first(payload)?])?)
}

/// Decodes the `count` sections after the JSON. Their arrays share the payload's memory.
fn read_batches(
    header: &FrameHeader,
    mut payload: Vec<u8>,
    count: usize,
) -> Result<Vec<RecordBatch>> {
    let mut streams = Vec::new();
    let mut content = section::first(&payload)?;
    for _ in 0..count {
        content = section::after(&payload, &content)?;
        if header.is_format_2 {
            shuffle::unshuffle(&mut payload[content.clone()]).ok_or(NO_BATCH)?;
        }
        streams.push(content.clone());
    }
    let payload = Buffer::from_vec(payload);
    let mut batches = Vec::with_capacity(count);
    for stream in streams {
        let mut stream = payload.slice_with_length(stream.start, stream.len());
        batches.push(StreamDecoder::new().decode(&mut stream)?.ok_or(NO_BATCH)?);
    }
    Ok(batches)
}

#[cfg(test)]
mod tests;

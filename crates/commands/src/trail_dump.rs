//! Prints the records of a trail as lines of JSON.

use piste_model::{
    CellState, Changes, Error, LogicalType, Op, Result, Rows, Seq, TableChanges, TableDef, TableId,
    text,
};
use piste_ops::output::Output;
use piste_trail::{Entry, Reader, Record};
use serde::Serialize;
use serde_json::{Map, Value, json};

/// Prints an entry that the reader has just given: one line, or one for each of its rows.
pub(crate) fn dump_entry(reader: &Reader, entry: Entry, output: &mut Output) -> Result<()> {
    let seq = entry.seq;
    match entry.record {
        Record::Source(start) => print_line(seq, "source", start, output),
        Record::Tables(tables) => print_line(seq, "tables", tables, output),
        Record::Progress(point) => print_line(seq, "progress", point, output),
        Record::LoadBegin(begin) => {
            let details = json!({
                "table": definition(reader, begin.table)?.name.to_string(),
                "generation": begin.generation,
                "position": begin.position,
            });
            print_line(seq, "load_begin", details, output)
        }
        Record::LoadEnd(end) => {
            let name = definition(reader, end.table)?.name.to_string();
            print_line(seq, "load_end", json!({ "table": name, "snapshot": end.snapshot }), output)
        }
        Record::LoadRows(load, rows) => {
            let table = definition(reader, load.table)?;
            for row in 0..rows.len() {
                let details =
                    json!({ "table": table.name.to_string(), "row": row_json(table, &rows, row) });
                print_line(seq, "load_row", details, output)?;
            }
            Ok(())
        }
        Record::Changes(changes) => dump_changes(reader, &changes, output),
    }
}

fn definition(reader: &Reader, id: TableId) -> Result<&TableDef> {
    match reader.table(id) {
        Some(table) => Ok(table),
        None => Err(Error::data(format!("the trail does not define table {id}"))),
    }
}

fn print_line(
    seq: Seq,
    record: &'static str,
    details: impl Serialize,
    output: &mut Output,
) -> Result<()> {
    #[derive(Serialize)]
    struct Line<T> {
        seq: Seq,
        record: &'static str,
        #[serde(flatten)]
        details: T,
    }
    output.json_line(&Line { seq, record, details })
}

/// One row of one table's changes.
struct ChangedRow<'a> {
    seq: Seq,
    changes: &'a TableChanges,
    index: usize,
}

/// The rows of all tables, in the order in which the source changed them.
fn in_source_order(changes: &Changes) -> Vec<ChangedRow<'_>> {
    let mut rows = Vec::new();
    for table_changes in &changes.tables {
        for (index, &seq) in table_changes.seqs.values().iter().enumerate() {
            rows.push(ChangedRow { seq, changes: table_changes, index });
        }
    }
    rows.sort_by_key(|row| row.seq);
    rows
}

/// Prints a line for each change. An update's old row goes in the line of the update.
fn dump_changes(reader: &Reader, changes: &Changes, output: &mut Output) -> Result<()> {
    let mut rows = in_source_order(changes).into_iter().peekable();
    for (span, transaction) in changes.spans() {
        let mut old_row = None;
        while let Some(changed) = rows.next_if(|row| span.contains(&row.seq)) {
            let table = definition(reader, changed.changes.table)?;
            let op = Op::from_byte(changed.changes.ops.value(changed.index));
            let row = row_json(table, &changed.changes.rows, changed.index);
            if op == Some(Op::Before) {
                old_row = Some(row);
                continue;
            }
            let mut details = json!({
                "table": table.name.to_string(),
                "op": op,
                "position": transaction.commit.position,
                "time": transaction.commit.time,
                "row": row,
            });
            if let Some(origin) = &transaction.origin {
                details["origin"] = json!(origin);
            }
            if let Some(old_row) = old_row.take() {
                details["before"] = old_row;
            }
            print_line(changed.seq, "change", details, output)?;
        }
    }
    Ok(())
}

/// A row as an object of its cells by column name.
fn row_json(table: &TableDef, rows: &Rows, row: usize) -> Value {
    let mut cells = Map::new();
    for (index, column) in table.columns.iter().enumerate() {
        let cell = match rows.cell_state(row, index) {
            Some(CellState::Unchanged) => json!({ "unchanged": true }),
            Some(CellState::Unknown) => json!({ "unknown": true }),
            Some(CellState::Raw(raw)) => json!({ "raw": raw }),
            None => match text::cell(column.logical, &rows.columns[index], row) {
                Some(text) => value_json(column.logical, text),
                None => Value::Null,
            },
        };
        cells.insert(column.name.clone(), cell);
    }
    cells.into()
}

/// A boolean or a binary number as JSON's own type, and any other value as a string.
fn value_json(logical: LogicalType, text: String) -> Value {
    use LogicalType::{Boolean, Float32, Float64, Int16, Int32, Int64, Uint8};
    if matches!(logical, Boolean | Uint8 | Int16 | Int32 | Int64 | Float32 | Float64) {
        // JSON has no NaN and no infinity.
        return serde_json::from_str(&text).unwrap_or(Value::String(text));
    }
    Value::String(text)
}

//! `piste trail list|dump|verify`.

use piste_home::{Home, Process, ProcessKind};
use piste_model::{
    CellState, Changes, Error, LogicalType, Op, Result, Rows, Seq, TableDef, TableId, text,
};
use piste_trail::{End, Entry, Reader, Record, Trail};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::parameters::Parameters;
use piste_ops::output::{Output, table};

/// The trail that the parameters name, or the only one.
fn open(home: &Home, parameters: &mut Parameters) -> Result<(Trail, End)> {
    if parameters.take("process").map(|kind| kind.parse()).transpose()? == Some(ProcessKind::Apply)
    {
        return Err(Error::usage("a trail belongs to a capture: give its id or name"));
    }
    let name = parameters.take("name").or(parameters.take("capturename"));
    let id = match (parameters.take_number("id")?, name) {
        (Some(_), Some(_)) => return Err(Error::usage("give id or name, not both")),
        (Some(id), None) => id,
        (None, Some(name)) => home.capture_named(&name)?,
        (None, None) => {
            let mut captures = home.processes()?;
            captures.retain(|process| process.kind == ProcessKind::Capture);
            let [only] = captures[..] else {
                return Err(Error::usage(format!(
                    "id is missing, and there are {} captures",
                    captures.len()
                )));
            };
            only.id
        }
    };
    home.require_prepared(Process::capture(id))?;
    let trail = home.trail(id);
    let end = trail
        .end()?
        .ok_or_else(|| Error::config(format!("capture {id} has not written a trail yet")))?;
    Ok((trail, end))
}

const SELECTORS: [&str; 4] = ["process", "id", "name", "capturename"];

pub(crate) fn list(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let (trail, end) = open(home, &mut parameters.allow(&SELECTORS)?)?;
    let segments = trail.segments(&end)?;
    let last_seqs = segments.iter().skip(1).map(|next| next.first_seq - 1).chain([end.seq]);
    let (mut listed, mut rows) = (Vec::new(), Vec::new());
    for (segment, last) in segments.iter().zip(last_seqs) {
        let bytes = segment.path.metadata().map_or(0, |metadata| metadata.len());
        let (file, first, created) =
            (segment.path.display().to_string(), segment.first_seq, segment.created);
        listed.push(json!({ "file": file, "bytes": bytes, "first_seq": first, "last_seq": last, "created": created }));
        rows.push([
            file,
            bytes.to_string(),
            first.to_string(),
            last.to_string(),
            created.format("%F %T").to_string(),
        ]);
    }
    let result = json!({ "trail": end.trail, "last_seq": end.seq, "segments": listed });
    output.result(&result, table(["FILE", "BYTES", "FIRST", "LAST", "CREATED (UTC)"], rows))
}

pub(crate) fn verify(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let (trail, end) = open(home, &mut parameters.allow(&SELECTORS)?)?;
    let mut reader = trail.read_all(&end)?;
    let first = reader.seq() + 1;
    let (mut changes, mut load_rows) = (0, 0);
    while let Some(entry) = reader.next(|_| true)? {
        match entry.record {
            Record::Changes(some) => changes += some.count(),
            Record::LoadRows(_, rows) => load_rows += rows.len(),
            _ => {}
        }
    }
    let result = json!({ "first_seq": first, "last_seq": end.seq, "changes": changes, "load_rows": load_rows });
    let text = format!(
        "The trail is whole: sequence numbers {first} to {}, {changes} changes, {load_rows} load rows",
        end.seq
    );
    output.result(&result, text)
}

pub(crate) fn dump(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let mut parameters = parameters.allow(&[&SELECTORS[..], &["from"]].concat())?;
    let from: Option<Seq> = parameters.take_number("from")?;
    let (trail, end) = open(home, &mut parameters)?;
    let mut reader = match from {
        Some(from) => trail.read_after(&end, from.clamp(1, end.seq + 1) - 1)?,
        None => trail.read_all(&end)?,
    };
    while let Some(Entry { seq, record }) = reader.next(|_| true)? {
        let name_of = |id| definition(&reader, id).map(|table| table.name.to_string());
        match record {
            Record::Source(start) => output.json_line(&line(seq, "source", start))?,
            Record::Tables(tables) => output.json_line(&line(seq, "tables", tables))?,
            Record::Progress(point) => output.json_line(&line(seq, "progress", point))?,
            Record::LoadBegin(begin) => {
                let details = json!({ "table": name_of(begin.table)?, "generation": begin.generation, "position": begin.position });
                output.json_line(&line(seq, "load_begin", details))?;
            }
            Record::LoadEnd(end) => {
                output.json_line(&line(
                    seq,
                    "load_end",
                    json!({ "table": name_of(end.table)?, "snapshot": end.snapshot }),
                ))?;
            }
            Record::LoadRows(load, rows) => {
                let table = definition(&reader, load.table)?;
                for row in 0..rows.len() {
                    let details = json!({ "table": table.name.to_string(), "row": row_json(table, &rows, row) });
                    output.json_line(&line(seq, "load_row", details))?;
                }
            }
            Record::Changes(changes) => dump_changes(&reader, &changes, output)?,
        }
    }
    Ok(())
}

fn definition(reader: &Reader, id: TableId) -> Result<&TableDef> {
    reader
        .table(id)
        .map(AsRef::as_ref)
        .ok_or_else(|| Error::data(format!("the trail does not define table {id}")))
}

fn line(seq: Seq, record: &'static str, details: impl Serialize) -> impl Serialize {
    #[derive(Serialize)]
    struct Line<T> {
        seq: Seq,
        record: &'static str,
        #[serde(flatten)]
        details: T,
    }
    Line { seq, record, details }
}

fn dump_changes(reader: &Reader, changes: &Changes, output: &mut Output) -> Result<()> {
    let mut order = Vec::new();
    for table in &changes.tables {
        let rows = table.seqs.values().iter().zip(table.ops.values()).enumerate();
        order.extend(rows.map(|(row, (&seq, &op))| (seq, Op::from_byte(op), table, row)));
    }
    order.sort_by_key(|&(seq, ..)| seq);
    let mut order = order.into_iter().peekable();
    for (span, transaction) in changes.spans() {
        let mut before = None;
        while let Some((seq, op, changed, row)) = order.next_if(|(seq, ..)| span.contains(seq)) {
            let table = definition(reader, changed.table)?;
            let row = row_json(table, &changed.rows, row);
            if op == Some(Op::Before) {
                before = Some(row);
                continue;
            }
            let (position, time) = (&transaction.commit.position, transaction.commit.time);
            let mut details = json!({ "table": table.name.to_string(), "op": op, "position": position, "time": time, "row": row });
            if let Some(origin) = &transaction.origin {
                details["origin"] = json!(origin);
            }
            if let Some(before) = before.take() {
                details["before"] = before;
            }
            output.json_line(&line(seq, "change", details))?;
        }
    }
    Ok(())
}

fn row_json(table: &TableDef, rows: &Rows, row: usize) -> Value {
    use LogicalType::*;
    let cell = |index: usize| {
        let logical = table.columns[index].logical;
        match (
            rows.cell_states_of(row).find(|(marked, _)| *marked == index),
            text::cell(logical, &rows.columns[index], row),
        ) {
            (Some((_, CellState::Unchanged)), _) => json!({ "unchanged": true }),
            (Some((_, CellState::Unknown)), _) => json!({ "unknown": true }),
            (Some((_, CellState::Raw(raw))), _) => json!({ "raw": raw }),
            (None, Some(text))
                if matches!(
                    logical,
                    Boolean | Uint8 | Int16 | Int32 | Int64 | Float32 | Float64
                ) =>
            {
                serde_json::from_str(&text).unwrap_or(Value::String(text))
            }
            (None, text) => text.into(),
        }
    };
    let cells =
        table.columns.iter().enumerate().map(|(index, column)| (column.name.clone(), cell(index)));
    cells.collect::<Map<_, _>>().into()
}

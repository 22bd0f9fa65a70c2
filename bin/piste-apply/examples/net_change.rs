//! piste's side of the net-change benchmark, which `cargo xtask bench` drives.
//!
//! `write-trail FOLDER` turns `changes.parquet` into a trail. `net FOLDER` is what is measured: the
//! apply's own reader and encoder, from that trail to the files that it would upload.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow_array::cast::AsArray;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use piste_apply_loop::read_all_changes;
use piste_connector::WriteBatch;
use piste_model::*;
use piste_netchange::Batcher;
use piste_trail::{Definition, Record, Tables, Trail, Writer};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CHANGES_PER_TRANSACTION: usize = 100;

fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [verb, folder] if verb == "write-trail" => write_trail(folder.as_ref()),
        [verb, folder] if verb == "net" => net(folder.as_ref()),
        _ => bail!("usage: net_change write-trail|net FOLDER"),
    }
}

fn orders() -> TableDef {
    use LogicalType::*;
    let text = Text { max_chars: None };
    let amount = Decimal { precision: 12, scale: 2 };
    let types =
        [Int64, Int32, text, Int32, amount, Float64, Boolean, Date, Timestamp { digits: 6 }, text];
    let column = |(logical, id)| Column::new(id, &format!("c{id}"), logical, "", id > 1);
    let columns = types.into_iter().zip(1..).map(column).collect();
    TableDef::new(1, TableName::new("dbo", "orders"), columns, vec![0])
}

fn write_trail(folder: &Path) -> Result<()> {
    let mut writer = Writer::open(&Trail::at(folder.join("trail")), 16 << 20)?;
    let defined = vec![Definition {
        table: Arc::new(orders()),
        load: None,
        ddl: None,
        metadata: Default::default(),
    }];
    writer.append(Record::Tables(Tables { defined, ..Tables::default() }))?;
    let file = File::open(folder.join("changes.parquet"))?;
    for batch in ParquetRecordBatchReaderBuilder::try_new(file)?.with_batch_size(50_000).build()? {
        let batch = batch?;
        let op = |letter| match letter {
            Some("I") => Op::Insert as u8,
            Some("D") => Op::Delete as u8,
            _ => Op::Update as u8,
        };
        let commit = SourcePoint { position: Position(vec![0; 10]), ..SourcePoint::default() };
        let transaction =
            Transaction { changes: CHANGES_PER_TRANSACTION as u64, commit, origin: None };
        writer.append(Record::Changes(Changes {
            first_seq: 0,
            transactions: vec![transaction; batch.num_rows() / CHANGES_PER_TRANSACTION],
            open: false,
            tables: vec![TableChanges {
                table: 1,
                version: 1,
                seqs: (0..batch.num_rows() as u64).collect(),
                ops: batch.column(1).as_string::<i32>().iter().map(op).collect(),
                rows: Rows::plain(batch.columns()[2..].to_vec()),
            }],
        }))?;
    }
    Ok(writer.sync().map(drop)?)
}

fn net(folder: &Path) -> Result<()> {
    let trail = Trail::at(folder.join("trail"));
    let end = trail.end()?.context("there is no trail")?;
    // Not exact, so that like DuckDB it gives a row for every key.
    let mut checkpoint = Checkpoint { seq: 1, ..Checkpoint::start(end.trail) };
    checkpoint.mark_inexact(1);
    let changes = read_all_changes(&trail, end, checkpoint, 5 << 20)?;
    let table = Arc::new(orders());
    let mut batcher = Batcher::new(table.clone())?;
    for pieces in changes.latest_first() {
        for piece in pieces? {
            batcher.prepend(piece.changes, piece.trust)?;
        }
    }
    let rows = WriteBatch::changes(&table, &batcher.finish()?.chunks);
    for (number, file) in piste_snowflake::encode(&rows)?.iter().enumerate() {
        fs::write(folder.join(format!("net-{number}.parquet")), file)?;
    }
    Ok(())
}

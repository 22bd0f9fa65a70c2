//! Reads the simulated source's tables for loads, a few rows at a time.

use async_trait::async_trait;
use piste_connector::{LoadEvent, LoadJob, Loaded, Loader, Scan};
use piste_model::{Error, Result, RowsBuilder, TableDef};

use super::connection::SourceSession;
use super::database::{Content, Row, SourceDatabase};

const ROWS_PER_PIECE: usize = 4;

/// The table's rows as they are now, with the definition's columns, ordered by their text.
fn select(database: &SourceDatabase, definition: &TableDef) -> Result<Vec<Row>> {
    let missing = || Error::data("the table or one of its columns does not exist");
    let table = database.tables.get(&definition.object).ok_or_else(missing)?;
    let mut indices = Vec::new();
    for wanted in &definition.columns {
        let index = table.columns.iter().position(|column| column.id == wanted.id);
        indices.push(index.ok_or_else(missing)?);
    }
    let project = |row: &Row| indices.iter().map(|&index| row[index].clone()).collect();
    let mut rows: Vec<Row> = table.rows.iter().map(project).collect();
    rows.sort();
    Ok(rows)
}

async fn send(job: &LoadJob, piece: &[Row], last_key: Option<Vec<String>>) -> Result<()> {
    let mut rows = RowsBuilder::new(&job.table.table.columns);
    for row in piece {
        rows.push_texts(row.iter().map(Option::as_deref));
    }
    job.send(LoadEvent::Rows { rows: rows.finish(), last_key }).await
}

impl SourceSession {
    async fn load_snapshot(&self, job: &LoadJob) -> Result<Loaded> {
        let snapshot = |database: &mut SourceDatabase| {
            let position = database.log[database.last_lsn()].point.position.clone();
            select(database, &job.table.table).map(|rows| (position, rows))
        };
        let (position, rows) = self.call(snapshot).await??;
        for piece in rows.chunks(ROWS_PER_PIECE) {
            self.world.delay().await;
            send(job, piece, None).await?;
        }
        Ok(Loaded::At(position))
    }

    async fn load_ranges(&self, job: &LoadJob) -> Result<Loaded> {
        let mut last_key = job.last_key.as_ref().and_then(|key| key.first().cloned());
        loop {
            let mut rows = self.call(|database| select(database, &job.table.table)).await??;
            rows.retain(|row| row[0] > last_key);
            rows.truncate(ROWS_PER_PIECE);
            let Some(last) = rows.last() else { return Ok(Loaded::InRanges) };
            last_key = last[0].clone();
            send(job, &rows, last_key.clone().map(|key| vec![key])).await?;
        }
    }
}

#[async_trait]
impl Loader for SourceSession {
    async fn load(&self, job: &LoadJob) -> Result<Loaded> {
        let loaded = if job.snapshot {
            self.load_snapshot(job).await?
        } else {
            self.load_ranges(job).await?
        };
        self.call(|database| database.commit(Content::Watermark(job.watermark))).await?;
        Ok(loaded)
    }

    async fn scan(&self, _scan: &Scan) -> Result<()> {
        Err(Error::config("the capture loop has no use for a scan"))
    }
}

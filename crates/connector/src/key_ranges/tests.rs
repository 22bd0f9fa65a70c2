use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use piste_model::{Column, Error, LogicalType, OpaqueJson, TableDef, TableName};
use uuid::Uuid;

use super::*;
use crate::{FollowedTable, RateLimiter};

/// A table of whole numbers, and what has been asked of it.
#[derive(Default)]
struct Table {
    keys: BTreeSet<usize>,
    /// The key after which each range started, and its limit.
    requests: Vec<(usize, usize)>,
    /// The range that starts after this key fails.
    fails_after: Option<usize>,
    /// Each key that is found ahead makes this one lower by one a new row.
    grows: bool,
    connections: usize,
}

/// It asks for two rows at first and then doubles that. Each row counts as a megabyte.
#[derive(Clone)]
struct Reader(Arc<Mutex<Table>>);

fn number(key: &[String]) -> usize {
    key[0].parse().unwrap()
}

#[async_trait]
impl KeyRangeReader for Reader {
    type Opening = Self;

    fn next_range_rows(&mut self, previous: Option<&SentRows>) -> usize {
        previous.map_or(2, |sent| 2 * sent.rows)
    }

    async fn send_range(
        &mut self,
        range: KeyRange<'_>,
        pieces: &mut PieceSender<'_>,
    ) -> Result<()> {
        let after = range.after.map_or(0, number);
        // Later ranges may end first.
        tokio::time::sleep(Duration::from_millis(50 - after as u64 % 7 * 7)).await;
        let mut keys: Vec<_> = {
            let mut table = self.0.lock().unwrap();
            table.requests.push((after, range.limit));
            if table.fails_after == Some(after) {
                return Err(Error::transient("the connection is lost"));
            }
            table.keys.range(after + 1..).take(range.limit).copied().collect()
        };
        keys.retain(|&key| range.through.is_none_or(|through| key <= number(through)));
        let mut piece = RowsBuilder::new(&pieces.job.table.table.columns);
        for key in &keys {
            piece.push_texts([Some(key.to_string().as_str())]);
        }
        piece.bytes = keys.len() << 20;
        pieces.send(&mut piece, |_| keys.last().map(usize::to_string).into_iter().collect()).await
    }

    fn can_split(&self) -> bool {
        true
    }

    async fn key_ahead(&mut self, after: &[String], rows: usize) -> Result<Option<Vec<String>>> {
        let mut table = self.0.lock().unwrap();
        let key = table.keys.range(number(after) + 1..).nth(rows - 1).copied();
        if table.grows {
            table.keys.extend(key.map(|key| key - 1));
        }
        Ok(key.map(|key| vec![key.to_string()]))
    }

    fn opening(&self) -> Self {
        self.clone()
    }

    async fn open(opening: &Self) -> Result<Self> {
        opening.0.lock().unwrap().connections += 1;
        Ok(opening.clone())
    }
}

fn job() -> LoadJob {
    let columns = vec![Column::new(1, "id", LogicalType::Int64, "bigint", false)];
    let table = Arc::new(TableDef::new(1, TableName::new("s", "t"), columns, vec![0]));
    let source_state = OpaqueJson::default();
    LoadJob {
        table: FollowedTable { table, source_state, schema_fingerprint: None },
        last_key: None,
        snapshot: false,
        watermark: Uuid::nil(),
        rate_limiter: None,
        connections: None,
        events: mpsc::channel(1).0,
    }
}

/// Runs a load. Returns the table afterwards, the keys that were sent, and the outcome.
fn load(job: LoadJob, table: Table) -> (Table, Vec<usize>, Result<()>) {
    let (events, mut received) = mpsc::channel(1000);
    let mut reader = Reader(Arc::new(Mutex::new(table)));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let outcome = runtime.block_on(send_key_ranges(&LoadJob { events, ..job }, &mut reader));
    let mut keys = Vec::new();
    while let Ok((_, LoadEvent::Rows { rows, .. })) = received.try_recv() {
        keys.extend(
            (0..rows.len()).map(|row| number(&[rows.text(LogicalType::Int64, row, 0).unwrap()])),
        );
    }
    let table = std::mem::take(&mut *reader.0.lock().unwrap());
    (table, keys, outcome)
}

fn requests_of(job: LoadJob) -> Vec<(usize, usize)> {
    let (table, keys, outcome) = load(job, Table { keys: (1..=10).collect(), ..Table::default() });
    assert!(outcome.is_ok() && keys.ends_with(&[9, 10]));
    table.requests
}

#[test]
fn each_range_starts_after_the_last_key_until_one_is_short() {
    assert_eq!(requests_of(job()), [(0, 2), (2, 4), (6, 8)]);
}

#[test]
fn an_interrupted_load_goes_on_and_a_full_range_is_never_the_last() {
    assert_eq!(
        requests_of(LoadJob { last_key: Some(vec!["8".into()]), ..job() }),
        [(8, 2), (10, 4)]
    );
}

#[test]
fn a_rate_limit_caps_the_ranges() {
    let job = LoadJob { rate_limiter: Some(Arc::new(RateLimiter::new(6))), ..job() };
    assert_eq!(requests_of(job), [(0, 2), (2, 3), (5, 3), (8, 3)]);
}

fn over_four_connections(table: Table) -> (Table, Vec<usize>, Result<()>) {
    let budget = Arc::new(ConnectionBudget::new(4));
    let _first = budget.take();
    load(LoadJob { connections: Some(budget.clone()), ..job() }, table)
}

#[test]
fn several_connections_send_each_row_once_and_in_order_while_the_table_grows() {
    let keys = (1..=100).map(|key| 2 * key).collect();
    let (table, sent, outcome) =
        over_four_connections(Table { keys, grows: true, ..Table::default() });
    assert!(outcome.is_ok() && table.keys.len() > 120);
    assert_eq!(sent, Vec::from_iter(table.keys));
    assert_eq!(table.connections, 3);
}

#[test]
fn no_row_is_sent_after_a_range_that_has_failed() {
    let table = Table { keys: (1..=100).collect(), fails_after: Some(14), ..Table::default() };
    let (_, sent, outcome) = over_four_connections(table);
    assert!(outcome.is_err() && sent.len() <= 14);
    assert_eq!(sent, Vec::from_iter(1..=sent.len()));
}

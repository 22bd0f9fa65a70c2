//! The change stream: window after window, each checked by the guard before it is handed on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use piste_connector::{Event, FollowedTable, SchemaChange, SchemaChangeKind};
use piste_model::{Error, Position, Result, SourcePoint, TableDef};
use uuid::Uuid;

use super::guard::{Guard, Sighting};
use super::instances::{Instances, SourceState};
use super::job::JobWatch;
use super::page::{Sizer, page_sql};
use super::schema::{self, Outlook};
use super::window::Window;
use crate::catalog::ObjectId;
use crate::connection::Connection;
use crate::lsn::Lsn;
use crate::sql;

/// One query asks this many change tables whether they have changes.
const TABLES_PER_PROBE: usize = 500;
/// This much is read between two checks of the guard.
const CHECKED_BYTES: usize = 8 << 20;
/// While nothing is read, the guard and the capture job are checked this often.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Followed {
    pub(crate) table: Arc<TableDef>,
    pub(crate) source_state: SourceState,
    pub(crate) page_sql: String,
    pub(crate) sizer: Sizer,
    /// What the catalogue showed when `outlook` was worked out.
    examined: Option<Sighting>,
    outlook: Outlook,
}

impl Followed {
    fn new(tracked: &FollowedTable) -> Result<Self> {
        let (table, source_state) = (tracked.table.clone(), SourceState::of(tracked)?);
        Ok(Self {
            page_sql: page_sql(&table, &source_state.instance),
            sizer: Sizer::new(&table),
            table,
            source_state,
            examined: None,
            outlook: Outlook::default(),
        })
    }

    pub(super) fn object(&self) -> ObjectId {
        self.table.object as ObjectId
    }
}

pub(super) struct Stream {
    trail: Uuid,
    tables: Vec<Followed>,
    /// Their text seldom changes, so the server compiles each once.
    probes: Vec<String>,
    guard: Guard,
    job: JobWatch,
    /// Every commit through here has been read and checked.
    point: SourcePoint,
    position: Lsn,
    /// A part of the next transaction has been handed on.
    within_transaction: bool,
    window: Option<Window>,
    checked: VecDeque<Event>,
    /// Marks wait for the schema changes that are known, which may have a later place than their DDL.
    watermarks: Vec<(Uuid, Position)>,
    check_due: Instant,
    trouble: Option<Error>,
}

impl Stream {
    pub(super) async fn start(
        connection: &mut Connection,
        (capture, trail): (u32, Uuid),
        identity: &str,
        from: &SourcePoint,
        tables: &[FollowedTable],
    ) -> Result<Self> {
        let guard = Guard { capture, identity: identity.to_owned() };
        let (tables, position) = (
            tables.iter().map(Followed::new).collect::<Result<Vec<_>>>()?,
            Lsn::from_bytes(&from.position.0)?,
        );
        guard.check(connection, &tables, position).await?;
        let mut job = JobWatch::new(connection).await?;
        let trouble = job.trouble(connection).await?;
        Ok(Self {
            trail,
            probes: probes(&tables),
            tables,
            guard,
            job,
            point: from.clone(),
            position,
            within_transaction: false,
            window: None,
            checked: VecDeque::new(),
            watermarks: Vec::new(),
            check_due: Instant::now(),
            trouble,
        })
    }

    /// A table that stays as it is keeps what is known of its schema changes.
    pub(super) fn follow(&mut self, tables: &[FollowedTable]) -> Result<()> {
        let mut earlier = std::mem::take(&mut self.tables);
        for tracked in tables {
            let mut now = Followed::new(tracked)?;
            let same = |old: &Followed| {
                old.table.id == now.table.id
                    && (&old.table.name, &old.table.columns, &old.source_state)
                        == (&now.table.name, &now.table.columns, &now.source_state)
            };
            if let Some(old) = earlier.iter().position(same).map(|index| earlier.swap_remove(index))
            {
                now = Followed { table: now.table, ..old };
            }
            self.tables.push(now);
        }
        self.probes = probes(&self.tables);
        Ok(())
    }

    pub(super) fn position(&self) -> Lsn {
        self.position
    }

    pub(super) fn retention(&self) -> Option<Duration> {
        self.job.retention
    }

    /// The definitions that lie ahead, with their capture instances.
    pub(super) fn upcoming(&self) -> impl Iterator<Item = &FollowedTable> {
        self.tables.iter().flat_map(|table| &table.outlook.steps).filter_map(|step| {
            match &step.change.change_kind {
                SchemaChangeKind::Altered { now, .. } => Some(now),
                _ => None,
            }
        })
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = Error> {
        self.tables.iter().filter_map(|table| table.outlook.obstacle.clone())
    }

    pub(super) async fn next(&mut self, connection: &mut Connection) -> Result<Event> {
        while self.checked.is_empty() {
            if self.window.is_none()
                && Instant::now() >= self.check_due
                && !self.check(connection).await?
            {
                continue;
            }
            match self.read(connection).await {
                Ok(true) => {}
                Ok(false) => return Ok(Event::Idle { trouble: self.trouble.clone() }),
                Err(error) if error.is_transient() => return Err(error),
                // The catalogue shows why a table or column is not there; the server says only that.
                Err(error) if self.check(connection).await? => return Err(error),
                Err(_) => {}
            }
        }
        self.checked.pop_front().ok_or_else(|| Error::data("nothing was read"))
    }

    /// False if some table's schema has changed, which voids what was read since the last check.
    async fn check(&mut self, connection: &mut Connection) -> Result<bool> {
        let sightings = self.guard.check(connection, &self.tables, self.position).await?;
        self.check_due = Instant::now() + IDLE_CHECK_INTERVAL;
        if self.window.is_none() {
            self.trouble = self.job.trouble(connection).await?;
        }
        let stale: Vec<_> = (0..sightings.len())
            .filter(|&index| {
                sightings[index].is_none() || sightings[index] != self.tables[index].examined
            })
            .collect();
        if stale.is_empty() {
            return Ok(true);
        }
        let tables: Vec<_> = stale.iter().map(|&index| &self.tables[index]).collect();
        let in_place = stale.iter().all(|&index| {
            sightings[index].as_ref().is_some_and(|seen| seen.name == self.tables[index].table.name)
        });
        // An index rebuild changes the date too.
        if in_place && schema::are_as_defined(connection, &tables).await? {
            stale.into_iter().for_each(|index| {
                (self.tables[index].examined, self.tables[index].outlook) =
                    (sightings[index].clone(), Outlook::default())
            });
            return Ok(true);
        }
        if self.within_transaction {
            return Err(Error::transient(
                "a table's definition changed while a large transaction was being read",
            ));
        }
        self.window = None;
        // A rename or a drop has no position. Rows follow the table's id, so any place will do.
        let moved = |&index: &usize| {
            let table = &self.tables[index];
            let change_kind = match &sightings[index] {
                None => SchemaChangeKind::Dropped,
                Some(Sighting { name, .. }) if *name == table.table.name => return None,
                Some(Sighting { name, .. }) => {
                    let renamed =
                        Arc::new(TableDef { name: name.clone(), ..TableDef::clone(&table.table) });
                    let now = FollowedTable {
                        table: renamed,
                        source_state: serde_json::to_value(&table.source_state).ok()?,
                        schema_fingerprint: None,
                    };
                    SchemaChangeKind::Altered {
                        now,
                        complete: false,
                        fills: Default::default(),
                        unlogged: None,
                    }
                }
            };
            Some(SchemaChange { table: table.table.id, statements: Vec::new(), change_kind })
        };
        let changes: Vec<_> = stale.iter().filter_map(moved).collect();
        if !changes.is_empty() {
            self.check_due = Instant::now();
            self.tables
                .iter_mut()
                .for_each(|table| (table.examined, table.outlook) = Default::default());
            return self.change_schema(changes).map(|()| false);
        }
        let outlooks =
            schema::examine(&mut Instances { connection, trail: self.trail }, &tables).await?;
        for (index, outlook) in stale.into_iter().zip(outlooks) {
            (self.tables[index].examined, self.tables[index].outlook) =
                (sightings[index].clone(), outlook);
        }
        Ok(false)
    }

    fn change_schema(&mut self, changes: Vec<SchemaChange>) -> Result<()> {
        for change in &changes {
            let Some(index) = self.tables.iter().position(|table| table.table.id == change.table)
            else {
                continue;
            };
            let old = self.tables.remove(index);
            if let SchemaChangeKind::Altered { now, .. } = &change.change_kind {
                self.tables.insert(
                    index,
                    Followed {
                        examined: old.examined,
                        outlook: old.outlook,
                        ..Followed::new(now)?
                    },
                );
            }
        }
        self.probes = probes(&self.tables);
        self.checked.push_back(Event::Schema(changes));
        self.reach(self.point.clone(), false);
        Ok(())
    }

    fn reach(&mut self, point: SourcePoint, caught_up: bool) {
        let settled = self.tables.iter().all(|table| table.outlook.steps.is_empty());
        let watermarks = if settled { std::mem::take(&mut self.watermarks) } else { Vec::new() };
        self.checked.push_back(Event::Reached { point, last_commit: None, watermarks, caught_up });
    }

    /// False if there is nothing to read.
    async fn read(&mut self, connection: &mut Connection) -> Result<bool> {
        let next_step = self
            .tables
            .iter()
            .filter_map(|table| table.outlook.steps.first())
            .map(|step| step.at)
            .min();
        if self.window.is_none() {
            self.window = self.open_window(connection, next_step.unwrap_or(Lsn::MAX)).await?;
        }
        let Some(window) = &mut self.window else {
            let Some(at) = next_step else {
                let waited = !self.watermarks.is_empty();
                if waited {
                    self.reach(self.point.clone(), true);
                }
                return Ok(waited);
            };
            let due = self
                .tables
                .iter_mut()
                .filter(|table| table.outlook.steps.first().is_some_and(|step| step.at == at));
            let changes = due.map(|table| table.outlook.steps.remove(0).change).collect();
            return self.change_schema(changes).map(|()| true);
        };
        let (mut events, mut bytes, mut reached, mut open) =
            (Vec::new(), 0, self.point.clone(), self.within_transaction);
        while !window.is_finished() && bytes < CHECKED_BYTES {
            let changes = window.advance(connection, &mut self.tables).await?;
            if changes.count() > 0 {
                (bytes, open) = (bytes + changes.bytes(), changes.open);
                reached = changes.last_commit().cloned().unwrap_or(reached);
                events.push(Event::Changes(changes));
            }
        }
        if !self.check(connection).await? {
            return Ok(true);
        }
        self.job.advanced();
        self.checked.extend(events);
        if let Some(window) = self.window.take_if(|window| window.is_finished()) {
            (reached, open) = (window.point(window.through), false);
            let caught_up = window.reaches_newest_commit() && next_step.is_none();
            self.watermarks.extend(window.watermarks.watermarks);
            self.reach(reached.clone(), caught_up);
        }
        (self.position, self.point, self.within_transaction, self.trouble) =
            (Lsn::from_bytes(&reached.position.0)?, reached, open, None);
        Ok(true)
    }

    async fn open_window(
        &self,
        connection: &mut Connection,
        before: Lsn,
    ) -> Result<Option<Window>> {
        let Some(mut window) = Window::open(connection, self.position, before).await? else {
            return Ok(None);
        };
        let (after, through) = (window.after, window.through);
        for probe in &self.probes {
            for row in connection.rows(probe, &[&after.bytes(), &through.bytes()]).await? {
                window.add_busy_table(row.get::<i32>(0)?.unsigned_abs() as usize);
            }
        }
        Ok(Some(window))
    }
}

/// Queries for the indices of the tables that have changes in a range: one index seek each.
fn probes(tables: &[Followed]) -> Vec<String> {
    let probe = |(index, table): (usize, &Followed)| {
        format!(
            "SELECT {index} WHERE EXISTS (SELECT 1 FROM {} WHERE __$start_lsn > @P1 AND __$start_lsn <= @P2)",
            sql::change_table(&table.source_state.instance)
        )
    };
    let selects: Vec<_> = tables.iter().enumerate().map(probe).collect();
    selects.chunks(TABLES_PER_PROBE).map(|selects| selects.join(" UNION ALL ")).collect()
}

//! Compares an apply's target with the source, while both are being written. It knows no database.
//!
//! Both ends are read into files, grouped by key. Where they differ, the trail says whether the
//! row changed meanwhile. Such a row is read again once the apply has caught up, and must then be
//! in one of the states that the trail shows for it.

mod pass;
mod report;
mod spill;
mod subject;
mod verdict;

use std::collections::BTreeMap;
use std::time::Duration;

use piste_apply_loop::Routes;
use piste_connector::{Loader, TargetAdmin};
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, RequestKind, read_json, write_json};
use piste_model::{Checkpoint, Error, Result, Seq, TableId, TableName, TableState};
use piste_ops::control;
use piste_rules::Masks;
use piste_trail::{End, Trail, TrailError};
pub use report::TableReport;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::pass::{Outcome, Pass};
use crate::subject::Subject;

/// A table that is redefined or truncated while it is read is started over, up to this often.
const ATTEMPTS: usize = 3;
const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// Masks, as they were typed.
    pub tables: String,
    pub incremental: bool,
    pub repair: bool,
    pub limit: usize,
}

/// What comparisons leave for those that follow.
#[derive(Default, Serialize, Deserialize)]
struct Memory {
    trail: Uuid,
    /// Each table's changes through this number have been compared.
    compared: Vec<(TableId, Seq)>,
    unfinished: Option<(Options, Vec<TableReport>)>,
}

pub struct Comparison<'a, T> {
    pub home: &'a Home,
    pub capture: &'a CaptureConfig,
    pub apply: &'a ApplyConfig,
    pub loader: &'a dyn Loader,
    pub target: &'a T,
    /// The merge view of a staging table.
    pub view_of: &'a dyn Fn(&TableName) -> Result<Option<TableName>>,
    pub options: Options,
}

impl<T: TargetAdmin> Comparison<'_, T> {
    fn process(&self) -> Process {
        Process::apply(self.apply.id)
    }

    fn trail(&self) -> Result<(Trail, End)> {
        let trail = self.home.trail(self.capture.id);
        let end = trail
            .end()?
            .ok_or_else(|| Error::config(format!("capture {} has not run yet", self.capture.id)))?;
        Ok((trail, end))
    }

    fn checkpoint(&self) -> Result<Checkpoint> {
        let trail = self.trail()?.1.trail;
        Ok(self
            .home
            .position(self.apply.id)?
            .map(|position| position.checkpoint)
            .filter(|own| own.trail == trail)
            .unwrap_or_default())
    }

    async fn ask(&self, process: Process, wish: RequestKind) -> Result<()> {
        let home = self.home.clone();
        tokio::task::spawn_blocking(move || control::carry_out(&home, process, wish))
            .await
            .map_err(Error::transient)?
    }

    /// Has all that the source has committed by now in the trail, and returns where that ends.
    async fn capture_all(&self) -> Result<Seq> {
        self.ask(Process::capture(self.capture.id), RequestKind::CatchUp).await?;
        Ok(self.trail()?.1.seq)
    }

    /// False if the apply is not running. Only a repair starts it.
    async fn apply_through(&self, seq: Seq) -> Result<bool> {
        let mut waited = 0;
        while self.checkpoint()?.seq < seq {
            if !self.home.is_running(self.process())? && !self.options.repair {
                return Ok(false);
            } else if (waited % 10 == 9 && !self.apply.flush_interval.is_zero())
                || !self.home.is_running(self.process())?
            {
                // It may be gathering changes for its flushinterval.
                self.ask(self.process(), RequestKind::CatchUp).await?;
            }
            tokio::time::sleep(POLL).await;
            waited += 1;
        }
        Ok(true)
    }

    pub async fn run(&self, resume: bool) -> Result<Vec<TableReport>> {
        let (path, (trail, end)) =
            (self.home.state_directory(self.process()).join("comparison.json"), self.trail()?);
        let mut memory = read_json::<Memory>(&path)?
            .filter(|memory| memory.trail == end.trail)
            .unwrap_or(Memory { trail: end.trail, ..Memory::default() });
        let mut reports =
            match memory.unfinished.take().filter(|(options, _)| *options == self.options) {
                Some((_, reports)) if resume => reports,
                None if resume => {
                    return Err(Error::usage(
                        "--resume: no comparison with these options was stopped",
                    ));
                }
                _ => Vec::new(),
            };
        let mut compared = BTreeMap::from_iter(memory.compared.iter().copied());
        if self.options.incremental && compared.is_empty() {
            return Err(Error::config(
                "--incremental needs an earlier comparison. Run one without it first",
            ));
        }
        // A repair that is still on its way would be made twice.
        while self.options.repair
            && self
                .home
                .requests(self.process())?
                .iter()
                .any(|request| matches!(request.action, RequestKind::Repair(_)))
        {
            self.ask(self.process(), RequestKind::CatchUp).await?;
        }
        self.apply_through(self.capture_all().await?).await?;
        let (masks, routes): (Masks, _) =
            (self.options.tables.parse().map_err(Error::usage)?, Routes::new(self.apply));
        let mut tables: Vec<_> = trail
            .state(&self.trail()?.1)?
            .tables
            .into_values()
            .map(|table| table.definition)
            .collect();
        tables.retain(|table| {
            masks.matches(&table.table.name)
                && self.apply.mapping.excluded_by(&table.table.name).is_none()
        });
        tables.sort_by(|one, other| one.table.name.cmp(&other.table.name));
        if tables.is_empty() {
            return Err(Error::config(format!(
                "table: {} matches no table of {}",
                self.options.tables,
                self.process()
            )));
        }
        for (number, table) in tables.iter().map(|definition| &definition.table).enumerate() {
            if reports.iter().any(|report| report.table == table.name.to_string()) {
                continue;
            }
            memory.unfinished = Some((self.options.clone(), reports.clone()));
            write_json(&path, &memory)?;
            tracing::info!("comparing {} ({} of {})", table.name, number + 1, tables.len());
            let since = compared.get(&table.id).copied().filter(|_| self.options.incremental);
            let _hold = self
                .home
                .hold_for_comparison(self.apply.id, since.unwrap_or(self.checkpoint()?.seq))?;
            let (mut report, mut through) =
                self.table(&routes, table.id, since, self.options.repair).await?;
            if report.repaired > 0 {
                let before = report.repaired;
                (report, through) = self.table(&routes, table.id, since, false).await?;
                report.repaired =
                    before.saturating_sub(report.missing + report.extra + report.different);
            }
            report.table = table.name.to_string();
            compared.extend(through.map(|seq| (table.id, seq)));
            memory.compared = compared.clone().into_iter().collect();
            reports.push(report);
        }
        write_json(&path, &Memory { unfinished: None, ..memory }).map(|()| reports)
    }

    /// Also gives the sequence number through which the table has then been compared.
    async fn table(
        &self,
        routes: &Routes,
        id: TableId,
        mut since: Option<Seq>,
        repair: bool,
    ) -> Result<(TableReport, Option<Seq>)> {
        let unjudged = |reason: &str| {
            Ok((
                TableReport { not_judged: Some(reason.to_owned()), ..TableReport::default() },
                None,
            ))
        };
        for _ in 0..ATTEMPTS {
            let ((trail, end), checkpoint) = (self.trail()?, self.checkpoint()?);
            let Some(captured) = trail.state(&end)?.tables.remove(&id) else {
                return unjudged("it was dropped meanwhile");
            };
            let Some(route) = routes.of(&captured.definition.table)? else {
                return unjudged("a rule excludes it");
            };
            if let Some(Err(TrailError::Gone { .. })) =
                since.map(|since| trail.read_after(&end, since))
            {
                return Err(Error::config(format!(
                    "--incremental needs the trail since the last comparison, and those files are deleted. Compare without it, \
                     and set cleanuptrail of {} to -1 or to more days than lie between comparisons",
                    self.process()
                )));
            }
            match checkpoint.state(id) {
                _ if checkpoint.seq < captured.defined_at => {
                    return unjudged("the apply has not reached its latest definition");
                }
                TableState::Live { .. } => {}
                TableState::Suspended(_) => return unjudged("it is suspended"),
                _ => return unjudged("it is being loaded"),
            }
            let (mut report, subject) = Subject::find(self, captured.definition, route).await?;
            let Some(subject) = subject else { return Ok((report, None)) };
            let mut pass = Pass { comparison: self, subject: &subject, since, repair };
            since = None;
            match pass.run(&mut report).await? {
                Outcome::Overtaken => _ = self.apply_through(self.capture_all().await?).await?,
                Outcome::Done(through) => return Ok((report, Some(through))),
            }
        }
        unjudged("it keeps being truncated or redefined")
    }
}

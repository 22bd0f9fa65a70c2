//! A synthetic trail and the real apply that reads it, in a temporary home.

use piste_home::{Process, ProcessKind};
use piste_model::{Error, Result};
use piste_ops::{ProcessStatus, TableCounts};

use super::case::Case;
use super::read_back;
use super::trail::SyntheticTrail;
use crate::context::Context;
use crate::program::messages;
use crate::temporary_home::{PROCESS_ID, TemporaryHome};

/// No conflict is to be expected. So none is resolved, which would hide it.
const STRICT_POLICIES: [(&str, &str); 3] = [
    ("oninsertconflict", "suspend"),
    ("onupdatemissing", "suspend"),
    ("ondeletemissing", "suspend"),
];

/// What an apply logs when a batch has failed in parallel.
const SERIAL_RETRY: &str = "one table at a time";

pub(super) struct Pipeline<'a> {
    pub(super) home: TemporaryHome<'a>,
    pub(super) trail: SyntheticTrail,
    /// How each run of the apply has written each table.
    writes: Vec<TableCounts>,
    /// The logs of its successful runs.
    log: String,
}

impl<'a> Pipeline<'a> {
    /// `parameters` are the apply's, besides the connection.
    pub(super) fn new(
        context: &'a Context,
        label: &str,
        parameters: &[(&str, &str)],
    ) -> Result<Self> {
        let home = TemporaryHome::new(context, label)?;
        let mut parameters = parameters.to_vec();
        // An apply that only appends has no policies.
        if !parameters.contains(&("applymode", "staging")) {
            parameters.extend(STRICT_POLICIES);
        }
        parameters.push(("capturename", &home.capture_name));
        home.prepare_trail()?;
        home.prepare(ProcessKind::Apply, &parameters)?;
        let trail = SyntheticTrail::create(&home.home.trail(PROCESS_ID))?;
        Ok(Self { home, trail, writes: Vec::new(), log: String::new() })
    }

    /// Runs the apply to the end of the trail.
    pub(super) fn apply(&mut self) -> Result<()> {
        let outcome = self.home.run(ProcessKind::Apply, &["--once"]);
        self.writes.extend(self.status().tables.into_values());
        self.log += &outcome?;
        Ok(())
    }

    fn status(&self) -> ProcessStatus {
        ProcessStatus::of(&self.home.home, Process::apply(PROCESS_ID))
    }

    /// For each case, whether the target's table is as it must end. If the apply has suspended a
    /// table, its reason says more than the rows would.
    pub(super) fn verify(&self, cases: &[Case]) -> Result<Vec<Result<()>>> {
        let mut outcomes = read_back::verify(&self.home, cases)?;
        let suspended = self.status().suspended;
        for (case, outcome) in cases.iter().zip(&mut outcomes) {
            let names = [&case.table, case.last_table()].map(|table| table.name.to_string());
            if let Some(table) = suspended.iter().find(|table| names.contains(&table.table)) {
                *outcome = Err(Error::data(&table.reason));
            }
        }
        Ok(outcomes)
    }

    /// Fails unless every table is as it must end.
    pub(super) fn verify_all(&self, cases: &[Case]) -> Result<()> {
        self.verify(cases)?.into_iter().collect()
    }

    pub(super) fn require_no_bulk_rows(&self) -> Result<()> {
        self.require_some_rows()?;
        match self.writes.iter().map(|counts| counts.bulk).sum() {
            0_u64 => Ok(()),
            rows => Err(Error::data(format!("{rows} rows went in bulk"))),
        }
    }

    /// An apply that cannot load in bulk goes on with inline values, so the rows do not show that.
    pub(super) fn require_no_inline_rows(&self) -> Result<()> {
        self.require_some_rows()?;
        match self.writes.iter().find_map(|counts| counts.fallbacks.keys().next()) {
            Some(reason) => Err(Error::data(format!("rows went as inline values: {reason}"))),
            None => Ok(()),
        }
    }

    /// An apply gets past a failure in parallel by trying again serially, so only its log shows that.
    pub(super) fn require_no_serial_retry(&self) -> Result<()> {
        self.require_some_rows()?;
        let retry = messages(&self.log, "INFO").find(|message| message.contains(SERIAL_RETRY));
        Error::all(retry.or(messages(&self.log, "WARN").next()).map(Error::data))
    }

    fn require_some_rows(&self) -> Result<()> {
        if self.writes.iter().all(|counts| counts.bulk + counts.row_by_row == 0) {
            return Err(Error::data("the apply has written no row"));
        }
        Ok(())
    }
}

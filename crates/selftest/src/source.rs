//! The checks of a source. One capture follows all the scratch tables through three stages: their
//! load, changes to their rows with a kill in between, and DDL.

mod case;
mod cdc;
mod replica;
mod row_cases;
mod schema_cases;

use std::collections::BTreeMap;

use piste_home::{MSSQL, ProcessKind};
use piste_model::{Error, Result, TableName};
use piste_trail::Writer;

use self::case::{Case, Dialect};
use self::replica::Replica;
use self::row_cases::KillCase;
use crate::context::Context;
use crate::program::Program;
use crate::report::Check;
use crate::session::Session;
use crate::temporary_home::{PROCESS_ID, TemporaryHome};

const SEGMENT_BYTES: u64 = 16 << 20;

struct SourceTest<'a> {
    context: &'a Context,
    home: TemporaryHome<'a>,
    session: Session<'a>,
    record: &'a mut dyn FnMut(Check),
    /// By a case's name: the server's refusal of one of its statements. The other cases go on.
    refusals: BTreeMap<&'static str, Error>,
}

/// Runs the stages, and records their checks. One that cannot go on fails as the check `source`.
pub(crate) fn run(context: &Context, record: &mut dyn FnMut(Check)) {
    if let Err(error) = run_stages(context, record) {
        record(Check::of("source", Err(error)));
    }
}

fn run_stages(context: &Context, record: &mut dyn FnMut(Check)) -> Result<()> {
    let dialect = Dialect::new(context)?;
    let type_cases = row_cases::of_types(&dialect);
    let change_cases = row_cases::of_changes(&dialect);
    let kill_case = KillCase::new(&dialect);
    let ddl_cases = schema_cases::all(&dialect);
    let row_cases: Vec<_> = type_cases.iter().chain(&change_cases).collect();

    let home = prepare_capture(context)?;
    let session = Session::open(context)?;
    let mut test = SourceTest { context, home, session, record, refusals: BTreeMap::new() };
    for case in row_cases.iter().copied().chain([&kill_case.case]).chain(&ddl_cases) {
        test.run_statements(case, &case.setup)?;
    }
    test.check_loads(&type_cases)?;
    test.check_changes(&row_cases, &kill_case)?;
    if context.dbtype() == MSSQL {
        for check in cdc::ask_all(context)? {
            (test.record)(check);
        }
    }
    test.check_ddl(&ddl_cases)
}

/// Stores the capture, and starts its trail so that the name of its slot can be announced.
fn prepare_capture(context: &Context) -> Result<TemporaryHome<'_>> {
    let home = TemporaryHome::new(context, "source")?;
    let mask = format!("{}.%", context.schema());
    let mut parameters = vec![("name", home.capture_name.as_str()), ("minfreebytes", "0")];
    parameters
        .extend(["dmlinclude", "ddlinclude", "loadinclude"].map(|name| (name, mask.as_str())));
    if context.dbtype() == MSSQL {
        // Only the self-test writes to these tables, and its values are below the default limit.
        parameters.push(("acceptreplsize", "1"));
    }
    home.prepare(ProcessKind::Capture, &parameters)?;
    let trail = Writer::open(&home.home.trail(PROCESS_ID), SEGMENT_BYTES)?.trail_id();
    if let Some(slot) = context.database()?.slot_name(trail) {
        tracing::info!("The slot and the publication are named {slot}.");
    }
    Ok(home)
}

impl SourceTest<'_> {
    fn check_loads(&mut self, cases: &[Case]) -> Result<()> {
        let captured = self.capture("load");
        let replica = self.replica()?;
        for case in cases {
            self.check("load", case, replica.verify_first_load(case).map(|()| String::new()));
        }
        captured
    }

    fn check_changes(&mut self, cases: &[&Case], kill: &KillCase) -> Result<()> {
        for case in cases {
            self.run_statements(case, &case.statements)?;
        }
        self.kill_capture(kill)?;
        let captured = self.capture("changes");
        let replica = self.replica()?;
        (self.record)(Check::of("kill.captures_once", replica.verify_stream(&kill.case)));
        for case in cases {
            self.check("changes", case, replica.verify_stream(case).map(|()| String::new()));
        }
        captured
    }

    fn check_ddl(&mut self, cases: &[Case]) -> Result<()> {
        let (released, followed): (Vec<_>, Vec<_>) =
            cases.iter().partition(|case| case.needs_release);
        for case in followed {
            self.run_statements(case, &case.statements)?;
        }
        if !released.is_empty() {
            self.release("begin", &released)?;
            for case in &released {
                self.run_statements(case, &case.statements)?;
            }
            self.release("end", &released)?;
        }
        for case in cases {
            self.run_statements(case, &case.last_statements)?;
        }
        let captured = self.home.run(ProcessKind::Capture, &["--once"]).map(drop);
        (self.record)(Check::of("ddl.capture", captured));
        let replica = self.replica()?;
        for case in cases {
            self.check("ddl", case, replica.verify_ddl(case));
        }
        Ok(())
    }

    /// Records a case's check. If its SQL was refused, that says more than the trail does.
    fn check(&mut self, stage: &str, case: &Case, outcome: Result<String>) {
        let outcome = self.refusals.get(case.name).cloned().map_or(outcome, Err);
        (self.record)(Check::with_detail(format!("{stage}.{}", case.name), outcome));
    }

    /// Runs statements of a case until one is refused. It fails only if no case can go on.
    fn run_statements(&mut self, case: &Case, statements: &[String]) -> Result<()> {
        if self.refusals.contains_key(case.name) {
            return Ok(());
        }
        match statements.iter().try_for_each(|statement| self.session.run(statement)) {
            Err(refusal) if !refusal.is_transient() => {
                self.refusals.insert(case.name, refusal.context("the self-test's SQL was refused"));
                // Ending the session also ends the transaction that the case may have begun.
                self.session = Session::open(self.context)?;
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Runs the capture until it has all that is committed, as a check of this stage.
    fn capture(&mut self, stage: &str) -> Result<()> {
        let outcome = self.home.run(ProcessKind::Capture, &["--once"]).map(drop);
        (self.record)(Check::of(format!("{stage}.capture"), outcome.clone()));
        outcome.map_err(|_| Error::data("the capture has failed, so the later stages were not run"))
    }

    fn replica(&self) -> Result<Replica> {
        Replica::replay(&self.home.home.trail(PROCESS_ID))
    }

    /// Kills the capture while the source has a transaction open that began before the last one
    /// in the trail. That transaction then goes on, and commits.
    fn kill_capture(&mut self, kill: &KillCase) -> Result<()> {
        let mut open = Session::open(self.context)?;
        open.run("BEGIN TRANSACTION")?;
        open.run(&kill.insert_before_kill)?;
        self.session.run(&kill.committed_insert)?;

        let trail = self.home.home.trail(PROCESS_ID);
        let capture = self.home.start(ProcessKind::Capture, &[])?;
        let mut seen_end = None;
        let mut rows = Vec::new();
        let killed = capture.kill_when(self.context, "a committed row is in the trail", |_| {
            let end = trail.end()?;
            if end != seen_end {
                seen_end = end;
                rows = Replica::replay(&trail)?.rows_of(&kill.case)?.to_vec();
            }
            Ok(!rows.is_empty())
        });
        let has_no_part = killed.and_then(|()| kill.verify_rows_at_kill(&rows));
        (self.record)(Check::of("kill.shows_no_part", has_no_part));

        open.run(&kill.insert_after_kill)?;
        open.run("COMMIT")
    }

    /// Runs `piste release begin` or `piste release end` for the cases' tables.
    fn release(&self, step: &str, cases: &[&Case]) -> Result<()> {
        let mask = |case: &&Case| TableName::new(self.context.schema(), case.name).mask();
        let tables = format!("table={}", cases.iter().map(mask).collect::<Vec<_>>().join(","));
        let arguments = ["release", step, &format!("id={PROCESS_ID}"), &tables];
        Program::start(self.context, &self.home.home, "piste", &arguments)?.finish(self.context)?;
        Ok(())
    }
}

//! `piste selftest`: runs piste's own programs on a user's server, in scratch objects, and
//! compares what they do with what is expected.
//!
//! For a target it writes a trail by itself, has `piste-apply` apply it, and reads the tables back.
//! For a source it changes tables by SQL, has `piste-capture` capture them, and replays the trail.
//!
//! | Modules | Job |
//! |---|---|
//! | `source`, `target` | The checks |
//! | `samples`, `row` | Each type's extreme values; expected rows, and how others differ from them |
//! | `preflight`, `schemas`, `cleanup`, `shared_tables` | What comes before and after the checks |
//! | `context`, `temporary_home`, `processes`, `program`, `session` | One run's names, homes, child processes and SQL |
//! | `report`, `redaction` | What is printed |

mod cleanup;
mod context;
mod preflight;
mod processes;
mod program;
mod redaction;
mod report;
mod row;
mod samples;
mod schemas;
mod session;
mod shared_tables;
mod source;
mod target;
mod temporary_home;

use std::time::Instant;

use piste_databases::Role;
use piste_home::{Connection, Home};
use piste_model::{Error, Result};

use crate::context::{Context, interrupted};
use crate::redaction::Redactor;
pub use crate::report::{Check, Report};

/// What is to be tested.
pub struct SelfTest {
    pub role: Role,
    pub connection: Connection,
    /// The same connection as the user has typed it, for the settings of the processes.
    pub parameters: Vec<(String, String)>,
    /// Another Snowflake role of the same user, which gets grants on some scratch objects.
    pub second_role: Option<String>,
}

impl SelfTest {
    /// Runs every check, and calls `on_check` as each ends. It only reads the user's `home`.
    ///
    /// It fails if it cannot start. A failed check, or a stop by a signal, is part of the report.
    pub fn run(
        self,
        home: &Home,
        on_check: &mut dyn FnMut(&Check) -> Result<()>,
    ) -> Result<Report> {
        let started = Instant::now();
        let redactor = Redactor::of(&self.connection);
        let context = Context::new(self)?;
        preflight::check_second_role(&context)?;
        preflight::refuse_if_replicated(&context, home)?;
        let server = preflight::inspect_server(&context)?;
        preflight::announce(&context);
        schemas::create(&context)?;

        let mut checks = Vec::new();
        let mut print_errors = Vec::new();
        let mut record = |mut check: Check| {
            check.detail = redactor.redact(&check.detail);
            print_errors.extend(on_check(&check).err());
            checks.push(check);
        };
        // After a signal every step fails, which says nothing about the server.
        let mut record_unless_interrupted = |check| {
            if !context.is_interrupted() {
                record(check);
            }
        };
        match context.role {
            Role::Source => source::run(&context, &mut record_unless_interrupted),
            Role::Target => target::run(&context, &mut record_unless_interrupted),
        }
        let was_interrupted = context.is_interrupted();
        let role = context.role;
        let dbtype = context.dbtype();
        let removal = cleanup::remove_all(context, &server);
        record(Check::of("cleanup", removal.clone()));

        let mut report = Report::new(role, dbtype, server.version, checks, started.elapsed());
        if was_interrupted {
            let leftovers = removal.err().map(|error| redactor.redact(&error.to_string()));
            let state = leftovers.unwrap_or_else(|| "Its scratch objects are removed".to_owned());
            report.passed = false;
            report.interruption = Some(interrupted().advice(state));
            return Ok(report);
        }
        Error::all(print_errors.into_iter().take(1))?;
        Ok(report)
    }
}

//! Turns a process's status into problems, each with its cause and the commands that mend it.

use piste_home::{Flag, Home, Process, ProcessKind};
use piste_model::TableName;
use piste_ops::{ProcessStatus, State, Verdicts, default_max_lag, limit_warnings};
use serde::Serialize;

use crate::commands::{Command, CommandKind, advised_in};

/// Of the tables that differ, so many are named.
const MAX_NAMED_TABLES: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Severity {
    /// Rows are not arriving, or are wrong, until an operator acts.
    Problem,
    /// It may pass, or become a problem.
    Warning,
    /// It is only worth knowing.
    Notice,
}

#[derive(Serialize)]
pub(crate) struct Problem {
    #[serde(flatten)]
    process: Process,
    pub(crate) severity: Severity,
    /// The table that has stopped, if it is about one.
    table: Option<String>,
    title: String,
    cause: String,
    commands: Vec<Command>,
}

/// Gathers the problems of one process.
struct Finder<'a> {
    home: &'a Home,
    status: &'a ProcessStatus,
    /// The names of its tables that have spaces, and so could pass for part of a message.
    names: Vec<String>,
    found: Vec<Problem>,
}

pub(crate) fn problems_of(
    home: &Home,
    status: &ProcessStatus,
    tables: &[TableName],
) -> Vec<Problem> {
    let mut names: Vec<_> = tables.iter().map(ToString::to_string).collect();
    names.extend(status.suspended.iter().map(|suspended| suspended.table.clone()));
    names.retain(|name| name.contains(' '));
    let mut finder = Finder { home, status, names, found: Vec::new() };
    finder.check_state();
    finder.check_tables();
    finder.check_limits();
    finder.check_verdicts();
    for notice in &status.notices {
        finder.add(Severity::Notice, status.process.to_string(), notice, None);
    }
    finder.found
}

impl Finder<'_> {
    /// `last_step` follows the commands that the cause itself names.
    fn add(
        &mut self,
        severity: Severity,
        title: String,
        cause: &str,
        last_step: Option<String>,
    ) -> &mut Problem {
        let mut commands = advised_in(cause, &self.names);
        // A command that destroys a table's past is not to be pasted before the step that keeps it.
        if cause.to_lowercase().contains("rename the target's table") {
            commands.retain(|command| !command.text.contains("option=R"));
        }
        commands.extend(last_step.map(Command::shell).filter(|step| !commands.contains(step)));
        let (mut cause, mut flag) = (cause.to_owned(), home_flag(self.home));
        if let Some(host) = &self.status.host {
            cause += &format!(" (This is on {host}, so run any command there.)");
            flag.clear();
        }
        for command in commands.iter_mut().filter(|command| command.kind == CommandKind::Shell) {
            command.text += &flag;
        }
        let process = self.status.process;
        let index = self.found.len();
        self.found.push(Problem { process, severity, table: None, title, cause, commands });
        &mut self.found[index]
    }

    fn check_state(&mut self) {
        let status = self.status;
        let process = status.process;
        let run = Some(format!("piste run {}", process.selector()));
        let validate = Some(format!("piste validate {}", process.selector()));
        let message = status.message.as_deref();
        let (severity, predicate, cause, step) = match (status.state, message) {
            _ if self.home.has_flag(process, Flag::Promoted) => (
                Severity::Notice,
                "was promoted",
                "Its target belongs to the application, and is no longer written.",
                None,
            ),
            (State::Failed, _) => {
                (Severity::Problem, "has failed", message.unwrap_or("See its log."), run)
            }
            (State::Stalled, _) => {
                (Severity::Problem, "makes no progress", message.unwrap_or_default(), validate)
            }
            (State::Retrying, _) => {
                (Severity::Warning, "is trying again", message.unwrap_or_default(), validate)
            }
            (State::Starting, Some(message)) => {
                (Severity::Warning, "waits to start", message, None)
            }
            (State::Dead, _) => (
                Severity::Problem,
                "has died",
                "It ended without a message, as after SIGKILL.",
                run,
            ),
            (_, Some(message)) => (Severity::Problem, "cannot be read", message, validate),
            (State::Prepared, None) => {
                (Severity::Warning, "has not run yet", "Nothing is replicated until it does.", run)
            }
            (State::Stopped, None) => {
                (Severity::Warning, "is stopped", "Changes wait until it runs again.", run)
            }
            (State::Starting | State::Loading | State::Running, None) => return,
        };
        self.add(severity, format!("{process} {predicate}"), cause, step);
    }

    fn check_tables(&mut self) {
        let status = self.status;
        for suspended in &status.suspended {
            let table = &suspended.table;
            let problem = if suspended.resuming {
                self.add(
                    Severity::Warning,
                    format!("{table} is catching up"),
                    "It was suspended, and has been resumed.",
                    None,
                )
            } else {
                self.add(Severity::Problem, format!("{table} has stopped"), &suspended.reason, None)
            };
            problem.table = Some(table.clone());
        }
        for problem in
            status.problems.iter().filter(|problem| Some(*problem) != status.message.as_ref())
        {
            self.add(Severity::Problem, format!("{} needs you", status.process), problem, None);
        }
        for load in status.loads.iter().filter(|_| status.process.kind == ProcessKind::Capture) {
            if let Some(reason) = &load.waits_for {
                let title = format!("The load of {} waits", load.table);
                self.add(Severity::Warning, title, &format!("It waits for {reason}."), None);
            }
        }
    }

    fn check_limits(&mut self) {
        let Ok(settings) = self.home.settings(self.status.process) else { return };
        for warning in limit_warnings(self.status, default_max_lag(&settings)) {
            let (title, cause) = warning.split_once(". ").unwrap_or((&warning, ""));
            self.add(Severity::Warning, title.to_owned(), cause, None);
        }
    }

    fn check_verdicts(&mut self) {
        let process = self.status.process;
        let verdicts = match Verdicts::read(self.home, process) {
            Ok(verdicts) => verdicts.tables,
            Err(error) => {
                self.add(Severity::Warning, process.to_string(), &error.to_string(), None);
                return;
            }
        };
        let different = verdicts.iter().filter(|(_, verdict)| verdict.is_different());
        let mut names: Vec<_> = different.map(|(name, _)| name.as_str()).collect();
        let count = names.len();
        if count == 0 {
            return;
        }
        names.truncate(MAX_NAMED_TABLES);
        let more = if count > names.len() {
            format!(" and {} more", count - names.len())
        } else {
            String::new()
        };
        let cause = format!("The last comparison found differences in {}{more}.", names.join(", "));
        let repair = format!("piste compare id={} --repair", process.id);
        self.add(
            Severity::Problem,
            format!("The target of {process} differs from the source"),
            &cause,
            Some(repair),
        );
    }
}

/// What a command needs in order to act on this home from any shell. Empty for the default one.
pub(crate) fn home_flag(home: &Home) -> String {
    let is_default = Home::locate(None).is_ok_and(|default| default.root() == home.root());
    match shlex::try_quote(&home.root().to_string_lossy()) {
        Ok(folder) if !is_default => format!(" --home {folder}"),
        _ => String::new(),
    }
}

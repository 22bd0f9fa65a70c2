//! The outcome of each check, and of the whole run. The fields are those of the JSON.

use std::fmt;
use std::time::Duration;

use piste_databases::Role;
use piste_model::{Error, Result};
use serde::{Serialize, Serializer};

/// What has come of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Pass,
    Fail,
    /// An answer that is worth knowing. piste is correct whatever it is.
    Fact,
}

/// One line of the report.
#[derive(Clone, Debug, Serialize)]
pub struct Check {
    name: String,
    result: Verdict,
    /// Why it has failed, or the fact. It may be empty.
    pub(crate) detail: String,
}

impl Check {
    /// A check that passes unless `outcome` is an error.
    pub(crate) fn of(name: impl Into<String>, outcome: Result<()>) -> Self {
        Self::with_detail(name, outcome.map(|()| String::new()))
    }

    /// As [`Self::of`], for a check that has something to say also when it passes.
    pub(crate) fn with_detail(name: impl Into<String>, outcome: Result<String>) -> Self {
        let (result, detail) = match outcome {
            Ok(detail) => (Verdict::Pass, detail),
            Err(error) => (Verdict::Fail, error.to_string()),
        };
        Self { name: name.into(), result, detail }
    }

    /// The answer to a question, or why there is none.
    pub(crate) fn fact(name: impl Into<String>, answer: Result<String>) -> Self {
        let detail = answer.unwrap_or_else(|error| format!("not known: {error}"));
        Self { name: name.into(), result: Verdict::Fact, detail }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.result {
            Verdict::Pass => "pass",
            Verdict::Fail => "FAIL",
            Verdict::Fact => "fact",
        };
        write!(f, "{verdict}  {}", self.name)?;
        if !self.detail.is_empty() {
            write!(f, ": {}", self.detail)?;
        }
        Ok(())
    }
}

/// All that a run has found. It has none of the connection's parameters but `dbtype`.
#[derive(Debug, Serialize)]
pub struct Report {
    piste_version: &'static str,
    database: String,
    dbtype: &'static str,
    server_version: String,
    /// Every check has run, and none has failed.
    pub passed: bool,
    /// The error of a run that a signal has stopped.
    #[serde(rename = "interrupted", serialize_with = "serialize_is_some")]
    pub interruption: Option<Error>,
    seconds: u64,
    checks: Vec<Check>,
}

fn serialize_is_some<S: Serializer>(error: &Option<Error>, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_bool(error.is_some())
}

impl Report {
    pub(crate) fn new(
        role: Role,
        dbtype: &'static str,
        server_version: String,
        checks: Vec<Check>,
        duration: Duration,
    ) -> Self {
        Self {
            piste_version: env!("CARGO_PKG_VERSION"),
            database: role.to_string(),
            dbtype,
            server_version,
            passed: checks.iter().all(|check| check.result != Verdict::Fail),
            interruption: None,
            seconds: duration.as_secs(),
            checks,
        }
    }

    /// The line that follows those of the checks.
    pub fn summary(&self) -> String {
        let count = |verdict| self.checks.iter().filter(|check| check.result == verdict).count();
        format!(
            "{} passed, {} failed, in {} s: piste {} with {} {} as a {}",
            count(Verdict::Pass),
            count(Verdict::Fail),
            self.seconds,
            self.piste_version,
            self.dbtype,
            self.server_version,
            self.database
        )
    }
}

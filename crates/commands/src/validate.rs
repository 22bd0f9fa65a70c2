//! `validate` lists all that would keep processes, or a database, from working.

use piste_databases::{Database, Role};
use piste_home::Home;
use piste_model::{Error, Result};
use piste_ops::ProcessStatus;
use piste_ops::output::{Output, block_on};
use serde_json::{Value, json};

use crate::database::GivenDatabase;
use crate::parameters::Parameters;
use crate::problems::{fail_if_any, find_problems, find_warnings, name_subject};
use crate::results::{json_about, messages_of};

/// What was found of one process or database.
struct Validation {
    problems: Vec<Error>,
    /// These are looked for only if there is no problem.
    warnings: Vec<String>,
}

impl Validation {
    fn verdict(&self) -> &'static str {
        if self.problems.is_empty() { "Valid" } else { "Invalid" }
    }

    fn json(&self) -> Value {
        let problems = messages_of(&self.problems);
        json!({ "result": self.verdict(), "problems": problems, "warnings": self.warnings })
    }

    /// The headline, and below it a line for each warning.
    fn text(&self, headline: String) -> String {
        let mut text = headline;
        for warning in &self.warnings {
            text += &format!("\n  Warning: {warning}");
        }
        text
    }
}

/// Validates the database that the parameters describe.
pub fn database(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let given = GivenDatabase::parse(home, parameters)?;
    let connection = given.connection()?;
    let database = Database::of(&connection)?;
    let problems = block_on(database.check(given.role, &[]))?;
    let warnings = if given.role == Role::Source && problems.is_empty() {
        block_on(database.source_warnings(None))?
    } else {
        Vec::new()
    };
    let validation = Validation { problems, warnings };
    let headline = format!("{}: {}", given.role, validation.verdict());
    output.result(&validation.json(), validation.text(headline))?;
    output.flush()?;
    fail_if_any(name_subject(given.role, &validation.problems))
}

/// Validates the processes that the parameters select.
pub fn processes(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let mut results = Vec::new();
    let mut lines = Vec::new();
    let mut all_problems = Vec::new();
    for process in parameters.into_processes(home)? {
        let problems = find_problems(home, process);
        let warnings = if problems.is_empty() { find_warnings(home, process) } else { Vec::new() };
        let validation = Validation { problems, warnings };
        let position = ProcessStatus::of(home, process).position;

        let mut headline = format!("{process}: {}", validation.verdict());
        if let Some(position) = &position {
            headline += &format!(", at {position}");
        }
        lines.push(validation.text(headline));
        let mut result = validation.json();
        result["position"] = json!(position);
        results.push(json_about(process, result));
        all_problems.extend(name_subject(process, &validation.problems));
    }
    output.result(&json!({ "processes": results }), lines.join("\n"))?;
    output.flush()?;
    fail_if_any(all_problems)
}

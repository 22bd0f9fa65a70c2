//! `init` sets a whole pipeline up from two URLs.
//!
//! `request` sorts its words by process, and `logins` asks for what they lack. `plan` looks at both
//! databases and changes nothing. Only once the operator has agreed does `setup` carry the plan out.

mod logins;
mod naming;
mod neighbors;
mod plan;
mod request;
mod setup;
mod summary;
mod terminal;

use piste_home::Home;
use piste_model::{Error, Result};
use piste_ops::output::Output;
use serde_json::json;

use self::plan::Plan;
use self::request::{Action, InitRequest};
use self::summary::Summary;
use crate::parameters::Parameters;
use crate::problems::fail_if_any;
use crate::results::messages_of;

pub fn run(
    home: &Home,
    parameters: Parameters,
    has_agreed: bool,
    output: &mut Output,
) -> Result<()> {
    let mut request = InitRequest::parse(home, parameters)?;
    logins::complete(&mut request)?;
    let plan = Plan::make(home, request)?;
    let summary = Summary::of(&plan)?;
    let mut result = summary.json();
    result["problems"] = messages_of(&plan.problems).into();
    result["stored"] = false.into();
    // The SQL of a script has stdout to itself.
    if output.json || plan.action == Action::Script {
        tracing::info!("{}", summary.text());
    } else {
        output.line(summary.text())?;
        output.flush()?;
    }
    if !plan.problems.is_empty() || plan.action == Action::Preview {
        print_json(&result, output)?;
        tracing::info!("Nothing was changed.");
        return fail_if_any(plan.problems);
    }
    result["stored"] = true.into();
    if plan.action == Action::Script {
        let script = setup::store_and_script(home, &plan)?;
        tracing::info!(
            "The pipeline is stored. Once a DBA has run this SQL, start it with piste run"
        );
        result["script"] = json!(script);
        return output.result(&result, script.join("\n"));
    }
    if !has_agreed {
        require_agreement()?;
    }
    let actions = setup::prepare_and_store(home, &plan)?;
    result["actions"] = json!(actions);
    let next = format!(
        "Next: piste run, then piste compare id={}. piste dashboard shows how it goes.",
        plan.apply.id
    );
    output.result(&result, format!("{}\n{next}", actions.join("\n")))?;
    output.flush()?;
    fail_if_any(setup::remaining_problems(home, &plan))
}

fn print_json(result: &serde_json::Value, output: &mut Output) -> Result<()> {
    if output.json { output.json_line(result) } else { Ok(()) }
}

fn require_agreement() -> Result<()> {
    if !terminal::is_present() {
        return Err(Error::usage("nothing was changed, as there is no terminal to ask in")
            .advice("Add --yes to go on, or script=1 for the SQL"));
    }
    let answer = terminal::ask("Prepare both databases, and store this pipeline? [y/N] ")?;
    if ["y", "yes"].contains(&answer.to_lowercase().as_str()) {
        return Ok(());
    }
    Err(Error::usage("nothing was changed"))
}

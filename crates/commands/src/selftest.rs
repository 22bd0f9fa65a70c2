//! `selftest` tries piste on the user's own server, and prints a line for each check.

use piste_home::Home;
use piste_model::{Error, Result};
use piste_ops::output::Output;
use piste_selftest::{Check, SelfTest};

use crate::database::GivenDatabase;
use crate::parameters::Parameters;

pub fn run(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    if !parameters.has("database") {
        return Err(Error::usage("say what to test: database=source or database=target"));
    }
    let second_role = parameters.take("secondrole").filter(|role| !role.is_empty());
    let given = GivenDatabase::parse(home, parameters.clone())?;
    parameters.take("database");
    let test = SelfTest {
        role: given.role,
        connection: given.connection()?,
        parameters: parameters.pairs().to_vec(),
        second_role,
    };
    let report = test.run(home, &mut |check| print_at_once(check, output))?;
    output.negative = !report.passed;
    let printed = output.result(&report, report.summary());
    // It says what is left, which matters more than a stdout that has gone with the terminal.
    Error::all(report.interruption)?;
    printed
}

fn print_at_once(check: &Check, output: &mut Output) -> Result<()> {
    if output.json {
        return Ok(());
    }
    output.line(check)?;
    output.flush()
}

//! Asks the operator. Questions go to stderr, so that stdout has only the result.

use std::io::{self, IsTerminal, Write};

use piste_model::{Error, Result};

pub(super) fn is_present() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

fn cannot_ask(cause: io::Error) -> Error {
    Error::usage(format!("cannot ask in the terminal: {cause}"))
}

/// The line that is typed, without the spaces round it.
pub(super) fn ask(question: &str) -> Result<String> {
    write!(io::stderr(), "{question}").map_err(cannot_ask)?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).map_err(cannot_ask)?;
    Ok(answer.trim().to_owned())
}

/// The line that is typed, which the terminal does not show.
pub(super) fn ask_secret(question: &str) -> Result<String> {
    rpassword::prompt_password(question).map_err(cannot_ask)
}

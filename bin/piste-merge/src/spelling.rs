//! Takes a command's name as a call in Snowflake has it: in any letter case, and after the schema
//! `core`, as in `CORE.RESUME_MERGE`.

use std::ffi::OsString;

use clap::CommandFactory;

use crate::arguments::Arguments;

/// Returns the command line with the command's name as the parser knows it. `None` if there is no
/// command, or if it needs no change.
pub(crate) fn respell_command(mut words: Vec<OsString>) -> Option<Vec<OsString>> {
    let parser = Arguments::command();
    let index = command_index(&parser, &words)?;
    let typed = words[index].to_str()?;
    let lower_case = typed.to_lowercase();
    // The application's name may stand before the schema.
    let name = match lower_case.rsplit('.').collect::<Vec<_>>()[..] {
        [name] | [name, "core"] | [name, "core", _] => name,
        _ => return None,
    };
    if name == typed || parser.find_subcommand(name).is_none() {
        return None;
    }
    words[index] = name.into();
    Some(words)
}

/// Finds the first word that is neither the program, nor an option or its value.
fn command_index(parser: &clap::Command, words: &[OsString]) -> Option<usize> {
    let takes_value = |option: &str| {
        let argument = parser.get_arguments().find(|known| known.get_long() == Some(option));
        argument.is_some_and(|argument| argument.get_action().takes_values())
    };
    let mut index = 1;
    loop {
        let word = words.get(index)?.to_string_lossy();
        let Some(option) = word.strip_prefix("--") else { return Some(index) };
        index += if takes_value(option) { 2 } else { 1 };
    }
}

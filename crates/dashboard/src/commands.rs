//! Finds the commands that a message advises, so that the page can offer them. No I/O.
//!
//! A message also holds names and keys from the source. So only known words make up a command, and
//! none is taken from within a table's name.

use serde::Serialize;

/// The commands that messages advise, and that need no connection's parameters.
const VERBS: [&str; 10] = [
    "alter ",
    "compare ",
    "recover ",
    "release begin ",
    "release end ",
    "reload ",
    "reset ",
    "resume ",
    "run ",
    "stop ",
];
const PARAMETERS: [&str; 11] = [
    "process",
    "id",
    "table",
    "apply",
    "option",
    "reload",
    "lsn",
    "skip",
    "cuttimes",
    "skipapply",
    "skiploopback",
];
/// How the SQL starts that messages advise.
const SQL_STARTS: [&str; 7] =
    ["ALTER ", "CREATE SCHEMA ", "DROP PUBLICATION ", "EXEC ", "GRANT ", "IF SCHEMA_ID", "REVOKE "];
/// In a message about a row, its key follows this.
const BEFORE_ROW_KEY: &str = ", row ";

/// Something to copy and run.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Command {
    pub(crate) kind: CommandKind,
    pub(crate) text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CommandKind {
    Shell,
    /// For the database of the process that has the problem.
    Sql,
}

impl Command {
    pub(crate) fn shell(text: impl Into<String>) -> Self {
        Self { kind: CommandKind::Shell, text: text.into() }
    }
}

/// The commands in a message, in its order. `names` are those of tables that it may mention.
pub(crate) fn advised_in(message: &str, names: &[String]) -> Vec<Command> {
    let named = names.iter().flat_map(|name| message.match_indices(name.as_str()));
    let named: Vec<_> = named.map(|(start, name)| start..start + name.len()).collect();
    let may_have_sql = !message.contains(BEFORE_ROW_KEY);
    let mut commands = Vec::new();
    let mut end_of_last = 0;
    for (space, _) in message.match_indices(' ') {
        if space < end_of_last || named.iter().any(|name| name.contains(&space)) {
            continue;
        }
        let rest = &message[space + 1..];
        let (kind, length) = match (shell_length(rest), sql_length(rest)) {
            (Some(length), _) => (CommandKind::Shell, length),
            (None, Some(length)) if may_have_sql => (CommandKind::Sql, length),
            _ => continue,
        };
        end_of_last = space + 1 + length;
        let command = Command { kind, text: rest[..length].to_owned() };
        if !commands.contains(&command) {
            commands.push(command);
        }
    }
    commands
}

/// The length of the piste command that the text starts with, if that has a parameter.
fn shell_length(text: &str) -> Option<usize> {
    let after_program = text.strip_prefix("piste ")?;
    let verb = VERBS.iter().find(|verb| after_program.starts_with(**verb))?;
    let mut rest = after_parameter(&after_program[verb.len()..])?;
    while let Some(after) = rest.strip_prefix(' ').and_then(after_parameter) {
        rest = after;
    }
    Some(text.len() - rest.len())
}

/// What follows the `name=value` that the text starts with. A value may be in single quotes.
fn after_parameter(text: &str) -> Option<&str> {
    let (name, value) = text.split_once('=')?;
    if !PARAMETERS.contains(&name) {
        return None;
    }
    if let Some(quoted) = value.strip_prefix('\'') {
        let mut rest = quoted.split_once('\'')?.1;
        // That is how a shell takes a quote within quotes.
        while let Some(quoted) = rest.strip_prefix(r"\''") {
            rest = quoted.split_once('\'')?.1;
        }
        return Some(rest);
    }
    let end =
        value.find(|c: char| !c.is_alphanumeric() && !"_.%".contains(c)).unwrap_or(value.len());
    let length = value[..end].trim_end_matches('.').len();
    (length > 0).then(|| &value[length..])
}

/// The length of the statements that the text starts with, each through its semicolon.
fn sql_length(text: &str) -> Option<usize> {
    if !SQL_STARTS.iter().any(|start| text.starts_with(start)) {
        return None;
    }
    let mut closing_quote = None;
    for (index, character) in text.char_indices() {
        match (closing_quote, character) {
            (Some(quote), _) if character == quote => closing_quote = None,
            (None, '"' | '\'') => closing_quote = Some(character),
            (None, '[') => closing_quote = Some(']'),
            // A sentence has ended, so these were words about SQL.
            (None, '.' | ',' | ':') if starts_prose(&text[index + 1..]) => return None,
            (None, ';') => {
                let more = text[index + 1..].strip_prefix(' ').and_then(sql_length);
                return Some(index + 1 + more.map_or(0, |length| length + 1));
            }
            _ => {}
        }
    }
    None
}

/// Whether a word with a letter in lower case follows a space, which none in piste's SQL does.
fn starts_prose(text: &str) -> bool {
    let word = text.strip_prefix(' ').and_then(|rest| rest.split(' ').next()).unwrap_or_default();
    word.chars().all(char::is_alphabetic) && word.chars().any(char::is_lowercase)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(message: &str, names: &[&str]) -> Vec<String> {
        let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
        advised_in(message, &names).into_iter().map(|command| command.text).collect()
    }

    #[test]
    fn a_command_ends_where_its_sentence_goes_on() {
        let reload = r"piste reload process=capture id=1 table='[a].[it'\''s; x]' apply=2";
        let message =
            format!("Fix it and run {reload}. Once it is fixed, run piste resume id=2 table=a.b.");
        assert_eq!(texts(&message, &[]), [reload, "piste resume id=2 table=a.b"]);
        assert!(texts("See piste run for more, or piste prepare database=source", &[]).is_empty());
    }

    #[test]
    fn sql_ends_at_its_last_semicolon() {
        let sql =
            r#"CREATE SCHEMA IF NOT EXISTS "a;b"; GRANT USAGE, CREATE ON SCHEMA "a;b" TO "rep";"#;
        assert_eq!(texts(&format!("it is missing: run {sql} Then go on; or not"), &[]), [sql]);
        assert!(texts("piste follows ALTER TABLE here. Change it; or not", &[]).is_empty());
    }

    #[test]
    fn names_and_keys_from_the_source_make_no_command() {
        let name = "s.x piste stop id=1 GRANT ALL TO x;";
        assert!(texts(&format!("{name} is suspended"), &[name]).is_empty());
        let message =
            "s.t, row k= GRANT ALL TO x; piste alter id=1 password=cmd:x $(y), is refused";
        assert_eq!(texts(message, &[]), ["piste alter id=1"]);
    }
}

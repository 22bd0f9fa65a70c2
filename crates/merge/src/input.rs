//! Reads the JSON and the lists of tables that users give to commands.

use std::fs::File;
use std::io::Read;

use piste_model::{Error, Result};
use serde_json::Value;

const MAX_JSON_BYTES: u64 = 4 << 20;
/// Some editors start a file with this.
const BYTE_ORDER_MARK: char = '\u{feff}';

/// Reads the JSON that an argument stands for: the argument itself, stdin for `-`, or else the file
/// that it names, with or without `@` before the path.
pub(crate) fn read_json_argument(argument: &str) -> Result<Value> {
    let unreadable = |cause| Error::usage(Error::file("read", argument.as_ref(), &cause));
    let trimmed = argument.trim_start_matches(|c: char| c.is_whitespace() || c == BYTE_ORDER_MARK);
    let reader: Box<dyn Read> = if trimmed.starts_with(['[', '{']) {
        Box::new(trimmed.as_bytes())
    } else if trimmed == "-" {
        Box::new(std::io::stdin())
    } else {
        let path = trimmed.strip_prefix('@').unwrap_or(trimmed);
        Box::new(File::open(path).map_err(unreadable)?)
    };
    let text = std::io::read_to_string(reader.take(MAX_JSON_BYTES + 1)).map_err(unreadable)?;
    if text.len() as u64 > MAX_JSON_BYTES {
        return Err(Error::usage("the JSON is larger than 4 MiB"));
    }
    serde_json::from_str(text.trim_start_matches(BYTE_ORDER_MARK))
        .map_err(|cause| Error::usage(format!("the JSON is malformed: {cause}")))
}

/// Reads a yes or no as people write it, in quotes or not.
pub(crate) fn parse_bool(value: &Value) -> Option<bool> {
    let text = match value {
        Value::String(text) => text.to_lowercase(),
        other => other.to_string(),
    };
    match text.trim() {
        "true" | "on" | "yes" | "1" => Some(true),
        "false" | "off" | "no" | "0" => Some(false),
        _ => None,
    }
}

/// Reads the arguments that name tables. Each is a name, or an array of names: `["A", "B"]` as in
/// JSON, or `['A', 'B']` as in Snowflake's SQL.
pub fn parse_table_list(arguments: &[String]) -> Result<Vec<String>> {
    let mut tables = Vec::new();
    for argument in arguments {
        let after_bracket = argument.trim_start().strip_prefix('[').map(str::trim_start);
        let names = match after_bracket.and_then(|rest| rest.chars().next()) {
            Some('"') => serde_json::from_str(argument).ok(),
            Some('\'') => parse_sql_array(argument),
            // No list at all stands for every table, which an empty one must not.
            Some(']') => return Err(Error::usage("the array of tables is empty")),
            _ => Some(vec![argument.clone()]),
        };
        let malformed =
            || Error::usage(format!(r#"{argument} is no array of names, as ["A", "B"]"#));
        tables.extend(names.ok_or_else(malformed)?);
    }
    Ok(tables)
}

/// Reads an array of SQL's string literals, in which a quote is doubled.
fn parse_sql_array(text: &str) -> Option<Vec<String>> {
    let mut rest = text.trim().strip_prefix('[')?.strip_suffix(']')?;
    let mut items = Vec::new();
    loop {
        rest = rest.trim_start().strip_prefix('\'')?;
        let mut item = String::new();
        loop {
            let (part, after_quote) = rest.split_once('\'')?;
            item.push_str(part);
            rest = after_quote;
            let Some(after_second_quote) = rest.strip_prefix('\'') else { break };
            item.push('\'');
            rest = after_second_quote;
        }
        items.push(item);
        if rest.trim().is_empty() {
            return Some(items);
        }
        rest = rest.trim_start().strip_prefix(',')?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(arguments: &[&str]) -> Result<Vec<String>> {
        parse_table_list(&arguments.iter().map(|&word| word.to_owned()).collect::<Vec<_>>())
    }

    #[test]
    fn names_and_arrays_of_both_kinds_can_be_mixed() {
        let tables = parse(&["a", r#" ["b", "\"c\""]"#, "[ 'd,e' , 'it''s' ]", "[f]"]).unwrap();
        assert_eq!(tables, ["a", "b", r#""c""#, "d,e", "it's", "[f]"]);
    }

    #[test]
    fn an_empty_or_broken_array_is_refused() {
        for array in ["[]", "[ ]", r#"["a""#, r#"["a", 1]"#, "['a' 'b']", "['a',]", "['a]"] {
            assert!(parse(&[array]).is_err(), "{array}");
        }
    }
}

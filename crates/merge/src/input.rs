//! Reads the JSON that users give to commands.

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

//! Reads and writes settings as a TOML file, which people may also edit.

use std::fs;
use std::path::Path;

use piste_machine::RealMachine;
use piste_model::{Error, Result};
use toml::Value;

use crate::catalog::Catalog;
use crate::files::{FILE_VERSION, check_version, if_present, replace};
use crate::parameter::Multiplicity;
use crate::settings::Settings;
use crate::settings_edit::edited;
use crate::synonyms::standard_name;

/// Far above any real configuration; a larger file is some other file.
const MAX_BYTES: u64 = 4 << 20;

/// Fills the empty `settings` from a file, with the checks that a command line gets.
pub(crate) fn read_settings(path: &Path, mut settings: Settings) -> Result<Settings> {
    let unreadable = |cause| Error::file("read", path, &cause);
    let invalid = |cause: Error| Error::config(format!("{}: {cause}", path.display()));
    if path.metadata().map_err(unreadable)?.len() > MAX_BYTES {
        return Err(invalid(Error::config("a configuration file holds at most 4 MiB")));
    }
    let text = fs::read_to_string(path).map_err(unreadable)?;
    let mut pairs = Vec::new();
    for (name, value) in parse_toml(&text).map_err(invalid)? {
        if name.eq_ignore_ascii_case("version") {
            check_version(path, parse_version(&name, value).map_err(invalid)?)?;
            continue;
        }
        for text in values_as_text(&settings.catalog, &name, value).map_err(invalid)? {
            pairs.push((name.clone(), text));
        }
    }
    let folder = path.parent().unwrap_or(Path::new("/"));
    settings.update(&pairs, folder).map_err(invalid)?;
    Ok(settings)
}

/// Writes the file. One that exists keeps its comments and its order.
pub(crate) fn write_settings(path: &Path, settings: &Settings) -> Result<()> {
    let text = match if_present("read", path, fs::read_to_string(path))? {
        Some(old_text) => {
            let empty = Settings::new(settings.catalog.subject, settings.catalog.database_types);
            edited(&old_text, &read_settings(path, empty)?, settings)?
        }
        None => format!("version = {FILE_VERSION}\n{}", settings.stored()),
    };
    replace(&RealMachine, path, text.as_bytes())
}

pub(crate) fn parse_toml(text: &str) -> Result<toml::Table> {
    // The parser's own rendering quotes the line, which may hold a password.
    text.parse().map_err(|cause: toml::de::Error| {
        let before = cause.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        Error::config(format!("line {line}: {}", cause.message()))
    })
}

pub(crate) fn parse_version(name: &str, value: Value) -> Result<i64> {
    let text = scalar_as_text(name, value)?;
    text.trim().parse().map_err(|_| Error::config("version must be a whole number"))
}

/// A TOML value as a command line would give it. Only a repeated parameter gives several texts.
fn values_as_text(catalog: &Catalog, name: &str, value: Value) -> Result<Vec<String>> {
    let lower_name = standard_name(name);
    let multiplicity = match catalog.all_parameters().find(|known| known.name == lower_name) {
        Some(parameter) => parameter.multiplicity,
        // An unknown name is refused later, with a better message than one about its value.
        None => Multiplicity::List,
    };
    match (multiplicity, value) {
        (Multiplicity::Repeated, Value::Array(items)) => {
            items.into_iter().map(|item| scalar_as_text(name, item)).collect()
        }
        (Multiplicity::List, value) => Ok(vec![list_as_text(name, value)?]),
        (_, value) => Ok(vec![scalar_as_text(name, value)?]),
    }
}

fn list_as_text(name: &str, value: Value) -> Result<String> {
    let Value::Array(items) = value else { return scalar_as_text(name, value) };
    let texts = items.into_iter().map(|item| list_as_text(name, item));
    Ok(texts.collect::<Result<Vec<_>>>()?.join(","))
}

fn scalar_as_text(name: &str, value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Boolean(on) => Ok(u8::from(on).to_string()),
        Value::Integer(_) | Value::Float(_) => Ok(value.to_string()),
        other => Err(Error::config(format!("{name} cannot be a TOML {}", other.type_str()))),
    }
}

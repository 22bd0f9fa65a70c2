//! The declaration of one parameter, and the check of a value against it.

use std::path::Path;
use std::str::FromStr;

use piste_model::Position;
use piste_rules::{
    ApplyIds, Filter, LoadMasks, Masks, MetaColumns, MetaNames, NumberType, OptionMasks, RowSubset,
    Rule, WriteModes, table_names,
};

use crate::host_list::{parse_host_list, split_instance};
use crate::secret::{Secret, stored_path, stored_variable, variable_in};
use crate::store_settings::normalise_store_url;

const MAX_NAME_BYTES: usize = 64;
const MAX_SECONDS: f64 = 7.0 * 86_400.0;
const MAX_WHOLE_SECONDS: f64 = 86_400.0;

/// A name that can be set, what its value may be, and its default.
#[derive(Debug, PartialEq, Eq)]
pub struct Parameter {
    pub name: &'static str,
    pub(crate) value_type: ValueType,
    pub default: Option<&'static str>,
    pub(crate) multiplicity: Multiplicity,
    /// Its value may be `env:NAME`.
    pub(crate) takes_variable: bool,
}

/// How many values a parameter has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Multiplicity {
    One,
    /// Items with commas between them. A configuration file may have them as an array.
    List,
    /// It is given once for each of its values, which start with an id: `map=1,... map=2,...`.
    Repeated,
}

/// What the value of a parameter may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    Text,
    /// A name that is safe in a file name and in any database's identifiers.
    Name,
    /// The name of a type of database. Which ones are allowed depends on what is being set up.
    DatabaseType,
    /// A host name or address, a list of them, or the folder of a Unix socket.
    Host,
    /// A value that is never shown, or `env:NAME`, `file:PATH` or `cmd:COMMAND`.
    Secret,
    Path,
    /// The URL of an object store's folder.
    StoreUrl,
    /// A whole number from the first to the second.
    Integer(i64, i64),
    /// A number of seconds, or a time with units such as `5m`.
    Seconds,
    /// The same, from one second to one day, and without a fraction.
    WholeSeconds,
    Choice(&'static [&'static str]),
    /// Masks of table names.
    Masks,
    /// Masks, each with an optional load option.
    LoadMasks,
    /// Masks, each with one of these options.
    OptionMasks(&'static [&'static str]),
    TableNames,
    /// Ids of applies, `all` or `none`.
    ApplyIds,
    /// Whole numbers with commas between them.
    Ids,
    /// A source position, or `now`.
    StartPosition,
    MappingRule,
    Filter,
    Subset,
    /// One write mode, or masks that each end in one.
    WriteModes,
    MetaColumns,
    MetaNames,
    /// A decimal or floating-point type.
    NumberType,
}

impl ValueType {
    /// 0 or 1.
    pub const SWITCH: Self = Self::Integer(0, 1);
}

impl Parameter {
    /// A parameter with one value and no default.
    pub const fn new(name: &'static str, value_type: ValueType) -> Self {
        Self {
            name,
            value_type,
            default: None,
            multiplicity: Multiplicity::One,
            takes_variable: false,
        }
    }

    pub const fn default(self, value: &'static str) -> Self {
        Self { default: Some(value), ..self }
    }

    /// Declares that the value is a list, which a configuration file may have as an array.
    pub const fn list(self) -> Self {
        Self { multiplicity: Multiplicity::List, ..self }
    }

    /// Declares that the value may be `env:NAME`.
    pub const fn or_variable(self) -> Self {
        Self { takes_variable: true, ..self }
    }

    pub(crate) const fn repeated(self) -> Self {
        Self { multiplicity: Multiplicity::Repeated, ..self }
    }

    /// Checks a value, and returns it as it is stored. A relative path is taken from `base`.
    ///
    /// The error says what is wrong, in words that follow the parameter's name.
    pub(crate) fn normalise(&self, typed: &str, base: &Path) -> Result<String, String> {
        let value = typed.trim();
        if let Some(variable) = variable_in(value).filter(|_| self.takes_variable) {
            return stored_variable(variable);
        }
        match self.value_type {
            ValueType::Secret => return Secret::parse(self.name, typed).stored(base),
            ValueType::Path => return stored_path(Path::new(value), base),
            ValueType::StoreUrl => return normalise_store_url(value),
            ValueType::DatabaseType => return Ok(value.to_ascii_lowercase()),
            ValueType::Integer(min, max) => return normalise_integer(value, min, max),
            ValueType::Seconds => return normalise_seconds(value),
            ValueType::WholeSeconds => return normalise_whole_seconds(value),
            ValueType::Choice(choices) => return normalise_choice(value, choices),
            ValueType::StartPosition if value.eq_ignore_ascii_case("now") => {
                return Ok("now".to_owned());
            }
            // The others are stored as they were typed.
            ValueType::Text => {}
            ValueType::Name => check_name(value)?,
            ValueType::Host => check_host(value)?,
            ValueType::Ids => check_ids(value)?,
            ValueType::Masks => check_syntax::<Masks>(value)?,
            ValueType::LoadMasks => check_syntax::<LoadMasks>(value)?,
            ValueType::ApplyIds => check_syntax::<ApplyIds>(value)?,
            ValueType::StartPosition => check_syntax::<Position>(value)?,
            ValueType::WriteModes => check_syntax::<WriteModes>(value)?,
            ValueType::MetaColumns => check_syntax::<MetaColumns>(value)?,
            ValueType::MetaNames => check_syntax::<MetaNames>(value)?,
            ValueType::NumberType => check_syntax::<NumberType>(value)?,
            ValueType::MappingRule => check_rule::<Rule>(value)?,
            ValueType::Filter => check_rule::<Filter>(value)?,
            ValueType::Subset => check_rule::<RowSubset>(value)?,
            ValueType::OptionMasks(options) => {
                OptionMasks::parse(value, options).map_err(malformed)?;
            }
            ValueType::TableNames => {
                table_names(value).map_err(malformed)?;
            }
        }
        Ok(value.to_owned())
    }
}

fn must_be(expected: &str, value: &str) -> String {
    format!("must be {expected}, not '{value}'")
}

fn malformed(cause: impl ToString) -> String {
    format!("is malformed: {}", cause.to_string())
}

fn normalise_integer(value: &str, min: i64, max: i64) -> Result<String, String> {
    let digits = match value.to_lowercase().as_str() {
        "true" | "yes" | "on" if (min, max) == (0, 1) => "1",
        "false" | "no" | "off" if (min, max) == (0, 1) => "0",
        _ => value,
    };
    match digits.parse::<i64>() {
        Ok(number) if (min..=max).contains(&number) => Ok(number.to_string()),
        _ => Err(must_be(&format!("a whole number from {min} to {max}"), value)),
    }
}

/// Parses seconds, or a time with units such as `5m`.
pub fn parse_seconds(text: &str) -> Option<f64> {
    // To humantime, a capital M is a month.
    let with_units = || humantime::parse_duration(&text.to_lowercase()).ok();
    text.parse().ok().or_else(|| Some(with_units()?.as_secs_f64()))
}

fn normalise_seconds(value: &str) -> Result<String, String> {
    match parse_seconds(value) {
        // `abs` turns -0 into 0.
        Some(seconds) if (0.0..=MAX_SECONDS).contains(&seconds) => Ok(seconds.abs().to_string()),
        _ => Err(must_be(
            &format!("a number of seconds from 0 to {MAX_SECONDS}, or a time such as 5m"),
            value,
        )),
    }
}

fn normalise_whole_seconds(value: &str) -> Result<String, String> {
    match parse_seconds(value) {
        Some(seconds) if (1.0..=MAX_WHOLE_SECONDS).contains(&seconds) && seconds.fract() == 0.0 => {
            Ok(seconds.to_string())
        }
        _ => Err(must_be(
            &format!("a whole number from 1 to {MAX_WHOLE_SECONDS}, or a time such as 5m"),
            value,
        )),
    }
}

fn normalise_choice(value: &str, choices: &[&str]) -> Result<String, String> {
    match choices.iter().find(|choice| choice.eq_ignore_ascii_case(value)) {
        Some(&choice) => Ok(choice.to_owned()),
        None => Err(must_be(&choices.join(" or "), value)),
    }
}

fn check_name(value: &str) -> Result<(), String> {
    let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
    if !is_plain || value.len() > MAX_NAME_BYTES {
        return Err(must_be(&format!("up to {MAX_NAME_BYTES} letters, digits, _ and -"), value));
    }
    Ok(())
}

fn check_host(value: &str) -> Result<(), String> {
    if value.starts_with('/') {
        return Ok(());
    }
    if value.contains('@') {
        return Err(
            "must be a host alone, or a URL such as postgres://USER@HOST/DATABASE".to_owned()
        );
    }
    // An IPv6 address has more than one colon.
    let (host, _instance) = split_instance(value);
    let has_port = host.matches(':').count() == 1;
    let is_host_alone = !has_port && !host.contains([',', '\\', '/', ' ']);
    if !is_host_alone && parse_host_list(value).is_none() {
        return Err(must_be("a host name or address alone, with the port in port=", value));
    }
    Ok(())
}

fn check_ids(value: &str) -> Result<(), String> {
    match parse_ids(value) {
        Some(_) => Ok(()),
        None => Err(must_be("whole numbers with commas between them", value)),
    }
}

fn check_syntax<T: FromStr<Err: ToString>>(value: &str) -> Result<(), String> {
    value.parse::<T>().map(drop).map_err(malformed)
}

/// Checks one value of a repeated parameter. The error quotes it, since there may be many.
fn check_rule<T: FromStr<Err: ToString>>(value: &str) -> Result<(), String> {
    check_syntax::<T>(value).map_err(|problem| format!("'{value}' {problem}"))
}

/// Parses whole numbers with commas between them.
pub(crate) fn parse_ids(list: &str) -> Option<Vec<u32>> {
    list.split(',').map(str::trim).filter(|id| !id.is_empty()).map(|id| id.parse().ok()).collect()
}

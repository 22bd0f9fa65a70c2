//! The parameters of a process, database or channel, and the ways to read them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use piste_model::{Error, Result};

use crate::catalog::{Catalog, Subject};
use crate::database_type::{DatabaseType, DatabaseTypes, NO_DEFAULT, SourceTraits};
use crate::parameter::{Parameter, ValueType, parse_ids};
use crate::secret::{Secret, variable_in};
use crate::settings_copy::CopiedConnection;

/// The values that were given for one subject, as text.
///
/// Each is valid. Whether enough are given shows only when they are put to use.
#[derive(Clone, PartialEq, Eq)]
pub struct Settings {
    pub(crate) catalog: Catalog,
    pub(crate) values: BTreeMap<&'static str, String>,
    /// The values of repeated parameters, by name and id.
    pub(crate) repeated: BTreeMap<(&'static str, u32), String>,
    /// Present if they are a copy of another host's.
    pub(crate) copied_connection: Option<CopiedConnection>,
}

impl Settings {
    /// Settings in which nothing is given yet.
    pub fn new(subject: Subject, database_types: DatabaseTypes) -> Self {
        let catalog = Catalog::new(subject, database_types);
        Self {
            catalog,
            values: BTreeMap::new(),
            repeated: BTreeMap::new(),
            copied_connection: None,
        }
    }

    pub(crate) fn dbtype(&self) -> Option<&str> {
        self.values.get("dbtype").map(String::as_str)
    }

    /// The declaration of the type that `dbtype` names. Fails if that is not set.
    pub fn database_type(&self) -> Result<&'static DatabaseType> {
        let dbtype = self.dbtype().ok_or_else(|| self.missing("dbtype"))?;
        let declared = self.catalog.possible_types(Some(dbtype)).next();
        declared.ok_or_else(|| Error::internal(format!("dbtype={dbtype} was accepted undeclared")))
    }

    /// What the type of database declares as a source, for the settings of a capture.
    pub fn source_traits(&self) -> Result<&'static SourceTraits> {
        let traits = self.database_type()?.source.as_ref();
        traits.ok_or_else(|| Error::internal("a capture has a dbtype that cannot be a source"))
    }

    /// The value that was given, or else the default.
    pub fn get(&self, name: &str) -> Option<&str> {
        if let Some(given) = self.values.get(name) {
            return Some(given);
        }
        let parameter = self.catalog.find(name, self.dbtype())?;
        match self.default_of_database_type(name) {
            Some(NO_DEFAULT) => None,
            own_default => own_default.or(parameter.default),
        }
    }

    fn default_of_database_type(&self, name: &str) -> Option<&'static str> {
        let database_type = self.catalog.possible_types(Some(self.dbtype()?)).next()?;
        let (_, value) = database_type.defaults.iter().find(|(other, _)| *other == name)?;
        Some(value)
    }

    /// Whether the parameter has a value other than by default.
    pub fn is_given(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    /// Whether the subject takes a parameter of this name, with its type of database.
    pub fn takes(&self, name: &str) -> bool {
        self.catalog.find(name, self.dbtype()).is_some()
    }

    /// The names of the parameters that it [takes](Self::takes).
    pub fn parameter_names(&self) -> impl Iterator<Item = &'static str> {
        self.catalog.parameters(self.dbtype()).map(|parameter| parameter.name)
    }

    /// The names of the parameters that are given here, and have another value in `other`.
    pub fn differences_from(&self, other: &Self) -> Vec<&'static str> {
        let single = self.values.iter().filter(|(name, value)| other.get(name) != Some(value));
        let repeated =
            self.repeated.iter().filter(|(key, value)| other.repeated.get(key) != Some(value));
        let mut names: Vec<_> =
            single.map(|(name, _)| *name).chain(repeated.map(|((name, _), _)| *name)).collect();
        names.dedup();
        names
    }

    /// Whether a parameter that is 0 or 1 is 1.
    pub fn is_on(&self, name: &str) -> bool {
        self.get(name) == Some("1")
    }

    /// The values of a repeated parameter, by rising id.
    pub fn all(&self, name: &str) -> Vec<String> {
        let of_name = self.repeated.iter().filter(|((other, _), _)| *other == name);
        of_name.map(|(_, value)| value.clone()).collect()
    }

    /// As [`Self::get`], with the value of a variable that it names.
    pub fn resolved(&self, name: &str) -> Result<Option<String>> {
        self.optional(name)
    }

    pub fn number(&self, name: &str) -> Result<u32> {
        self.required(name)
    }

    pub fn seconds(&self, name: &str) -> Result<Duration> {
        self.required(name).map(Duration::from_secs_f64)
    }

    /// A capture's own name, or the name of the capture that an apply reads.
    pub fn capture_name(&self) -> Option<&str> {
        self.get("name").or(self.get("capturename"))
    }

    /// The host or account of the database.
    pub fn server_name(&self) -> Option<&str> {
        let mut types = self.catalog.possible_types(self.dbtype());
        types.find_map(|database| self.get(database.connection.server_parameter()))
    }

    /// The ids of the channels that get a process's alerts.
    pub fn channels(&self) -> Vec<u32> {
        self.get("notification").and_then(parse_ids).unwrap_or_default()
    }

    /// Parses a parameter that need not have a value. One that names a variable has that one's.
    pub(crate) fn optional<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let declared = self.catalog.find(name, self.dbtype());
        match (declared.filter(|parameter| parameter.takes_variable), variable_in(value)) {
            (Some(parameter), Some(variable)) => parse(name, &value_from(variable, parameter)?),
            _ => parse(name, value),
        }
        .map(Some)
    }

    /// Parses a parameter that must be given or have a default.
    pub(crate) fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| self.missing(name))
    }

    /// Parses each value of a repeated parameter.
    pub(crate) fn parse_all<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Vec<T>> {
        self.all(name).iter().map(|value| parse(name, value)).collect()
    }

    pub(crate) fn required_secret(&self, name: &'static str) -> Result<Secret> {
        Ok(Secret::parse(name, &self.required::<String>(name)?))
    }

    /// The error for a parameter that is needed. A process may be stored without it, while for
    /// other subjects it is missing from the command line.
    pub(crate) fn missing(&self, name: &str) -> Error {
        match self.catalog.subject {
            Subject::Process(_) => Error::config(format!("{name} is not set")),
            Subject::Source | Subject::Target | Subject::Channel => {
                Error::usage(format!("{name} is missing"))
            }
        }
    }

    /// What was given, as it is stored.
    pub(crate) fn stored(&self) -> toml::Table {
        let mut table = toml::Table::new();
        for parameter in self.catalog.parameters(self.dbtype()) {
            if let Some(value) = self.values.get(parameter.name) {
                table.insert(parameter.name.to_owned(), to_toml(parameter, value));
            }
        }
        self.add_repeated(&mut table);
        table
    }

    /// What is in effect, defaults included, with secrets hidden.
    pub fn shown(&self) -> toml::Table {
        let mut table = toml::Table::new();
        for parameter in self.catalog.parameters(self.dbtype()) {
            let Some(value) = self.get(parameter.name) else { continue };
            let shown = match parameter.value_type {
                ValueType::Secret => Secret::parse(parameter.name, value).to_string().into(),
                _ => to_toml(parameter, value),
            };
            table.insert(parameter.name.to_owned(), shown);
        }
        self.add_repeated(&mut table);
        table
    }

    /// Adds the values of each repeated parameter, as an array.
    fn add_repeated(&self, table: &mut toml::Table) {
        for parameter in self.catalog.parameters(self.dbtype()) {
            let values = self.all(parameter.name);
            if !values.is_empty() {
                table.insert(parameter.name.to_owned(), values.into());
            }
        }
    }
}

/// Reads and checks the variable that a parameter names. An error does not show its value.
fn value_from(variable: &str, parameter: &Parameter) -> Result<String> {
    let name = parameter.name;
    let problem =
        |what| Error::config(format!("{name}: the environment variable {variable} {what}"));
    let value = std::env::var(variable).ok().filter(|value| !value.trim().is_empty());
    let value = value.ok_or_else(|| problem("is not set"))?;
    parameter.normalise(&value, Path::new("/")).map_err(|_| problem("has no value that suits it"))
}

fn parse<T: FromStr<Err: Display>>(name: &str, value: &str) -> Result<T> {
    value.parse().map_err(|cause| Error::config(format!("{name}: {cause}")))
}

/// The value as a TOML number if the parameter is numeric, and otherwise as a string.
fn to_toml(parameter: &Parameter, value: &str) -> toml::Value {
    if matches!(
        parameter.value_type,
        ValueType::Integer(..) | ValueType::Seconds | ValueType::WholeSeconds
    ) {
        if let Ok(integer) = value.parse() {
            return toml::Value::Integer(integer);
        }
        if let Ok(float) = value.parse() {
            return toml::Value::Float(float);
        }
    }
    value.into()
}

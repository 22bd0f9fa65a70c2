use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use piste_model::{Error, Result};

use crate::connection::host_list;
use crate::parameters::{Kind, OWN_DEFAULTS, PARAMETERS, Parameter, UNSUPPORTED};
use crate::{POSTGRES, Secret, Subject, unknown_parameter};

const NOT_IN_STAGING: &[&str] =
    &["filter", "mergetables", "oninsertconflict", "onupdatemissing", "ondeletemissing"];

/// Parameters that are each valid. Whether enough are given shows when they are put to use.
#[derive(Clone, PartialEq, Eq)]
pub struct Settings {
    subject: Subject,
    values: BTreeMap<&'static str, String>,
    /// The values of repeated parameters, by name and id.
    rules: BTreeMap<(&'static str, u32), String>,
}

impl Settings {
    pub fn new(subject: Subject) -> Self {
        Self { subject, values: BTreeMap::new(), rules: BTreeMap::new() }
    }

    fn parameters(&self) -> impl Iterator<Item = &'static Parameter> {
        let dbtype = self.values.get("dbtype").map(String::as_str);
        PARAMETERS.iter().filter(move |parameter| parameter.applies(self.subject, dbtype))
    }

    /// Sets each parameter, or unsets it if its value is empty. Paths are taken from `base`.
    pub fn update(&mut self, pairs: &[(String, String)], base: &Path) -> Result<()> {
        // The type of database decides what the other names mean, so its error comes first.
        let is_dbtype = |pair: &&(String, String)| pair.0.trim().eq_ignore_ascii_case("dbtype");
        if let Some((_, dbtype)) = pairs.iter().find(is_dbtype) {
            self.check_dbtype(dbtype.trim())?;
        }
        let mut seen = Vec::new();
        for (name, value) in pairs {
            let parameter = self.find(name)?;
            let name = parameter.name;
            let id = value
                .split(',')
                .next()
                .and_then(|id| id.trim().parse::<u32>().ok())
                .filter(|_| parameter.is_repeated());
            if seen.contains(&(name, id)) {
                return Err(Error::usage(format!(
                    "{name}{} is given twice",
                    id.map(|id| format!("={id}")).unwrap_or_default()
                )));
            }
            seen.push((name, id));
            let normalised = || {
                parameter.normalise(value, base).map_err(|e| Error::usage(format!("{name} {e}")))
            };
            match id {
                None if value.trim().is_empty() => {
                    self.values.remove(name);
                    self.rules.retain(|(other, _), _| *other != name);
                }
                None => _ = self.values.insert(name, normalised()?),
                Some(id) if value.contains(',') => _ = self.rules.insert((name, id), normalised()?),
                // An id alone takes its rule away.
                Some(id) => {
                    _ = self.rules.remove(&(name, id)).ok_or_else(|| {
                        Error::usage(format!(
                            "{name}={id} has no rule, and there is none to remove"
                        ))
                    })?
                }
            }
        }
        self.check_together()
    }

    fn check_dbtype(&self, dbtype: &str) -> Result<()> {
        let allowed = self.subject.dbtypes();
        if dbtype.is_empty() || allowed.iter().any(|name| name.eq_ignore_ascii_case(dbtype)) {
            return Ok(());
        }
        Err(Error::usage(format!("dbtype must be {} here, not '{dbtype}'", allowed.join(" or "))))
    }

    fn find(&self, typed: &str) -> Result<&'static Parameter> {
        let name = typed.trim().to_lowercase();
        if let Some(parameter) =
            PARAMETERS.iter().find(|p| p.name == name && p.applies(self.subject, None))
        {
            return Ok(parameter);
        }
        let elsewhere = PARAMETERS.iter().find(|parameter| parameter.name == name);
        Err(Error::usage(match elsewhere {
            Some(parameter) => format!("{name} is a parameter of {} only", parameter.audience()),
            _ if UNSUPPORTED.contains(&name.as_str()) => {
                format!("{name} is not supported by this release")
            }
            _ => {
                return Err(unknown_parameter(
                    typed,
                    self.parameters().map(|parameter| parameter.name),
                ));
            }
        }))
    }

    /// Refuses a parameter that another would leave without effect.
    fn check_together(&self) -> Result<()> {
        let given = |name| self.values.contains_key(name);
        let applies = |name| self.parameters().any(|parameter| parameter.name == name);
        if let Some(stray) = PARAMETERS.iter().find(|p| given(p.name) && !applies(p.name)) {
            return Err(Error::usage(format!(
                "{} is a parameter of {} only",
                stray.name,
                stray.audience()
            )));
        }
        let (unused, mode): (&[&str], _) = match (self.get("applymode"), self.get("type")) {
            (Some("staging"), _) => {
                (NOT_IN_STAGING, "applymode=staging, which appends every change")
            }
            (_, Some("webhook")) => {
                (&["server", "port", "starttls", "user", "password", "from", "to"], "type=webhook")
            }
            (_, Some("email")) => (&["url"], "type=email"),
            _ => (&[], ""),
        };
        if let Some(name) = unused.iter().find(|&&name| given(name) || !self.all(name).is_empty()) {
            return Err(Error::usage(format!("{name} has no effect with {mode}")));
        }
        let problem = if given("startlsn") && given("loadinclude") {
            "startlsn starts over the target's rows with no load, so leave out loadinclude"
        } else if self.get("server").and_then(host_list).is_some()
            && self.get("dbtype") != Some(POSTGRES)
        {
            "server takes several hosts only with dbtype=postgres"
        } else if given("tlsca") && self.get("tls") != Some("verify") {
            "tlsca has an effect only with tls=verify"
        } else if given("privatekey") && given("privatekeyfile") {
            "give privatekey or privatekeyfile, not both"
        } else if (given("privatekey") || given("privatekeyfile"))
            && self.get("authtype") != Some("1")
        {
            "a private key has an effect only with authtype=1"
        } else {
            return Ok(());
        };
        Err(Error::usage(problem))
    }

    /// The value that was given, or else the default.
    pub fn get(&self, name: &str) -> Option<&str> {
        let dbtype = self.values.get("dbtype").map(String::as_str);
        let own = || {
            OWN_DEFAULTS.iter().find(|own| (Some(own.0), own.1) == (dbtype, name)).map(|own| own.2)
        };
        let default = || {
            self.parameters()
                .find(|parameter| parameter.name == name)
                .and_then(|p| own().or(p.default))
        };
        self.values.get(name).map(String::as_str).or_else(default)
    }

    pub fn is_given(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    /// The values of a repeated parameter, by rising id.
    pub fn all(&self, name: &str) -> Vec<String> {
        self.rules
            .iter()
            .filter(|((other, _), _)| *other == name)
            .map(|(_, rule)| rule.clone())
            .collect()
    }

    pub(crate) fn parsed<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Vec<T>> {
        self.all(name)
            .iter()
            .map(|rule| rule.parse().map_err(|cause| Error::config(format!("{name}: {cause}"))))
            .collect()
    }

    fn lists(&self) -> impl Iterator<Item = (String, toml::Value)> {
        let lists = self
            .parameters()
            .map(|parameter| (parameter.name.to_owned(), self.all(parameter.name)));
        lists.filter(|(_, rules)| !rules.is_empty()).map(|(name, rules)| (name, rules.into()))
    }

    pub(crate) fn optional<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let parsed = self.get(name).map(str::parse).transpose();
        parsed.map_err(|cause| Error::config(format!("{name}: {cause}")))
    }

    pub(crate) fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| self.missing(name))
    }

    pub(crate) fn secret(&self, name: &'static str) -> Result<Secret> {
        Ok(Secret::parse(name, &self.required::<String>(name)?))
    }

    pub(crate) fn missing(&self, name: &str) -> Error {
        match self.subject {
            Subject::Process(_) => Error::config(format!("{name} is not set")),
            Subject::Source | Subject::Target | Subject::Channel => {
                Error::usage(format!("{name} is missing"))
            }
        }
    }

    /// What was given, as it is stored.
    pub(crate) fn stored(&self) -> toml::Table {
        let given = self.parameters().filter_map(|p| Some((p, self.values.get(p.name)?)));
        given
            .map(|(parameter, value)| (parameter.name.to_owned(), typed(parameter, value)))
            .chain(self.lists())
            .collect()
    }

    /// What is in effect, defaults included, with secrets hidden.
    pub fn shown(&self) -> toml::Table {
        let show = |parameter: &Parameter| {
            let value = self.get(parameter.name)?;
            let shown = match parameter.kind {
                Kind::Secret => Secret::parse(parameter.name, value).to_string().into(),
                _ => typed(parameter, value),
            };
            Some((parameter.name.to_owned(), shown))
        };
        self.parameters().filter_map(show).chain(self.lists()).collect()
    }
}

fn typed(parameter: &Parameter, value: &str) -> toml::Value {
    let number =
        || value.parse().map(toml::Value::Integer).or(value.parse().map(toml::Value::Float));
    match parameter.kind {
        Kind::Integer(..) | Kind::Seconds | Kind::Choice(_) => number().unwrap_or(value.into()),
        _ => value.into(),
    }
}

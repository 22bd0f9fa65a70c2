//! Changes settings, and refuses values that are wrong alone or together.

use std::path::Path;

use piste_model::{Error, Result};

use crate::database_type::Constraint;
use crate::host_list::{parse_host_list, split_instance};
use crate::parameter::{Multiplicity, Parameter};
use crate::parameters::UNSUPPORTED;
use crate::settings::Settings;
use crate::spelling::unknown_parameter;

/// A value of one parameter that leaves others without effect.
struct Mode {
    parameter: &'static str,
    value: &'static str,
    /// What the error adds to `parameter=value`.
    explanation: &'static str,
    unused: &'static [&'static str],
}

const MODES: &[Mode] = &[
    Mode {
        parameter: "applymode",
        value: "staging",
        explanation: ", which appends every change",
        unused: &[
            "filter",
            "subset",
            "mergetables",
            "oninsertconflict",
            "onupdatemissing",
            "ondeletemissing",
        ],
    },
    Mode {
        parameter: "type",
        value: "webhook",
        explanation: "",
        unused: &["server", "port", "starttls", "user", "password", "from", "to"],
    },
    Mode { parameter: "type", value: "email", explanation: "", unused: &["url"] },
];

impl Settings {
    /// Sets each parameter, or unsets it if its value is empty. Paths are taken from `base`.
    pub fn update(&mut self, pairs: &[(String, String)], base: &Path) -> Result<()> {
        // The type of database decides what the other names mean, so its error comes first.
        let dbtype = pairs.iter().find(|(name, _)| name.trim().eq_ignore_ascii_case("dbtype"));
        if let Some((_, dbtype)) = dbtype {
            self.check_dbtype(dbtype.trim())?;
        }
        let mut seen = Vec::new();
        for (typed_name, value) in pairs {
            let parameter = self.find_parameter(typed_name)?;
            let name = parameter.name;
            let id = id_of_repeated(parameter, value);
            if seen.contains(&(name, id)) {
                return Err(Error::usage(match id {
                    Some(id) => format!("{name}={id} is given twice"),
                    None => format!("{name} is given twice"),
                }));
            }
            seen.push((name, id));
            match id {
                Some(id) => self.set_repeated(parameter, id, value, base)?,
                None => self.set(parameter, value, base)?,
            }
        }
        self.check_combination()
    }

    fn set(&mut self, parameter: &Parameter, value: &str, base: &Path) -> Result<()> {
        if value.trim().is_empty() {
            self.values.remove(parameter.name);
            self.repeated.retain(|(name, _), _| *name != parameter.name);
        } else {
            self.values.insert(parameter.name, normalise(parameter, value, base)?);
        }
        Ok(())
    }

    /// Sets the rule of this id. A value that is the id alone removes the rule.
    fn set_repeated(
        &mut self,
        parameter: &Parameter,
        id: u32,
        value: &str,
        base: &Path,
    ) -> Result<()> {
        let name = parameter.name;
        if value.contains(',') {
            self.repeated.insert((name, id), normalise(parameter, value, base)?);
        } else if self.repeated.remove(&(name, id)).is_none() {
            let problem = format!("{name}={id} has no rule, and there is none to remove");
            return Err(Error::usage(problem));
        }
        Ok(())
    }

    fn check_dbtype(&self, dbtype: &str) -> Result<()> {
        let allowed: Vec<_> =
            self.catalog.possible_types(None).map(|database| database.name).collect();
        if dbtype.is_empty() || allowed.iter().any(|name| name.eq_ignore_ascii_case(dbtype)) {
            return Ok(());
        }
        Err(Error::usage(format!("dbtype must be {} here, not '{dbtype}'", allowed.join(" or "))))
    }

    /// Finds a parameter that the subject takes with some type of database.
    fn find_parameter(&self, typed_name: &str) -> Result<&'static Parameter> {
        let name = typed_name.trim().to_lowercase();
        if let Some(parameter) = self.catalog.find(&name, None) {
            return Ok(parameter);
        }
        self.refuse_if_declared(&name)?;
        if UNSUPPORTED.contains(&name.as_str()) {
            return Err(Error::usage(format!("{name} is not supported by this release")));
        }
        let known = self.catalog.parameters(self.dbtype()).map(|parameter| parameter.name);
        Err(unknown_parameter(typed_name, known))
    }

    /// Refuses a name that the subject does not take, if it is someone else's parameter.
    fn refuse_if_declared(&self, name: &str) -> Result<()> {
        match self.catalog.describe_audience(name) {
            Some(who) => Err(Error::usage(format!("{name} is a parameter of {who} only"))),
            None => Ok(()),
        }
    }

    /// Refuses a parameter that another would leave without effect.
    fn check_combination(&self) -> Result<()> {
        for Parameter { name, .. } in self.catalog.all_parameters() {
            if self.is_given(name) && self.catalog.find(name, self.dbtype()).is_none() {
                self.refuse_if_declared(name)?;
            }
        }
        for mode in MODES {
            self.check_mode(mode)?;
        }
        if self.is_given("startlsn") && self.is_given("loadinclude") {
            return Err(Error::usage(
                "startlsn starts over the target's rows with no load, so leave out loadinclude",
            ));
        }
        self.check_several_hosts()?;
        self.check_instance()?;
        self.check_verification()?;
        for database in self.catalog.possible_types(self.dbtype()) {
            for constraint in database.constraints {
                self.check_constraint(constraint)?;
            }
        }
        Ok(())
    }

    fn check_mode(&self, mode: &Mode) -> Result<()> {
        let Mode { parameter, value, explanation, unused } = *mode;
        if self.get(parameter) != Some(value) {
            return Ok(());
        }
        for name in unused {
            if self.is_given(name) || !self.all(name).is_empty() {
                let problem = format!("{name} has no effect with {parameter}={value}{explanation}");
                return Err(Error::usage(problem));
            }
        }
        Ok(())
    }

    fn check_several_hosts(&self) -> Result<()> {
        if self.get("server").and_then(parse_host_list).is_none() {
            return Ok(());
        }
        let mut allowed = Vec::new();
        for database in self.catalog.database_types {
            if database.connection.takes_several_hosts() {
                allowed.push(database.name);
            }
        }
        if self.dbtype().is_some_and(|dbtype| allowed.contains(&dbtype)) {
            return Ok(());
        }
        let allowed = allowed.join(" or ");
        Err(Error::usage(format!("server takes several hosts only with dbtype={allowed}")))
    }

    fn check_instance(&self) -> Result<()> {
        let (_, instance) = split_instance(self.get("server").unwrap_or_default());
        let may_have_instance = self.catalog.find("browserport", self.dbtype()).is_some();
        if instance.is_some() && !may_have_instance {
            return Err(Error::usage("server takes an instance's name only with dbtype=mssql"));
        }
        if self.is_given("browserport") && (instance.is_none() || self.is_given("port")) {
            return Err(Error::usage(
                r"browserport has an effect only with server=HOST\INSTANCE, and without port",
            ));
        }
        Ok(())
    }

    fn check_verification(&self) -> Result<()> {
        let is_verified = matches!(self.get("tls"), Some("verify" | "strict"));
        match ["tlsca", "tlsname"].into_iter().find(|name| self.is_given(name)) {
            Some(name) if !is_verified => {
                Err(Error::usage(format!("{name} has an effect only with tls=verify")))
            }
            _ => Ok(()),
        }
    }

    fn check_constraint(&self, constraint: &Constraint) -> Result<()> {
        match *constraint {
            Constraint::NotBoth(one, other) => {
                if self.is_given(one) && self.is_given(other) {
                    return Err(Error::usage(format!("give {one} or {other}, not both")));
                }
            }
            Constraint::OnlyWith { parameter, described_as, other, value } => {
                if self.is_given(parameter) && self.get(other).is_some_and(|given| given != value) {
                    let problem = format!("{described_as} has an effect only with {other}={value}");
                    return Err(Error::usage(problem));
                }
            }
        }
        Ok(())
    }
}

/// The id that a value of a repeated parameter starts with.
fn id_of_repeated(parameter: &Parameter, value: &str) -> Option<u32> {
    if parameter.multiplicity != Multiplicity::Repeated {
        return None;
    }
    value.split(',').next()?.trim().parse().ok()
}

fn normalise(parameter: &Parameter, value: &str, base: &Path) -> Result<String> {
    let normalised = parameter.normalise(value, base);
    normalised.map_err(|problem| Error::usage(format!("{} {problem}", parameter.name)))
}

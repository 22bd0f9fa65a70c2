//! Changes settings, and refuses values that are wrong alone or together.

use std::path::Path;

use piste_model::{Error, Result};

use crate::database_type::Constraint;
use crate::host_list::{parse_host_list, split_instance};
use crate::parameter::{Multiplicity, Parameter, ValueType};
use crate::parameters::UNSUPPORTED;
use crate::settings::Settings;
use crate::spelling::unknown_parameter;
use crate::synonyms::value_of;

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
    pub fn update(&mut self, typed: &[(String, String)], base: &Path) -> Result<()> {
        self.set_all(typed, base)?;
        self.check_store_parameters()?;
        self.check_combination()
    }

    /// Sets what a URL gives, which may need further parameters in order to be valid.
    pub fn set_url(&mut self, typed: &[(String, String)]) -> Result<()> {
        self.set_all(typed, Path::new("/"))
    }

    fn set_all(&mut self, typed: &[(String, String)], base: &Path) -> Result<()> {
        let mut pairs = self.with_standard_names(typed)?;
        self.use_standard_values(&mut pairs);
        // The type of database decides what the other names mean, so its error comes first.
        if let Some(dbtype) = value_of(&pairs, "dbtype") {
            self.check_dbtype(dbtype)?;
        }
        let dbtype = value_of(&pairs, "dbtype").or(self.dbtype()).map(str::to_owned);
        let mut seen = Vec::new();
        for (index, (_, value)) in pairs.iter().enumerate() {
            let parameter = self.find_parameter(&pairs, index, dbtype.as_deref())?;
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
        Ok(())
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

    /// Finds the parameter for one of the pairs: that of the type of database, or else that of any
    /// type which the subject may have.
    fn find_parameter(
        &self,
        pairs: &[(String, String)],
        index: usize,
        dbtype: Option<&str>,
    ) -> Result<&'static Parameter> {
        let (name, value) = &pairs[index];
        let named = |dbtype| self.catalog.parameters(dbtype).filter(|found| found.name == name);
        let takes_value = |found: &&Parameter| found.normalise(value, Path::new("/")).is_ok();
        let found =
            named(dbtype).find(takes_value).or_else(|| named(dbtype).chain(named(None)).next());
        if let Some(parameter) = found {
            return Ok(parameter);
        }
        self.refuse_if_declared(name)?;
        if UNSUPPORTED.contains(&name.as_str()) {
            return Err(Error::usage(format!("{name} is not supported by this release")));
        }
        let known = self.catalog.parameters(dbtype).map(|parameter| parameter.name);
        Err(unknown_parameter(pairs, index, known))
    }

    /// Refuses a name that the subject does not take, if it is someone else's parameter.
    pub fn refuse_if_declared(&self, name: &str) -> Result<()> {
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
        self.check_choices()?;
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
        self.check_uses_of_tls()?;
        for database in self.catalog.possible_types(self.dbtype()) {
            for constraint in database.constraints {
                self.check_constraint(constraint)?;
            }
        }
        Ok(())
    }

    /// Refuses a value that was set before `dbtype`, and that only another type of database has.
    fn check_choices(&self) -> Result<()> {
        let Some(dbtype) = self.dbtype() else { return Ok(()) };
        for parameter in self.catalog.parameters(Some(dbtype)) {
            if let (ValueType::Choice(_), Some(value)) =
                (parameter.value_type, self.values.get(parameter.name))
            {
                normalise(parameter, value, Path::new("/"))?;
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

    fn is_socket(&self) -> bool {
        self.get("server").is_some_and(|server| server.starts_with('/'))
    }

    fn check_several_hosts(&self) -> Result<()> {
        let what = match self.get("server") {
            _ if self.is_socket() => "the folder of a socket",
            Some(server) if parse_host_list(server).is_some() => "several hosts",
            _ => return Ok(()),
        };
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
        Err(Error::usage(format!("server takes {what} only with dbtype={allowed}")))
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
        let is_verified = matches!(self.get("tls"), Some("verify" | "verifyca" | "strict"));
        if self.get("tls") == Some("verifyca") && !self.is_given("tlsca") {
            return Err(Error::usage("tls=verifyca needs the authority's certificate in tlsca"));
        }
        match ["tlsca", "tlsname"].into_iter().find(|name| self.is_given(name)) {
            Some(name) if !is_verified => {
                Err(Error::usage(format!("{name} has an effect only with tls=verify")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses what only a connection with TLS has a use for.
    fn check_uses_of_tls(&self) -> Result<()> {
        let without_tls = match self.get("tls") {
            _ if self.is_socket() => "over a Unix socket",
            Some("off") => "with tls=off",
            _ => return Ok(()),
        };
        for (name, harmless) in [
            ("tls", &["off", "prefer"][..]),
            ("channelbinding", &["off", "prefer"]),
            ("tlsca", &[]),
            ("tlscert", &[]),
        ] {
            if self.values.get(name).is_some_and(|value| !harmless.contains(&value.as_str())) {
                return Err(Error::usage(format!("{name} has no effect {without_tls}")));
            }
        }
        Ok(())
    }

    fn check_constraint(&self, constraint: &Constraint) -> Result<()> {
        match *constraint {
            Constraint::NotBoth(one, other) => {
                if self.is_given(one) && self.is_given(other) {
                    return Err(Error::usage(format!("give {one} or {other}, not both")));
                }
            }
            Constraint::Needs(one, other) => {
                if self.is_given(one) && !self.is_given(other) {
                    return Err(Error::usage(format!("{one} has an effect only with {other}")));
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

//! Turns URLs, and the spellings of other tools, into piste's own parameters. No I/O.

use piste_model::{Error, Result};

use crate::catalog::Subject;
use crate::database_type::DatabaseType;
use crate::database_url::{self, is_database_url};
use crate::disclosure::URL_PARAMETERS;
use crate::process::ProcessKind;
use crate::settings::Settings;

pub(crate) type Pairs = Vec<(String, String)>;

/// Each of piste's names, with those that other tools have for it.
const NAMES: &[(&str, &[&str])] = &[
    ("server", &["host", "hostname", "servername"]),
    ("dbname", &["database", "databasename", "db"]),
    ("user", &["username", "uid"]),
    ("password", &["pwd"]),
    ("tls", &["sslmode"]),
    ("tlsca", &["sslrootcert"]),
    ("tlscert", &["sslcert"]),
    ("tlskey", &["sslkey"]),
    ("tlsname", &["hostnameincertificate"]),
    ("channelbinding", &["channel_binding"]),
    ("connecttimeout", &["connect_timeout", "logintimeout"]),
    ("privatekeyfile", &["private_key_file"]),
    ("script", &["generatesql"]),
];

/// The values of `tls` for those of libpq's `sslmode`.
const SSL_MODES: [(&str, &str); 5] = [
    ("disable", "off"),
    ("allow", "prefer"),
    ("require", "trust"),
    ("verify-ca", "verifyca"),
    ("verify-full", "verify"),
];

/// piste's own name for a parameter, in lower case. An unknown name stays as it was typed.
pub fn standard_name(typed: &str) -> String {
    let name = typed.trim().to_lowercase();
    let own = NAMES.iter().find(|(_, others)| others.contains(&name.as_str()));
    own.map_or(name, |(own, _)| (*own).to_owned())
}

pub(crate) fn value_of<'a>(pairs: &'a [(String, String)], name: &str) -> Option<&'a str> {
    pairs.iter().find(|(other, _)| other == name).map(|(_, value)| value.trim())
}

impl Settings {
    /// Whether a pair gives this subject's connection as a URL.
    pub(crate) fn is_url_pair(&self, name: &str, value: &str) -> bool {
        let name = name.trim().to_lowercase();
        let is_source = matches!(
            self.catalog.subject,
            Subject::Source | Subject::Process(ProcessKind::Capture)
        );
        let other_end = if is_source { "target" } else { "source" };
        self.catalog.subject != Subject::Channel
            && URL_PARAMETERS.contains(&name.as_str())
            && name != other_end
            && is_database_url(value)
    }

    /// The pairs under piste's own names, with those of a URL in its place. A parameter that is
    /// given beside the URL wins over it.
    pub(crate) fn with_standard_names(&self, typed: &[(String, String)]) -> Result<Pairs> {
        let mut pairs = Pairs::new();
        let mut urls = Vec::new();
        for (name, value) in typed {
            if self.is_url_pair(name, value) {
                urls.push(value);
            } else {
                pairs.push((standard_name(name), value.clone()));
            }
        }
        match urls[..] {
            [] => {}
            [url] => {
                let mut of_url = database_url::parse(url, self.catalog.database_types)?;
                self.check_same_type(&pairs, &of_url)?;
                of_url.retain(|(name, _)| value_of(&pairs, name).is_none());
                pairs.splice(..0, of_url);
            }
            _ => return Err(Error::usage("two URLs are given for one connection")),
        }
        Ok(pairs)
    }

    fn check_same_type(
        &self,
        beside: &[(String, String)],
        of_url: &[(String, String)],
    ) -> Result<()> {
        let type_in = |pairs| Some(self.type_named(value_of(pairs, "dbtype")?)?.name);
        match (type_in(beside), type_in(of_url)) {
            (Some(given), Some(scheme)) if given != scheme => {
                Err(Error::usage(format!("dbtype is {given}, and the URL is one for {scheme}")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn type_named(&self, typed: &str) -> Option<&'static DatabaseType> {
        self.catalog.database_types.iter().copied().find(|database| database.has_name(typed))
    }

    /// Replaces the values of `dbtype` and `tls` that other tools have with piste's own.
    pub(crate) fn use_standard_values(&self, pairs: &mut Pairs) {
        let typed_type = value_of(pairs, "dbtype").or(self.dbtype());
        let database = typed_type.and_then(|typed| self.type_named(typed));
        let takes_tls = |mode| database.is_none_or(|database| database.has_choice("tls", mode));
        // That is libpq's word for the authorities that piste always trusts.
        pairs.retain(|(name, value)| name != "tlsca" || value.trim() != "system");
        let has_authorities = value_of(pairs, "tlsca").is_some_and(|path| !path.is_empty());
        for (name, value) in pairs {
            let lower_value = value.trim().to_lowercase();
            let standard = match (name.as_str(), lower_value.as_str()) {
                ("dbtype", _) => database.map(|database| database.name),
                // As in libpq, the authority is checked if one is named.
                ("tls", "require") if has_authorities && takes_tls("verifyca") => Some("verifyca"),
                ("tls", "require") if has_authorities => Some("verify"),
                // Earlier releases took it for any type of database.
                ("tls", "strict") if !takes_tls("strict") => Some("verify"),
                ("tls", mode) => {
                    SSL_MODES.iter().find(|(other, _)| *other == mode).map(|mode| mode.1)
                }
                ("channelbinding", "disable") => Some("off"),
                _ => None,
            };
            if let Some(standard) = standard {
                standard.clone_into(value);
            }
        }
    }
}

//! Completes a new connection from the variables that its database's own programs read.
//!
//! The values are stored, so that a worker reaches the same database from any environment.

use std::path::Path;

use piste_model::Result;

use crate::settings::Settings;
use crate::synonyms::{Pairs, value_of};

/// A connection is incomplete without these.
const REQUIRED: [&str; 3] = ["server", "dbname", "user"];
/// Where PostgreSQL's socket is in distributions' packages, and in its own build.
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

impl Settings {
    /// As [`Self::update`], for settings that are new. Returns the variables that it has used.
    ///
    /// A connection that names its server without a URL takes only what it could not do without.
    pub fn update_new(
        &mut self,
        typed: &[(String, String)],
        base: &Path,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Vec<&'static str>> {
        let has_url = typed.iter().any(|(name, value)| self.is_url_pair(name, value));
        let mut pairs = self.with_standard_names(typed)?;
        let database = value_of(&pairs, "dbtype").and_then(|name| self.type_named(name));
        let variables = database.map(|database| database.variables).unwrap_or_default();
        let takes_all = has_url || !is_set(&pairs, "server");
        let mut used = Vec::new();
        for &(variable_name, name) in variables {
            let is_wanted =
                (takes_all || REQUIRED.contains(&name)) && would_have_effect(name, &pairs);
            let value = variable(variable_name).filter(|value| !value.trim().is_empty());
            if let Some(value) = value.filter(|_| is_wanted) {
                set_if_missing(&mut pairs, name, value).then(|| used.push(variable_name));
            }
        }
        if has_url && !variables.is_empty() {
            use_libpq_defaults(&mut pairs, variable("USER"));
        }
        self.update(&pairs, base)?;
        Ok(used)
    }
}

fn is_set(pairs: &Pairs, name: &str) -> bool {
    value_of(pairs, name).is_some_and(|value| !value.is_empty())
}

/// Returns whether it was missing.
fn set_if_missing(pairs: &mut Pairs, name: &str, value: String) -> bool {
    if is_set(pairs, name) {
        return false;
    }
    pairs.retain(|(other, _)| other != name);
    pairs.push((name.to_owned(), value));
    true
}

/// libpq passes over the settings of TLS that a connection has no use for.
fn would_have_effect(name: &str, pairs: &Pairs) -> bool {
    let is_socket = value_of(pairs, "server").is_some_and(|server| server.starts_with('/'));
    let tls = value_of(pairs, "tls").unwrap_or_default().to_lowercase();
    let is_plain = is_socket || ["off", "disable"].contains(&tls.as_str());
    match name {
        "tlsca" => !is_plain && !["trust", "prefer", "allow"].contains(&tls.as_str()),
        "tls" | "tlscert" | "tlskey" => !is_plain,
        _ => true,
    }
}

/// What libpq takes for the parts that a URL leaves out.
fn use_libpq_defaults(pairs: &mut Pairs, system_user: Option<String>) {
    let [packaged, built] = SOCKET_FOLDERS;
    let folder = if Path::new(packaged).is_dir() { packaged } else { built };
    set_if_missing(pairs, "server", folder.to_owned());
    if let Some(user) = system_user {
        set_if_missing(pairs, "user", user);
    }
    if let Some(user) = value_of(pairs, "user").map(str::to_owned) {
        set_if_missing(pairs, "dbname", user);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Subject;
    use crate::database_types::ALL;

    fn stored(words: &[(&str, &str)]) -> String {
        let variables =
            [("PGHOST", "far"), ("PGPORT", "6"), ("PGUSER", "me"), ("PGSSLMODE", "require")];
        let variable =
            |name: &str| Some(variables.iter().find(|(other, _)| *other == name)?.1.to_owned());
        let pairs: Pairs = words.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let mut settings = Settings::new(Subject::Source, ALL);
        settings.update_new(&pairs, Path::new("/"), variable).unwrap();
        ["server", "port", "user", "tls"].map(|name| settings.get(name).unwrap_or("-")).join(" ")
    }

    #[test]
    fn variables_complete_a_url_and_leave_a_named_servers_defaults_alone() {
        assert_eq!(stored(&[("url", "postgres:///shop")]), "far 6 me trust");
        assert_eq!(stored(&[("url", "postgres://rep@db:7/shop?sslmode=disable")]), "db 7 rep off");
        assert_eq!(stored(&[("dbtype", "PostgreSQL")]), "far 6 me trust");
        assert_eq!(stored(&[("dbtype", "postgres"), ("host", "db")]), "db 5432 me verify");
        assert_eq!(stored(&[("url", "sqlserver://db/shop")]), "db 1433 - verify");
    }
}

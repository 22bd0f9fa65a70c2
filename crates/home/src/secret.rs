//! Passwords and keys, which may be given by reference and are never printed.

mod command;

use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use piste_model::{Error, Result};

/// Above any usual path, and below the length of an RSA key of 2048 bits in base64.
const MAX_REFERENCE_BYTES: usize = 1024;
const PEM_START: &str = "-----BEGIN";
/// How a JSON Web Token starts: `{"` in base64.
const JWT_START: &str = "eyJ";

/// Refuses a key or token that stands where a path or a variable's name belongs, since those are
/// printed. The error follows the parameter's name, and does not quote the text.
fn check_reference(text: &str, expected: &str) -> Result<(), String> {
    let is_jwt = |part: &str| part.starts_with(JWT_START) && part.matches('.').count() >= 2;
    if text.contains(PEM_START) || text.split('/').any(is_jwt) || text.len() > MAX_REFERENCE_BYTES {
        return Err(format!(
            "must name {expected}, and has what looks like a key, certificate or token itself. \
             Put that in {expected}, and give its name"
        ));
    }
    Ok(())
}

/// A path as it is stored, taken from `base` if it is relative. It fails as [`check_reference`] does.
pub(crate) fn stored_path(path: &Path, base: &Path) -> Result<String, String> {
    let stored = base.join(path).display().to_string();
    check_reference(&stored, "a file")?;
    Ok(stored)
}

/// The name in `env:NAME`. `None` for any other text.
pub(crate) fn variable_in(text: &str) -> Option<&str> {
    let (prefix, name) = text.split_once(':')?;
    prefix.eq_ignore_ascii_case("env").then(|| name.trim())
}

/// The reference to a variable as it is stored. It fails as [`check_reference`] does.
pub(crate) fn stored_variable(name: &str) -> Result<String, String> {
    check_reference(name, "an environment variable")?;
    Ok(format!("env:{name}"))
}

/// A password or key, or where to find it. It prints without its value.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret {
    /// The parameter that it was given as, for messages.
    parameter: &'static str,
    location: Location,
}

/// Where the value of a secret is.
#[derive(Clone, PartialEq, Eq)]
enum Location {
    Literal(String),
    Environment(String),
    File(PathBuf),
    /// A shell command that prints it. That may hold a secret too, and is not printed.
    Command(String),
}

impl Secret {
    /// Takes `env:NAME`, `file:PATH` and `cmd:COMMAND` as references. `literal:VALUE`, and any other
    /// text, is the value itself.
    pub fn parse(parameter: &'static str, text: &str) -> Self {
        let (prefix, rest) = text.split_once(':').unwrap_or_default();
        let location = match prefix.to_lowercase().as_str() {
            "env" => Location::Environment(rest.trim().to_owned()),
            "file" => Location::File(rest.trim().into()),
            "cmd" => Location::Command(rest.trim().to_owned()),
            "literal" => Location::Literal(rest.to_owned()),
            _ => Location::Literal(text.to_owned()),
        };
        Self { parameter, location }
    }

    /// The text that [`Self::parse`] takes for this very value, even if it looks like a reference.
    pub fn literal(value: String) -> String {
        match Self::parse("", &value).location {
            Location::Literal(parsed) if parsed == value => value,
            _ => format!("literal:{value}"),
        }
    }

    /// Whether it stands for a parameter that was not given.
    pub fn is_unset(&self) -> bool {
        self.location == Location::Literal(String::new())
    }

    pub(crate) fn in_file(parameter: &'static str, path: PathBuf) -> Self {
        Self { parameter, location: Location::File(path) }
    }

    /// The text for a configuration file, with a relative path taken from `base`. It fails as
    /// [`check_reference`] does.
    pub(crate) fn stored(&self, base: &Path) -> Result<String, String> {
        match &self.location {
            Location::Literal(value) if value.trim().is_empty() => Ok(format!("literal:{value}")),
            Location::Literal(value) => Ok(Self::literal(value.clone())),
            Location::Environment(name) => stored_variable(name),
            Location::Command(command) => Ok(format!("cmd:{command}")),
            Location::File(path) => Ok(format!("file:{}", stored_path(path, base)?)),
        }
    }

    /// Names the secret for a message, such as `password (environment variable NAME)`.
    pub fn origin(&self) -> String {
        match &self.location {
            Location::Literal(_) => self.parameter.to_owned(),
            Location::Environment(name) => {
                format!("{} (environment variable {name})", self.parameter)
            }
            Location::File(path) => format!("{} ({})", self.parameter, path.display()),
            Location::Command(_) => format!("{} (from its command)", self.parameter),
        }
    }

    /// Reads the value. Each login does this anew, so a rotated secret needs no restart.
    pub fn reveal(&self) -> Result<String> {
        let unreadable = |cause: &dyn fmt::Display| {
            Error::config(format!("cannot read {}: {cause}", self.origin()))
        };
        match &self.location {
            Location::Literal(value) => Ok(value.clone()),
            // The error for a value that is not Unicode would show the value.
            Location::Environment(name) => {
                std::env::var(name).map_err(|_| unreadable(&"it is not set"))
            }
            Location::Command(command) => command::output_of(command)
                .map_err(|error| error.context(format!("the command for {}", self.parameter))),
            Location::File(path) => {
                let text = std::fs::read_to_string(path).map_err(|cause| match cause.kind() {
                    ErrorKind::InvalidData => {
                        unreadable(&"it is not UTF-8 text").advice(self.encoding_advice())
                    }
                    _ => unreadable(&cause),
                })?;
                Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
            }
        }
    }

    fn encoding_advice(&self) -> &'static str {
        match self.parameter {
            "privatekey" | "privatekeyfile" => {
                "Save a PEM key as UTF-8. Convert a DER key: openssl pkey -inform DER -in KEY -out COPY"
            }
            _ => "Save it as UTF-8",
        }
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            Location::Literal(_) => f.write_str("********"),
            Location::Environment(name) => write!(f, "env:{name}"),
            Location::File(path) => write!(f, "file:{}", path.display()),
            Location::Command(_) => f.write_str("cmd:********"),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

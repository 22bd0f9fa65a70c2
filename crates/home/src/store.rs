//! One TOML file per process, which people may also edit.

use std::fs;
use std::path::Path;

use piste_machine::RealMachine;
use piste_model::{Error, Result};
use toml::Value;

use crate::files::{FILE_VERSION, check_version, if_present, list, replace};
use crate::{Home, Process, ProcessKind, Settings, Subject, nearest};

/// Far above any real configuration; a larger file is some other file.
const MAX_BYTES: u64 = 4 << 20;

impl Home {
    pub fn processes(&self) -> Result<Vec<Process>> {
        let paths = list(&RealMachine, &self.config_directory(), "toml")?;
        let process =
            |path: &std::path::PathBuf| Process::from_file_stem(path.file_stem()?.to_str()?);
        let mut processes: Vec<_> = paths.iter().filter_map(process).collect();
        processes.sort();
        Ok(processes)
    }

    pub fn is_prepared(&self, process: Process) -> bool {
        self.config_file(process).exists()
    }

    pub fn require_prepared(&self, process: Process) -> Result<()> {
        if self.is_prepared(process) {
            return Ok(());
        }
        let problem = format!("there is no {process} in {}", self.root().display());
        Err(Error::config(problem).advice(format!("Run piste prepare {} ...", process.selector())))
    }

    pub fn settings(&self, process: Process) -> Result<Settings> {
        self.require_prepared(process)?;
        read_settings(&self.config_file(process), Subject::Process(process.kind))
    }

    pub fn save_settings(&self, process: Process, settings: &Settings) -> Result<()> {
        write_settings(&self.config_file(process), settings)
    }

    /// Deletes the state, then the configuration, so that an interrupted removal can be repeated.
    pub fn remove(&self, process: Process) -> Result<()> {
        let (state, config) = (self.state_directory(process), self.config_file(process));
        if_present("remove", &state, fs::remove_dir_all(&state))?;
        if_present("remove", &config, fs::remove_file(&config)).map(drop)
    }

    /// The processes of one kind whose parameter `key` is `name`, in any letter case.
    fn named(&self, kind: ProcessKind, key: &str, name: &str) -> Result<Vec<(u32, Settings)>> {
        let mut found = Vec::new();
        for process in self.processes()?.into_iter().filter(|process| process.kind == kind) {
            let settings = self.settings(process)?;
            if settings.get(key).is_some_and(|other| other.eq_ignore_ascii_case(name)) {
                found.push((process.id, settings));
            }
        }
        Ok(found)
    }

    pub fn applies_of(&self, capture_name: &str) -> Result<Vec<(u32, Settings)>> {
        self.named(ProcessKind::Apply, "capturename", capture_name)
    }

    pub fn find_capture(&self, name: &str) -> Result<Option<u32>> {
        match self.named(ProcessKind::Capture, "name", name)?[..] {
            [] => Ok(None),
            [(id, _)] => Ok(Some(id)),
            [(one, _), (other, _), ..] => {
                Err(Error::config(format!("captures {one} and {other} are both named {name}")))
            }
        }
    }

    pub fn capture_named(&self, name: &str) -> Result<u32> {
        self.find_capture(name)?.ok_or_else(|| {
            let processes = self.processes().unwrap_or_default().into_iter();
            let all: Vec<_> = processes.filter_map(|process| self.settings(process).ok()).collect();
            let near = nearest(name, all.iter().filter_map(|settings| settings.get("name")));
            let hint = near.map(|near| format!(": did you mean {near}?")).unwrap_or_default();
            Error::config(format!("capturename: no capture is named {name}{hint}"))
        })
    }
}

pub(crate) fn read_settings(path: &Path, subject: Subject) -> Result<Settings> {
    let unreadable = |cause| Error::file("read", path, &cause);
    let invalid = |cause: Error| Error::config(format!("{}: {cause}", path.display()));
    if path.metadata().map_err(unreadable)?.len() > MAX_BYTES {
        return Err(invalid(Error::config("a configuration file holds at most 4 MiB")));
    }
    let text = fs::read_to_string(path).map_err(unreadable)?;
    let table = parse_toml(&text).map_err(invalid)?;
    let mut pairs = Vec::new();
    for (name, value) in table {
        match value {
            version if name.eq_ignore_ascii_case("version") => {
                let version = as_text(&name, version).map_err(invalid)?.trim().parse();
                check_version(
                    path,
                    version
                        .map_err(|_| invalid(Error::config("version must be a whole number")))?,
                )?;
            }
            Value::Array(rules) if ["map", "filter"].contains(&name.to_lowercase().as_str()) => {
                for rule in rules {
                    pairs.push((name.clone(), as_text(&name, rule).map_err(invalid)?));
                }
            }
            value => pairs.push((name.clone(), as_text(&name, value).map_err(invalid)?)),
        }
    }
    let mut settings = Settings::new(subject);
    settings.update(&pairs, path.parent().unwrap_or(Path::new("/"))).map_err(invalid)?;
    Ok(settings)
}

pub(crate) fn write_settings(path: &Path, settings: &Settings) -> Result<()> {
    replace(
        &RealMachine,
        path,
        format!("version = {FILE_VERSION}\n{}", settings.stored()).as_bytes(),
    )
}

fn parse_toml(text: &str) -> Result<toml::Table> {
    // The parser's own rendering quotes the line, which may hold a password.
    text.parse().map_err(|cause: toml::de::Error| {
        let before = cause.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        Error::config(format!("line {}: {}", before.matches('\n').count() + 1, cause.message()))
    })
}

fn as_text(name: &str, value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Boolean(on) => Ok(u8::from(on).to_string()),
        Value::Integer(_) | Value::Float(_) => Ok(value.to_string()),
        Value::Array(items)
            if ["clude", "server", "tables", "apply", "loopback", "notification", "to"]
                .iter()
                .any(|end| name.to_lowercase().ends_with(end)) =>
        {
            let items = items.into_iter().map(|item| as_text(name, item));
            Ok(items.collect::<Result<Vec<_>>>()?.join(","))
        }
        other => Err(Error::config(format!("{name} cannot be a TOML {}", other.type_str()))),
    }
}

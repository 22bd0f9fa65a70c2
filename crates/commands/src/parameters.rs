//! The `name=value` words of a command line.

use std::path::PathBuf;
use std::str::FromStr;

use piste_home::{
    Home, Process, ProcessKind, Settings, check_hides_no_secret, is_database_url, is_repeated,
    shown_name, standard_name, unknown_parameter,
};
use piste_model::{Error, Result};
use piste_rules::Masks;

use crate::hosts::{find_capture, require_prepared};

/// The mask that matches every table.
pub(crate) const ALL_TABLES: &str = "%.%";

/// The name under which a word that is a URL by itself is kept.
const URL_WORD: &str = "dsn";

/// The parameters that a command has not taken yet, each as its name in lower case and its value.
#[derive(Clone)]
pub struct Parameters(Vec<(String, String)>);

/// The value of `table`.
pub(crate) struct TableMasks {
    pub(crate) masks: Masks,
    /// The same, as it was typed.
    pub(crate) text: String,
}

/// The processes that `process` and `id` select: all, those of one kind, or one.
pub(crate) struct ProcessSelection {
    kind: Option<ProcessKind>,
    id: Option<u32>,
}

impl ProcessSelection {
    /// The process that it names, if it names one.
    pub(crate) fn only(&self) -> Option<Process> {
        Some(Process { kind: self.kind?, id: self.id? })
    }

    pub(crate) fn has(&self, process: &Process) -> bool {
        self.kind.is_none_or(|kind| kind == process.kind)
            && self.id.is_none_or(|id| id == process.id)
    }
}

impl Parameters {
    pub fn parse(words: &[String]) -> Result<Self> {
        let mut parameters = Self(Vec::new());
        for word in words {
            // An empty word is an unset shell variable, and a lone CR the end of a script's line.
            if word.trim().is_empty() {
                continue;
            }
            let (name, value) = match word.split_once('=') {
                _ if is_database_url(word) => (URL_WORD, word.as_str()),
                Some((name, value)) if !name.trim().is_empty() => (name, value),
                _ => return Err(parameters.malformed_next_word()),
            };
            let name = name.trim().to_lowercase();
            check_hides_no_secret(&name, value)?;
            // Commands look for `database` and for URLs under the names that were typed.
            let name = if standard_name(&name) == "script" { "script".to_owned() } else { name };
            parameters.0.push((name, value.trim_end_matches(['\r', '\n']).to_owned()));
        }
        parameters.tell_databases_apart();
        for (index, (name, _)) in parameters.0.iter().enumerate() {
            if !is_repeated(name) && parameters.0[..index].iter().any(|(other, _)| other == name) {
                let name = if name == URL_WORD {
                    "a URL without source= or target="
                } else {
                    shown_name(name)
                };
                return Err(Error::usage(format!("{name} is given twice")));
            }
        }
        Ok(parameters)
    }

    /// `database` stands for `dbname` where a process, or another `database`, says what is meant.
    fn tell_databases_apart(&mut self) {
        let is_role =
            |value: &str| ["source", "target"].contains(&value.trim().to_lowercase().as_str());
        let has_role = self.0.iter().any(|(name, value)| name == "database" && is_role(value));
        let has_process = self.has("process");
        for (name, value) in &mut self.0 {
            if name == "database" && (has_process || has_role) && !is_role(value) {
                "dbname".clone_into(name);
            }
        }
    }

    /// The error for a word without a name. It is not quoted, as it may be the rest of a password.
    fn malformed_next_word(&self) -> Error {
        let word = match self.0.last() {
            Some((name, _)) => format!("the word after {}", shown_name(name)),
            None => "the first word".to_owned(),
        };
        Error::usage(format!(
            "{word} is not of the form name=value: put no spaces round the =, \
             and quote a value that holds spaces"
        ))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(other, _)| other == name)
    }

    /// Refuses any name but these.
    pub(crate) fn allow_only(&self, names: &[&str]) -> Result<()> {
        match self.0.iter().position(|(name, _)| !names.contains(&name.as_str())) {
            Some(index) if self.0[index].0 == URL_WORD => {
                Err(Error::usage("this command takes no URL"))
            }
            Some(index) => Err(unknown_parameter(&self.0, index, names.iter().copied())),
            None => Ok(()),
        }
    }

    /// Removes a parameter, and returns its value.
    pub(crate) fn take(&mut self, name: &str) -> Option<String> {
        let index = self.0.iter().position(|(other, _)| other == name)?;
        let (_, value) = self.0.remove(index);
        Some(value.trim().to_owned())
    }

    /// Takes a value whose own parser says what is wrong with it.
    pub(crate) fn take_parsed<T>(&mut self, name: &str) -> Result<Option<T>>
    where
        T: FromStr<Err: std::fmt::Display>,
    {
        let Some(text) = self.take(name) else { return Ok(None) };
        text.parse().map(Some).map_err(|cause| Error::usage(format!("{name}: {cause}")))
    }

    pub(crate) fn take_number<T: FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.take(name) else { return Ok(None) };
        match text.parse() {
            Ok(number) => Ok(Some(number)),
            Err(_) => Err(Error::usage(format!("{name} must be a whole number, not '{text}'"))),
        }
    }

    /// Takes a parameter that is 0 or 1, and 0 if it is left out.
    pub(crate) fn take_switch(&mut self, name: &str) -> Result<bool> {
        match self.take(name).map(|value| value.to_lowercase()).as_deref() {
            None | Some("0" | "false" | "no" | "off") => Ok(false),
            Some("1" | "true" | "yes" | "on") => Ok(true),
            Some(other) => Err(Error::usage(format!("{name} must be 0 or 1, not '{other}'"))),
        }
    }

    /// Takes `table`, which may be left out.
    pub(crate) fn take_tables(&mut self) -> Result<Option<TableMasks>> {
        self.take_masks("table")
    }

    pub(crate) fn take_masks(&mut self, name: &str) -> Result<Option<TableMasks>> {
        let Some(text) = self.take(name) else { return Ok(None) };
        match text.parse() {
            Ok(masks) => Ok(Some(TableMasks { masks, text })),
            Err(cause) => Err(Error::usage(format!("{name} is malformed: {cause}"))),
        }
    }

    pub(crate) fn take_required_tables(&mut self) -> Result<TableMasks> {
        self.take_tables()?.ok_or_else(|| Error::usage("table is missing"))
    }

    pub(crate) fn take_id(&mut self) -> Result<u32> {
        self.take_number("id")?.ok_or_else(|| Error::usage("id is missing"))
    }

    /// Takes `process`, which may be left out.
    pub(crate) fn take_process_kind(&mut self) -> Result<Option<ProcessKind>> {
        self.take("process").map(|kind| kind.parse()).transpose()
    }

    /// Takes `process` and `id`, which must both be given. The process need not exist.
    pub(crate) fn take_process(&mut self) -> Result<Process> {
        let Some(kind) = self.take("process") else {
            return Err(Error::usage("process=capture, apply or merge is missing"));
        };
        let id = self.take_id()?;
        Ok(Process { kind: kind.parse()?, id })
    }

    /// Takes the `id` of a prepared process, for a command that only one kind of process has.
    /// `process` may be left out.
    pub(crate) fn take_prepared(&mut self, home: &Home, kind: ProcessKind) -> Result<Process> {
        if self.take_process_kind()?.is_some_and(|given| given != kind) {
            return Err(Error::usage(format!("this command is for process={kind} only")));
        }
        let process = Process { kind, id: self.take_id()? };
        require_prepared(home, process)?;
        Ok(process)
    }

    /// Takes the `id` of a capture on any host, and the `name` that tells two of one id apart.
    /// Returns it with the view that it is in.
    pub(crate) fn take_capture(
        &mut self,
        home: &Home,
        name: Option<String>,
    ) -> Result<(Home, Process)> {
        if self.take_process_kind()?.is_some_and(|given| given != ProcessKind::Capture) {
            return Err(Error::usage("this command is for process=capture only"));
        }
        let id = self.take_id()?;
        let name = self.take("name").or(name);
        let (view, capture) = find_capture(home, Some(id), name.as_deref())?;
        match name {
            Some(name) if capture.id != id => {
                Err(Error::config(format!("{name} is {capture}, and not capture {id}")))
            }
            _ => Ok((view, capture)),
        }
    }

    /// The selection that `process` and `id` make. No other parameter may be left.
    pub(crate) fn into_selection(mut self) -> Result<ProcessSelection> {
        self.allow_only(&["process", "id"])?;
        let kind = self.take_process_kind()?;
        let id = self.take_number("id")?;
        Ok(ProcessSelection { kind, id })
    }

    /// The processes of [`Self::into_selection`], of which there must be at least one.
    pub(crate) fn into_processes(self, home: &Home) -> Result<Vec<Process>> {
        let selection = self.into_selection()?;
        if let Some(process) = selection.only() {
            require_prepared(home, process)?;
        }
        let mut processes = home.processes()?;
        processes.retain(|process| selection.has(process));
        if processes.is_empty() {
            let root = home.root().display();
            return Err(Error::config(format!("no such process is prepared in {root}")));
        }
        Ok(processes)
    }

    /// The names and values that have not been taken.
    pub(crate) fn pairs(&self) -> &[(String, String)] {
        &self.0
    }

    /// Sets all the parameters that have not been taken.
    pub(crate) fn apply_to(&self, settings: &mut Settings) -> Result<()> {
        settings.update(&self.0, &current_folder()?)
    }

    /// The same for settings that are new, which the environment may complete.
    pub(crate) fn apply_to_new(&self, settings: &mut Settings) -> Result<()> {
        set_with_environment(settings, &self.0)
    }
}

pub(crate) fn current_folder() -> Result<PathBuf> {
    std::env::current_dir().map_err(|cause| Error::file("use", ".".as_ref(), &cause))
}

/// Fills new settings from these pairs, and from the variables of the database's own programs.
pub(crate) fn set_with_environment(
    settings: &mut Settings,
    pairs: &[(String, String)],
) -> Result<()> {
    let used = settings.update_new(pairs, &current_folder()?, |name| std::env::var(name).ok())?;
    if !used.is_empty() {
        tracing::info!("Taken from the environment: {}", used.join(", "));
    }
    Ok(())
}

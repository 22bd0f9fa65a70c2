//! The `name=value` words of a command line.

use std::time::Duration;

use piste_home::{Home, Process, ProcessKind, Settings, unknown_parameter};
use piste_model::{Error, Result};
use piste_rules::Masks;

pub(crate) struct Parameters(Vec<(String, String)>);

impl Parameters {
    pub(crate) fn parse(words: &[String]) -> Result<Self> {
        let mut pairs: Vec<(String, String)> = Vec::new();
        // An empty word is an unset shell variable, and a lone CR the end of a script's line.
        for word in words.iter().filter(|word| !word.trim().is_empty()) {
            let Some((name, value)) =
                word.split_once('=').filter(|(name, _)| !name.trim().is_empty())
            else {
                // The word itself may be the rest of a password.
                let place = pairs
                    .last()
                    .map_or("the first word".into(), |(name, _)| format!("the word after {name}"));
                return Err(Error::usage(format!(
                    "{place} is not of the form name=value: put no spaces round the =, and quote a value that holds spaces"
                )));
            };
            let name = name.trim().to_lowercase();
            if !["map", "filter"].contains(&name.as_str())
                && pairs.iter().any(|(other, _)| *other == name)
            {
                return Err(Error::usage(format!("{name} is given twice")));
            }
            pairs.push((name, value.trim_end_matches(['\r', '\n']).to_owned()));
        }
        Ok(Self(pairs))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(other, _)| other == name)
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<String> {
        let index = self.0.iter().position(|(other, _)| other == name)?;
        Some(self.0.remove(index).1.trim().to_owned())
    }

    pub(crate) fn take_number<T: std::str::FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            text.parse()
                .map_err(|_| Error::usage(format!("{name} must be a whole number, not '{text}'")))
        };
        self.take(name).map(parse).transpose()
    }

    pub(crate) fn take_switch(&mut self, name: &str) -> Result<bool> {
        match self.take(name).as_deref() {
            None | Some("0") => Ok(false),
            Some("1") => Ok(true),
            Some(other) => Err(Error::usage(format!("{name} must be 0 or 1, not '{other}'"))),
        }
    }

    /// The masks in `table`, and as they were typed.
    pub(crate) fn take_tables(&mut self) -> Result<Option<(Masks, String)>> {
        let parse = |typed: String| {
            Ok((
                typed
                    .parse()
                    .map_err(|cause| Error::usage(format!("table is malformed: {cause}")))?,
                typed,
            ))
        };
        self.take("table").map(parse).transpose()
    }

    /// For a command that only one kind of process has, so that `process` may be left out.
    pub(crate) fn take_prepared(&mut self, home: &Home, kind: ProcessKind) -> Result<Process> {
        if self
            .take("process")
            .map(|given| given.parse())
            .transpose()?
            .is_some_and(|given: ProcessKind| given != kind)
        {
            return Err(Error::usage(format!("this command is for process={kind} only")));
        }
        let process = Process {
            kind,
            id: self.take_number("id")?.ok_or_else(|| Error::usage("id is missing"))?,
        };
        home.require_prepared(process).map(|()| process)
    }

    /// All processes, those of one type, or one.
    pub(crate) fn take_selection(
        &mut self,
        home: &Home,
    ) -> Result<impl Fn(&Process) -> bool + use<>> {
        let kind: Option<ProcessKind> =
            self.take("process").map(|kind| kind.parse()).transpose()?;
        let id: Option<u32> = self.take_number("id")?;
        if let Some((kind, id)) = kind.zip(id) {
            home.require_prepared(Process { kind, id })?;
        }
        Ok(move |process: &Process| {
            kind.is_none_or(|kind| kind == process.kind) && id.is_none_or(|id| id == process.id)
        })
    }

    /// The processes that the parameters select, which must be all that is left of them.
    pub(crate) fn into_processes(self, home: &Home) -> Result<Vec<Process>> {
        let chosen = self.allow(&["process", "id"])?.take_selection(home)?;
        let processes: Vec<_> = home.processes()?.into_iter().filter(chosen).collect();
        if processes.is_empty() {
            Err(Error::config(format!("no such process is prepared in {}", home.root().display())))
        } else {
            Ok(processes)
        }
    }

    pub(crate) fn take_process(&mut self) -> Result<Process> {
        let kind = self
            .take("process")
            .ok_or_else(|| Error::usage("process=capture, apply or merge is missing"))?;
        let id = self.take_number("id")?.ok_or_else(|| Error::usage("id is missing"))?;
        Ok(Process { kind: kind.parse()?, id })
    }

    /// Refuses any name but these.
    pub(crate) fn allow(self, names: &[&str]) -> Result<Self> {
        match self.0.iter().find(|(name, _)| !names.contains(&name.as_str())) {
            Some((name, _)) => Err(unknown_parameter(name, names.iter().copied())),
            None => Ok(self),
        }
    }

    /// Sets all that have not been taken.
    pub(crate) fn apply_to(&self, settings: &mut Settings) -> Result<()> {
        let here =
            std::env::current_dir().map_err(|cause| Error::file("use", ".".as_ref(), &cause))?;
        settings.update(&self.0, &here)
    }
}

/// Seconds, or a time with units such as `5m`.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let seconds =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // To humantime, a capital M is a month.
    let time = seconds.or_else(|| humantime::parse_duration(&text.trim().to_lowercase()).ok());
    time.filter(|time| !time.is_zero())
        .ok_or_else(|| "write a time above zero, such as 90s or 5m".to_owned())
}

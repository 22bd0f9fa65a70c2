//! A home of the self-test's own, with at most one process of each kind.

use piste_home::{Home, Process, ProcessKind, Subject};
use piste_model::{Error, Result};

use crate::context::Context;
use crate::program::Program;

/// The id of every process. On the server it is the capture's name that tells them apart.
pub(crate) const PROCESS_ID: u32 = 999_999;

pub(crate) struct TemporaryHome<'a> {
    pub(crate) context: &'a Context,
    pub(crate) home: Home,
    /// It is part of the names of an apply's checkpoint, transactions and files.
    pub(crate) capture_name: String,
}

impl<'a> TemporaryHome<'a> {
    /// `label` tells it from the other homes of this run.
    pub(crate) fn new(context: &'a Context, label: &str) -> Result<Self> {
        let home = Home::locate(Some(context.folder.path().join(label)))?;
        Ok(Self { context, home, capture_name: format!("selftest_{}_{label}", context.run_id) })
    }

    /// Stores a process that has the user's connection, and these parameters besides.
    pub(crate) fn prepare(&self, kind: ProcessKind, parameters: &[(&str, &str)]) -> Result<()> {
        self.save(kind, self.context.parameters.clone(), parameters)?;
        // A merge process has objects only in the scratch schemas, which are dropped whole.
        if kind != ProcessKind::Merge {
            self.context.processes.remove_later(&self.home, Process { kind, id: PROCESS_ID });
        }
        Ok(())
    }

    /// Stores a capture that has only a name, for a trail that the self-test writes by itself.
    pub(crate) fn prepare_trail(&self) -> Result<()> {
        self.save(ProcessKind::Capture, Vec::new(), &[("name", &self.capture_name)])
    }

    fn save(
        &self,
        kind: ProcessKind,
        mut pairs: Vec<(String, String)>,
        more: &[(&str, &str)],
    ) -> Result<()> {
        pairs.extend(more.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
        let current_folder =
            std::env::current_dir().map_err(|cause| Error::file("use", ".".as_ref(), &cause))?;
        let mut settings = self.home.new_settings(Subject::Process(kind));
        settings.update(&pairs, &current_folder)?;
        self.home.save_settings(Process { kind, id: PROCESS_ID }, &settings)
    }

    /// Starts `piste-capture`, `piste-apply` or `piste-merge` with these further arguments.
    pub(crate) fn start(&self, kind: ProcessKind, arguments: &[&str]) -> Result<Program> {
        let id = PROCESS_ID.to_string();
        let arguments = [&["--id", &id], arguments].concat();
        Program::start(self.context, &self.home, &format!("piste-{kind}"), &arguments)
    }

    /// Runs the same to its end, and returns its log.
    pub(crate) fn run(&self, kind: ProcessKind, arguments: &[&str]) -> Result<String> {
        self.start(kind, arguments)?.finish(self.context)
    }
}

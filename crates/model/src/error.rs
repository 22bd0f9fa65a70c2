//! The one error type that crosses crates. Its class decides between a retry and an exit code,
//! and its scope says how much has failed.

use std::fmt::Display;
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What has to happen before the failed work can succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorClass {
    /// The command line is wrong.
    Usage,
    /// An operator has to look at the data.
    Data,
    /// Nothing has to change: a retry may work.
    Transient,
    /// A setting, login or privilege has to change.
    Config,
    /// piste has to change: one of its own invariants is broken.
    Internal,
}

impl ErrorClass {
    /// The exit code of a process that stops with an error of this class.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Usage => 2,
            Self::Data => 65,
            Self::Internal => 70,
            Self::Transient => 75,
            Self::Config => 78,
        }
    }
}

/// What a failure concerns, which decides how much of the work can go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorScope {
    /// The whole process. This is the default.
    Process,
    /// The source's history does not continue the trail. Only a reload of every table helps.
    Gap,
    /// The source cannot read on from this place in its log. A retry may help, and so does a
    /// reload of every table, which starts at another place.
    Log,
    /// Bulk loading. Sending the rows as inline values may still work.
    Bulk,
    /// One table.
    Table,
    /// The login lacks a privilege on the object that the statement is about.
    Privilege,
    /// Another session has held a lock for too long.
    Lock,
    /// A unique index refused a row.
    Key,
    /// Some value of some row was refused.
    Row,
    /// A commit was refused for what its transaction has written, and has surely not happened.
    Commit,
}

/// What a database has said about which row it refuses. It may be wrong, so it only guides a search.
#[derive(Clone, PartialEq, Eq)]
pub enum RowClue {
    /// The row's place among those of the write, from zero.
    Index(usize),
    /// The row's values as text, in the order of the columns of the target's table.
    Values(Vec<String>),
}

/// Leaves the values out, so that they reach no log.
impl std::fmt::Debug for RowClue {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Index(index) => write!(formatter, "Index({index})"),
            Self::Values(_) => write!(formatter, "Values(..)"),
        }
    }
}

/// A failure as the operator reads it: the cause, then what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub class: ErrorClass,
    pub scope: ErrorScope,
    /// The database's own code for it, such as a SQLSTATE.
    code: Option<Box<str>>,
    row_clue: Option<Box<RowClue>>,
    message: String,
}

impl Error {
    pub fn new(class: ErrorClass, message: impl Display) -> Self {
        Self {
            class,
            scope: ErrorScope::Process,
            code: None,
            row_clue: None,
            message: one_line(message),
        }
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(ErrorClass::Usage, message)
    }

    pub fn data(message: impl Display) -> Self {
        Self::new(ErrorClass::Data, message)
    }

    pub fn transient(message: impl Display) -> Self {
        Self::new(ErrorClass::Transient, message)
    }

    pub fn config(message: impl Display) -> Self {
        Self::new(ErrorClass::Config, message)
    }

    /// A broken invariant, or a panic in a task. No input and no state of a database explains it.
    pub fn internal(message: impl Display) -> Self {
        let message =
            format!("internal error: {message}. This is a bug in piste: please report it");
        Self::new(ErrorClass::Internal, message)
    }

    /// An assertion that stays on in release builds, and fails with an internal error.
    pub fn ensure(holds: bool, invariant: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(Self::internal(format!("expected that {invariant}"))) }
    }

    /// A failed file operation. A full or failing disk may recover; a wrong path will not.
    pub fn file(action: &str, path: &Path, cause: &std::io::Error) -> Self {
        use std::io::ErrorKind::*;
        let class = match cause.kind() {
            NotFound | PermissionDenied | NotADirectory | IsADirectory | AlreadyExists
            | ReadOnlyFilesystem | InvalidData => ErrorClass::Config,
            _ => ErrorClass::Transient,
        };
        Self::new(class, format!("cannot {action} {}: {cause}", path.display()))
    }

    /// Puts what was being done, or to what, before the message.
    #[must_use]
    pub fn context(self, what: impl Display) -> Self {
        let message = one_line(format_args!("{what}: {}", self.message));
        Self { message, ..self }
    }

    /// Adds a sentence that tells the operator what to do.
    #[must_use]
    pub fn advice(self, advice: impl Display) -> Self {
        let cause = self.message.trim_end_matches('.');
        // A period after SQL would be copied with it.
        let period = if cause.ends_with(';') { "" } else { "." };
        let message = one_line(format_args!("{cause}{period} {advice}"));
        Self { message, ..self }
    }

    /// Adds the advice only to an error that a setting or a privilege can fix.
    #[must_use]
    pub fn config_advice(self, advice: impl Display) -> Self {
        if self.class == ErrorClass::Config { self.advice(advice) } else { self }
    }

    /// Sets the scope.
    #[must_use]
    pub fn within(self, scope: ErrorScope) -> Self {
        Self { scope, ..self }
    }

    #[must_use]
    pub fn with_class(self, class: ErrorClass) -> Self {
        Self { class, ..self }
    }

    /// Records the database's own code for the error.
    #[must_use]
    pub fn with_code(self, code: &str) -> Self {
        Self { code: Some(code.into()), ..self }
    }

    #[must_use]
    pub fn with_row_clue(self, clue: Option<RowClue>) -> Self {
        Self { row_clue: clue.map(Box::new), ..self }
    }

    pub fn row_clue(&self) -> Option<&RowClue> {
        self.row_clue.as_deref()
    }

    /// Whether the database's code is this one, or of this class of codes.
    pub fn has_code(&self, prefix: &str) -> bool {
        self.code.as_ref().is_some_and(|code| code.starts_with(prefix))
    }

    /// Joins errors into one, with the first one's class and scope. `Ok` if there are none.
    pub fn all(errors: impl IntoIterator<Item = Self>) -> Result<()> {
        match errors.into_iter().reduce(|joined, next| joined.advice(next)) {
            Some(joined) => Err(joined),
            None => Ok(()),
        }
    }

    pub fn is_transient(&self) -> bool {
        self.class == ErrorClass::Transient
    }
}

/// Joins the lines of a message. Servers answer in several, and logs and cron mail want one.
fn one_line(message: impl Display) -> String {
    let message = message.to_string();
    let lines: Vec<_> = message.lines().map(str::trim).collect();
    lines.join(" ")
}

impl From<arrow_schema::ArrowError> for Error {
    fn from(cause: arrow_schema::ArrowError) -> Self {
        Self::data(cause)
    }
}

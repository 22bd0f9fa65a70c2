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
    /// Nothing: trying again may work.
    Transient,
    /// A setting, login or privilege has to change.
    Config,
    /// piste has to change: one of its own invariants is broken.
    Internal,
}

impl ErrorClass {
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

/// How much of the work a failure stands in the way of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorScope {
    Process,
    /// The source's history does not continue the trail. Only a reload of every table helps.
    Gap,
    /// The source cannot read on from this place in its log. A retry may help, and so does a
    /// reload of every table, which starts at another place.
    Log,
    /// Bulk loading. Inline values may still work.
    Bulk,
    Table,
    /// A unique index refused a row.
    Key,
    /// Some value of some row.
    Row,
}

/// A failure as the operator reads it: the cause, then the way out.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub class: ErrorClass,
    pub scope: ErrorScope,
    /// The database's own code for it, such as a SQLSTATE.
    code: Option<Box<str>>,
    message: String,
}

impl Error {
    pub fn new(class: ErrorClass, message: impl Display) -> Self {
        // Servers answer in several lines; logs and cron mail want one.
        let message = message.to_string().lines().map(str::trim).collect::<Vec<_>>().join(" ");
        Self { class, scope: ErrorScope::Process, code: None, message }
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

    #[must_use]
    pub fn context(self, what: impl Display) -> Self {
        let message = Self::new(self.class, format!("{what}: {}", self.message)).message;
        Self { message, ..self }
    }

    #[must_use]
    pub fn advice(self, way_out: impl Display) -> Self {
        let cause = self.message.trim_end_matches('.');
        let message = Self::new(self.class, format!("{cause}. {way_out}")).message;
        Self { message, ..self }
    }

    /// The way out, for a failure that only a setting or a privilege can mend.
    #[must_use]
    pub fn config_advice(self, way_out: impl Display) -> Self {
        if self.class == ErrorClass::Config { self.advice(way_out) } else { self }
    }

    #[must_use]
    pub fn within(self, scope: ErrorScope) -> Self {
        Self { scope, ..self }
    }

    #[must_use]
    pub fn with_class(self, class: ErrorClass) -> Self {
        Self { class, ..self }
    }

    #[must_use]
    pub fn with_code(self, code: &str) -> Self {
        Self { code: Some(code.into()), ..self }
    }

    /// Whether the database's code is this one, or of this class of codes.
    pub fn has_code(&self, prefix: &str) -> bool {
        self.code.as_ref().is_some_and(|code| code.starts_with(prefix))
    }

    /// One error that names them all, of the first one's class.
    pub fn all(errors: impl IntoIterator<Item = Self>) -> Result<()> {
        errors.into_iter().reduce(|all, next| all.advice(next)).map_or(Ok(()), Err)
    }

    pub fn is_transient(&self) -> bool {
        self.class == ErrorClass::Transient
    }
}

impl From<arrow_schema::ArrowError> for Error {
    fn from(cause: arrow_schema::ArrowError) -> Self {
        Self::data(cause)
    }
}

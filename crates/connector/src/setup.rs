//! What the commands that ready a database ask of each connector.

/// Whether preparing a database changes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PrepareMode {
    /// Do what is not done yet, and say what that was.
    Execute,
    /// Return the SQL for a DBA, and run none of it.
    Script,
}

/// The code of an error that preparing the database mends.
pub const UNPREPARED: &str = "unprepared";
/// The code of the error for a server that asks for a password, when none is known.
pub const NEEDS_PASSWORD: &str = "needs password";

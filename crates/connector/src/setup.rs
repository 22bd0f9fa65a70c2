//! What the commands that ready a database ask of each connector.

/// Whether preparing a database changes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PrepareMode {
    /// Do what is not done yet, and say what that was.
    Execute,
    /// Return the SQL for a DBA, and run none of it.
    Script,
}

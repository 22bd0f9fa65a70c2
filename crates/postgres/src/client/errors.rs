//! Turns the server's errors into piste's, each with its class and scope.

use std::fmt::Display;

use fallible_iterator::FallibleIterator;
use piste_model::{Error, ErrorClass, ErrorScope, RowClue};
use postgres_protocol::message::backend::ErrorResponseBody;

/// The error codes that piste acts on, by their names in PostgreSQL's manual. A code of two
/// characters stands for its whole class.
pub(crate) mod sqlstate {
    pub(crate) const CONNECTION_EXCEPTION: &str = "08";
    pub(crate) const PROTOCOL_VIOLATION: &str = "08P01";
    pub(crate) const DATA_EXCEPTION: &str = "22";
    pub(crate) const INTEGRITY_CONSTRAINT_VIOLATION: &str = "23";
    pub(crate) const UNIQUE_VIOLATION: &str = "23505";
    pub(crate) const EXCLUSION_VIOLATION: &str = "23P01";
    pub(crate) const READ_ONLY_SQL_TRANSACTION: &str = "25006";
    pub(crate) const IDLE_IN_TRANSACTION_SESSION_TIMEOUT: &str = "25P03";
    pub(crate) const INVALID_AUTHORIZATION_SPECIFICATION: &str = "28";
    pub(crate) const INVALID_CATALOG_NAME: &str = "3D000";
    pub(crate) const INVALID_SCHEMA_NAME: &str = "3F000";
    pub(crate) const TRANSACTION_ROLLBACK: &str = "40";
    pub(crate) const DEADLOCK_DETECTED: &str = "40P01";
    pub(crate) const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub(crate) const UNDEFINED_OBJECT: &str = "42704";
    pub(crate) const UNDEFINED_TABLE: &str = "42P01";
    pub(crate) const INSUFFICIENT_RESOURCES: &str = "53";
    pub(crate) const PROGRAM_LIMIT_EXCEEDED: &str = "54";
    pub(crate) const TOO_MANY_COLUMNS: &str = "54011";
    pub(crate) const OBJECT_NOT_IN_PREREQUISITE_STATE: &str = "55000";
    pub(crate) const OBJECT_IN_USE: &str = "55006";
    pub(crate) const LOCK_NOT_AVAILABLE: &str = "55P03";
    pub(crate) const OPERATOR_INTERVENTION: &str = "57";
    pub(crate) const QUERY_CANCELED: &str = "57014";
    pub(crate) const PLPGSQL_ERROR: &str = "P0";
    pub(crate) const INTERNAL_ERROR: &str = "XX000";
}

const REPLICA_IDENTITY_ADVICE: &str = "That database publishes the table. Give it REPLICA IDENTITY \
     FULL there, or take it out of the publication";

/// The transient error for a connection that cannot be made, or has broken.
pub(crate) fn connection_failed(cause: impl Display) -> Error {
    Error::transient(format!("connection failed: {cause}"))
}

/// An error that the server has sent. Its message leaves the detail out, since that may quote a
/// whole row.
pub(crate) fn server_error(body: &ErrorResponseBody) -> Error {
    let code = field_text(body, b'C');
    let message = field_text(body, b'M');
    let (class, scope) = classify(&code);
    let mut error = Error::new(class, format!("{message} (PostgreSQL error {code})"));
    // Its code is shared with many other errors, and its message may be in any language.
    if field_text(body, b'R') == "CheckCmdReplicaIdentity" {
        error = error.advice(REPLICA_IDENTITY_ADVICE);
    }
    let clue = row_clue(&field_text(body, b'W'), &field_text(body, b'D'));
    error.within(scope).with_code(&code).with_row_clue(clue)
}

/// The row that an error's context or detail names, if the server writes its messages in English.
fn row_clue(context: &str, detail: &str) -> Option<RowClue> {
    if let Some(line) = copy_line(context) {
        return line.checked_sub(1).map(RowClue::Index);
    }
    let values = detail.strip_prefix("Failing row contains (")?.strip_suffix(").")?;
    Some(RowClue::Values(values.split(", ").map(str::to_owned).collect()))
}

/// The number in a context such as `COPY t, line 7, column v`. A trigger's lines come before that.
fn copy_line(context: &str) -> Option<usize> {
    let copy = context.lines().find(|line| line.starts_with("COPY "))?;
    let (_, rest) = copy.split_once(", line ")?;
    rest.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

/// The field of this type, or nothing if the server has not sent it.
fn field_text(body: &ErrorResponseBody, field_type: u8) -> String {
    match body.fields().find(|field| Ok(field.type_() == field_type)) {
        Ok(Some(field)) => String::from_utf8_lossy(field.value_bytes()).into_owned(),
        Ok(None) | Err(_) => String::new(),
    }
}

/// A single code decides before its class does.
fn classify(code: &str) -> (ErrorClass, ErrorScope) {
    use sqlstate::*;
    match code {
        LOCK_NOT_AVAILABLE => (ErrorClass::Transient, ErrorScope::Lock),
        OBJECT_IN_USE | READ_ONLY_SQL_TRANSACTION | IDLE_IN_TRANSACTION_SESSION_TIMEOUT => {
            (ErrorClass::Transient, ErrorScope::Process)
        }
        INSUFFICIENT_PRIVILEGE => (ErrorClass::Config, ErrorScope::Privilege),
        INVALID_CATALOG_NAME => (ErrorClass::Config, ErrorScope::Process),
        INVALID_SCHEMA_NAME | UNDEFINED_TABLE => (ErrorClass::Config, ErrorScope::Table),
        TOO_MANY_COLUMNS => (ErrorClass::Data, ErrorScope::Table),
        UNIQUE_VIOLATION | EXCLUSION_VIOLATION => (ErrorClass::Data, ErrorScope::Key),
        _ => match code.get(..2) {
            Some(
                CONNECTION_EXCEPTION
                | TRANSACTION_ROLLBACK
                | INSUFFICIENT_RESOURCES
                | OPERATOR_INTERVENTION,
            ) => (ErrorClass::Transient, ErrorScope::Process),
            Some(INVALID_AUTHORIZATION_SPECIFICATION) => (ErrorClass::Config, ErrorScope::Process),
            Some(
                DATA_EXCEPTION
                | INTEGRITY_CONSTRAINT_VIOLATION
                | PLPGSQL_ERROR
                | PROGRAM_LIMIT_EXCEEDED,
            ) => (ErrorClass::Data, ErrorScope::Row),
            _ => (ErrorClass::Data, ErrorScope::Table),
        },
    }
}

/// Whether a statement gave up on a lock, or was ended to resolve a deadlock.
pub(crate) fn is_lock_failure(error: &Error) -> bool {
    error.has_code(sqlstate::LOCK_NOT_AVAILABLE) || error.has_code(sqlstate::DEADLOCK_DETECTED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_names_its_row_by_the_line_of_a_copy_or_by_its_values() {
        let in_trigger = "PL/pgSQL function f() line 3 at RAISE\nCOPY t, line 7: \"1\"";
        assert_eq!(row_clue(in_trigger, ""), Some(RowClue::Index(6)));
        let values = RowClue::Values(vec!["1".into(), "null".into()]);
        assert_eq!(row_clue("", "Failing row contains (1, null)."), Some(values));
        assert_eq!(row_clue("COPY t, Zeile 7", ""), None);
        assert_eq!(row_clue("COPY t, line 0", ""), None);
    }

    #[test]
    fn a_code_decides_before_its_class() {
        assert_eq!(classify("23505"), (ErrorClass::Data, ErrorScope::Key));
        assert_eq!(classify("23502"), (ErrorClass::Data, ErrorScope::Row));
        assert_eq!(classify("55P03"), (ErrorClass::Transient, ErrorScope::Lock));
        assert_eq!(classify("55000"), (ErrorClass::Data, ErrorScope::Table));
        assert_eq!(classify("28P01"), (ErrorClass::Config, ErrorScope::Process));
    }
}

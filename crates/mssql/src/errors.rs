//! Sorts the driver's errors, and the server's error numbers, into piste's classes and scopes.

use piste_model::{Error, ErrorClass, ErrorScope, Result};
use tiberius::error::{Error as DriverError, TokenError};

pub(crate) const LOGIN_FAILED: u32 = 18456;
pub(crate) const CANNOT_OPEN_DATABASE: u32 = 4060;

/// Errors that a retry may get past: lost connections, deadlocks, failovers, lack of resources.
const TRANSIENT: &[u32] = &[
    64, 233, 596, 601, 701, 922, 927, 942, 952, 976, 978, 983, 997, 1204, 1205, 1222, 3906, 3952,
    3956, 3958, 3961, 4221, 6005, 8645, 9002, 10053, 10054, 10060, 10928, 10929, 17142, 18401,
    22840, 40143, 40197, 40501, 40540, 40613, 49918, 49919, 49920,
];
/// Errors that a login, a privilege or a setting has to fix, besides [`LOGIN_FAILED`].
const NOT_ALLOWED: &[u32] = &[
    229, 230, 262, 297, 300, 916, 1088, 2760, 4701, 5011, 8104, 15151, 15247, 18452, 18470, 18486,
    18487, 18488, 22871, 22887, 22891, 22902, 22904, 22914, 22988, 40615,
];
/// Those of [`NOT_ALLOWED`] that are about one table or schema.
const NOT_ALLOWED_ON_OBJECT: &[u32] = &[229, 230, 262, 1088, 2760, 4701, 8104, 15151, 15247];
const LOCK_TIMEOUT: u32 = 1222;
const DEADLOCK: u32 = 1205;
/// The errors of a secondary replica, and of any other database that cannot be written.
const NOT_PRIMARY: &[u32] = &[976, 978, 3906];
/// Errors about one value: conversions, overflows, truncation and constraints.
const BAD_VALUE: &[u32] = &[
    220, 232, 235, 241, 242, 244, 245, 248, 295, 298, 511, 515, 547, 1946, 2628, 6522, 7139, 8114,
    8115, 8134, 8152, 8169, 9400, 9402, 9411, 9420, 9436, 13609,
];
const DUPLICATE_KEY: &[u32] = &[2601, 2627];
/// The CDC procedures wrap the error that stopped them in one of these.
const CDC_PROCEDURE_FAILED: std::ops::RangeInclusive<u32> = 22830..=22837;
/// From this severity on, the fault is the server's and not the statement's.
const SERVER_FAULT_SEVERITY: u8 = 17;

/// Turns an error of the driver's into one of piste's.
pub(crate) fn classify(cause: DriverError) -> Error {
    match cause {
        DriverError::Server(error) => {
            let class = class_of(&error);
            let message = format!("{} (SQL Server error {})", error.message(), error.code());
            let classified = Error::new(class, message).within(scope_of(class, error.code()));
            if NOT_PRIMARY.contains(&error.code()) {
                return classified.advice(
                    "piste needs the primary replica: unless this is a failover, connect to the listener",
                );
            }
            classified
        }
        DriverError::Io { .. } | DriverError::Protocol(_) | DriverError::Tls(_) => {
            Error::transient(format!("connection failed: {}", reason_of(&cause)))
        }
        other => Error::data(other),
    }
}

/// What went wrong with a connection, without the driver's advice on its own settings.
pub(crate) fn reason_of(cause: &DriverError) -> String {
    match cause {
        DriverError::Io { message, .. } if message.contains("Config::command_timeout") => {
            "the server was silent for iotimeout".to_owned()
        }
        DriverError::Io { kind: std::io::ErrorKind::TimedOut, .. } => {
            "the server did not answer in time".to_owned()
        }
        DriverError::Io { message, .. } | DriverError::Tls(message) => {
            let reason = message
                .split_once("To connect anyway")
                .map_or(message.as_str(), |(reason, _)| reason);
            reason.trim_end_matches(['.', ' ', '\n']).to_owned()
        }
        DriverError::Protocol(message) => message.to_string(),
        other => other.to_string(),
    }
}

fn class_of(error: &TokenError) -> ErrorClass {
    let code = error.code();
    if code == LOGIN_FAILED || NOT_ALLOWED.contains(&code) {
        ErrorClass::Config
    } else if TRANSIENT.contains(&code)
        || error.class() >= SERVER_FAULT_SEVERITY
        || wraps_lock_failure(error)
    {
        ErrorClass::Transient
    } else {
        ErrorClass::Data
    }
}

/// Whether a CDC procedure failed over a deadlock (1205) or a lock timeout (1222).
fn wraps_lock_failure(error: &TokenError) -> bool {
    CDC_PROCEDURE_FAILED.contains(&error.code()) && names_lock_failure(error.message())
}

/// An instance's name holds an object's id, which may hold such a number too.
fn names_lock_failure(message: &str) -> bool {
    let words = message.split(|character: char| !character.is_alphanumeric() && character != '_');
    words
        .filter_map(|word| word.parse().ok())
        .any(|code: u32| [DEADLOCK, LOCK_TIMEOUT].contains(&code))
}

fn scope_of(class: ErrorClass, code: u32) -> ErrorScope {
    if code == LOCK_TIMEOUT {
        ErrorScope::Lock
    } else if NOT_ALLOWED_ON_OBJECT.contains(&code) {
        ErrorScope::Privilege
    } else if class != ErrorClass::Data {
        ErrorScope::Process
    } else if DUPLICATE_KEY.contains(&code) {
        ErrorScope::Key
    } else if BAD_VALUE.contains(&code) {
        ErrorScope::Row
    } else {
        ErrorScope::Table
    }
}

/// Turns the server's refusal of a statement into `None`. A transient error stays an error.
///
/// This is for views and procedures that need rights which piste can do without.
pub(crate) fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is_transient() => Err(error),
        Err(_) => Ok(None),
    }
}

#[cfg(test)]
#[test]
fn only_a_whole_number_names_a_lock_failure() {
    assert!(names_lock_failure("The error returned was 1222: 'Lock request time out'."));
    assert!(!names_lock_failure("capture instance piste_1205_1, table 912225. Error 229."));
}

//! Snowflake's reply to a request, and the error that a failed one becomes.

use piste_model::{Error, ErrorClass, ErrorScope};
use serde::Deserialize;
use serde_json::Value;

// Snowflake's own codes, as they are in a reply's `code`.
pub(super) const STILL_RUNNING: [&str; 2] = ["333333", "333334"];
pub(super) const TOKEN_EXPIRED: [&str; 1] = ["390112"];
pub(crate) const NO_SUCH_OBJECT: [&str; 2] = ["002003", "002043"];
/// The password is right, and the account demands a second factor, which piste cannot give.
pub(super) const NEEDS_SECOND_FACTOR: [&str; 2] = ["390197", "394509"];
pub(super) const TIMED_OUT: [&str; 1] = ["000630"];
/// The stage's storage has failed, or a file is missing from it.
const STAGE_FAULT: [&str; 2] = ["091003", "100112"];
/// How the codes of sessions and of the service start.
const SERVICE_CODES: &str = "390";
/// How the codes of bad values and violated constraints start. Their SQLSTATE has other uses too.
const ROW_CODES: &str = "100";
const NO_USABLE_WAREHOUSE: [&str; 3] = ["000606", "090064", "090073"];

/// The object exists, and the role has no privilege on it. The SQLSTATE is that of a name in use.
const HIDDEN_OBJECT: [&str; 1] = ["003041"];

/// A task's owner lacks EXECUTE TASK. The SQLSTATE is that of a violated constraint.
const MAY_NOT_EXECUTE_TASK: [&str; 1] = ["091089"];

/// The SQLSTATE for a missing privilege.
const INSUFFICIENT_PRIVILEGE: &str = "42501";
/// SQLSTATE classes: connection, transaction state, rollback, cancelled or timed out, internal.
const TRANSIENT_CLASSES: [&str; 5] = ["08", "25", "40", "57", "XX"];

/// The body of every reply. Failures too come in this form, with HTTP status 200.
#[derive(Debug, Deserialize)]
pub(crate) struct Reply {
    pub(super) success: bool,
    code: Option<String>,
    message: Option<String>,
    #[serde(default)]
    pub(super) data: Value,
}

impl Reply {
    /// Whether its code is one of these.
    pub(crate) fn has_code(&self, codes: &[&str]) -> bool {
        self.code.as_deref().is_some_and(|code| codes.contains(&code))
    }

    /// A text field of its data. Empty if it has none.
    pub(super) fn text(&self, field: &str) -> &str {
        self.data[field].as_str().unwrap_or_default()
    }

    fn has_sqlstate_class(&self, classes: &[&str]) -> bool {
        classes.iter().any(|class| self.text("sqlState").starts_with(class))
    }

    fn code_starts_with(&self, digits: &str) -> bool {
        self.code.as_deref().is_some_and(|code| code.starts_with(digits))
    }

    /// Whether the fault is Snowflake's, and not the statement's.
    fn is_service_fault(&self) -> bool {
        self.code_starts_with(SERVICE_CODES)
            || self.has_code(&STAGE_FAULT)
            || self.text("sqlState").is_empty()
    }

    fn lacks_privilege(&self) -> bool {
        self.text("sqlState") == INSUFFICIENT_PRIVILEGE || self.has_code(&HIDDEN_OBJECT)
    }

    fn error_class(&self) -> ErrorClass {
        let is_misconfigured = self.has_code(&NO_SUCH_OBJECT)
            || self.has_code(&NO_USABLE_WAREHOUSE)
            || self.has_code(&MAY_NOT_EXECUTE_TASK)
            || self.lacks_privilege();
        if is_misconfigured {
            ErrorClass::Config
        } else if self.is_service_fault() || self.has_sqlstate_class(&TRANSIENT_CLASSES) {
            ErrorClass::Transient
        } else {
            ErrorClass::Data
        }
    }

    fn error_scope(&self) -> ErrorScope {
        if self.has_code(&NO_SUCH_OBJECT) {
            ErrorScope::Table
        } else if self.lacks_privilege() {
            ErrorScope::Privilege
        } else if self.code_starts_with(ROW_CODES) && !self.is_service_fault() {
            ErrorScope::Row
        } else {
            ErrorScope::Process
        }
    }
}

impl From<Reply> for Error {
    fn from(reply: Reply) -> Self {
        let message = reply.message.as_deref().unwrap_or_default();
        let code = reply.code.as_deref().unwrap_or_default();
        Self::new(reply.error_class(), format!("{message} (Snowflake error {code})"))
            .within(reply.error_scope())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_failure_is_classified_by_its_code_and_then_its_sqlstate() {
        for (code, sqlstate, class, scope) in [
            ("390111", None, ErrorClass::Transient, ErrorScope::Process),
            ("002003", Some("42S02"), ErrorClass::Config, ErrorScope::Table),
            ("000606", Some("57P03"), ErrorClass::Config, ErrorScope::Process),
            ("003001", Some("42501"), ErrorClass::Config, ErrorScope::Privilege),
            ("003041", Some("42710"), ErrorClass::Config, ErrorScope::Privilege),
            ("091089", Some("23001"), ErrorClass::Config, ErrorScope::Process),
            ("000630", Some("57014"), ErrorClass::Transient, ErrorScope::Process),
            ("100038", Some("22018"), ErrorClass::Data, ErrorScope::Row),
            ("100112", Some("22000"), ErrorClass::Transient, ErrorScope::Process),
            ("091003", Some("22000"), ErrorClass::Transient, ErrorScope::Process),
            ("390400", Some("22000"), ErrorClass::Transient, ErrorScope::Process),
            ("000603", None, ErrorClass::Transient, ErrorScope::Process),
            ("040053", Some("22000"), ErrorClass::Data, ErrorScope::Process),
            ("001003", Some("42000"), ErrorClass::Data, ErrorScope::Process),
        ] {
            let body = json!({ "success": false, "code": code, "data": { "sqlState": sqlstate } });
            let error = Error::from(serde_json::from_value::<Reply>(body).unwrap());
            assert_eq!((error.class, error.scope), (class, scope), "{code}");
        }
    }
}

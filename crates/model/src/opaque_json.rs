//! JSON that is stored and passed on by code that never looks into it.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Error, Result};

/// A JSON value, kept as text that its copies share. The default is null.
///
/// Each table has one, in every copy of the capture's state. Parsed into a tree, it would take ten
/// times the memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OpaqueJson(Option<Arc<RawValue>>);

impl OpaqueJson {
    pub fn of(value: &impl Serialize) -> Result<Self> {
        let text = serde_json::to_string(value).map_err(Error::internal)?;
        serde_json::from_str(&text).map_err(Error::internal)
    }

    /// `None` if it is not the JSON of a `T`.
    pub fn parse<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(self.text()).ok()
    }

    pub fn is_null(&self) -> bool {
        self.0.is_none()
    }

    fn text(&self) -> &str {
        self.0.as_deref().map_or("null", RawValue::get)
    }
}

impl PartialEq for OpaqueJson {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

impl Eq for OpaqueJson {}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn it_is_stored_as_the_value_itself() {
        for value in [json!({"b": [1, null], "a": "é\n"}), json!(7), Value::Null] {
            let opaque = OpaqueJson::of(&value).unwrap();
            let stored = serde_json::to_string(&opaque).unwrap();
            assert_eq!(stored, value.to_string());
            assert_eq!(serde_json::from_str::<OpaqueJson>(&stored).unwrap(), opaque);
            assert_eq!(opaque.is_null(), value.is_null());
            assert_eq!(opaque.parse(), Some(value));
        }
    }
}

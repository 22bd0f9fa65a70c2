//! Settings as other hosts get them: without any secret or path.

use piste_model::Result;

use crate::parameter::{Multiplicity, ValueType};
use crate::settings::Settings;
use crate::shared::ProcessRecord;

impl Settings {
    /// What was given and may be shown on other hosts, with the values of variables.
    pub fn shareable(&self) -> Result<Vec<(String, String)>> {
        let mut pairs = Vec::new();
        for parameter in self.catalog.parameters(self.dbtype()) {
            let name = parameter.name;
            let is_private = matches!(parameter.value_type, ValueType::Secret | ValueType::Path);
            if is_private || name.starts_with("trail") {
                continue;
            }
            let given = if self.is_given(name) { self.optional(name)? } else { None };
            pairs.extend(
                given.into_iter().chain(self.all(name)).map(|value| (name.to_owned(), value)),
            );
        }
        Ok(pairs)
    }

    /// Fills empty settings from a record. What this release does not know is left out.
    pub(crate) fn into_copy_of(mut self, record: &ProcessRecord) -> Self {
        for (index, (name, value)) in record.settings.iter().enumerate() {
            let Some(parameter) = self.catalog.all_parameters().find(|known| known.name == name)
            else {
                continue;
            };
            match (parameter.multiplicity, parameter.value_type) {
                (_, ValueType::Secret | ValueType::Path) => {}
                (Multiplicity::Repeated, _) => {
                    _ = self.repeated.insert((parameter.name, index as u32), value.clone())
                }
                _ => _ = self.values.insert(parameter.name, value.clone()),
            }
        }
        let ProcessRecord { process, host, .. } = record;
        let refusal = format!(
            "this needs the login of {process}, which is set up on {host}. Copy its file from the \
             config folder there to this home. It need not run here"
        );
        self.copied_connection =
            Some(CopiedConnection { database: record.database.clone(), refusal });
        self
    }
}

/// What a copy of another host's settings knows of its connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopiedConnection {
    /// As in [`Settings::database_identity`].
    pub database: String,
    /// Says why it cannot be used.
    pub refusal: String,
}

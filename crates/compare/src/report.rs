use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableReport {
    pub table: String,
    pub target: String,
    /// The source's rows that were compared.
    pub rows: u64,
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
    /// Rows whose changes a stopped apply has not written yet.
    pub behind: u64,
    pub repaired: u64,
    pub structure: Vec<String>,
    pub not_judged: Option<String>,
    pub columns_not_judged: Vec<String>,
    pub differences: Vec<Difference>,
}

impl TableReport {
    pub fn differs(&self) -> bool {
        self.missing + self.extra + self.different > 0 || !self.structure.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Missing,
    Extra,
    Different,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Difference {
    pub kind: Kind,
    /// Of a keyless row, all its values.
    pub key: serde_json::Map<String, serde_json::Value>,
    /// How many such rows.
    pub count: u64,
    pub columns: Vec<String>,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_CHARS: usize = 60;
        let cell = |(name, value): (&String, &serde_json::Value)| {
            format!(
                "{name}={}",
                value.as_str().unwrap_or("NULL").escape_debug().take(MAX_CHARS).collect::<String>()
            )
        };
        let key = self.key.iter().map(cell).collect::<Vec<_>>().join(", ");
        match self.kind {
            Kind::Different => write!(f, "row {key} differs in {}", self.columns.join(", ")),
            Kind::Missing => write!(f, "row {key} is missing"),
            Kind::Extra => write!(f, "row {key} is extra"),
        }?;
        if self.count > 1 { write!(f, " {} times", self.count) } else { Ok(()) }
    }
}

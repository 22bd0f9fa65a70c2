//! What a comparison has found in one table. The fields are those of `piste compare --json`.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A value in the text of a difference is cut off after this many characters.
const MAX_VALUE_CHARS: usize = 60;

/// The result of comparing one table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableReport {
    /// Its name in the trail.
    pub table: String,
    /// The table or view that was read in the target.
    pub target: String,
    #[serde(default)]
    pub result: TableResult,
    /// The source's rows that were compared.
    pub rows: u64,
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
    /// Rows whose changes a stopped apply has not written yet.
    pub behind: u64,
    pub repaired: u64,
    /// How the table's columns differ, in words.
    pub structure: Vec<String>,
    /// Why its rows were not compared, if they were not.
    pub not_judged: Option<String>,
    /// The computed columns, whose values were not compared.
    pub columns_not_judged: Vec<String>,
    /// The first of the rows that differ.
    pub differences: Vec<Difference>,
}

/// The verdict on one table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TableResult {
    Equal,
    Different,
    /// Its rows cannot be compared until an operator acts.
    #[default]
    NotJudged,
    /// It can be judged once the workers have done their work.
    Waiting,
    /// The operator's own filter or mask makes it differ from the source.
    Exempt,
}

impl TableReport {
    /// Notes that the rows were not compared, and why. Any difference in structure still counts.
    pub(crate) fn skip_rows(&mut self, result: TableResult, reason: &str) {
        self.not_judged = Some(reason.to_owned());
        self.result = result;
    }

    /// Sets the verdict by what has been found.
    pub(crate) fn conclude(&mut self) {
        if self.differs() {
            self.result = TableResult::Different;
        } else if self.not_judged.is_none() {
            self.result = if self.behind > 0 { TableResult::Waiting } else { TableResult::Equal };
        }
    }

    fn differs(&self) -> bool {
        self.differing_rows() > 0 || !self.structure.is_empty()
    }

    pub fn differing_rows(&self) -> u64 {
        self.missing + self.extra + self.different
    }

    pub(crate) fn count(&mut self, kind: DifferenceKind, rows: u64) {
        match kind {
            DifferenceKind::Missing => self.missing += rows,
            DifferenceKind::Extra => self.extra += rows,
            DifferenceKind::Different => self.different += rows,
        }
    }
}

/// What is wrong with a row in the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DifferenceKind {
    Missing,
    Extra,
    /// Both ends have it, with other values.
    Different,
}

/// One row that differs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Difference {
    pub kind: DifferenceKind,
    /// The key's values by column name. Of a keyless row, all its values.
    pub key: serde_json::Map<String, serde_json::Value>,
    /// How many such rows there are.
    pub count: u64,
    /// The columns whose values differ.
    pub columns: Vec<String>,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut cells = Vec::new();
        for (name, value) in &self.key {
            let text = value.as_str().unwrap_or("NULL");
            let shortened: String = text.escape_debug().take(MAX_VALUE_CHARS).collect();
            cells.push(format!("{name}={shortened}"));
        }
        write!(f, "row {} ", cells.join(", "))?;
        match self.kind {
            DifferenceKind::Different => write!(f, "differs in {}", self.columns.join(", "))?,
            DifferenceKind::Missing => write!(f, "is missing")?,
            DifferenceKind::Extra => write!(f, "is extra")?,
        }
        if self.count > 1 {
            write!(f, " {} times", self.count)?;
        }
        Ok(())
    }
}

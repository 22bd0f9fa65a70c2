//! What the trail remembers of a published table, beyond its definition.

use piste_connector::{CatalogFinding, FollowedTable};
use piste_model::{Error, OpaqueJson, Position, Result, TableId};
use serde::{Deserialize, Serialize};

use crate::catalog::description::{ColumnOptions, GeneratedColumns, TableDescription, TypeId};
use crate::catalog::evidence::{Evidence, Observer};

/// What is needed to find a table's changes in the stream, and to tell whether any were missed.
/// The trail stores it as JSON, under these field names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SourceState {
    /// Its definition holds for the transactions after this. Earlier ones are passed over.
    pub(super) from: Position,
    /// The tables that hold its rows: itself, or its partitions.
    pub(super) leaves: Vec<u32>,
    /// One for each column of its definition.
    pub(super) types: Vec<TypeId>,
    /// The highest id that a column has had.
    pub(super) last_column: u32,
    #[serde(flatten)]
    pub(super) options: ColumnOptions,
    /// The id of its entry in the publication, which is a new one each time it is added. This and
    /// the evidence are absent where they are not known, until the next round of table discovery.
    #[serde(default, rename = "membership")]
    publication_entry: Option<u32>,
    #[serde(default)]
    pub(super) evidence: Option<Evidence>,
}

/// What table discovery finds of a followed table.
pub(super) struct Observation {
    /// Absent unless the publication has all of the table's changes.
    pub(super) publication_entry: Option<u32>,
    pub(super) evidence: Evidence,
    /// It has a column of the type `money`.
    pub(super) has_money: bool,
    /// As in [`ColumnOptions`]. It means nothing for a table without money.
    pub(super) money_digits: Option<u8>,
}

impl SourceState {
    pub(super) fn new(
        description: &TableDescription,
        options: ColumnOptions,
        from: Position,
        publication_entry: Option<u32>,
    ) -> Self {
        Self {
            from,
            leaves: description.leaves.iter().map(|leaf| leaf.object).collect(),
            types: description.logged_types(options),
            last_column: description.last_column,
            options,
            publication_entry,
            evidence: description.evidence.clone(),
        }
    }

    /// Parses the state that the trail has of a table.
    pub(super) fn of(followed: &FollowedTable) -> Result<Self> {
        followed.source_state.parse().ok_or_else(|| {
            let name = &followed.table.name;
            Error::config(format!("the trail's {name} was not captured from PostgreSQL"))
        })
    }

    pub(super) fn to_json(&self) -> Result<OpaqueJson> {
        OpaqueJson::of(self)
    }

    /// The described table as one to follow, with this state.
    pub(super) fn to_followed(
        &self,
        description: &TableDescription,
        id: TableId,
    ) -> Result<FollowedTable> {
        Ok(FollowedTable {
            table: description.to_table(id, self.options).into(),
            source_state: self.to_json()?,
            schema_fingerprint: Some(description.schema_fingerprint.clone()),
        })
    }

    /// The state after a DDL statement that has left the table as described.
    ///
    /// An event does not say whether the table stayed published, so the next round of table
    /// discovery compares the same entry as before. Only pg_upgrade gives it a new id.
    pub(super) fn after_ddl(&self, description: &TableDescription) -> Self {
        let is_upgraded = description.evidence.as_ref().is_some_and(|now| self.is_upgraded(now));
        let publication_entry = if is_upgraded { None } else { self.publication_entry };
        Self::new(description, self.options, self.from.clone(), publication_entry)
    }

    /// Whether the server has another major version than when this state was stored.
    fn is_upgraded(&self, now: &Evidence) -> bool {
        self.evidence.as_ref().is_some_and(|earlier| earlier.version != now.version)
    }

    /// Compares it with what table discovery finds.
    pub(super) fn check_against(self, now: Observation) -> Result<CatalogFinding> {
        if let Some(reason) = self.doubt(&now) {
            return Ok(CatalogFinding::NeedsReload(reason.to_owned()));
        }
        let has_new_evidence =
            self.evidence.as_ref().is_none_or(|was| now.evidence.supersedes(was));
        if self.publication_entry == now.publication_entry && !has_new_evidence {
            return Ok(CatalogFinding::Unchanged);
        }
        let updated =
            Self { publication_entry: now.publication_entry, evidence: Some(now.evidence), ..self };
        Ok(CatalogFinding::SourceStateChanged(updated.to_json()?))
    }

    /// Why the table's rows may have changed in ways that the stream has not shown.
    fn doubt(&self, now: &Observation) -> Option<&'static str> {
        let has_new_entry =
            self.publication_entry.is_some() && self.publication_entry != now.publication_entry;
        // pg_upgrade gives the publication's entries new ids.
        let was_republished = has_new_entry && !self.is_upgraded(&now.evidence);
        if now.publication_entry.is_none() || was_republished {
            return Some("it was taken out of the publication, or its entry there was changed");
        }
        // An earlier release, which left generated columns out, did not note the currency either.
        let knows_currency = self.options.generated != GeneratedColumns::LeftOut;
        if knows_currency && now.has_money && now.money_digits != self.options.money_digits {
            return Some("lc_monetary was changed, and with it the meaning of its money");
        }
        now.evidence.doubt_since(self.evidence.as_ref()?, Observer::Discovery)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn evidence(version: u32) -> Value {
        json!({
            "version": version, "trigger": null, "files": "", "links": "", "columns": {}, "meanings": {},
        })
    }

    fn stored(publication_entry: u32, version: u32) -> Value {
        json!({
            "from": Position(vec![0; 8]), "leaves": [1], "types": [[23, -1]], "last_column": 1,
            "keyless": false, "generated": "expressions",
            "membership": publication_entry, "evidence": evidence(version),
        })
    }

    /// Checks a table that had entry 5 on version 17.
    fn finding(publication_entry: Option<u32>, version: u32) -> CatalogFinding {
        let state: SourceState = serde_json::from_value(stored(5, 17)).unwrap();
        let evidence = serde_json::from_value(evidence(version)).unwrap();
        let now = Observation { publication_entry, evidence, has_money: false, money_digits: None };
        state.check_against(now).unwrap()
    }

    #[test]
    fn only_an_upgrade_explains_a_new_entry_in_the_publication() {
        assert_eq!(finding(Some(5), 17), CatalogFinding::Unchanged);
        assert!(matches!(finding(Some(6), 17), CatalogFinding::NeedsReload(_)));
        assert!(matches!(finding(None, 18), CatalogFinding::NeedsReload(_)));
        let CatalogFinding::SourceStateChanged(new) = finding(Some(6), 18) else {
            panic!("the state has stayed");
        };
        assert_eq!(new.parse(), Some(stored(6, 18)));
    }
}

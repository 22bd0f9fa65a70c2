//! What the trail remembers of a published table.

use piste_connector::{Audit, FollowedTable};
use piste_model::{Error, Position, Result, TableId};
use serde::{Deserialize, Serialize};

use crate::catalog::evidence::{Evidence, Reader};
use crate::catalog::{ColumnOptions, Described, GeneratedColumns};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SourceState {
    /// Its definition holds for the transactions after this. Earlier ones are passed over.
    pub(super) from: Position,
    /// The tables that hold its rows: itself, or its partitions.
    pub(super) leaves: Vec<u32>,
    pub(super) types: Vec<(u32, i32)>,
    pub(super) last_column: u32,
    #[serde(flatten)]
    pub(super) layout: ColumnOptions,
    /// The id of its entry in the publication, which is a new one each time it is added.
    /// This and the evidence are absent where they are not known, until the next survey.
    #[serde(default)]
    pub(super) membership: Option<u32>,
    #[serde(default)]
    pub(super) evidence: Option<Evidence>,
}

impl SourceState {
    pub(super) fn new(
        described: &Described,
        layout: ColumnOptions,
        from: Position,
        membership: Option<u32>,
    ) -> Self {
        Self {
            from,
            leaves: described.leaves.iter().map(|leaf| leaf.object).collect(),
            types: described.types(layout),
            last_column: described.last_column,
            layout,
            membership,
            evidence: described.evidence.clone(),
        }
    }

    pub(super) fn of(tracked: &FollowedTable) -> Result<Self> {
        Self::deserialize(&tracked.source_state).map_err(|_| {
            Error::config(format!(
                "the trail's {} was not captured from PostgreSQL",
                tracked.table.name
            ))
        })
    }

    pub(super) fn to_json(&self) -> Result<serde_json::Value> {
        serde_json::to_value(self).map_err(Error::data)
    }

    pub(super) fn track(&self, described: &Described, id: TableId) -> Result<FollowedTable> {
        Ok(FollowedTable {
            table: described.table(id, self.layout).into(),
            source_state: self.to_json()?,
            schema_fingerprint: Some(described.schema_fingerprint.clone()),
        })
    }

    /// Compares it with what a survey finds. `money_digits` is absent for a table without money.
    pub(super) fn audit(
        self,
        membership: Option<u32>,
        evidence: Evidence,
        money_digits: Option<Option<u8>>,
    ) -> Result<Audit> {
        let earlier = self.evidence.as_ref();
        // pg_upgrade gives the publication's entries new ids.
        let is_upgraded = earlier.is_some_and(|earlier| earlier.version != evidence.version);
        let was_republished = self.membership.is_some_and(|was| Some(was) != membership);
        let knows_currency = self.layout.generated != GeneratedColumns::LeftOut;
        let doubt = if membership.is_none() || (was_republished && !is_upgraded) {
            Some("it was taken out of the publication, or its entry there was changed")
        } else if knows_currency && money_digits.is_some_and(|now| now != self.layout.money_digits)
        {
            Some("lc_monetary was changed, and with it the meaning of its money")
        } else {
            earlier.and_then(|earlier| evidence.doubt_since(earlier, Reader::Survey))
        };
        if let Some(reason) = doubt {
            return Ok(Audit::Lost(reason.to_owned()));
        }
        if self.membership == membership && earlier.is_some_and(|was| !evidence.supersedes(was)) {
            return Ok(Audit::Unchanged);
        }
        Self { membership, evidence: Some(evidence), ..self }
            .to_json()
            .map(Audit::SourceStateChanged)
    }
}

//! What a DDL statement, as the event trigger has recorded it, means for a followed table.
//!
//! It is read from the catalogue and from the rewrite events. The statement's text is only passed on.

use std::collections::BTreeMap;

use piste_connector::{FollowedTable, SchemaChangeKind};
use piste_model::{Column, Generated, Result, TableDef};
use serde::Deserialize;

use super::source_state::SourceState;
use crate::catalog::evidence::Reader;
use crate::catalog::{Described, GeneratedColumns};

/// The bit of a rewrite's reason that says that a column's values were converted. The catalogue
/// does not show whether a USING clause changed them on the way.
const COLUMN_REWRITE: u32 = 4;

/// A row of `piste.events`.
#[derive(Deserialize)]
pub(super) struct Ddl {
    pub(super) tag: String,
    statement: Option<String>,
    pub(super) tables: Vec<Described>,
    dropped: Vec<i64>,
    /// Some table's rows were written anew, which the log does not show.
    rewritten: bool,
    /// By leaf: why its rows were written anew. The first version of the trigger does not say.
    rewrites: Option<BTreeMap<u32, u32>>,
    /// The tables that it has created. The first version of the trigger does not say.
    created: Option<Vec<u32>>,
}

pub(super) enum Effect {
    None,
    /// Only what the trail remembers of the table has changed.
    SourceStateChanged(SourceState),
    Changed(SchemaChangeKind),
}

impl Ddl {
    /// The user's statement, if the text is that alone. The first version of the trigger records
    /// the whole query, which may hold other statements and their secrets.
    pub(super) fn statement(&self) -> Option<&str> {
        let text = self.statement.as_deref()?;
        let body = text.trim_end_matches(|c: char| c == ';' || c.is_whitespace());
        let mut words = body.split_whitespace();
        let starts_with_tag = (self.tag.split(' '))
            .all(|tag| words.next().is_some_and(|word| word.eq_ignore_ascii_case(tag)));
        let may_hide_more = [";", "--", "/*"].iter().any(|mark| body.contains(mark));
        (starts_with_tag && !may_hide_more).then_some(text)
    }

    pub(super) fn effect(
        &self,
        known: &FollowedTable,
        source_state: &SourceState,
    ) -> Result<Effect> {
        let lost = |reason: &str| Ok(Effect::Changed(SchemaChangeKind::Lost(reason.to_owned())));
        let old = &known.table;
        if self.dropped.contains(&old.object) {
            return Ok(Effect::Changed(SchemaChangeKind::Dropped));
        }
        if source_state.leaves.iter().any(|&leaf| self.dropped.contains(&leaf.into())) {
            return lost("a partition was dropped");
        }
        let found = self.tables.iter().find(|described| described.object == old.object);
        let Some(mut described) = found.cloned() else { return Ok(Effect::None) };
        let has_expressions = source_state.layout.generated != GeneratedColumns::LeftOut;
        if has_expressions && !described.recall_expressions(old) {
            return lost("a generated column was added or changed");
        }
        let rebound = SourceState::new(
            &described,
            source_state.layout,
            source_state.from.clone(),
            source_state.membership,
        );
        let rebound =
            SourceState { membership: self.membership(source_state, &rebound), ..rebound };
        let now = rebound.track(&described, old.id)?;
        let new = &now.table;
        let (fills, unlogged) = self.added_values(old, new, &described, source_state);
        let unlogged_in_old_rows = unlogged.clone().filter(|_| new.is_keyless());
        if let Some(reason) =
            self.loss(old, new, &described, source_state, &rebound).or(unlogged_in_old_rows)
        {
            return lost(&reason);
        }
        let nullable = |table: &TableDef| -> Vec<bool> {
            table.columns.iter().map(|column| column.nullable).collect()
        };
        if now.schema_fingerprint != known.schema_fingerprint
            || new.name != old.name
            || nullable(new) != nullable(old)
        {
            let complete = self.tag == "ALTER TABLE";
            return Ok(Effect::Changed(SchemaChangeKind::Altered {
                now,
                complete,
                fills,
                unlogged,
            }));
        }
        let has_news = match (&rebound.evidence, &source_state.evidence) {
            (Some(now), Some(earlier)) => now.supersedes(earlier),
            (now, earlier) => now.is_some() != earlier.is_some(),
        };
        Ok(if has_news { Effect::SourceStateChanged(rebound) } else { Effect::None })
    }

    /// An event does not say whether the table stayed published, so the next survey compares the
    /// same entry as before. Only pg_upgrade gives it a new id.
    fn membership(&self, source_state: &SourceState, rebound: &SourceState) -> Option<u32> {
        let versions = source_state.evidence.as_ref().zip(rebound.evidence.as_ref());
        source_state
            .membership
            .filter(|_| versions.is_none_or(|(was, now)| was.version == now.version))
    }

    fn rewrite_reasons(&self, described: &Described) -> u32 {
        match &self.rewrites {
            Some(rewrites) => (described.leaves.iter())
                .filter_map(|leaf| rewrites.get(&leaf.object))
                .fold(0, |all, reasons| all | reasons),
            None if self.rewritten => u32::MAX,
            None => 0,
        }
    }

    /// What the existing rows hold in added columns, by column id; and why that is not all.
    fn added_values(
        &self,
        old: &TableDef,
        new: &TableDef,
        described: &Described,
        source_state: &SourceState,
    ) -> (BTreeMap<u32, String>, Option<String>) {
        let mut fills = BTreeMap::new();
        let mut unlogged = None;
        for column in new.columns.iter().filter(|column| old.counterpart(new, column).is_none()) {
            let extra = described.extras.iter().find(|extra| extra.id == column.id);
            // A column with an old id is a generated one that has become an ordinary one.
            let has_values = self.rewrite_reasons(described) != 0
                || extra.is_some_and(|extra| extra.defaulted)
                || column.id <= source_state.last_column;
            if let Some(fill) = extra.and_then(|extra| extra.missing.clone()) {
                fills.insert(column.id, fill);
            } else if has_values {
                let name = &column.name;
                unlogged =
                    Some(format!("the log does not show the values that column {name} was given"));
            }
        }
        (fills, unlogged)
    }

    /// Why the table's rows have changed in ways that the log does not show, or will not show.
    fn loss(
        &self,
        old: &TableDef,
        new: &TableDef,
        described: &Described,
        source_state: &SourceState,
        rebound: &SourceState,
    ) -> Option<String> {
        let key_of = |table: &TableDef| -> Vec<u32> {
            table.key.iter().map(|&index| table.columns[index].id).collect()
        };
        let is_converted = |column: &&Column| {
            old.counterpart(new, column).is_some_and(|index| !column.widens(&old.columns[index]))
        };
        let is_new = |leaf: &u32| match &self.created {
            Some(created) => created.contains(leaf),
            None => self.tag == "CREATE TABLE",
        };
        // Both lists are sorted.
        let was_detached = |leaf| rebound.leaves.binary_search(leaf).is_err();
        let was_attached = |leaf| source_state.leaves.binary_search(leaf).is_err() && !is_new(leaf);
        let has_lost_expression = |was: &Generated| {
            let is_generated = described.extras.iter().any(|extra| extra.is_generated(&was.column));
            is_generated && new.generated.iter().all(|now| now.column.id != was.column.id)
        };
        let reason = if described.refusal(new).is_some() {
            "it can no longer be published"
        } else if old.generated.iter().any(has_lost_expression) {
            "a partition computes a column in its own way"
        } else if key_of(old) != key_of(new) {
            "its key was changed"
        } else if source_state.leaves.iter().any(was_detached)
            || rebound.leaves.iter().any(was_attached)
        {
            "a partition was attached or detached"
        } else if let Some(column) = new.columns.iter().find(is_converted) {
            return Some(format!("column {} was converted to {}", column.name, column.native));
        } else if self.rewrite_reasons(described) & COLUMN_REWRITE != 0 {
            "its values were rewritten"
        } else if described.evidence.is_none() && self.tag == "ALTER TYPE" {
            "a type that it uses was altered"
        } else {
            let reader = Reader::Trigger { has_new_leaves: rebound.leaves != source_state.leaves };
            described.evidence.as_ref()?.doubt_since(source_state.evidence.as_ref()?, reader)?
        };
        Some(reason.to_owned())
    }
}

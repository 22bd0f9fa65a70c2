//! Reads one table's changes from a part of the trail.

use piste_apply_loop::{Membership, SubsetJudge};
use piste_connector::TargetAdmin;
use piste_model::{Op, Result, Seq, TableChanges};
use piste_trail::{Record, RecordKind};

use crate::compared_table::ComparedTable;
use crate::comparison::Comparison;
use crate::observation::{Cells, SeenIn};

/// The target is asked about a subset once for this many bytes of changes.
const LOOKUP_BYTES: usize = 4 << 20;

/// What a part of the trail holds for a table.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) enum TrailContent {
    OnlyRowChanges,
    /// The table was truncated, reloaded or redefined there.
    TableReplaced,
}

/// The changes of one table.
pub(crate) struct TrailChanges<'a, T> {
    pub(crate) comparison: &'a Comparison<'a, T>,
    pub(crate) table: &'a ComparedTable,
    /// With this, a change that leaves its row outside the subset counts as a delete.
    pub(crate) subset: Option<&'a SubsetJudge<'a, T>>,
}

impl<T: TargetAdmin> TrailChanges<'_, T> {
    /// Calls `visit` with the key and the digests of each change between these numbers.
    pub(crate) async fn visit(
        &self,
        after: Seq,
        through: Seq,
        mut visit: impl FnMut(&Cells, SeenIn, &[u64]) -> Result<()>,
    ) -> Result<TrailContent> {
        let definition = &self.table.definition.table;
        let mut reader =
            self.comparison.trail().read_after(&self.comparison.trail_end()?, after)?;
        let is_relevant = |kind| matches!(kind, RecordKind::Changes | RecordKind::Tables);
        let mut gathered = Vec::new();
        let mut bytes = 0;
        while let Some(entry) = reader.next_through(through, is_relevant)? {
            let is_as_compared =
                reader.state().tables.get(&definition.id).is_some_and(|captured| {
                    captured.definition.table == *definition && captured.defined_at <= after
                });
            if !is_as_compared {
                return Ok(TrailContent::TableReplaced);
            }
            let Record::Changes(changes) = entry.record else { continue };
            for changes in
                changes.tables.into_iter().filter(|changes| changes.table == definition.id)
            {
                if changes.ops.values().contains(&(Op::Truncate as u8)) {
                    return Ok(TrailContent::TableReplaced);
                }
                bytes += changes.bytes();
                gathered.push(changes);
            }
            if self.subset.is_none() || bytes >= LOOKUP_BYTES {
                self.visit_pieces(&std::mem::take(&mut gathered), &mut visit).await?;
                bytes = 0;
            }
        }
        self.visit_pieces(&gathered, &mut visit).await?;
        Ok(TrailContent::OnlyRowChanges)
    }

    async fn visit_pieces(
        &self,
        pieces: &[TableChanges],
        visit: &mut impl FnMut(&Cells, SeenIn, &[u64]) -> Result<()>,
    ) -> Result<()> {
        let table = self.table;
        let rows: Vec<_> = pieces.iter().map(|changes| &changes.rows).collect();
        let memberships = match self.subset {
            Some(subset) => Some(subset.memberships(&rows).await?),
            None => None,
        };
        let is_keyless = table.route.table.is_keyless();
        for (piece, changes) in pieces.iter().enumerate() {
            table.digest_rows(&table.as_in_target(&changes.rows), |row, key, digests| {
                let seq = changes.seqs.value(row);
                let as_changed = SeenIn::change(seq, changes.ops.value(row));
                let as_absent = SeenIn::Trail { seq, exists: false };
                match memberships.as_ref().map_or(Membership::In, |all| all[piece][row]) {
                    Membership::In => visit(&key, as_changed, digests),
                    Membership::Out if is_keyless => Ok(()),
                    Membership::Out => visit(&key, as_absent, digests),
                    // The target may rightly have the row, or lack it.
                    Membership::AsBefore | Membership::Unknown => {
                        visit(&key, as_absent, digests)?;
                        visit(&key, as_changed, digests)
                    }
                }
            })?;
        }
        Ok(())
    }
}

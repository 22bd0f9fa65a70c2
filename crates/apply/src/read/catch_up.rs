//! A resumed table catches up in a reading of the trail of its own, from where it was suspended to
//! where the others are. That takes turns with the main reading, and shares its checkpoint. No I/O.

use std::collections::BTreeSet;

use piste_model::{Checkpoint, Seq, Suspension, TableId, TableName, TableState};

/// The resumed tables that stand at one place in the trail.
pub(crate) struct CatchUp {
    pub(super) tables: BTreeSet<TableId>,
    first: Seq,
    /// Where they join the main reading, or the next tables that catch up.
    pub(super) last: Seq,
    /// The checkpoint of the whole apply, in which these tables are still suspended.
    pub(super) whole: Checkpoint,
}

fn resuming(checkpoint: &Checkpoint) -> impl Iterator<Item = (TableId, &Suspension)> {
    checkpoint.suspended().filter(|(_, suspension)| suspension.resuming)
}

impl CatchUp {
    /// `None` if no table has to catch up.
    pub(crate) fn furthest_behind(whole: &Checkpoint) -> Option<Self> {
        let first = resuming(whole).map(|(_, suspension)| suspension.at).min()?;
        let mut tables = BTreeSet::new();
        let mut last = whole.seq;
        for (table, suspension) in resuming(whole) {
            if suspension.at == first {
                tables.insert(table);
            } else {
                last = last.min(suspension.at);
            }
        }
        Some(Self { tables, first, last, whole: whole.clone() })
    }

    /// The checkpoint as it would be if these tables were the only ones.
    pub(super) fn own_checkpoint(&self) -> Checkpoint {
        let own = resuming(&self.whole).filter(|(table, _)| self.tables.contains(table));
        let tables = own.map(|(table, suspension)| (table, suspension.then.clone())).collect();
        Checkpoint { seq: self.first, tables, ..self.whole.clone() }
    }

    /// Notes that DDL has given one of the tables this name in the target.
    pub(super) fn note_target_name(&mut self, table: TableId, name: &TableName) {
        if let Some(TableState::Suspended(suspension)) = self.whole.tables.get_mut(&table) {
            suspension.target = name.clone();
        }
    }

    /// The checkpoint of the whole apply, once the tables' own has become `own`.
    pub(super) fn merge(&self, own: &Checkpoint) -> Checkpoint {
        let mut whole = Checkpoint {
            seq: self.whole.seq,
            point: self.whole.point.clone(),
            tables: self.whole.tables.clone(),
            ..own.clone()
        };
        for &table in &self.tables {
            let state = own.state(table).clone();
            match whole.tables.get_mut(&table) {
                Some(TableState::Suspended(suspension)) if own.seq < self.whole.seq => {
                    suspension.at = own.seq;
                    suspension.then = state;
                }
                _ => whole.set_state(table, state),
            }
        }
        whole
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resumed(at: Seq) -> TableState {
        let name = TableName::new("s", "t");
        TableState::Suspended(Box::new(Suspension {
            name: name.clone(),
            target: name,
            reason: String::new(),
            at,
            then: TableState::EXACT,
            since: at,
            resuming: true,
        }))
    }

    /// Lets the tables that are furthest behind read as far as they may.
    fn catch_up_once(whole: &Checkpoint) -> Checkpoint {
        let catch_up = CatchUp::furthest_behind(whole).unwrap();
        catch_up.merge(&Checkpoint { seq: catch_up.last, ..catch_up.own_checkpoint() })
    }

    #[test]
    fn tables_join_the_next_ones_behind_and_then_the_main_reading() {
        let tables = [(1, resumed(10)), (2, resumed(20))].into();
        let joined = catch_up_once(&Checkpoint { seq: 30, tables, ..Checkpoint::default() });
        let places: Vec<_> = joined.suspended().map(|(_, suspension)| suspension.at).collect();
        assert_eq!((joined.seq, places), (30, vec![20, 20]));
        assert_eq!(catch_up_once(&joined), Checkpoint { seq: 30, ..Checkpoint::default() });
    }
}

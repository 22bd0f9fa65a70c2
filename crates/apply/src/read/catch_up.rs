//! A resumed table catches up in a reading of the trail of its own, from where it was suspended to
//! where the others are. That takes turns with the main reading, and shares its checkpoint. No I/O.

use std::collections::BTreeSet;

use piste_model::{Checkpoint, Seq, Suspension, TableId, TableName, TableState};

/// The resumed tables that stand at one place in the trail.
pub(crate) struct CatchUp {
    pub(super) tables: BTreeSet<TableId>,
    /// They have taken the records through this number.
    after: Seq,
    /// Where they join the main reading, or the next tables that catch up.
    pub(super) through: Seq,
    /// The checkpoint of the whole apply, in which these tables are still suspended.
    pub(super) main_checkpoint: Checkpoint,
}

/// The tables that catch up.
fn resuming(checkpoint: &Checkpoint) -> impl Iterator<Item = (TableId, &Suspension)> {
    checkpoint.suspended().filter(|(table, _)| checkpoint.is_catching_up(*table))
}

impl CatchUp {
    /// The resumed tables that are furthest behind, if there are any.
    pub(crate) fn furthest_behind(main_checkpoint: &Checkpoint) -> Option<Self> {
        let after =
            resuming(main_checkpoint).map(|(_, suspension)| suspension.applied_through).min()?;
        let mut tables = BTreeSet::new();
        let mut through = main_checkpoint.seq;
        for (table, suspension) in resuming(main_checkpoint) {
            if suspension.applied_through == after {
                tables.insert(table);
            } else {
                through = through.min(suspension.applied_through);
            }
        }
        Some(Self { tables, after, through, main_checkpoint: main_checkpoint.clone() })
    }

    /// The checkpoint as it would be if these tables were the only ones.
    pub(super) fn own_checkpoint(&self) -> Checkpoint {
        let own = resuming(&self.main_checkpoint).filter(|(table, _)| self.tables.contains(table));
        let tables =
            own.map(|(table, suspension)| (table, suspension.state_to_resume.clone())).collect();
        Checkpoint { seq: self.after, tables, ..self.main_checkpoint.clone() }
    }

    /// Notes that DDL has given one of the tables this name in the target.
    pub(super) fn note_target_name(&mut self, table: TableId, name: &TableName) {
        if let Some(TableState::Suspended(suspension)) = self.main_checkpoint.tables.get_mut(&table)
        {
            suspension.target = name.clone();
        }
    }

    /// The checkpoint of the whole apply, once the tables' own has become `own`.
    pub(super) fn merge(&self, own: &Checkpoint) -> Checkpoint {
        let mut main_checkpoint = Checkpoint {
            seq: self.main_checkpoint.seq,
            point: self.main_checkpoint.point.clone(),
            tables: self.main_checkpoint.tables.clone(),
            ..own.clone()
        };
        for &table in &self.tables {
            let state = own.state(table).clone();
            match main_checkpoint.tables.get_mut(&table) {
                Some(TableState::Suspended(suspension)) if own.seq < self.main_checkpoint.seq => {
                    suspension.applied_through = own.seq;
                    suspension.state_to_resume = state;
                }
                _ => main_checkpoint.set_state(table, state),
            }
        }
        main_checkpoint
    }
}

#[cfg(test)]
mod tests {
    use piste_model::SuspensionCause;

    use super::*;

    fn resumed(at: Seq) -> TableState {
        let name = TableName::new("s", "t");
        TableState::Suspended(Box::new(Suspension {
            name: name.clone(),
            target: name,
            reason: String::new(),
            applied_through: at,
            state_to_resume: TableState::EXACT,
            failed_at: at,
            resuming: true,
            cause: SuspensionCause::Data,
        }))
    }

    /// Lets the tables that are furthest behind read as far as they may.
    fn catch_up_once(main_checkpoint: &Checkpoint) -> Checkpoint {
        let catch_up = CatchUp::furthest_behind(main_checkpoint).unwrap();
        catch_up.merge(&Checkpoint { seq: catch_up.through, ..catch_up.own_checkpoint() })
    }

    #[test]
    fn tables_join_the_next_ones_behind_and_then_the_main_reading() {
        let tables = [(1, resumed(10)), (2, resumed(20))].into();
        let joined = catch_up_once(&Checkpoint { seq: 30, tables, ..Checkpoint::default() });
        let places: Vec<_> =
            joined.suspended().map(|(_, suspension)| suspension.applied_through).collect();
        assert_eq!((joined.seq, places), (30, vec![20, 20]));
        assert_eq!(catch_up_once(&joined), Checkpoint { seq: 30, ..Checkpoint::default() });
    }
}

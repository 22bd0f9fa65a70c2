//! The steps of DDL that take a table's columns and key from one definition to the next. No I/O.

use piste_connector::{Alteration, ExistingTable, TargetDialect};
use piste_model::{Column, DROPPED_INFIX, Generated, Seq, TableDef};

use crate::bindings::column_of;

/// So much of a dropped column's or table's name fits in its new one, in every target.
const MAX_KEPT_NAME_BYTES: usize = 32;

/// Followed by its id, the name under which a column waits until its new one is free.
const TEMPORARY_COLUMN_PREFIX: &str = "piste_";

pub(super) fn is_temporary_column_name(name: &str) -> bool {
    name.strip_prefix(TEMPORARY_COLUMN_PREFIX).is_some_and(|id| id.parse::<u32>().is_ok())
}

/// The name under which a column or table stays once the record with this number has dropped or
/// replaced it. `id` tells names apart that have to be cut.
pub(super) fn name_aside(name: &str, id: u32, seq: Seq) -> String {
    let kept = &name[..name.floor_char_boundary(MAX_KEPT_NAME_BYTES)];
    if kept == name {
        format!("{kept}{DROPPED_INFIX}{seq}")
    } else {
        format!("{kept}_{id}{DROPPED_INFIX}{seq}")
    }
}

/// Two definitions of one table.
pub(super) struct TableChange<'a> {
    pub(super) old: &'a TableDef,
    pub(super) new: &'a TableDef,
    /// The number of the record that has the new one.
    pub(super) seq: Seq,
}

impl TableChange<'_> {
    /// The steps, all but renaming the table. `fill` gives the value that existing rows have in
    /// the added column at an index.
    pub(super) fn steps(&self, fill: impl Fn(usize) -> Option<String>) -> Vec<Alteration> {
        let new = self.new;
        let mut steps = Vec::new();
        if self.replaces_declared_key() {
            steps.push(Alteration::DropKey);
        }
        // A generated column stands in the way of any change to its inputs, so it goes first.
        for outdated in self.outdated_generated() {
            let now = new.counterpart(self.old, &outdated.column);
            let keeps_values = now.is_some_and(|index| !new.is_generated(index));
            steps.push(Alteration::DropGenerated {
                name: outdated.column.name.clone(),
                keeps_values,
            });
        }
        for was in self.old.columns.iter().filter(|was| self.keeps_aside(was)) {
            steps.push(Alteration::RenameColumn(was.name.clone(), self.name_aside(was)));
        }
        steps.extend(self.renames());
        let (generated, ordinary): (Vec<_>, Vec<_>) =
            (0..new.columns.len()).partition(|&index| new.is_generated(index));
        for index in ordinary {
            steps.extend(self.column_steps(index, &fill));
        }
        steps.extend((0..new.generated.len()).map(Alteration::AddGenerated));
        // A target that cannot compute a column gets its values, if the source logs them.
        for index in generated {
            steps.extend(self.column_steps(index, &fill));
        }
        // Dropping comes last, so that the table always has some column.
        for dropped in self.dropped_columns() {
            steps.push(Alteration::DropColumn(self.interim_name(dropped)));
        }
        steps
    }

    /// Whether an old column's values would be lost, and so stay under another name.
    fn keeps_aside(&self, was: &Column) -> bool {
        let now = self.new.counterpart(self.old, was).map(|index| &self.new.columns[index]);
        self.new.write_mode.keeps_past() && now.is_none_or(|now| !now.widens(was))
    }

    fn name_aside(&self, was: &Column) -> String {
        name_aside(&was.name, was.id, self.seq)
    }

    /// Whether the steps leave a key or NOT NULL to be added, once the table's rows are complete.
    pub(super) fn leaves_constraints(&self) -> bool {
        let needs_not_null = |column: &Column| {
            let allowed_null = self.earlier(column).is_none_or(|was| was.nullable);
            !column.nullable && (allowed_null || self.is_retyped(column))
        };
        self.replaces_declared_key() || self.new.columns.iter().any(needs_not_null)
    }

    /// Whether rows are identified by other columns than before.
    pub(super) fn changes_key(&self) -> bool {
        let loses_values = |&index: &usize| self.keeps_aside(&self.old.columns[index]);
        !self.are_same_columns(&self.old.key, &self.new.key)
            || self.old.key.iter().any(loses_values)
    }

    fn are_same_columns(&self, old: &[usize], new: &[usize]) -> bool {
        let now = old.iter().map(|&index| self.new.counterpart(self.old, &self.old.columns[index]));
        now.eq(new.iter().copied().map(Some))
    }

    /// The old definition's column for one of the new definition.
    fn earlier(&self, column: &Column) -> Option<&Column> {
        let was = &self.old.columns[self.old.counterpart(self.new, column)?];
        (!self.keeps_aside(was)).then_some(was)
    }

    fn is_retyped(&self, column: &Column) -> bool {
        self.earlier(column).is_some_and(|was| {
            was.logical != column.logical
                || was.native != column.native
                || was.collation != column.collation
        })
    }

    fn dropped_columns(&self) -> impl Iterator<Item = &Column> {
        let is_dropped = |was: &&Column| self.new.counterpart(self.old, was).is_none();
        self.old.columns.iter().filter(is_dropped).filter(|was| !self.keeps_aside(was))
    }

    /// Whether the target's key constraint is another one now, or would stand in a step's way.
    fn replaces_declared_key(&self) -> bool {
        let old_key = self.old.declared_key();
        let new_key = self.new.declared_key();
        let is_in_old_key = |generated: &Generated| {
            old_key.iter().any(|&index| self.old.columns[index].id == generated.column.id)
        };
        let is_altered = |&index: &usize| {
            let column = &self.new.columns[index];
            self.is_retyped(column)
                || self.earlier(column).is_some_and(|was| was.nullable != column.nullable)
        };
        !self.are_same_columns(old_key, new_key)
            || self.outdated_generated().any(is_in_old_key)
            || new_key.iter().any(is_altered)
    }

    /// The old generated columns that the new definition does not compute alike, from the same inputs.
    fn outdated_generated(&self) -> impl Iterator<Item = &Generated> {
        self.old.generated.iter().filter(|was| !self.keeps_generated(was))
    }

    fn keeps_generated(&self, was: &Generated) -> bool {
        let is_same = |now: &Generated| {
            let same_fingerprint =
                self.old.object == self.new.object && now.fingerprint == was.fingerprint;
            now.column.name == was.column.name
                && now.column.native == was.column.native
                && (same_fingerprint || now.expression == was.expression)
        };
        let keeps_type = |input: &Column| {
            let now = self.new.counterpart(self.old, input).map(|index| &self.new.columns[index]);
            now.is_some_and(|now| now.native == input.native && now.collation == input.collation)
        };
        let mut inputs = self.old.columns.iter().filter(|column| was.inputs.contains(&column.id));
        self.new.generated.iter().any(is_same) && inputs.all(keeps_type)
    }

    /// The name that an old column has until it is renamed or dropped: a temporary one if the new
    /// definition needs its own, as when names are swapped.
    fn interim_name(&self, was: &Column) -> String {
        let name = was.name.to_lowercase();
        if self.new.columns.iter().any(|now| now.name.to_lowercase() == name) {
            format!("{TEMPORARY_COLUMN_PREFIX}{}", was.id)
        } else {
            was.name.clone()
        }
    }

    fn renames(&self) -> Vec<Alteration> {
        let mut renamed = Vec::new();
        for now in &self.new.columns {
            if let Some(was) = self.earlier(now).filter(|was| was.name != now.name) {
                renamed.push((was, now));
            }
        }
        let mut steps = Vec::new();
        for was in self.dropped_columns().chain(renamed.iter().map(|(was, _)| *was)) {
            let interim = self.interim_name(was);
            if interim != was.name {
                steps.push(Alteration::RenameColumn(was.name.clone(), interim));
            }
        }
        for (was, now) in renamed {
            steps.push(Alteration::RenameColumn(self.interim_name(was), now.name.clone()));
        }
        steps
    }

    fn column_steps(
        &self,
        index: usize,
        fill: impl Fn(usize) -> Option<String>,
    ) -> Vec<Alteration> {
        let column = &self.new.columns[index];
        let Some(was) = self.earlier(column) else {
            return vec![Alteration::AddColumn(index, fill(index))];
        };
        let mut steps = Vec::new();
        if self.is_retyped(column) {
            steps.push(Alteration::Retype { column: index, keeps_values: column.widens(was) });
        }
        // A column that a changed rule has added is missing too, though both definitions have it.
        steps.push(Alteration::AddColumn(index, None));
        if column.nullable && !was.nullable {
            steps.push(Alteration::SetNullable { column: index, nullable: true });
        }
        steps
    }
}

/// The steps that give a table its NOT NULL constraints and its key.
pub(super) fn constraint_steps(table: &TableDef) -> Vec<Alteration> {
    // Other sources may not have the column yet.
    let is_shared = |index: &usize| table.has_shard() && !table.declared_key().contains(index);
    let required = (0..table.columns.len()).filter(|&index| !table.columns[index].nullable);
    let required = required.filter(|index| !is_shared(index));
    let mut steps: Vec<_> =
        required.map(|index| Alteration::SetNullable { column: index, nullable: false }).collect();
    steps.push(Alteration::AddKey);
    steps
}

/// Whether the target's table shows that the step is done, or was never needed.
pub(super) fn is_done<D: TargetDialect>(
    dialect: &D,
    table: &TableDef,
    existing: &ExistingTable,
    step: &Alteration,
) -> bool {
    let named = |name: &str| column_of(dialect, existing, name);
    let at = |index: usize| named(&table.columns[index].name);
    let is_same_dialect = table.dialect == D::DIALECT;
    match step {
        Alteration::Drop | Alteration::Rename(_) => false,
        Alteration::AddColumn(index, fill) => at(*index).is_some() && fill.is_none(),
        Alteration::DropColumn(name) => named(name).is_none(),
        Alteration::RenameColumn(from, to) => named(from).is_none() || named(to).is_some(),
        Alteration::Retype { column, .. } => at(*column).is_some_and(|found| {
            let (wanted, _) = D::column_type(table, *column);
            let has_collation =
                !is_same_dialect || found.collation == table.columns[*column].collation;
            found.generated || (found.sql_type == wanted && has_collation)
        }),
        Alteration::SetNullable { column: index, nullable } => {
            at(*index).is_none_or(|found| found.nullable == *nullable || found.generated)
        }
        Alteration::AddGenerated(_) | Alteration::DropGenerated { .. }
            if !D::COMPUTES_COLUMNS || !is_same_dialect =>
        {
            true
        }
        Alteration::AddGenerated(index) => named(&table.generated[*index].column.name).is_some(),
        Alteration::DropGenerated { name, .. } => named(name).is_none_or(|found| !found.generated),
        Alteration::DropKey => existing.key.is_empty(),
        Alteration::AddKey => !existing.key.is_empty() || table.declared_key().is_empty(),
    }
}

#[cfg(test)]
mod tests {
    use piste_model::LogicalType;

    use super::*;
    use crate::transform::route::tests::table;

    fn rename(from: &str, to: &str) -> Alteration {
        Alteration::RenameColumn(from.into(), to.into())
    }

    /// Without the steps that only make sure that a column is there.
    fn steps(old: &TableDef, new: &TableDef) -> Vec<Alteration> {
        let mut steps = TableChange { seq: 9, old, new }.steps(|_| Some("fill".into()));
        steps.retain(|step| !matches!(step, Alteration::AddColumn(_, None)));
        steps
    }

    #[test]
    fn swapped_names_pass_through_temporary_ones() {
        let old = table(1, "t");
        let mut new = old.clone();
        new.columns[0].name = "v".into();
        new.columns[1].name = "id".into();
        let expected = [("id", "piste_1"), ("v", "piste_2"), ("piste_1", "v"), ("piste_2", "id")];
        assert_eq!(steps(&old, &new), expected.map(|(from, to)| rename(from, to)));
    }

    #[test]
    fn a_column_that_is_dropped_and_added_again_loses_its_values() {
        let old = table(1, "t");
        let mut new = old.clone();
        new.columns[1].id = 3;
        let add = Alteration::AddColumn(1, Some("fill".into()));
        let drop = Alteration::DropColumn("piste_2".into());
        assert_eq!(steps(&old, &new), [rename("v", "piste_2"), add, drop]);
    }

    #[test]
    fn a_retyped_key_is_dropped_first_and_added_later() {
        let old = table(1, "t");
        let mut new = old.clone();
        new.columns[0] = Column::new(1, "id", LogicalType::Int32, "integer", false);
        let retype = Alteration::Retype { column: 0, keeps_values: false };
        assert_eq!(steps(&old, &new), [Alteration::DropKey, retype]);
        assert!(TableChange { seq: 9, old: &old, new: &new }.leaves_constraints());
        assert!(!TableChange { seq: 9, old: &old, new: &old }.leaves_constraints());
    }
}

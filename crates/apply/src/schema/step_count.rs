//! Counts a table's finished steps of DDL anew, when the rules have changed in the middle of them.
//!
//! Other rules or another write mode give other steps, so the old count would skip the wrong ones.

use std::collections::BTreeSet;

use piste_connector::Alteration;
use piste_model::{Result, TableId};

use super::alterations::is_temporary_column_name;
use super::plan::{PlannedAlteration, TablePlan};
use crate::context::Context;
use crate::read::batch_reader::BatchReader;
use crate::transform::routes::Routes;

/// Brings the reader's counts in line with `plans`. Returns the tables whose DDL can only be ended
/// under the rules that it has begun with. `plan_with` plans the same record with other routes.
pub(super) fn recount_steps<'r>(
    context: &Context<'_>,
    reader: &mut BatchReader<'_>,
    plans: &[TablePlan<'r>],
    plan_with: impl Fn(&Routes, &BatchReader<'_>) -> Vec<TablePlan<'r>>,
) -> Result<BTreeSet<TableId>> {
    let mut need_old_rules = BTreeSet::new();
    for (id, rules) in reader.checkpoint().ddl_rules.clone() {
        let old_routes = Routes::new(&context.config.with_rules(&rules)?);
        old_routes.set_substitutes(&reader.checkpoint().substitute_names);
        let old_plans = plan_with(&old_routes, reader);
        let Some(old) = old_plans.iter().find(|plan| plan.id() == id) else { continue };
        let Some(new) = plans.iter().find(|plan| plan.id() == id) else {
            // A new rule excludes the table.
            reader.set_ddl_steps_done(id, None);
            continue;
        };
        let old_count = reader.checkpoint().ddl_steps_done.get(&id).copied().unwrap_or(0);
        let done = &old.steps[..old_count.min(old.steps.len())];
        // A drop is one step at most, under any rules.
        let count =
            if new.definition.is_none() { Some(old_count) } else { count_among(done, &new.steps) };
        match count {
            Some(count) => reader.set_ddl_steps_done(id, Some(count)),
            None => _ = need_old_rules.insert(id),
        }
    }
    Ok(need_old_rules)
}

/// How many of the first `steps` are among those `done`. The later ones are safe to repeat, unless
/// the table or a column has got a name that `steps` do not expect. Then there is no such count.
fn count_among(done: &[PlannedAlteration], steps: &[PlannedAlteration]) -> Option<usize> {
    use Alteration::{DropGenerated, DropKey, Rename, RenameColumn};
    // Other steps give a column by its index, which differs from one plan to the other.
    let goes_by_name = |step: &PlannedAlteration| {
        matches!(step.alteration, Rename(_) | DropKey | DropGenerated { .. } | RenameColumn(..))
    };
    let is_same = |(old, new): &(&_, &_)| old == new && goes_by_name(old);
    let count = done.iter().zip(steps).take_while(is_same).count();
    let gives_unexpected_name = |step: &PlannedAlteration| match &step.alteration {
        Rename(_) => true,
        RenameColumn(_, name) => is_temporary_column_name(name),
        _ => false,
    };
    (!done[count..].iter().any(gives_unexpected_name)).then_some(count)
}

#[cfg(test)]
mod tests {
    use piste_model::TableName;

    use super::*;

    fn step(alteration: Alteration) -> PlannedAlteration {
        PlannedAlteration { table: TableName::new("s", "t"), alteration }
    }

    fn rename(from: &str, to: &str) -> PlannedAlteration {
        step(Alteration::RenameColumn(from.into(), to.into()))
    }

    #[test]
    fn only_the_shared_renames_count_as_done() {
        let steps = || [rename("a", "piste_2"), step(Alteration::AddColumn(1, None))];
        assert_eq!(count_among(&steps(), &steps()), Some(1));
    }

    #[test]
    fn a_plain_rename_is_repeated_after_a_new_step() {
        let steps = [rename("b", "b__dropped_9"), rename("a", "c")];
        assert_eq!(count_among(&[rename("a", "c")], &steps), Some(0));
    }

    #[test]
    fn a_column_under_an_unexpected_temporary_name_has_no_count() {
        assert_eq!(count_among(&[rename("a", "piste_2")], &[rename("a", "a__dropped_9")]), None);
    }
}

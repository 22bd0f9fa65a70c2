//! The DDL that takes a table from one definition to the next. No I/O.

use piste_connector::{Alteration, Target, TargetSchema};
use piste_model::{Column, Generated, TableDef};

use crate::shapes::column_of;

/// The steps, all but renaming the table, and whether constraints are left to add afterwards.
/// Those wait until the table's rows are complete. `fill` gives an added column's value.
pub(crate) fn between(
    old: &TableDef,
    new: &TableDef,
    fill: impl Fn(usize) -> Option<String>,
) -> (Vec<Alteration>, bool) {
    let earlier = |column: &Column| old.counterpart(new, column).map(|index| &old.columns[index]);
    let retyped = |column: &Column| {
        earlier(column).is_some_and(|was| {
            (was.logical, &was.native, &was.collation)
                != (column.logical, &column.native, &column.collation)
        })
    };
    let stale: Vec<_> = old.generated.iter().filter(|was| !is_kept(was, old, new)).collect();
    let is_stale = |column: &Column| stale.iter().any(|was| was.column.id == column.id);
    let old_key = old.declared_key().iter().map(|&index| new.counterpart(old, &old.columns[index]));
    let rekeyed = !old_key.eq(new.declared_key().iter().copied().map(Some))
        || old.declared_key().iter().any(|&index| is_stale(&old.columns[index]))
        || new.declared_key().iter().map(|&index| &new.columns[index]).any(|column| {
            retyped(column) || earlier(column).is_some_and(|was| was.nullable != column.nullable)
        });
    let mut steps = Vec::from_iter(rekeyed.then_some(Alteration::DropKey));
    // A generated column stands in the way of any change to its inputs, so it goes first.
    steps.extend(stale.iter().map(|was| Alteration::DropGenerated {
        name: was.column.name.clone(),
        keeping: new.counterpart(old, &was.column).is_some_and(|index| !new.is_generated(index)),
    }));
    let dropped = old.columns.iter().filter(|column| new.counterpart(old, column).is_none());
    let renamed: Vec<_> = new
        .columns
        .iter()
        .filter_map(|column| Some((earlier(column)?, column)))
        .filter(|(was, now)| was.name != now.name)
        .collect();
    // Names may be swapped, so those that are wanted are vacated first. A table keeps some column.
    let parked = |column: &Column| format!("piste_{}", column.id);
    let wanted = |was: &Column| {
        new.columns.iter().any(|now| now.name.to_lowercase() == was.name.to_lowercase())
    };
    let vacating =
        dropped.clone().chain(renamed.iter().map(|(was, _)| *was)).filter(|was| wanted(was));
    steps.extend(vacating.map(|was| Alteration::RenameColumn(was.name.clone(), parked(was))));
    let interim = |was: &Column| if wanted(was) { parked(was) } else { was.name.clone() };
    steps.extend(
        renamed.iter().map(|(was, now)| Alteration::RenameColumn(interim(was), now.name.clone())),
    );
    let column_steps = |index: usize| {
        let (column, mut steps) = (&new.columns[index], Vec::new());
        let was = earlier(column);
        if let Some(was) = was.filter(|_| retyped(column)) {
            steps.push(Alteration::Retype { column: index, keeping: column.widens(was) });
        }
        // A column that a changed rule has added is missing too, though both definitions have it.
        steps.push(Alteration::AddColumn(index, if was.is_none() { fill(index) } else { None }));
        steps.extend(
            was.filter(|was| column.nullable && !was.nullable)
                .map(|_| Alteration::Nullable(index, true)),
        );
        steps
    };
    let (generated, ordinary): (Vec<_>, Vec<_>) =
        (0..new.columns.len()).partition(|&index| new.is_generated(index));
    steps.extend(ordinary.into_iter().flat_map(column_steps));
    // A target that cannot compute a column gets its values, if the source logs them.
    steps.extend((0..new.generated.len()).map(Alteration::AddGenerated));
    steps.extend(generated.into_iter().flat_map(column_steps));
    steps.extend(dropped.map(|was| Alteration::DropColumn(interim(was))));
    let tightened = new.columns.iter().any(|column| {
        !column.nullable && (retyped(column) || earlier(column).is_none_or(|was| was.nullable))
    });
    (steps, rekeyed || tightened)
}

/// Whether the new definition has the generated column as it was, from the same inputs.
fn is_kept(was: &Generated, old: &TableDef, new: &TableDef) -> bool {
    let input_stays = |column: &Column| {
        let now = new.counterpart(old, column).map(|index| &new.columns[index]);
        now.is_some_and(|now| (&now.native, &now.collation) == (&column.native, &column.collation))
    };
    let is_same = |now: &Generated| {
        let same_fingerprint = old.object == new.object && now.fingerprint == was.fingerprint;
        (&now.column.name, &now.column.native) == (&was.column.name, &was.column.native)
            && (same_fingerprint || now.expression == was.expression)
    };
    let mut inputs = old.columns.iter().filter(|column| was.inputs.contains(&column.id));
    new.generated.iter().any(is_same) && inputs.all(input_stays)
}

pub(crate) fn constraints(table: &TableDef) -> Vec<Alteration> {
    let required = (0..table.columns.len()).filter(|&index| !table.columns[index].nullable);
    required.map(|index| Alteration::Nullable(index, false)).chain([Alteration::AddKey]).collect()
}

/// Whether the table shows that the step is done, or was never needed.
pub(crate) fn is_done<T: Target>(
    target: &T,
    table: &TableDef,
    existing: &TargetSchema,
    step: &Alteration,
) -> bool {
    let find = |name: &str| column_of(target, existing, name);
    let own = |index: usize| find(&table.columns[index].name);
    match step {
        Alteration::Drop | Alteration::Rename(_) => false,
        Alteration::AddColumn(index, fill) => own(*index).is_some() && fill.is_none(),
        Alteration::DropColumn(name) => find(name).is_none(),
        Alteration::RenameColumn(from, to) => find(from).is_none() || find(to).is_some(),
        Alteration::Retype { column, .. } => own(*column).is_some_and(|own| {
            let collated =
                table.dialect != T::DIALECT || own.collation == table.columns[*column].collation;
            own.generated || (own.spelled == T::column_type(table, *column).0 && collated)
        }),
        Alteration::Nullable(index, nullable) => {
            own(*index).is_none_or(|own| own.nullable == *nullable || own.generated)
        }
        Alteration::AddGenerated(_) | Alteration::DropGenerated { .. }
            if !T::COMPUTES_COLUMNS || table.dialect != T::DIALECT =>
        {
            true
        }
        Alteration::AddGenerated(index) => find(&table.generated[*index].column.name).is_some(),
        Alteration::DropGenerated { name, .. } => find(name).is_none_or(|own| !own.generated),
        Alteration::DropKey => existing.key.is_empty(),
        Alteration::AddKey => !existing.key.is_empty() || table.declared_key().is_empty(),
    }
}

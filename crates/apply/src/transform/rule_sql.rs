//! Has the target try the SQL of a table's filters, subsets and formulas, before any row depends on it.

use std::sync::Arc;

use piste_connector::{
    ExistingTable, InlineLimits, Lookup, TableBinding, Target, TargetColumn, WriteBatch,
};
use piste_model::{Error, Result, Role, Rows, TableDef, Term};

use super::lookups::lookup_rows;
use super::route::Route;

/// An error for each of the route's conditions, and one for its formulas, that the target refuses.
/// It changes nothing, and the target need not have the table.
///
/// SQL with a subquery is left out, since it may read a table that the apply has yet to create.
pub async fn refused_rule_sql<T: Target>(target: &T, route: &Route) -> Result<Vec<Error>> {
    let mut refusals = Vec::new();
    let binding = binding_as_created::<T>(&route.table);
    let filters = route.filters.iter().filter_map(|filter| filter.condition.as_ref());
    let subsets = route.subsets.iter().map(|subset| ("subset", &subset.condition));
    let conditions = filters.map(|condition| ("filter", condition)).chain(subsets);
    for (kind, condition) in conditions.filter(|(_, condition)| !has_subquery(condition)) {
        // The line break ends a comment that a condition may close with.
        let enclosed = format!("({condition}\n)");
        let [given, plain] = [&enclosed, "1 = 1"].map(|sql| Lookup::Predicate(&binding, sql));
        let refusal = refusal_of(target, &route.table, given, plain).await?;
        let subject = format!("the {kind} on {} cannot be evaluated", route.name());
        refusals.extend(refusal.map(|error| Error::config(error).context(subject)));
    }
    let table = &route.projection.table;
    let has_subqueries =
        formula_terms(table).any(|term| matches!(term, Term::Sql(sql) if has_subquery(sql)));
    if route.has_formulas() && !has_subqueries {
        let plain = with_null_formulas(table);
        let refusal =
            refusal_of(target, table, Lookup::Formulas(table), Lookup::Formulas(&plain)).await?;
        let subject = format!("a rule's value for {} cannot be computed", route.name());
        refusals.extend(refusal.map(|error| Error::config(error).context(subject)));
    }
    Ok(refusals)
}

fn has_subquery(sql: &str) -> bool {
    sql.to_lowercase().contains("select")
}

fn formula_terms(table: &TableDef) -> impl Iterator<Item = &Term> {
    table.columns.iter().flat_map(|column| match &column.role {
        Role::Formula(terms) => terms.as_slice(),
        _ => &[],
    })
}

fn with_null_formulas(table: &TableDef) -> TableDef {
    let mut table = table.clone();
    for column in &mut table.columns {
        if let Role::Formula(terms) = &mut column.role {
            *terms = vec![Term::Sql("NULL".into())];
        }
    }
    table
}

/// The table as the target would create it.
fn binding_as_created<T: Target>(table: &Arc<TableDef>) -> TableBinding {
    let mut columns = Vec::new();
    for (index, column) in table.columns.iter().enumerate() {
        let (sql_type, logical) = T::column_type(table, index);
        let name = column.name.clone();
        let logical = Some(logical);
        columns.push(TargetColumn {
            name,
            sql_type,
            logical,
            nullable: true,
            ..TargetColumn::default()
        });
    }
    let existing = ExistingTable { columns: columns.clone(), ..ExistingTable::default() };
    TableBinding { table: table.clone(), existing, columns }
}

/// The target's error for the `given` lookup. If it also refuses the `plain` one, which has none of
/// the user's SQL, the cause is another, such as a type that it lacks.
async fn refusal_of(
    target: &impl Target,
    table: &TableDef,
    given: Lookup<'_>,
    plain: Lookup<'_>,
) -> Result<Option<Error>> {
    let Some(refusal) = try_on_nulls(target, table, given).await? else { return Ok(None) };
    let is_refused_anyway = try_on_nulls(target, table, plain).await?.is_some();
    Ok((!is_refused_anyway).then_some(refusal))
}

/// Runs the lookup on one row of NULLs, and returns the error with which the target refuses it.
async fn try_on_nulls(
    target: &impl Target,
    table: &TableDef,
    lookup: Lookup<'_>,
) -> Result<Option<Error>> {
    let mut row = WriteBatch::for_lookup(table, &[lookup_rows(&Rows::nulls(table, 1), |_| false)]);
    row.inline = Some(InlineLimits { rows: 1, bytes: usize::MAX });
    match target.look_up(lookup, row).await {
        Ok(_) => Ok(None),
        Err(error) if error.is_transient() => Err(error),
        Err(error) => target.rollback().await.map(|()| Some(error)),
    }
}

//! Has the target decide which rows are in a table's subset, with one lookup for all of them.

use std::sync::Arc;

use piste_connector::{Lookup, TableBinding, Target, TargetAdmin};
use piste_home::ApplyConfig;
use piste_model::{Error, Op, Result, Role, Rows, TableDef};
use piste_netchange::{KeyNumbers, Trust};

use super::formulas::map_columns;
use super::lookups::{Lookups, RowPlace, Session, columns_named_in, lookup_rows};
use super::route::Route;
use super::transfer::TransferPolicy;
use crate::read::batch::Piece;

/// What a subset's condition says of one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    In,
    Out,
    /// It is an update that repeats none of the values which the condition reads.
    AsBefore,
    /// The source has left out some of those values, or the target cannot hold one.
    Unknown,
}

/// The membership of each row of each piece. The rows have the columns of the replica's table.
pub(super) async fn memberships<T: Target>(
    lookups: &Lookups<'_, T>,
    route: &Route,
    binding: &TableBinding,
    pieces: &[&Rows],
) -> Result<Vec<Vec<Membership>>> {
    let condition = route.subset_condition();
    let condition = condition.ok_or_else(|| Error::internal("the table has no subset"))?;
    let mut named = columns_named_in(&condition, &route.replica_table);
    if named.is_empty() {
        // It may read the row as a whole.
        named.extend(0..route.replica_table.columns.len());
    }
    let distinct = DistinctRows::of(&route.replica_table, &named, pieces)?;
    let mut verdicts = verdicts_without_target::<T>(binding, &named, &distinct.rows);

    let is_asked: Vec<_> = verdicts.iter().map(|verdict| *verdict == Membership::Out).collect();
    let asked: Vec<_> = (0..verdicts.len()).filter(|&row| is_asked[row]).collect();
    if !asked.is_empty() {
        let rows = lookup_rows(&distinct.rows.filter(&is_asked)?, |_| true);
        let lookup = Lookup::Predicate(binding, &condition);
        for (ordinal, _) in lookups.run(lookup, &binding.table, &[rows]).await? {
            let row = asked.get(ordinal);
            let row = row.ok_or_else(|| Error::internal("a lookup has found too many rows"))?;
            verdicts[*row] = Membership::In;
        }
    }
    let of_piece = |numbers: &Vec<usize>| numbers.iter().map(|&number| verdicts[number]).collect();
    Ok(distinct.numbers.iter().map(of_piece).collect())
}

/// The different values that rows have in some columns. Only those go to the target, so it learns
/// nothing else of the rows that stay out.
struct DistinctRows {
    /// With NULL in all other columns.
    rows: Rows,
    /// For each row of each piece: the index of its values in `rows`.
    numbers: Vec<Vec<usize>>,
}

impl DistinctRows {
    fn of(table: &TableDef, columns: &[usize], pieces: &[&Rows]) -> Result<Self> {
        let mut compared = TableDef::new(table.id, table.name.clone(), Vec::new(), Vec::new());
        for &index in columns {
            compared.columns.push(table.columns[index].clone());
        }
        // All columns of a keyless table are compared, but for formulas.
        compared.columns.iter_mut().for_each(|column| column.role = Role::Copied);
        let mut row_numbers = KeyNumbers::new(&compared)?;
        let mut first_places: Vec<RowPlace> = Vec::new();
        let mut numbers = Vec::new();
        let mut narrowed = Vec::new();
        for (piece, rows) in pieces.iter().enumerate() {
            let piece_numbers = row_numbers.number(&rows.select(columns))?;
            for (row, &number) in piece_numbers.iter().enumerate() {
                if number == first_places.len() {
                    first_places.push((piece, row));
                }
            }
            numbers.push(piece_numbers);
            narrowed.push(lookup_rows(rows, |index| columns.contains(&index)).rows);
        }
        if narrowed.is_empty() {
            return Ok(Self { rows: Rows::nulls(table, 0), numbers });
        }
        let rows = Rows::gather(&narrowed.iter().collect::<Vec<_>>(), &first_places)?;
        Ok(Self { rows, numbers })
    }
}

/// The membership of the rows that the target cannot judge, and `Out` for the others.
fn verdicts_without_target<T: Target>(
    binding: &TableBinding,
    named: &[usize],
    rows: &Rows,
) -> Vec<Membership> {
    let verdict = |row| match rows.unchanged_columns(row).count() {
        0 => Membership::Out,
        unchanged if unchanged == named.len() => Membership::AsBefore,
        _ => Membership::Unknown,
    };
    let mut verdicts: Vec<_> = (0..rows.len()).map(verdict).collect();
    for &column in named {
        let is_null = |row| rows.is_null(row, column);
        for (row, _) in binding.invalid_values_in::<T>(rows, column, is_null) {
            verdicts[row] = Membership::Unknown;
        }
    }
    verdicts
}

/// Tells `piste compare` which of the source's rows belong in one table of the target.
pub struct SubsetJudge<'a, T> {
    lookups: Lookups<'a, T>,
    route: Arc<Route>,
    binding: TableBinding,
}

impl<'a, T: TargetAdmin> SubsetJudge<'a, T> {
    /// `binding` is that of the route's whole table.
    pub async fn new(
        target: &'a T,
        config: &'a ApplyConfig,
        route: Arc<Route>,
        binding: TableBinding,
    ) -> Result<Self> {
        target.prepare_lookups(&[route.table.clone(), route.projection.table.clone()]).await?;
        let transfer = TransferPolicy::new::<T>(config, None);
        Ok(Self { lookups: Lookups { session: Session::Reader(target), transfer }, route, binding })
    }

    /// The membership of each row of each set. The rows have the trail's columns.
    pub async fn memberships(&self, trail_rows: &[&Rows]) -> Result<Vec<Vec<Membership>>> {
        let source = &self.route.projection.source;
        let piece =
            |rows: &&Rows| Piece::uniform(source, (*rows).clone(), Op::Insert, Trust::Exact);
        let mut pieces: Vec<_> = trail_rows.iter().map(piece).collect();
        map_columns(&self.lookups, &self.route, &mut pieces).await?;
        let rows: Vec<_> = pieces.iter().map(|piece| &piece.changes.rows).collect();
        memberships(&self.lookups, &self.route, &self.binding, &rows).await
    }
}

//! Reads the cases' tables from the target, on a connection of its own, and judges them.

use std::sync::Arc;

use piste_apply_loop::{Routes, bind_table};
use piste_connector::{ExistingTable, TableBinding, Target, TargetAdmin, TargetDialect};
use piste_databases::with_target;
use piste_model::{Error, Meta, Result, TableName};
use tokio::sync::mpsc;

use super::case::{Case, Event};
use crate::row::{Cell, Row, compare, from_columns};
use crate::temporary_home::{PROCESS_ID, TemporaryHome};

/// Stands in an expected row for any time at which a version has ended.
pub(super) const CLOSED: &str = "closed";

/// For each case, whether its table is as it must end. The outer error is a failure to log in.
pub(super) fn verify(home: &TemporaryHome<'_>, cases: &[Case]) -> Result<Vec<Result<()>>> {
    let config = &home.home.apply_config(PROCESS_ID)?;
    let routes = Routes::new(config);
    home.context.block_on(async {
        with_target!(home.home, config, connect => {
            let target = connect().await?;
            let mut outcomes = Vec::new();
            for case in cases {
                let outcome = verify_case(&target, &routes, case).await;
                outcomes.push(outcome.map_err(|error| error.context(&case.table.name.table)));
            }
            target.close().await;
            Ok(outcomes)
        })
    })
}

async fn verify_case<T: TargetAdmin>(target: &T, routes: &Routes, case: &Case) -> Result<()> {
    let table = case.last_table();
    let is_dropped = matches!(case.event, Some(Event::Drop));
    let is_renamed = table.name != case.table.name;
    if (is_dropped || is_renamed) && describe(target, &case.table.name).await?.is_some() {
        return Err(Error::data("a table of this name is still there"));
    }
    if is_dropped {
        return Ok(());
    }
    let existing = describe(target, &table.name).await?;
    let existing = existing.ok_or_else(|| Error::data("the table is missing"))?;
    let route = routes.of(&Arc::new(table.clone()));
    let route = route.ok_or_else(|| Error::internal("a scratch table has no route"))?;
    if let Some(marker) = route.mode.marker() {
        let binding = bind_table(target, &route.table, existing)?;
        return verify_with_marker(target, &binding, marker, case).await;
    }
    let binding = bind_table(target, &route.replica_table, existing)?;
    if case.event.is_some() {
        verify_shape(target, &binding)?;
    }
    compare(&binding.table.columns, &case.expected, &read_rows(target, &binding).await?)
}

/// Judges a table that keeps its past, by the source's columns and its mode's marker.
async fn verify_with_marker(
    target: &impl TargetAdmin,
    binding: &TableBinding,
    marker: Meta,
    case: &Case,
) -> Result<()> {
    let table = &binding.table;
    let marker_index = table.meta_column(marker);
    let marker_index = marker_index.ok_or_else(|| Error::internal("a table lacks its marker"))?;
    let source_columns = case.last_table().columns.len();
    let mut columns = table.columns[..source_columns].to_vec();
    columns.push(table.columns[marker_index].clone());

    let mut rows = read_rows(target, binding).await?;
    for row in &mut rows {
        let mut cell = row[marker_index].clone();
        if marker == Meta::ValidTo && cell != Cell::Null {
            cell = CLOSED.into();
        }
        row.truncate(source_columns);
        row.push(cell);
    }
    compare(&columns, &case.expected, &rows)
}

async fn describe(target: &impl Target, name: &TableName) -> Result<Option<ExistingTable>> {
    Ok(target.describe(&[name]).await?.pop().flatten())
}

/// Fails unless the table has exactly the columns and the key of its definition.
fn verify_shape<T: TargetDialect>(dialect: &T, binding: &TableBinding) -> Result<()> {
    let TableBinding { table, existing, columns } = binding;
    if let Some(extra) = existing.columns.iter().find(|column| !columns.contains(column)) {
        return Err(Error::data(format!("column {} is still there", extra.name)));
    }
    let declaration = |sql_type: &str, nullable: &bool| {
        format!("{sql_type} {}", if *nullable { "NULL" } else { "NOT NULL" })
    };
    for (index, (defined, found)) in table.columns.iter().zip(columns).enumerate() {
        let (sql_type, _) = T::column_type(table, index);
        let expected = declaration(&sql_type, &defined.nullable);
        let actual = declaration(&found.sql_type, &found.nullable);
        if actual != expected {
            return Err(Error::data(format!(
                "column {} is {actual} and not {expected}",
                found.name
            )));
        }
    }
    let normalize = |name: &String| dialect.normalize_catalog_name(name);
    let expected_key = table.key.iter().map(|&index| normalize(&columns[index].name));
    if !expected_key.eq(existing.key.iter().map(normalize)) {
        return Err(Error::data(format!("its key is ({})", existing.key.join(", "))));
    }
    Ok(())
}

async fn read_rows(target: &impl TargetAdmin, binding: &TableBinding) -> Result<Vec<Row>> {
    let (sender, mut receiver) = mpsc::channel(1);
    let gather = async {
        let mut rows = Vec::new();
        while let Some(piece) = receiver.recv().await {
            rows.extend(from_columns(&binding.table.columns, &piece));
        }
        rows
    };
    let (scanned, rows) = tokio::join!(target.scan(binding, None, sender), gather);
    scanned.map(|()| rows)
}

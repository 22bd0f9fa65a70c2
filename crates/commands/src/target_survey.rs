//! Looks at what a target has for an apply's tables, over one connection. It changes nothing.

use std::sync::Arc;

use piste_apply_loop::{
    Route, Routes, bind_table, check_names_differ, check_rounds_nothing, marker_of_other_past,
    refused_rule_sql,
};
use piste_connector::{ExistingTable, SchemaEditor, Target, Whose};
use piste_databases::with_target;
use piste_home::{ApplyConfig, Home};
use piste_model::{Error, Result, TableName};
use piste_ops::output::block_on;
use piste_rules::preset_markers;

/// What the target has under a table's name.
pub(crate) enum Found {
    Missing,
    /// It cannot take the table's rows.
    Unfit(Error),
    /// It would round some values, so no apply starts to write it.
    Rounding(Error),
    Fit,
}

/// Whether the target is to try the SQL of filters and formulas.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RuleSql {
    Try,
    Skip,
}

pub(crate) struct TargetSurvey {
    pub(crate) tables: Vec<(Arc<Route>, Found)>,
    /// Present if two tables or columns would have one name.
    pub(crate) name_collision: Option<Error>,
    pub(crate) refused_sql: Vec<Error>,
}

impl TargetSurvey {
    /// The names, as the target's catalogue would have them, of the tables that it lacks.
    pub(crate) fn missing_tables(&self, config: &ApplyConfig) -> Vec<TableName> {
        let naming = Routes::new(config);
        let missing = self.tables.iter().filter(|(_, found)| matches!(found, Found::Missing));
        missing.map(|(route, _)| naming.catalog_name(&route.table.name)).collect()
    }
}

pub(crate) fn survey_target(
    home: &Home,
    config: &ApplyConfig,
    routes: &[Arc<Route>],
    rule_sql: RuleSql,
) -> Result<TargetSurvey> {
    block_on(async {
        with_target!(home, config, connect => {
            let target = connect().await?;
            let survey = survey(&target, config, routes, rule_sql).await;
            target.close().await;
            survey
        })
    })
}

/// Those of the target's tables that have rows.
pub(crate) fn tables_with_rows(
    home: &Home,
    config: &ApplyConfig,
    routes: &[Arc<Route>],
) -> Result<Vec<TableName>> {
    block_on(async {
        with_target!(home, config, connect => {
            let target = connect().await?;
            let mut names = Vec::new();
            for route in routes {
                if target.has_rows(&route.table, Whose::Own).await? {
                    names.push(route.table.name.clone());
                }
            }
            target.close().await;
            Ok(names)
        })
    })
}

async fn survey<T: Target>(
    target: &T,
    config: &ApplyConfig,
    routes: &[Arc<Route>],
    rule_sql: RuleSql,
) -> Result<TargetSurvey> {
    let names: Vec<_> = routes.iter().map(|route| &route.table.name).collect();
    let mut tables = Vec::new();
    let mut refused_sql = Vec::new();
    for (route, existing) in routes.iter().zip(target.describe(&names).await?) {
        let found = existing.map_or(Found::Missing, |table| judge(target, config, route, table));
        tables.push((route.clone(), found));
        if rule_sql == RuleSql::Try && route.check_fit().is_ok() {
            refused_sql.extend(refused_rule_sql(target, route).await?);
        }
    }
    let name_collision = check_names_differ(target, routes).err();
    Ok(TargetSurvey { tables, name_collision, refused_sql })
}

fn judge<T: Target>(
    target: &T,
    config: &ApplyConfig,
    route: &Route,
    existing: ExistingTable,
) -> Found {
    if let Some(marker) =
        marker_of_other_past(config, target, route, &existing, Some(&preset_markers()))
    {
        return Found::Unfit(Error::config(format!(
            "the target's {} has past rows by its column {marker}, and writemode={} would take them \
             for current ones. Give the writemode and metanames that wrote them, or rename the table",
            route.table.name, route.mode
        )));
    }
    // The apply adds the meta columns that a table lacks.
    let has_meta_columns = route.table.meta_columns().next().is_some();
    let table = if has_meta_columns { &route.replica_table } else { &route.table };
    match bind_table(target, table, existing) {
        Err(error) => Found::Unfit(error),
        Ok(binding) => {
            check_rounds_nothing::<T>(&binding).map_or_else(Found::Rounding, |()| Found::Fit)
        }
    }
}

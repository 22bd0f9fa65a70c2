//! `preview=1` on an apply: where each table and column would go, and by which rule.

use std::sync::Arc;

use piste_apply_loop::Routes;
use piste_databases::Database;
use piste_home::{ApplyConfig, Connection, Home, Process};
use piste_model::{Result, Role, TableDef};
use piste_ops::output::{Output, block_on, table};
use serde::Serialize;
use serde_json::json;

use crate::results::json_about;
use crate::tables::{survey_source, trail_tables};
use crate::type_notices::type_notices;

/// Where one of the trail's tables would go.
#[derive(Default, Serialize)]
pub(crate) struct TablePreview {
    table: String,
    /// `None` if a rule excludes it.
    target: Option<String>,
    /// The id of the rule that decides the table.
    rule: Option<u32>,
    /// The ids of its filters. `None` if a rule excludes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    filters: Option<Vec<u32>>,
    /// The ids of its subsets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    subsets: Vec<u32>,
    /// `None` for a replica or a staging table, and if a rule excludes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    writemode: Option<&'static str>,
    columns: Vec<ColumnPreview>,
}

/// Where one column would go.
#[derive(Serialize)]
struct ColumnPreview {
    /// `None` if a rule or the write mode adds it.
    column: Option<String>,
    /// `None` if a rule excludes it.
    target: Option<String>,
    #[serde(rename = "type")]
    target_type: Option<String>,
    rule: Option<u32>,
}

pub(crate) fn print(home: &Home, config: &ApplyConfig, output: &mut Output) -> Result<()> {
    let mut sources = trail_tables(home, config)?;
    if sources.is_empty() {
        let capture = home.capture_config(home.capture_named(&config.capture_name)?)?;
        sources = block_on(survey_source(&capture))?.coming_tables(&capture);
    }
    let routes = Routes::new(config);
    let previews = preview_tables(config, &routes, &sources)?;
    let mut notices = routes.unused_settings(&sources);
    notices.extend(type_notices(config, &routes.all(&sources)));

    let mut lines = vec![text_table(&previews)];
    lines.extend(notices.iter().cloned());
    let result = json!({ "tables": previews, "notices": notices });
    output.result(&json_about(Process::apply(config.id), result), lines.join("\n"))
}

pub(crate) fn preview_tables(
    config: &ApplyConfig,
    routes: &Routes,
    sources: &[Arc<TableDef>],
) -> Result<Vec<TablePreview>> {
    sources.iter().map(|source| preview_table(config, routes, source)).collect()
}

pub(crate) fn text_table(previews: &[TablePreview]) -> String {
    table(["SOURCE", "TARGET", "TYPE", "RULE"], previews.iter().flat_map(text_rows))
}

/// The same without the columns.
pub(crate) fn names_table(previews: &[TablePreview]) -> String {
    table(
        ["SOURCE", "TARGET", "MODE", "RULE"],
        previews.iter().flat_map(|preview| text_rows(preview).into_iter().take(1)),
    )
}

fn preview_table(
    config: &ApplyConfig,
    routes: &Routes,
    source: &Arc<TableDef>,
) -> Result<TablePreview> {
    let table = source.name.to_string();
    let Some(route) = routes.of(source) else {
        let rule = config.mapping.excluded_by(&source.name);
        return Ok(TablePreview { table, rule, ..TablePreview::default() });
    };
    route.check_fit()?;
    let types = Database::of(&config.connection)?.column_types(&route.table);
    let mut columns = Vec::new();
    for (index, (column, target_type)) in route.table.columns.iter().zip(types).enumerate() {
        let stored = route.stored.get(index);
        if stored.is_none() && route.table.is_staging() {
            continue;
        }
        let origin = source.columns.iter().find(|origin| origin.id == column.id);
        columns.push(ColumnPreview {
            column: origin.map(|origin| origin.name.clone()),
            target: Some(if matches!(config.connection, Connection::Snowflake(_)) {
                config.naming.spell_column(&column.name)
            } else {
                config.naming.spell(&column.name)
            }),
            target_type: Some(target_type),
            rule: stored.and_then(|&stored| route.projection.column_rules[stored]),
        });
    }
    for (index, column) in source.columns.iter().enumerate() {
        let is_stored = route.table.columns.iter().any(|stored| stored.id == column.id);
        if !is_stored && column.role != Role::Input {
            columns.push(ColumnPreview {
                column: Some(column.name.clone()),
                target: None,
                target_type: None,
                rule: config.mapping.rule_for(source, index),
            });
        }
    }
    Ok(TablePreview {
        table,
        target: Some(routes.catalog_name(&route.table.name).to_string()),
        rule: route.projection.table_rule,
        filters: Some(route.filters.iter().map(|filter| filter.id).collect()),
        subsets: route.subsets.iter().map(|subset| subset.id).collect(),
        writemode: route.mode.keeps_past().then(|| route.mode.name()),
        columns,
    })
}

/// A row for the table, and an indented one for each of its columns.
fn text_rows(preview: &TablePreview) -> Vec<[String; 4]> {
    let rule_text = |rule: Option<u32>| rule.map_or("-".to_owned(), |id| format!("map={id}"));
    let mut settings = Vec::from_iter(preview.writemode.map(|mode| format!("writemode={mode}")));
    settings.extend(preview.subsets.iter().map(|id| format!("subset={id}")));
    let mut rows = vec![[
        preview.table.clone(),
        preview.target.as_deref().unwrap_or("(excluded)").to_owned(),
        settings.join(" "),
        rule_text(preview.rule),
    ]];
    for column in &preview.columns {
        rows.push([
            format!("  {}", column.column.as_deref().unwrap_or("(added)")),
            format!("  {}", column.target.as_deref().unwrap_or("(excluded)")),
            column.target_type.clone().unwrap_or_default(),
            rule_text(column.rule),
        ]);
    }
    rows
}

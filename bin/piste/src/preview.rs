//! What can be said about a process before it runs: `preview=1`, `script=1`, and the checks of `prepare`.

use std::sync::Arc;
use std::time::Duration;

use indicatif::HumanBytes;
use piste_apply_loop::{Route, Routes};
use piste_capture_loop::first_tables_to_capture;
use piste_connector::{Catalog, Inspection, ListedTable, Source, Target};
use piste_databases::{Role, with_source, with_target};
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, ProcessKind, Settings};
use piste_model::{Error, Result, TableDef, TableName};
use piste_trail::Writer;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::processes::result_for;
use crate::requests::capture_state;
use piste_ops::output::block_on;
use piste_ops::output::{Output, table};

/// A process can be prepared while its source is out of reach.
const PATIENCE: Duration = Duration::from_secs(5);

/// The tables that the masks select, as the source has them now.
pub(crate) async fn inspect(config: &CaptureConfig) -> Result<Vec<(ListedTable, Inspection)>> {
    with_source!(config, connect => {
        let mut source = connect(Uuid::nil()).await?;
        let mut listing = source.catalog().tables(&[]).await?;
        let adoptions = first_tables_to_capture(config, &listing)?;
        listing.retain(|listed| adoptions.iter().any(|adoption| adoption.object == listed.object));
        listing.into_iter().zip(source.inspect(&adoptions).await?).map(|(listed, found)| Ok((listed, found?))).collect()
    })
}

pub(crate) fn selected_tables(config: &CaptureConfig) -> Result<Vec<TableName>> {
    Ok(block_on(inspect(config))?.into_iter().map(|(listed, _)| listed.name).collect())
}

/// The tables that the apply's trail defines now.
pub(crate) fn trail_tables(home: &Home, config: &ApplyConfig) -> Result<Vec<Arc<TableDef>>> {
    let state = home
        .find_capture(&config.capture_name)?
        .map(|capture| capture_state(home, capture))
        .transpose()?
        .unwrap_or_default();
    Ok(state.tables.into_values().map(|table| table.definition.table).collect())
}

/// Refuses what would do harm or cannot work, and warns of what will have no effect.
pub(crate) fn check(home: &Home, process: Process, settings: &Settings) -> Result<()> {
    let complete = match process.kind {
        ProcessKind::Capture => {
            settings.capture_config(process.id).map(|config| check_capture(&config))
        }
        ProcessKind::Apply => {
            settings.apply_config(process.id).map(|config| check_apply(home, &config, settings))
        }
        ProcessKind::Merge => settings.connection().map(|_| Ok(())),
    };
    complete.unwrap_or_else(|missing| {
        tracing::warn!("{process} cannot run yet: {missing}");
        Ok(())
    })
}

fn check_capture(config: &CaptureConfig) -> Result<()> {
    if !config
        .settings
        .database_type()?
        .source
        .as_ref()
        .is_some_and(|source| source.checks_side_effects_on_prepare)
    {
        return Ok(());
    }
    let inspected = block_on(async {
        tokio::time::timeout(PATIENCE, inspect(config)).await.map_err(Error::transient)?
    });
    let mut with_rows =
        inspected.into_iter().flatten().filter(|(listed, _)| config.dml.has(&listed.name));
    with_rows.find_map(|(_, found)| found.side_effect).map_or(Ok(()), Err)
}

fn check_apply(home: &Home, config: &ApplyConfig, settings: &Settings) -> Result<()> {
    let mode = settings.get("ddlprocessing").unwrap_or_default();
    if !config.mapping.is_empty() && mode != "map" {
        tracing::warn!(
            "With ddlprocessing={mode}, DDL on the tables that rules rename or change is built through those rules all the same, and DDL on those that they exclude is skipped."
        );
    }
    let tables = trail_tables(home, config)?;
    if !tables.is_empty() {
        Routes::new(config).idle(&tables)?.iter().for_each(|line| tracing::warn!("{line}"));
    }
    Ok(())
}

/// All the SQL that a DBA has to run for the process.
pub(crate) fn script(home: &Home, process: Process, settings: &Settings) -> Result<Vec<String>> {
    if process.kind != ProcessKind::Capture {
        let mut script = block_on(
            piste_databases::Database::of(&settings.connection()?)?
                .prepare(Role::Target, piste_databases::PrepareMode::Script),
        )?;
        script.extend(
            (process.kind == ProcessKind::Merge).then(|| piste_merge_controller::GRANTS.to_owned()),
        );
        return Ok(script);
    }
    let (config, trail) = (&settings.capture_config(process.id)?, home.trail(process.id));
    // Some of the source's objects are named after the trail.
    let id = match trail.end()? {
        Some(end) => end.trail,
        None => home
            .lock_process(process)
            .and_then(|_lock| Ok(Writer::open(&trail, config.segment_bytes)?.trail_id()))?,
    };
    block_on(async {
        let tables: Result<_> = with_source!(config, connect => {
            let mut source = connect(id).await?;
            let mut adoptions = first_tables_to_capture(config, &source.catalog().tables(&[]).await?)?;
            adoptions.retain(|adoption| config.dml.has(&adoption.name));
            source.script(&adoptions).await
        });
        Ok([
            piste_databases::Database::of(&config.connection)?
                .prepare(Role::Source, piste_databases::PrepareMode::Script)
                .await?,
            tables?,
        ]
        .concat())
    })
}

pub(crate) fn print(
    home: &Home,
    process: Process,
    settings: &Settings,
    output: &mut Output,
) -> Result<()> {
    let (result, text) = match process.kind {
        ProcessKind::Capture => of_capture(&settings.capture_config(process.id)?)?,
        ProcessKind::Apply => of_apply(home, &settings.apply_config(process.id)?)?,
        ProcessKind::Merge => {
            return Err(Error::usage("a merge process has no preview: give piste-merge --dry-run"));
        }
    };
    output.result(&result_for(process, result), text)
}

fn of_capture(config: &CaptureConfig) -> Result<(Value, String)> {
    let (mut tables, mut rows, mut metadata, mut load_bytes) =
        (Vec::new(), Vec::new(), Vec::new(), 0);
    for (ListedTable { name, rows: count, bytes, .. }, found) in block_on(inspect(config))? {
        let key: Vec<_> =
            found.table.key.iter().map(|&index| found.table.columns[index].name.as_str()).collect();
        let (loaded, refusal) = (
            config.load_option(&name).is_some(),
            found
                .refusal
                .or(found.side_effect)
                .filter(|_| config.dml.has(&name))
                .map(|refusal| refusal.to_string()),
        );
        let kept = config.mapping.project(&found.table)?;
        let excluded = found.table.columns.iter().filter(|column| {
            kept.iter().all(|kept| kept.table.columns.iter().all(|other| other.id != column.id))
        });
        let left_out: Vec<_> =
            found.left_out.iter().chain(excluded.map(|column| &column.name)).cloned().collect();
        load_bytes += if loaded { bytes } else { 0 };
        let taken =
            [(config.dml.has(&name), "rows"), (config.ddl.has(&name), "DDL"), (loaded, "load")]
                .into_iter()
                .filter_map(|(taken, what)| taken.then_some(what))
                .collect::<Vec<_>>();
        tables.push(json!({ "table": name.to_string(), "rows": count, "bytes": bytes, "key": key, "keyless": key.is_empty(), "captured": taken, "left_out": left_out, "refusal": refusal }));
        let key = if key.is_empty() { "(keyless)".to_owned() } else { key.join(", ") };
        rows.push([
            name.to_string(),
            count.to_string(),
            HumanBytes(bytes).to_string(),
            key,
            if refusal.is_some() { "refused".into() } else { taken.join(", ") },
            left_out.join(", "),
        ]);
        metadata.extend(refusal.map(|refusal| format!("Cannot be captured: {refusal}")));
    }
    let effects = config
        .settings
        .database_type()?
        .source
        .as_ref()
        .map_or(&[][..], |source| source.effects_of_capturing);
    metadata.push(format!(
        "The load needs up to {} of trail disk, until every apply has taken it.",
        HumanBytes(load_bytes)
    ));
    metadata.push(format!("What the application will notice:\n  {}", effects.join("\n  ")));
    let text = format!(
        "{}\n{}",
        table(["TABLE", "ROWS", "BYTES", "KEY", "CAPTURED", "LEFT OUT"], rows),
        metadata.join("\n")
    );
    Ok((json!({ "tables": tables, "trail_bytes": load_bytes, "effects": effects }), text))
}

/// The types come from the target's code alone, so `_connect` is never called.
fn column_types<T: Target>(_connect: impl AsyncFn() -> Result<T>, route: &Route) -> Vec<String> {
    (0..route.table.columns.len()).map(|index| T::column_type(&route.table, index).0).collect()
}

fn of_apply(home: &Home, config: &ApplyConfig) -> Result<(Value, String)> {
    let (sources, routes) = (trail_tables(home, config)?, Routes::new(config));
    if sources.is_empty() {
        return Err(Error::config(format!(
            "a preview reads the trail, and capture {} has not defined any table yet. Run it first",
            config.capture_name
        )));
    }
    let (mut tables, mut rows, rule_text) = (Vec::new(), Vec::new(), |rule: Option<u32>| {
        rule.map_or("-".to_owned(), |id| format!("map={id}"))
    });
    for source in &sources {
        let Some(route) = routes.of(source)? else {
            let rule = config.mapping.excluded_by(&source.name);
            tables.push(json!({ "table": source.name.to_string(), "target": null, "rule": rule, "columns": [] }));
            rows.push([
                source.name.to_string(),
                "(excluded)".into(),
                String::new(),
                rule_text(rule),
            ]);
            continue;
        };
        let (target, types) = (
            routes.spelled(&route.table.name).to_string(),
            with_target!(home, config, connect => column_types(connect, &route)),
        );
        rows.push([
            source.name.to_string(),
            target.clone(),
            String::new(),
            rule_text(route.projection.table_rule),
        ]);
        let kept = route.current.columns.iter().zip(types).zip(&route.stored).map(
            |((column, kind), &index)| {
                let own = source
                    .columns
                    .iter()
                    .find(|own| own.id == column.id)
                    .map(|own| own.name.clone());
                (
                    own,
                    Some((config.naming.spell(&column.name), kind)),
                    route.projection.column_rules[index],
                )
            },
        );
        let excluded = source.columns.iter().enumerate().filter(|(_, own)| {
            own.role != piste_model::Role::Input
                && route.table.columns.iter().all(|column| column.id != own.id)
        });
        let mut columns = Vec::new();
        for (own, now, rule) in kept.chain(excluded.map(|(index, own)| {
            (Some(own.name.clone()), None, config.mapping.rule_for(source, index))
        })) {
            let (name, kind) = now.unzip();
            columns.push(json!({ "column": own, "target": name, "type": kind, "rule": rule }));
            rows.push([
                format!("  {}", own.unwrap_or("(added)".into())),
                format!("  {}", name.unwrap_or("(excluded)".into())),
                kind.unwrap_or_default(),
                rule_text(rule),
            ]);
        }
        let filters: Vec<_> = route.filters.iter().map(|filter| filter.id).collect();
        tables.push(json!({ "table": source.name.to_string(), "target": target, "rule": route.projection.table_rule, "filters": filters, "columns": columns }));
    }
    let notices = routes.idle(&sources)?;
    let text = [vec![table(["SOURCE", "TARGET", "TYPE", "RULE"], rows)], notices.clone()]
        .concat()
        .join("\n");
    Ok((json!({ "tables": tables, "notices": notices }), text))
}

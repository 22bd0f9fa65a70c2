use super::*;
use crate::fixtures::{captured, config, orders};

const FOLLOWS_DDL: (&str, &str) = ("ddlinclude", "shop.%");

/// `shop.orders (id, note)`, as it first enters the trail.
fn first_version(config: &CaptureConfig) -> CapturedTable {
    let cause = Cause { capture_enabled: true, ..Cause::default() };
    captured(define(config, None, orders(&["id", "note"]), cause).unwrap())
}

fn column_names(table: &TableDef) -> Vec<&str> {
    table.columns.iter().map(|column| column.name.as_str()).collect()
}

fn altered() -> Cause {
    let statements = vec!["ALTER TABLE".to_owned()];
    Cause { ddl: Ddl { statements, complete: true, ..Ddl::default() }, ..Cause::default() }
}

fn loading(option: LoadOption, applies: Option<Vec<u32>>) -> Cause {
    Cause { load: Some(LoadPlan { applies, ..LoadPlan::for_all(option) }), ..Cause::default() }
}

#[test]
fn followed_ddl_reaches_the_targets() {
    let config = config(&[FOLLOWS_DDL]);
    let earlier = first_version(&config);
    assert_eq!(earlier.definition.ddl, None);

    let now = orders(&["id", "note", "total"]);
    let definition = define(&config, Some(&earlier), now, altered()).unwrap();
    assert_eq!(definition.table.version, 2);
    assert_eq!(column_names(&definition.table), ["id", "note", "total"]);
    assert_eq!(definition.ddl, Some(altered().ddl));
}

#[test]
fn a_table_outside_the_ddl_masks_is_frozen_until_it_is_recreated() {
    let config = config(&[]);
    let now = orders(&["id", "remark", "total"]);
    let frozen = define(&config, Some(&first_version(&config)), now.clone(), altered()).unwrap();
    assert_eq!(column_names(&frozen.table), ["id", "note"]);
    assert_eq!(column_names(frozen.source()), ["id", "remark", "total"]);
    assert_eq!(
        frozen.metadata.drift,
        ["column note was renamed to remark", "column total was added"]
    );
    assert_eq!(frozen.ddl, None);

    let cause = loading(LoadOption::Recreate, None);
    let recreated = define(&config, Some(&captured(frozen)), now, cause).unwrap();
    assert_eq!(column_names(&recreated.table), ["id", "remark", "total"]);
    assert!(recreated.metadata.drift.is_empty());
}

#[test]
fn a_frozen_table_gains_the_columns_of_a_new_key() {
    let config = config(&[]);
    let mut now = orders(&["id", "note", "total", "region"]);
    Arc::make_mut(&mut now.table).key = vec![3, 0];
    let frozen = define(&config, Some(&first_version(&config)), now, altered()).unwrap();
    assert_eq!(column_names(&frozen.table), ["id", "note", "region"]);
    assert_eq!(frozen.table.key, [2, 0]);
}

#[test]
fn rules_keep_the_statements_out_of_the_trail() {
    let config = config(&[FOLLOWS_DDL, ("map", "1,rule=(shop.orders.note:NULL)")]);
    let now = orders(&["id", "note", "total"]);
    let definition = define(&config, Some(&first_version(&config)), now, altered()).unwrap();
    assert_eq!(column_names(&definition.table), ["id", "total"]);
    assert_eq!(definition.ddl, Some(Ddl::default()));
}

#[test]
fn only_enabling_capture_ends_a_pause() {
    let config = config(&[]);
    let mut earlier = first_version(&config);
    earlier.definition.metadata.pause = Some(Pause::UntilReloaded);
    let redefine = |cause| define(&config, Some(&earlier), orders(&["id", "note"]), cause).unwrap();

    let still_paused = redefine(loading(LoadOption::Truncate, None));
    assert_eq!(still_paused.metadata.pause, Some(Pause::UntilReloaded));
    assert_eq!(still_paused.load, None);

    let enabled = redefine(Cause { capture_enabled: true, ..loading(LoadOption::Truncate, None) });
    assert_eq!(enabled.metadata.pause, None);
    assert!(enabled.load.is_some());
}

#[test]
fn only_a_load_that_replaces_the_rows_for_all_ends_the_need_for_one() {
    let config = config(&[]);
    let mut earlier = first_version(&config);
    earlier.definition.metadata.needs_reload = Some("values are missing".to_owned());
    let needs_reload_after = |cause| {
        let definition = define(&config, Some(&earlier), orders(&["id", "note"]), cause).unwrap();
        definition.metadata.needs_reload.is_some()
    };
    assert!(needs_reload_after(loading(LoadOption::Append, None)));
    assert!(needs_reload_after(loading(LoadOption::Truncate, Some(vec![1]))));
    assert!(!needs_reload_after(loading(LoadOption::Truncate, None)));
}

#[test]
fn an_unfinished_load_is_merged_into_the_next() {
    let config = config(&[]);
    let mut earlier = first_version(&config);
    earlier.definition.load = loading(LoadOption::Append, Some(vec![1])).load;
    let applies_of_next_load = |earlier: &CapturedTable| {
        let cause = loading(LoadOption::Truncate, Some(vec![2]));
        let definition = define(&config, Some(earlier), orders(&["id", "note"]), cause).unwrap();
        definition.load.unwrap().applies
    };
    assert_eq!(applies_of_next_load(&earlier), Some(vec![2]));
    earlier.load = LoadPhase::Planned;
    assert_eq!(applies_of_next_load(&earlier), Some(vec![1, 2]));
}

#[test]
fn an_option_that_erases_rows_holds_only_for_the_applies_that_it_was_chosen_for() {
    let load = |option, applies| LoadPlan { applies, ..LoadPlan::for_all(option) };
    let keep = load(LoadOption::Append, Some(vec![1]));
    let merged = merge_loads(keep.clone(), load(LoadOption::Recreate, Some(vec![2])));
    let options = [1, 2, 3].map(|apply| merged.for_apply(apply).map(|load| load.option));
    assert_eq!(options, [Some(LoadOption::Append), Some(LoadOption::Recreate), None]);
    let for_all = load(LoadOption::Recreate, None);
    assert_eq!(merge_loads(keep, for_all.clone()), for_all);
}

#[test]
fn a_column_that_is_renamed_into_or_out_of_a_rule_needs_a_reload() {
    let reason = |rule, columns: &[&str]| {
        let config = config(&[FOLLOWS_DDL, ("map", rule)]);
        let definition = define(&config, Some(&first_version(&config)), orders(columns), altered());
        definition.unwrap().metadata.needs_reload
    };
    let expected = Some("other rules now apply to column remark".to_owned());
    assert_eq!(reason("1,rule=(%.%.note:NULL)", &["id", "remark"]), expected);
    assert_eq!(reason("1,rule=(%.%.remark:%.%.remark,value=hash)", &["id", "remark"]), expected);
    assert_eq!(reason("1,rule=(%.%.note:NULL)", &["id", "note", "total"]), None);
    assert_eq!(reason("1,rule=(%.%.remark:NULL)", &["id", "remark"]), None);
}

use std::time::SystemTime;

use piste_home::RequestKind;
use piste_model::TableName;

use super::*;
use crate::define::{Cause, define};
use crate::fixtures::{FINGERPRINT, ORDERS_OBJECT, captured, config, orders};

/// A trail that is up to date with these settings, and has `shop.orders` loaded.
fn trail(config: &CaptureConfig) -> CaptureState {
    let cause = Cause { capture_enabled: true, already_loaded: true, ..Cause::default() };
    let definition = define(config, None, orders(&["id"]), cause).unwrap();
    CaptureState {
        tables: [(1, captured(definition))].into(),
        last_table_id: 1,
        parameters: changed_masks(config, &CaptureState::default()),
        ..CaptureState::default()
    }
}

/// A table of ten rows.
fn listed(schema: &str, table: &str, object: i64) -> ListedTable {
    ListedTable {
        name: TableName::new(schema, table),
        object,
        rows: 10,
        bytes: 0,
        schema_fingerprint: FINGERPRINT.to_owned(),
        finding: CatalogFinding::Unchanged,
    }
}

fn listed_orders() -> ListedTable {
    listed("shop", "orders", ORDERS_OBJECT)
}

fn reload_of_orders(apply: Option<u32>) -> Request {
    let tables = "shop.orders".to_owned();
    let action = RequestKind::reload(tables, Some(LoadOption::Truncate), apply);
    Request { id: Uuid::from_u128(7), made: SystemTime::UNIX_EPOCH, action }
}

fn plan(config: &CaptureConfig, listing: &[ListedTable], requests: &[Request]) -> Plan {
    Plan::new(config, &trail(config), listing, requests).unwrap()
}

fn only<T>(items: &[T]) -> &T {
    assert_eq!(items.len(), 1);
    &items[0]
}

fn load_option(new: &TableToEnable) -> Option<LoadOption> {
    new.load.as_ref().map(|load| load.option)
}

#[test]
fn nothing_is_planned_while_nothing_changes() {
    let listing = [listed_orders(), listed("other", "unselected", 200)];
    assert!(plan(&config(&[]), &listing, &[]).is_empty());
}

#[test]
fn a_new_table_joins_only_within_the_ddl_masks() {
    let listing = [listed_orders(), listed("shop", "items", 200)];
    let outside = plan(&config(&[]), &listing, &[]);
    assert!(outside.is_empty());
    assert!(only(&outside.notices).starts_with("shop.items is new"));

    let within = plan(&config(&[("ddlinclude", "shop.%")]), &listing, &[]);
    let new = only(&within.to_enable);
    assert_eq!(new.table.id, 2);
    assert_eq!(new.reason, EnableReason::Created);
    assert_eq!(load_option(new), Some(LoadOption::Unstated));
}

#[test]
fn wider_masks_take_in_a_table_that_was_there_before() {
    let state = trail(&config(&[("dmlinclude", "shop.orders")]));
    let listing = [listed_orders(), listed("shop", "items", 200)];
    let plan = Plan::new(&config(&[]), &state, &listing, &[]).unwrap();
    assert_eq!(only(&plan.to_enable).reason, EnableReason::Selected);
    assert_eq!(Vec::from_iter(plan.changed_masks.keys()), ["dmlinclude"]);
}

#[test]
fn a_table_that_is_not_listed_was_dropped() {
    let plan = plan(&config(&[]), &[], &[]);
    assert!(matches!(only(&plan.changes).change_kind, SchemaChangeKind::Dropped));
}

#[test]
fn the_same_object_under_another_name_was_renamed() {
    let plan = plan(&config(&[]), &[listed("shop", "sales", ORDERS_OBJECT)], &[]);
    let SchemaChangeKind::Altered { now, .. } = &only(&plan.changes).change_kind else {
        panic!("it was not altered");
    };
    assert_eq!(now.table.name.table, "sales");
    assert!(plan.to_enable.is_empty());
}

#[test]
fn a_rebuilt_table_reloads_by_itself_only_if_it_is_small() {
    let listing = [listed("shop", "orders", 200)];
    let small = plan(&config(&[("autoreloadrows", "10")]), &listing, &[]);
    let new = only(&small.to_enable);
    assert_eq!((new.table.id, new.table.object), (1, 200));
    assert_eq!(new.reason, EnableReason::AutoReload(REBUILT.to_owned()));
    assert_eq!(load_option(new), Some(LoadOption::Truncate));

    let large = plan(&config(&[("autoreloadrows", "9")]), &listing, &[]);
    assert!(large.to_enable.is_empty());
    assert!(matches!(only(&large.changes).change_kind, SchemaChangeKind::NeedsReload(_)));
}

#[test]
fn only_a_reload_for_every_apply_starts_over_with_the_table() {
    let config = config(&[]);
    let for_all = plan(&config, &[listed_orders()], &[reload_of_orders(None)]);
    assert_eq!(only(&for_all.to_enable).reason, EnableReason::Requested);
    assert!(for_all.replaces_all(&trail(&config)));

    let for_one = plan(&config, &[listed_orders()], &[reload_of_orders(Some(3))]);
    assert!(for_one.to_enable.is_empty());
    assert_eq!(only(&for_one.loads_for_some_applies).1.applies, Some(vec![3]));
    assert!(!for_one.replaces_all(&trail(&config)));
}

#[test]
fn a_request_that_the_trail_has_carried_out_is_not_planned_again() {
    let config = config(&[]);
    let request = reload_of_orders(None);
    let state = CaptureState { requests: vec![request.id], ..trail(&config) };
    assert!(Plan::new(&config, &state, &[listed_orders()], &[request]).unwrap().is_empty());
}

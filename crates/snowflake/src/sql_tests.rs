//! Snapshots of the whole statements that piste sends for each kind of write, lookup and DDL.

use std::sync::Arc;

use piste_connector::{
    Action, Alteration, ExistingTable, IfExists, InlineLimits, TableBinding, TargetColumn, Write,
    WriteBatch,
};
use piste_home::Naming;
use piste_model::{
    CellState, Column, Destination, LoadOption, LogicalType, Role, Rows, RowsBuilder, TableDef,
    TableName, Term,
};
use piste_netchange::{NetOp, NetRows};

use crate::alter::{AlterPlan, plan_alteration};
use crate::catalog::DescribedTable;
use crate::names::ObjectNames;
use crate::plan::{FileAccess, plan_write};
use crate::retype::{RetypeStep, plan_retype};
use crate::setup::setup_script;
use crate::statements::TableSql;

/// In a test's rows: a cell that the source did not send again.
const UNCHANGED: &str = "<unchanged>";

pub(crate) fn names() -> ObjectNames {
    ObjectNames::new("dwh", 1, "shop", Naming::Fold)
}

fn table(name: &str, columns: &[(&str, LogicalType)], key: &[usize]) -> TableDef {
    let mut definitions = Vec::new();
    for (index, &(name, logical)) in columns.iter().enumerate() {
        let nullable = !key.contains(&index);
        definitions.push(Column::new(index as u32 + 1, name, logical, "", nullable));
    }
    TableDef::new(7, TableName::new("dbo", name), definitions, key.to_vec())
}

fn orders() -> TableDef {
    let columns = [
        ("id", LogicalType::Int32),
        ("the \"note\"", LogicalType::Text { max_chars: Some(40) }),
        ("photo", LogicalType::Binary { max_bytes: None }),
    ];
    table("orders", &columns, &[0])
}

fn keyless_events() -> TableDef {
    let columns = [("at", LogicalType::TimestampOffset { digits: 7 }), ("body", LogicalType::Json)];
    table("events", &columns, &[])
}

fn rows(columns: &[Column], cells: &[&[&str]]) -> Rows {
    let mut builder = RowsBuilder::new(columns);
    for row in cells {
        for (column, &cell) in row.iter().enumerate() {
            match cell {
                UNCHANGED => builder.push_cell_state(column, CellState::Unchanged),
                "NULL" => builder.push_text(column, None),
                text => builder.push_text(column, Some(text)),
            }
        }
        builder.end_row();
    }
    builder.finish()
}

fn net_rows(table: &TableDef, changes: &[(NetOp, &[&str])]) -> NetRows {
    let cells: Vec<_> = changes.iter().map(|(_, cells)| *cells).collect();
    NetRows {
        ops: changes.iter().map(|(op, _)| *op).collect(),
        seqs: vec![0; changes.len()],
        rows: rows(&table.columns, &cells),
        pre_image_keys: None,
    }
}

fn one_of_each_op() -> WriteBatch {
    let changes: [(NetOp, &[&str]); 3] = [
        (NetOp::Insert, &["10", r"it's a \", "00FF"]),
        (NetOp::Update, &["9", "NULL", "NULL"]),
        (NetOp::Delete, &["-2", "NULL", "NULL"]),
    ];
    WriteBatch::changes(&orders(), &[net_rows(&orders(), &changes)])
}

/// An update of order 5 without its photo, whose key was `pre_image_key` before the batch.
fn update_with_unchanged_cell(pre_image_key: &str) -> WriteBatch {
    let table = orders();
    let mut changes = net_rows(&table, &[(NetOp::Upsert, &["5", "new", UNCHANGED])]);
    changes.pre_image_keys = Some(rows(&table.columns[..1], &[&[pre_image_key]]));
    WriteBatch::changes(&table, &[changes])
}

fn two_loaded_orders() -> WriteBatch {
    let table = orders();
    let piece = rows(&table.columns, &[&["1", "a", "NULL"], &["2", "b", "AB"]]);
    WriteBatch::plain(&table, vec![piece])
}

fn inline(batch: WriteBatch, rows_per_statement: usize) -> WriteBatch {
    let limits = InlineLimits { rows: rows_per_statement, bytes: 1 << 20 };
    WriteBatch { inline: Some(limits), ..batch }
}

/// Replaces what differs between runs or compilers: tokens, hashes and UUIDs.
fn without_random_parts(sql: &str) -> String {
    let is_hex = |character: char| character.is_ascii_hexdigit() || character == '-';
    let mut stable = sql.to_owned();
    for run in sql.split(|character| !is_hex(character)) {
        if run.len() == 16 || run.len() == 36 {
            stable = stable.replace(run, "[random]");
        }
    }
    stable
}

fn script(statements: impl IntoIterator<Item = String>) -> String {
    let statements: Vec<_> = statements.into_iter().map(|sql| format!("{sql};")).collect();
    without_random_parts(&statements.join("\n\n"))
}

/// The statements that carry out these actions on a table.
fn planned(table: TableDef, actions: impl IntoIterator<Item = Action>) -> String {
    planned_with(FileAccess::Query, table, actions)
}

fn planned_with(
    file_access: FileAccess,
    table: TableDef,
    actions: impl IntoIterator<Item = Action>,
) -> String {
    let table = Arc::new(table);
    let binding =
        Arc::new(TableBinding { table, existing: ExistingTable::default(), columns: Vec::new() });
    let mut statements = Vec::new();
    for action in actions {
        let prepared =
            plan_write(&Write { binding: binding.clone(), action }, &names(), file_access).unwrap();
        statements.extend(prepared.statements.into_iter().map(|statement| statement.sql));
    }
    script(statements)
}

#[test]
fn changes_in_bulk() {
    insta::assert_snapshot!(planned(orders(), [Action::Change(one_of_each_op())]));
}

#[test]
fn changes_in_bulk_through_a_stage_without_a_format() {
    let change = Action::Change(one_of_each_op());
    insta::assert_snapshot!(planned_with(FileAccess::Copy, orders(), [change]));
}

#[test]
fn changes_inline() {
    insta::assert_snapshot!(planned(orders(), [Action::Change(inline(one_of_each_op(), 2))]));
}

#[test]
fn unchanged_cells_under_the_same_key() {
    let change = Action::Change(inline(update_with_unchanged_cell("5"), 10));
    insta::assert_snapshot!(planned(orders(), [change]));
}

#[test]
fn unchanged_cells_under_a_changed_key() {
    let change = Action::Change(inline(update_with_unchanged_cell("4"), 10));
    insta::assert_snapshot!(planned(orders(), [change]));
}

#[test]
fn key_ranges_only_for_columns_that_sort_alike() {
    let columns = [
        ("day", LogicalType::Date),
        ("any_number", LogicalType::Number),
        ("ratio", LogicalType::Float32),
        ("optional", LogicalType::Uint8),
    ];
    let mut table = table("readings", &columns, &[0, 1, 2, 3]);
    table.columns[3].nullable = true;
    let first = net_rows(&table, &[(NetOp::DeleteIfExists, &["2024-03-01", "10", "0.5", "1"])]);
    let second = net_rows(&table, &[(NetOp::DeleteIfExists, &["2023-12-31", "9", "1.5", "NULL"])]);
    let batch = WriteBatch::changes(&table, &[first, second]);
    insta::assert_snapshot!(planned(table, [Action::Change(batch)]));
}

#[test]
fn changes_of_a_keyless_table() {
    let table = keyless_events();
    let changes = net_rows(&table, &[(NetOp::Delete, &["NULL", "{}"])]);
    let batch = WriteBatch::changes(&table, &[changes]);
    insta::assert_snapshot!(planned(table, [Action::Change(batch)]));
}

#[test]
fn loads() {
    let actions = [
        Action::Empty(Destination::Table),
        Action::Append(Destination::Table, two_loaded_orders()),
        Action::Append(Destination::Table, inline(two_loaded_orders(), 1)),
        Action::Empty(Destination::Scratch),
        Action::Append(Destination::Scratch, two_loaded_orders()),
    ];
    insta::assert_snapshot!(planned(orders(), actions));
}

#[test]
fn publishing_a_keyed_table() {
    let options = [LoadOption::Append, LoadOption::Delete, LoadOption::Truncate];
    insta::assert_snapshot!(planned(orders(), options.map(Action::Publish)));
}

#[test]
fn publishing_a_keyless_table() {
    insta::assert_snapshot!(planned(keyless_events(), [Action::Publish(LoadOption::Append)]));
}

#[test]
fn publishing_a_staging_table() {
    let table = piste_model::staging::extend(&orders());
    insta::assert_snapshot!(planned(table, [Action::Publish(LoadOption::Truncate)]));
}

#[test]
fn lookups() {
    let mut table = orders();
    table.columns[1].role = Role::Formula(vec![Term::Sql("'#' || ".into()), Term::Input(1)]);
    table.columns[2].role = Role::Formula(vec![Term::Sql("NULL".into())]);
    let sql = TableSql::new(&names(), &table);
    insta::assert_snapshot!(script([
        sql.count_matches("WORK"),
        sql.evaluate_predicate("WORK", &one_of_each_op().op_counts, "id > 3", &[]),
        sql.evaluate_predicate("WORK", &update_with_unchanged_cell("4").op_counts, "id > 3", &[]),
        sql.evaluate_formulas("WORK"),
    ]));
}

#[test]
fn creating_tables() {
    let mut nullable_key = orders();
    nullable_key.columns[0].nullable = true;
    let staging = piste_model::staging::extend(&orders());
    insta::assert_snapshot!(script([
        TableSql::new(&names(), &orders()).create_target(IfExists::Keep),
        TableSql::new(&names(), &nullable_key).create_target(IfExists::Replace),
        TableSql::new(&names(), &keyless_events()).create_target(IfExists::Keep),
        TableSql::new(&names(), &staging).create_target(IfExists::Keep),
        TableSql::new(&names(), &orders()).create_work_table(&names().work_table(&orders())),
        TableSql::new(&names(), &orders()).create_scratch_table(&names().scratch_table(7)),
    ]));
}

#[test]
fn every_type() {
    let columns = [
        ("boolean", LogicalType::Boolean),
        ("uint8", LogicalType::Uint8),
        ("int16", LogicalType::Int16),
        ("int64", LogicalType::Int64),
        ("decimal", LogicalType::Decimal { precision: 12, scale: 2 }),
        ("fraction", LogicalType::Decimal { precision: 38, scale: 38 }),
        ("number", LogicalType::Number),
        ("float", LogicalType::Float32),
        ("date", LogicalType::Date),
        ("time", LogicalType::Time { digits: 3 }),
        ("timestamp", LogicalType::Timestamp { digits: 7 }),
        ("instant", LogicalType::Instant { digits: 6 }),
        ("binary", LogicalType::Binary { max_bytes: Some(8) }),
        ("uuid", LogicalType::Uuid),
        ("json", LogicalType::Json),
    ];
    let mut table = table("types", &columns, &[]);
    for column in &mut table.columns {
        column.role = Role::Formula(vec![Term::Sql("x".into())]);
    }
    let sql = TableSql::new(&names(), &table);
    insta::assert_snapshot!(script([
        sql.create_target(IfExists::Keep),
        sql.evaluate_formulas("WORK")
    ]));
}

fn existing_column(name: &str, data_type: &str) -> TargetColumn {
    TargetColumn { name: name.into(), sql_type: data_type.into(), ..TargetColumn::default() }
}

/// The statements for these alterations, each after a comment that names it.
fn altered(table: &TableDef, alterations: &[Alteration]) -> String {
    let existing = ExistingTable {
        columns: vec![existing_column("ID", "NUMBER(10,0)")],
        key: vec!["ID".into()],
        ..ExistingTable::default()
    };
    let mut sections = Vec::new();
    for alteration in alterations {
        let sql = match plan_alteration(&names(), table, &existing, alteration).unwrap() {
            AlterPlan::Statements(statements) => script(statements),
            AlterPlan::DropKey { drop_primary_key, drop_unique_key } => {
                format!("{drop_primary_key};\n-- or else\n{drop_unique_key};")
            }
            AlterPlan::Retype { column, new_type, on_cast_failure } => {
                format!("-- {column} becomes {new_type}; if a cast fails: {on_cast_failure:?}")
            }
        };
        sections.push(format!("-- {}\n{sql}", alteration.describe(table)));
    }
    sections.join("\n\n")
}

#[test]
fn altering_a_table() {
    let alterations = [
        Alteration::Drop,
        Alteration::Rename(TableName::new("archive", "old orders")),
        Alteration::AddColumn(1, None),
        Alteration::AddColumn(2, Some("00FF".into())),
        // This column exists already, so only its fill is left to do.
        Alteration::AddColumn(0, Some("1".into())),
        Alteration::DropColumn("price".into()),
        Alteration::RenameColumn("picture".into(), "photo".into()),
        Alteration::Retype { column: 0, keeps_values: true },
        Alteration::Retype { column: 1, keeps_values: false },
        Alteration::SetNullable { column: 2, nullable: true },
        Alteration::SetNullable { column: 2, nullable: false },
        Alteration::DropKey,
        Alteration::AddKey,
    ];
    insta::assert_snapshot!(altered(&orders(), &alterations));
}

#[test]
fn a_variant_is_never_set_to_not_null() {
    let alterations = [
        Alteration::SetNullable { column: 1, nullable: false },
        Alteration::SetNullable { column: 1, nullable: true },
    ];
    insta::assert_snapshot!(altered(&keyless_events(), &alterations));
}

#[test]
fn a_new_column_of_a_staging_table_is_tagged_with_its_fill() {
    let table = piste_model::staging::extend(&orders());
    insta::assert_snapshot!(altered(&table, &[Alteration::AddColumn(1, Some("it's".into()))]));
}

#[test]
fn retyping_a_column() {
    let old = existing_column("N", "NUMBER(5,0)");
    let interim = existing_column("N$PISTE", "NUMBER(9,2)");
    let collated =
        TargetColumn { collation: Some("en-ci".into()), ..existing_column("N", "VARCHAR(5)") };
    let cases = [
        ("in place", vec![old.clone()], "NUMBER(9,0)"),
        ("by copying", vec![old.clone()], "NUMBER(9,2)"),
        ("by copying, to lose a collation", vec![collated], "VARCHAR(9)"),
        ("after a kill with both columns", vec![old, interim.clone()], "NUMBER(9,2)"),
        ("after a kill with only the interim column", vec![interim], "NUMBER(9,2)"),
    ];
    let mut sections = Vec::new();
    for (case, columns, new_type) in cases {
        let comments = vec![Some("a comment".to_owned()); columns.len()];
        let schema = ExistingTable { columns, ..ExistingTable::default() };
        let steps = plan_retype(&DescribedTable { schema, comments }, "T", "N", new_type);
        let statements = steps.into_iter().map(|step| match step {
            RetypeStep::Alter(sql) | RetypeStep::CopyValues(sql) => sql,
        });
        sections.push(format!("-- {case}\n{}", script(statements)));
    }
    insta::assert_snapshot!(sections.join("\n\n"));
}

#[test]
fn preparing_a_database() {
    insta::assert_snapshot!(setup_script("dwh", Some("small"), Some("loader")).join("\n"));
}

//! Snapshots of the whole statements that the target runs.

use std::sync::Arc;

use insta::assert_snapshot;
use piste_connector::{
    Action, Alteration, ExistingTable, Lookup, TableBinding, TargetColumn, WriteBatch,
};
use piste_home::POSTGRES;
use piste_model::{
    Column, Destination, LoadOption, LogicalType, Role, Rows, TableDef, TableName, Term,
};
use piste_netchange::{NetOp, NetRows};

use super::ddl::{self, create_sql};
use super::types::{self, created_column};
use super::work_table::WorkTable;
use super::{dml, lookup};
use crate::fixtures::{columns_of_every_type, identity, int, nvarchar, orders, table};

const SCRATCH: &str = "[piste].[scratch]";
const ALL_OPS: &[NetOp] = &[NetOp::Insert, NetOp::Update, NetOp::Delete];

/// Binds a table to a target table that is just as piste would create it.
fn bind(table: TableDef) -> TableBinding {
    let target_column = |(index, column): (usize, &Column)| TargetColumn {
        nullable: column.nullable,
        identity: column.identity.is_some(),
        generated: column.native == "rowversion",
        collation: column.collation.clone(),
        ..created_column(&table, index)
    };
    let columns: Vec<_> = table.columns.iter().enumerate().map(target_column).collect();
    let existing = ExistingTable { columns: columns.clone(), ..ExistingTable::default() };
    TableBinding { table: Arc::new(table), existing, columns }
}

fn from_postgres(table: TableDef) -> TableDef {
    TableDef { dialect: POSTGRES.into(), ..table }
}

/// A batch with one row for each of `ops`.
fn batch(table: &TableDef, ops: &[NetOp]) -> WriteBatch {
    let rows = NetRows {
        ops: ops.to_vec(),
        seqs: vec![0; ops.len()],
        rows: Rows::nulls(table, ops.len()),
        pre_image_keys: None,
    };
    WriteBatch::changes(table, &[rows])
}

/// A batch in which some rows leave the third column unchanged.
fn batch_with_unchanged_cells(table: &TableDef) -> WriteBatch {
    let mut batch = batch(table, ALL_OPS);
    batch.op_counts.unchanged_columns = vec![2];
    batch
}

/// The work table's name holds a hash, which may change with the compiler.
fn without_hash(sql: &str, table: &TableDef) -> String {
    sql.replace(WorkTable::of(table).name(), "#work")
}

/// A write's statements, one a line, and then the meaning of each row count that they return.
fn write_sql(binding: &TableBinding, action: &Action) -> String {
    let script = dml::script(binding, action, SCRATCH);
    let sql = without_hash(&script.statements.join(";\n"), &binding.table);
    format!("{sql}\n-- counts: {:?}", script.count_kinds)
}

fn change_sql(table: TableDef, ops: &[NetOp]) -> String {
    let action = Action::Change(batch(&table, ops));
    write_sql(&bind(table), &action)
}

fn lookup_sql(lookup: &Lookup<'_>, table: &TableDef, batch: &WriteBatch) -> String {
    without_hash(&lookup::query(lookup, &batch.op_counts).sql, table)
}

/// An alteration's batches, one a line, and then its fallback.
fn alter_sql(table: &TableDef, existing: &ExistingTable, alteration: &Alteration) -> String {
    let drops = vec!["<drop what is in the way>".to_owned()];
    let plan = ddl::plan_alteration(table, existing, alteration, drops).unwrap();
    let mut lines = plan.batches;
    if let Some(fallback) = plan.fallback {
        lines.push("-- or else".to_owned());
        lines.extend(fallback);
    }
    lines.join("\n")
}

/// Joins several cases into one snapshot, each under its title.
fn sections<T: AsRef<str>>(cases: impl IntoIterator<Item = (T, String)>) -> String {
    cases.into_iter().map(|(title, sql)| format!("-- {}\n{sql}\n\n", title.as_ref())).collect()
}

#[test]
fn changes_by_key() {
    let nullable_key = table(vec![nvarchar(1, "name", 20), int(2, "amount")], &[0]);
    let offset = LogicalType::TimestampOffset { digits: 7 };
    let offset_key = table(vec![Column::new(1, "at", offset, "datetimeoffset(7)", false)], &[0]);
    let only_key = table(vec![int(1, "a"), int(2, "b")], &[0, 1]);
    assert_snapshot!(sections([
        ("every operation", change_sql(orders(), ALL_OPS)),
        ("only purges", change_sql(orders(), &[NetOp::DeleteIfExists])),
        ("a key that allows NULL", change_sql(nullable_key.clone(), &[NetOp::Delete])),
        ("a text key from PostgreSQL", change_sql(from_postgres(nullable_key), &[NetOp::Delete])),
        ("a key with an offset", change_sql(offset_key, &[NetOp::Update])),
        ("no column but the key", change_sql(only_key, &[NetOp::Upsert])),
    ]));
}

#[test]
fn changes_without_a_key() {
    let keyless = table(vec![int(1, "amount"), nvarchar(2, "name", 20)], &[]);
    assert_snapshot!(change_sql(keyless, &[NetOp::Insert, NetOp::Delete]));
}

#[test]
fn changes_with_unchanged_cells() {
    let binding = bind(orders());
    let same_key = batch_with_unchanged_cells(&binding.table);
    let mut changed_key = same_key.clone();
    changed_key.op_counts.has_key_changes = true;
    assert_snapshot!(sections([
        ("under the same key", write_sql(&binding, &Action::Change(same_key))),
        ("under a changed key", write_sql(&binding, &Action::Change(changed_key))),
    ]));
}

#[test]
fn changes_with_an_identity_column() {
    let in_key = table(vec![identity(int(1, "id")), int(2, "amount")], &[0]);
    let mut outside_key = orders();
    outside_key.columns[1] = identity(int(2, "number"));
    let unchanged = Action::Change(batch_with_unchanged_cells(&outside_key));
    assert_snapshot!(sections([
        ("in the key", change_sql(in_key, ALL_OPS)),
        ("outside the key", change_sql(outside_key.clone(), &[NetOp::Update])),
        ("outside the key, upserts", change_sql(outside_key.clone(), &[NetOp::Upsert])),
        ("outside the key, unchanged cells", write_sql(&bind(outside_key), &unchanged)),
    ]));
}

#[test]
fn loads() {
    let keyed = bind(orders());
    let keyless = bind(TableDef { key: Vec::new(), ..orders() });
    let append = |destination| Action::Append(destination, batch(&keyed.table, &[NetOp::Insert]));
    let publish = |binding, option| write_sql(binding, &Action::Publish(option));
    assert_snapshot!(sections([
        ("create the scratch table", ddl::create_scratch_sql(&keyed, SCRATCH)),
        ("empty the table", write_sql(&keyed, &Action::Empty(Destination::Table))),
        ("empty the scratch table", write_sql(&keyed, &Action::Empty(Destination::Scratch))),
        ("append to the table", write_sql(&keyed, &append(Destination::Table))),
        ("append to the scratch table", write_sql(&keyed, &append(Destination::Scratch))),
        ("publish: truncate", publish(&keyed, LoadOption::Truncate)),
        ("publish: delete", publish(&keyed, LoadOption::Delete)),
        ("publish: append", publish(&keyed, LoadOption::Append)),
        ("publish: append without a key", publish(&keyless, LoadOption::Append)),
    ]));
}

#[test]
fn lookups() {
    let binding = bind(orders());
    let complete = batch(&binding.table, ALL_OPS);
    let unchanged = batch_with_unchanged_cells(&binding.table);
    let predicate = Lookup::Predicate(&binding, "id > 5");
    let formula = Role::Formula(vec![Term::Input(1), Term::Sql(" + 1".into())]);
    let number = Column { role: formula.clone(), ..int(2, "number") };
    let text = Column { role: formula, ..nvarchar(3, "text", 20) };
    let formulas = table(vec![int(1, "id"), number, text], &[0]);
    assert_snapshot!(sections([
        ("matches", lookup_sql(&Lookup::Matches(&binding), &binding.table, &complete)),
        ("predicate", lookup_sql(&predicate, &binding.table, &complete)),
        ("predicate on unchanged cells", lookup_sql(&predicate, &binding.table, &unchanged)),
        ("formulas", lookup_sql(&Lookup::Formulas(&formulas), &formulas, &complete)),
    ]));
}

#[test]
fn work_table() {
    let table = orders();
    assert_snapshot!(without_hash(&WorkTable::of(&table).create_sql(), &table));
}

#[test]
fn a_wide_table_is_spread_over_several_work_tables() {
    let columns = (0..251).map(|id| int(id, &format!("c{id}"))).collect();
    let wide = table(columns, &[250]);
    let create = without_hash(&WorkTable::of(&wide).create_sql(), &wide);
    assert!(create.ends_with("CREATE TABLE #work_1 (N bigint NOT NULL, C250 int NULL)"));
    assert_snapshot!(change_sql(wide, &[NetOp::Delete]));
}

#[test]
fn conversions_from_the_work_table() {
    let table = table(columns_of_every_type(), &[]);
    let conversion = |(index, column): (usize, &Column)| {
        let sql = types::convert("x", &created_column(&table, index));
        format!("{}: {sql}\n", column.native).replace(" WHEN ", "\n  WHEN ")
    };
    assert_snapshot!(table.columns.iter().enumerate().map(conversion).collect::<String>());
}

#[test]
fn created_tables() {
    let identities = table(vec![identity(int(1, "id")), identity(int(2, "second"))], &[0]);
    let declared_key = TableDef { declared_key: Some(vec![1]), ..orders() };
    let keyless = TableDef { key: Vec::new(), ..orders() };
    let text_key = from_postgres(TableDef { key: vec![1, 2], ..orders() });
    assert_snapshot!(sections([
        ("a primary key", create_sql(&orders())),
        ("two identities", create_sql(&identities)),
        ("a key that a rule declares", create_sql(&declared_key)),
        ("no key", create_sql(&keyless)),
        ("a text key from PostgreSQL", create_sql(&text_key)),
    ]));
}

#[test]
fn created_types() {
    let native = table(columns_of_every_type(), &[]);
    let mut retyped = native.clone();
    for column in &mut retyped.columns {
        column.retyped = true;
    }
    let foreign = from_postgres(native.clone());
    let foreign_key = TableDef { key: (0..native.columns.len()).collect(), ..foreign.clone() };
    let mut lines = vec!["source: native | retyped | foreign | foreign key column".to_owned()];
    for (index, column) in native.columns.iter().enumerate() {
        let created = [&native, &retyped, &foreign, &foreign_key]
            .map(|table| created_column(table, index).sql_type);
        lines.push(format!("{}: {}", column.native, created.join(" | ")));
    }
    assert_snapshot!(lines.join("\n"));
}

#[test]
fn alterations() {
    let mut table = orders();
    let existing = bind(table.clone()).existing;
    let binary = LogicalType::Binary { max_bytes: Some(8) };
    table.columns.push(nvarchar(4, "note", 10));
    table.columns.push(Column::new(5, "hash", binary, "varbinary(8)", true));
    table.columns.push(Column::new(6, "version", binary, "rowversion", false));
    let alterations = [
        Alteration::Drop,
        Alteration::Rename(TableName::new("dbo", "sales")),
        Alteration::Rename(TableName::new("old", "sales")),
        Alteration::AddColumn(1, None),
        Alteration::AddColumn(3, None),
        Alteration::AddColumn(3, Some("it's".into())),
        Alteration::AddColumn(4, Some("00ff".into())),
        Alteration::AddColumn(5, Some("00ff".into())),
        Alteration::DropColumn("a]b".into()),
        Alteration::RenameColumn("name".into(), "title".into()),
        Alteration::Retype { column: 0, keeps_values: true },
        Alteration::Retype { column: 1, keeps_values: false },
        Alteration::SetNullable { column: 1, nullable: false },
        Alteration::SetNullable { column: 3, nullable: true },
        Alteration::DropKey,
        Alteration::AddKey,
    ];
    let case = |alteration: &Alteration| {
        (alteration.describe(&table), alter_sql(&table, &existing, alteration))
    };
    assert_snapshot!(sections(alterations.iter().map(case)));
}

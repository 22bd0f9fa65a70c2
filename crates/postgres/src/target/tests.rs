//! Snapshots of the whole statements that the target runs.

use std::sync::Arc;

use insta::assert_snapshot;
use piste_connector::{
    Action, Alteration, ExistingTable, InlineLimits, Lookup, TableBinding, TargetColumn, WriteBatch,
};
use piste_home::{MSSQL, POSTGRES};
use piste_model::{
    Column, Destination, Generated, Identity, LoadOption, Role, RowsBuilder, TableDef, TableName,
    Term,
};
use piste_netchange::{NetOp, NetRows};

use super::ddl::{self, create_sql};
use super::script::{CountKind, Script, Statement};
use super::{describe, dml, lookup};
use crate::types;

const SCRATCH: &str = "piste.scratch";
const ALL_OPS: &[NetOp] = &[NetOp::Insert, NetOp::Update, NetOp::Delete];

fn required(id: u32, name: &str, native: &str) -> Column {
    Column::new(id, name, types::logical(native), native, false)
}

fn nullable(id: u32, name: &str, native: &str) -> Column {
    Column { nullable: true, ..required(id, name, native) }
}

/// `public.orders` of a PostgreSQL source, with these columns.
fn table(columns: Vec<Column>, key: &[usize]) -> TableDef {
    let table = TableDef::new(7, TableName::new("public", "orders"), columns, key.to_vec());
    TableDef { dialect: POSTGRES.into(), ..table }
}

fn orders() -> TableDef {
    let name = Column { collation: Some("sv_SE".into()), ..nullable(2, "name", "citext") };
    table(vec![required(1, "id", "integer"), name, nullable(4, "body", "bytea")], &[0])
}

/// A generated column for [`orders`], whose id falls between those of the others.
fn doubled_id() -> Generated {
    Generated {
        column: required(3, "doubled", "integer"),
        expression: "id * 2".into(),
        fingerprint: String::new(),
        inputs: vec![1],
    }
}

/// Binds a table to a target table that is just as piste would create it.
fn bind(table: TableDef) -> TableBinding {
    let target_column = |column: &Column| TargetColumn {
        name: column.name.clone(),
        sql_type: column.native.clone(),
        logical: Some(column.logical),
        nullable: column.nullable,
        ..TargetColumn::default()
    };
    let columns: Vec<_> = table.columns.iter().map(target_column).collect();
    let key = table.key.iter().map(|&index| columns[index].name.clone()).collect();
    let existing = ExistingTable { columns: columns.clone(), key, ..ExistingTable::default() };
    TableBinding { table: Arc::new(table), existing, columns }
}

/// One row for each of `ops`. The first column counts them, and the others are NULL.
fn net_rows(table: &TableDef, ops: &[NetOp]) -> NetRows {
    let mut rows = RowsBuilder::new(&table.columns);
    for number in 0..ops.len() {
        let number = number.to_string();
        let mut cells = vec![None; table.columns.len()];
        cells[0] = Some(number.as_str());
        rows.push_texts(cells);
    }
    let rows = rows.finish();
    NetRows { ops: ops.to_vec(), seqs: vec![0; ops.len()], rows, pre_image_keys: None }
}

fn batch(table: &TableDef, ops: &[NetOp]) -> WriteBatch {
    WriteBatch::changes(table, &[net_rows(table, ops)])
}

/// A batch in which some rows leave the third column unchanged.
fn batch_with_unchanged_cells(table: &TableDef) -> WriteBatch {
    let mut batch = batch(table, ALL_OPS);
    batch.op_counts.unchanged_columns = vec![2];
    batch
}

fn inline(batch: WriteBatch, rows: usize, bytes: usize) -> WriteBatch {
    WriteBatch { inline: Some(InlineLimits { rows, bytes }), ..batch }
}

/// A script's statements, one a line, with the meaning of their row counts.
fn script_text(script: &Script) -> String {
    let mut lines = Vec::new();
    if let Some(work_table) = &script.work_table {
        lines.push(format!("(if missing) {}", work_table.create_sql));
        lines.push(work_table.truncate_sql());
    }
    for round_trip in &script.round_trips {
        let copy = if round_trip.copy_input.is_some() { " with COPY data" } else { "" };
        lines.push(format!("(round trip{copy})"));
        for Statement { sql, count_kind } in &round_trip.statements {
            lines.push(match count_kind {
                CountKind::Ignored => format!("  {sql}"),
                _ => format!("  {sql} -- {count_kind:?}"),
            });
        }
    }
    let text = lines.join("\n");
    // The work table's name holds a hash, which may change with the compiler.
    match &script.work_table {
        Some(work_table) => text.replace(&work_table.name, "pg_temp.work"),
        None => text,
    }
}

fn write_sql(binding: &TableBinding, action: &Action) -> String {
    script_text(&dml::script(binding, action, SCRATCH).unwrap())
}

fn change_sql(binding: &TableBinding, ops: &[NetOp]) -> String {
    write_sql(binding, &Action::Change(batch(&binding.table, ops)))
}

fn lookup_sql(lookup: &Lookup<'_>, batch: &WriteBatch) -> String {
    script_text(&lookup::script(lookup, batch))
}

/// The types and collations that a target lacks.
fn missing(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}

/// An alteration's statements, and then its fallback.
fn alter_sql(table: &TableDef, existing: &ExistingTable, alteration: &Alteration) -> String {
    let plan = ddl::plan_alteration(table, existing, alteration, &missing(&[])).unwrap();
    match plan.fallback {
        Some(fallback) => format!("{}\n-- or else\n{fallback}", plan.sql),
        None => plan.sql,
    }
}

/// Joins several cases into one snapshot, each under its title.
fn sections<T: AsRef<str>>(cases: impl IntoIterator<Item = (T, String)>) -> String {
    cases.into_iter().map(|(title, sql)| format!("-- {}\n{sql}\n\n", title.as_ref())).collect()
}

#[test]
fn changes_by_key() {
    let nullable_key = bind(TableDef { key: vec![0, 1], ..orders() });
    let mut unindexed = bind(orders());
    unindexed.existing.key.clear();
    let mut declared_key = bind(TableDef { declared_key: Some(Vec::new()), ..orders() });
    declared_key.existing.key.clear();
    assert_snapshot!(sections([
        ("every operation", change_sql(&bind(orders()), ALL_OPS)),
        ("a key that allows NULL", change_sql(&nullable_key, &[NetOp::Delete])),
        ("a target without an index", change_sql(&unindexed, &[NetOp::Update])),
        ("a key that a rule declares", change_sql(&declared_key, &[NetOp::Update])),
    ]));
}

#[test]
fn changes_without_a_key() {
    let keyless = bind(TableDef { key: Vec::new(), ..orders() });
    assert_snapshot!(change_sql(&keyless, &[NetOp::Insert, NetOp::Delete]));
}

#[test]
fn updates_that_delete_and_insert() {
    let mut second_index = bind(orders());
    second_index.existing.has_other_unique_index = true;
    let extra = TargetColumn { name: "extra".into(), ..TargetColumn::default() };
    let generated = TargetColumn { name: "generated".into(), generated: true, ..extra.clone() };
    second_index.existing.columns.extend([extra, generated]);
    let mut other_key = bind(orders());
    other_key.existing.key = vec!["name".into()];
    let mut identity = bind(orders());
    identity.columns[1].identity = true;
    identity.existing.columns[1].identity = true;
    let only_key = bind(table(vec![required(1, "id", "integer")], &[0]));
    assert_snapshot!(sections([
        ("a second unique index", change_sql(&second_index, &[NetOp::Update])),
        ("another key in the target", change_sql(&other_key, &[NetOp::Update])),
        ("an identity outside the key", change_sql(&identity, &[NetOp::Update])),
        ("no column but the key", change_sql(&only_key, &[NetOp::Update])),
    ]));
}

#[test]
fn changes_with_unchanged_cells() {
    let binding = bind(orders());
    let same_key = batch_with_unchanged_cells(&binding.table);
    let mut changed_key = same_key.clone();
    changed_key.op_counts.has_key_changes = true;
    let inline_changed_key = inline(changed_key.clone(), 100, 10_000);
    assert_snapshot!(sections([
        ("under the same key", write_sql(&binding, &Action::Change(same_key))),
        ("under a changed key", write_sql(&binding, &Action::Change(changed_key))),
        ("under a changed key, inline", write_sql(&binding, &Action::Change(inline_changed_key))),
    ]));
}

#[test]
fn inline_values() {
    let binding = bind(orders());
    let rows = || batch(&binding.table, &[NetOp::Delete, NetOp::DeleteIfExists]);
    let change = |batch| write_sql(&binding, &Action::Change(batch));
    let append = Action::Append(Destination::Table, inline(rows(), 1, 10_000));
    assert_snapshot!(sections([
        ("one short run", change(inline(rows(), 100, 10_000))),
        ("one long run", change(inline(rows(), 100, 200))),
        ("two runs", change(inline(rows(), 1, 10_000))),
        ("two runs that are appended", write_sql(&binding, &append)),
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
    let keyless = bind(TableDef { key: Vec::new(), ..orders() });
    let complete = batch(&binding.table, ALL_OPS);
    let unchanged = batch_with_unchanged_cells(&binding.table);
    let predicate = Lookup::Predicate(&binding, "id > 5");
    let formula = Role::Formula(vec![Term::Input(1), Term::Sql(" + 1".into())]);
    let text = Column { role: formula, ..nullable(2, "text", "character varying(5)") };
    let columns = vec![required(1, "id", "integer"), text, nullable(3, "list", "integer[]")];
    let formulas = table(columns, &[]);
    assert_snapshot!(sections([
        ("matches", lookup_sql(&Lookup::Matches(&binding), &complete)),
        ("matches without a key", lookup_sql(&Lookup::Matches(&keyless), &complete)),
        ("predicate", lookup_sql(&predicate, &complete)),
        ("predicate on unchanged cells", lookup_sql(&predicate, &unchanged)),
        ("formulas", lookup_sql(&Lookup::Formulas(&formulas), &batch(&formulas, ALL_OPS))),
    ]));
}

#[test]
fn created_tables() {
    let create = |table: &TableDef| create_sql(table, &missing(&[]), &[]);
    let identity = |id, name, native, increment| Column {
        identity: Some(Identity { seed: 10, increment }),
        ..required(id, name, native)
    };
    let identities = vec![
        identity(1, "up", "integer", 1),
        identity(2, "down", "bigint", -1),
        identity(3, "not_whole", "numeric", 1),
    ];
    let generated = doubled_id();
    assert_snapshot!(sections([
        ("a primary key", create(&orders())),
        ("no key", create(&TableDef { key: Vec::new(), ..orders() })),
        (
            "a key that a rule declares",
            create(&TableDef { declared_key: Some(vec![1]), ..orders() })
        ),
        ("identities", create(&table(identities, &[0]))),
        ("from SQL Server", create(&TableDef { dialect: MSSQL.into(), ..orders() })),
        ("missing types", create_sql(&orders(), &missing(&["citext", "sv_SE"]), &[])),
        ("a generated column", create_sql(&orders(), &missing(&[]), &[&generated])),
        ("a trial of a generated column", ddl::trial_sql(&orders(), &generated, &missing(&[]))),
    ]));
}

#[test]
fn alterations() {
    let mut table = orders();
    let existing = bind(table.clone()).existing;
    table.columns.push(nullable(5, "hash", "bytea"));
    table.generated.push(doubled_id());
    let alterations = [
        Alteration::Drop,
        Alteration::Rename(TableName::new("public", "sales")),
        Alteration::Rename(TableName::new("old", "sales")),
        Alteration::AddColumn(1, None),
        Alteration::AddColumn(1, Some("it's".into())),
        Alteration::AddColumn(3, Some("00ff".into())),
        Alteration::DropColumn("a\"b".into()),
        Alteration::RenameColumn("name".into(), "title".into()),
        Alteration::Retype { column: 0, keeps_values: true },
        Alteration::Retype { column: 1, keeps_values: false },
        Alteration::SetNullable { column: 0, nullable: true },
        Alteration::SetNullable { column: 1, nullable: false },
        Alteration::DropKey,
        Alteration::AddKey,
        Alteration::AddGenerated(0),
        Alteration::DropGenerated { name: "doubled".into(), keeps_values: true },
        Alteration::DropGenerated { name: "doubled".into(), keeps_values: false },
    ];
    let case = |alteration: &Alteration| {
        (alteration.describe(&table), alter_sql(&table, &existing, alteration))
    };
    assert_snapshot!(sections(alterations.iter().map(case)));
}

#[test]
fn query_that_describes_tables() {
    let sql = describe::query(&[&TableName::new("public", "orders"), &TableName::new("a", "b")]);
    assert_snapshot!(sql.split_whitespace().collect::<Vec<_>>().join(" "));
}

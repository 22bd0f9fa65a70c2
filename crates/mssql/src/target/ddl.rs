//! Builds the SQL that creates, alters and drops a target's tables. No I/O.

use piste_connector::{Alteration, ExistingTable, TableBinding, TargetColumn, retarget};
use piste_model::{Column, Error, Generated, LogicalType, Result, Role, TableDef, TableName};

use super::types::{self, base_type};
use crate::sql::{self, list};

/// The batches that make one alteration. Each list runs as one transaction.
///
/// A batch is compiled before it runs, so none may use a column that it adds.
pub(super) struct AlterationPlan {
    pub(super) batches: Vec<String>,
    /// What to run instead if the table's values make `batches` fail.
    pub(super) fallback: Option<Vec<String>>,
}

/// The batch that creates a table, unless it exists.
pub(crate) fn create_sql(table: &TableDef) -> String {
    // A table has room for only one identity.
    let identity_column = table.columns.iter().position(|column| {
        column.identity.is_some() && !column.nullable && column.logical.digits().is_some()
    });
    let define = |(index, column): (usize, &Column)| {
        let identity = match column.identity {
            Some(identity) if identity_column == Some(index) => {
                format!(" IDENTITY({}, {})", identity.seed, identity.increment)
            }
            _ => String::new(),
        };
        format!("{}{identity} {}", declaration(table, index), nullability(column.nullable))
    };
    let mut parts: Vec<_> = table.columns.iter().enumerate().map(define).collect();
    parts.extend(key_constraint(table));

    let name = sql::table(&table.name);
    let mut create = format!("CREATE TABLE {name} ({})", list(parts));
    // A rule has declared another key, so the one that finds rows needs an index of its own.
    if table.needs_key_index() {
        let key = column_names(table, &table.key);
        create.push_str(&format!("; CREATE INDEX piste_rows ON {name} ({key})"));
    }
    format!("IF {} IS NULL BEGIN {create} END", sql::object_id(&table.name))
}

/// The expression is the source's own, as its catalogue has it.
pub(super) fn add_computed_sql(table: &TableName, computed: &Generated) -> String {
    let column = sql::name(&computed.column.name);
    format!("ALTER TABLE {} ADD {column} AS {}", sql::table(table), computed.expression)
}

pub(super) fn drop_sql(table: &TableName) -> String {
    format!("DROP TABLE IF EXISTS {}", sql::table(table))
}

/// The batch that creates an empty scratch table, whose columns have the target's types.
pub(super) fn create_scratch_sql(binding: &TableBinding, scratch: &str) -> String {
    let declare = |index: usize| {
        let TargetColumn { sql_type, collation, .. } = &binding.columns[index];
        let sql_type = if base_type(sql_type) == "vector" { "nvarchar(max)" } else { sql_type };
        format!("C{index} {sql_type}{} NULL", sql::collate(collation.as_deref()))
    };
    let columns = list(binding.writable_columns().map(declare));
    format!("DROP TABLE IF EXISTS {scratch}; CREATE TABLE {scratch} ({columns})")
}

/// A user's statement with the target's name for its table. `None` unless it is one statement
/// about that table alone.
pub(super) fn retarget_native(statement: &str, table: &TableName) -> Option<String> {
    // T-SQL needs no semicolon between statements, so a second one shows only by its words.
    const STATEMENT_WORDS: [&str; 9] =
        ["TABLE", "INSERT", "UPDATE", "DELETE", "MERGE", "EXEC", "EXECUTE", "CREATE", "SELECT"];
    let words = statement.split(|c: char| !c.is_alphanumeric() && c != '_').map(str::to_uppercase);
    let statement_words = words.filter(|word| STATEMENT_WORDS.contains(&word.as_str())).count();
    if statement_words > 1 {
        return None;
    }
    retarget(statement, &table.table, &sql::table(table))
}

/// Plans an alteration. `drops` are the statements that drop the constraints in its way.
pub(super) fn plan_alteration(
    table: &TableDef,
    existing: &ExistingTable,
    alteration: &Alteration,
    drops: Vec<String>,
) -> Result<AlterationPlan> {
    let ddl = TableDdl { table, existing, target: sql::table(&table.name) };
    let mut fallback = None;
    let batches = match alteration {
        Alteration::Drop => [drops, vec![drop_sql(&table.name)]].concat(),
        Alteration::Rename(new_name) => ddl.rename(new_name),
        Alteration::AddColumn(index, fill) => ddl.add_and_fill_column(*index, fill.as_deref()),
        Alteration::DropColumn(column) => {
            [drops, vec![ddl.alter(&format!("DROP COLUMN {}", sql::name(column)))]].concat()
        }
        Alteration::RenameColumn(from, to) => vec![ddl.rename_column(from, to)],
        Alteration::Retype { column, keeps_values } => {
            if !keeps_values {
                fallback = Some([drops.clone(), ddl.replace_column(*column)].concat());
            }
            [drops, vec![ddl.retype_column(*column)]].concat()
        }
        Alteration::SetNullable { column: index, nullable } => {
            vec![ddl.set_nullability(*index, nullability(*nullable))]
        }
        Alteration::DropKey => drops,
        Alteration::AddKey => {
            let key = key_constraint(table)
                .ok_or_else(|| Error::internal("a key was to be added to a table that has none"))?;
            vec![ddl.alter(&format!("ADD {key}"))]
        }
        Alteration::AddGenerated(index) => {
            vec![add_computed_sql(&table.name, &table.generated[*index])]
        }
        Alteration::DropGenerated { name, .. } => {
            vec![ddl.alter(&format!("DROP COLUMN {}", sql::name(name)))]
        }
    };
    Ok(AlterationPlan { batches, fallback })
}

/// Builds the statements that alter one table. Indices are those of the definition's columns.
struct TableDdl<'a> {
    table: &'a TableDef,
    existing: &'a ExistingTable,
    /// The table's quoted name.
    target: String,
}

impl TableDdl<'_> {
    fn alter(&self, action: &str) -> String {
        format!("ALTER TABLE {} {action}", self.target)
    }

    fn existing_column(&self, index: usize) -> Option<&TargetColumn> {
        let name = self.table.columns[index].name.to_lowercase();
        self.existing.columns.iter().find(|column| column.name.to_lowercase() == name)
    }

    /// Renames the table by way of a third name, so that it meets no namesake in either schema.
    fn rename(&self, new_name: &TableName) -> Vec<String> {
        let old_schema = &self.table.name.schema;
        let interim = format!("piste_moving_{}", self.table.id);
        let interim_in = |schema: &str| sql::table(&TableName::new(schema, &interim));
        let mut batches = vec![rename_sql(&self.target, &interim, "OBJECT")];
        if new_name.schema != *old_schema {
            let new_schema = sql::name(&new_name.schema);
            batches.push(format!("ALTER SCHEMA {new_schema} TRANSFER {}", interim_in(old_schema)));
        }
        batches.push(rename_sql(&interim_in(&new_name.schema), &new_name.table, "OBJECT"));
        batches
    }

    fn rename_column(&self, from: &str, to: &str) -> String {
        rename_sql(&format!("{}.{}", self.target, sql::name(from)), to, "COLUMN")
    }

    fn add_column(&self, index: usize) -> String {
        let null = if is_rowversion(&self.table.columns[index]) { "" } else { " NULL" };
        self.alter(&format!("ADD {}{null}", declaration(self.table, index)))
    }

    /// Adds a column unless it exists, and gives it the value `fill` in every row.
    fn add_and_fill_column(&self, index: usize, fill: Option<&str>) -> Vec<String> {
        let column = &self.table.columns[index];
        let mut batches = Vec::new();
        if self.existing_column(index).is_none() {
            batches.push(self.add_column(index));
        } else if !matches!(column.role, Role::Meta(_)) {
            return batches;
        }
        if let Some(fill) = fill
            && !is_rowversion(column)
        {
            let mut value = sql::literal(fill);
            if let LogicalType::Binary { .. } = column.logical {
                value = format!("CONVERT(varbinary(max), {value}, 2)");
            }
            let value = types::convert(&value, &types::created_column(self.table, index));
            let name = sql::name(&column.name);
            batches.push(format!("UPDATE {} SET {name} = {value}", self.target));
        }
        batches
    }

    /// Gives a column its new type, and leaves it to allow NULL or not as it does now.
    fn retype_column(&self, index: usize) -> String {
        let nullable = self.existing_column(index).is_none_or(|column| column.nullable);
        let declaration = declaration(self.table, index);
        self.alter(&format!("ALTER COLUMN {declaration} {}", nullability(nullable)))
    }

    /// Replaces a column with an empty one of its new type.
    fn replace_column(&self, index: usize) -> Vec<String> {
        let column = &self.table.columns[index];
        let interim = format!("piste_{}", column.id);
        vec![
            self.rename_column(&column.name, &interim),
            self.add_column(index),
            self.alter(&format!("DROP COLUMN {interim}")),
        ]
    }

    /// Allows or forbids NULL in a column. T-SQL has its type repeated, which stays as it is now.
    fn set_nullability(&self, index: usize, nullability: &str) -> String {
        let declaration = match self.existing_column(index) {
            Some(TargetColumn { sql_type, collation, .. }) => {
                let name = sql::name(&self.table.columns[index].name);
                format!("{name} {sql_type}{}", sql::collate(collation.as_deref()))
            }
            None => declaration(self.table, index),
        };
        self.alter(&format!("ALTER COLUMN {declaration} {nullability}"))
    }
}

/// Whether the server fills the column itself.
fn is_rowversion(column: &Column) -> bool {
    column.native == "rowversion"
}

fn rename_sql(quoted_name: &str, new_name: &str, object_type: &str) -> String {
    let [from, to] = [quoted_name, new_name].map(sql::literal);
    format!("EXEC sp_rename {from}, {to}, N'{object_type}'")
}

/// A created column's name, type and collation.
fn declaration(table: &TableDef, index: usize) -> String {
    let name = sql::name(&table.columns[index].name);
    let sql_type = types::created_type(table, index).sql_type;
    format!("{name} {sql_type}{}", types::collate_clause(table, index))
}

fn nullability(nullable: bool) -> &'static str {
    if nullable { "NULL" } else { "NOT NULL" }
}

/// The clause for the table's declared key, if it has one. A primary key cannot hold NULL.
fn key_constraint(table: &TableDef) -> Option<String> {
    let key = table.declared_key();
    if key.is_empty() {
        return None;
    }
    let allows_null = key.iter().any(|&index| table.columns[index].nullable);
    let kind = if allows_null { "UNIQUE" } else { "PRIMARY KEY" };
    Some(format!("{kind} ({})", column_names(table, key)))
}

fn column_names(table: &TableDef, columns: &[usize]) -> String {
    list(columns.iter().map(|&index| sql::name(&table.columns[index].name)))
}

#[cfg(test)]
#[test]
fn a_second_statement_without_a_semicolon_is_not_retargeted() {
    let retarget = |statement| retarget_native(statement, &TableName::new("copy", "t"));
    let one_statement = retarget("alter table t add last_update int");
    assert_eq!(one_statement.unwrap(), "alter table [copy].[t] add last_update int");
    assert_eq!(retarget("ALTER TABLE t ADD c int DELETE other"), None);
}

//! Builds the SQL that creates, alters and drops a target's tables. No I/O.
//!
//! `missing` are always the source's types and collations that the target lacks.

use piste_connector::{Alteration, ExistingTable, TableBinding};
use piste_home::POSTGRES;
use piste_model::{Column, Error, Generated, Identity, Result, TableDef, TableName};

use super::describe::KEY_INDEX;
use super::incoming::IncomingColumns;
use crate::sql::{self, list};
use crate::types;

/// The statements that make one alteration. They run as one transaction.
pub(super) struct AlterationPlan {
    pub(super) sql: String,
    /// What to run instead if the table's values make `sql` fail.
    pub(super) fallback: Option<String>,
}

/// The statements that create a table, unless it exists.
///
/// `computed` are those of the table's generated columns that the target can compute.
pub(crate) fn create_sql(table: &TableDef, missing: &[String], computed: &[&Generated]) -> String {
    let ddl = TableDdl::new(table, missing);
    // Each column's id and definition.
    let mut columns = Vec::new();
    for column in &table.columns {
        let is_computed = computed.iter().any(|generated| generated.column.id == column.id);
        if !is_computed {
            columns.push((column.id, ddl.stored_definition(column)));
        }
    }
    // A computed column goes where it is in the source.
    for generated in computed {
        let column = &generated.column;
        let place = columns.iter().take_while(|(id, _)| *id < column.id).count();
        let definition = format!("{}{}", ddl.generated_declaration(generated), not_null(column));
        columns.insert(place, (column.id, definition));
    }
    let mut parts: Vec<_> = columns.into_iter().map(|(_, definition)| definition).collect();
    parts.extend(ddl.key_constraint());

    let target = &ddl.target;
    let mut sql = format!("CREATE TABLE IF NOT EXISTS {target} ({})", list(parts));
    // A rule has declared another key, so the one that finds rows needs an index of its own.
    if table.needs_key_index() {
        sql.push_str(&format!("; CREATE INDEX ON {target} ({})", ddl.column_names(&table.key)));
    }
    sql
}

/// The statements that create an empty scratch table, whose columns have the target's types.
pub(super) fn create_scratch_sql(binding: &TableBinding, scratch: &str) -> String {
    let columns = IncomingColumns::for_target(binding).declarations(binding.columns.len());
    format!("DROP TABLE IF EXISTS {scratch}; CREATE TABLE {scratch} ({columns})")
}

/// The statement that creates a temporary table with only a generated column and its inputs.
pub(super) fn trial_sql(table: &TableDef, generated: &Generated, missing: &[String]) -> String {
    let ddl = TableDdl::new(table, missing);
    let inputs = table.columns.iter().filter(|column| generated.inputs.contains(&column.id));
    let mut columns: Vec<_> = inputs.map(|column| ddl.declaration(column)).collect();
    columns.push(ddl.generated_declaration(generated));
    format!("CREATE TEMPORARY TABLE piste_trial ({})", list(columns))
}

/// The statements that drop a table, if there is one, and the foreign keys to it.
///
/// CASCADE would also take the users' views.
pub(super) fn drop_sql(table: &TableName) -> String {
    let target = sql::table(table);
    let drop_references = format!(
        "DECLARE k record; BEGIN \
         FOR k IN SELECT conrelid::regclass AS child, conname FROM pg_constraint \
           WHERE contype = 'f' AND conparentid = 0 AND confrelid = to_regclass({}) \
         LOOP EXECUTE format('ALTER TABLE %s DROP CONSTRAINT %I', k.child, k.conname); \
         END LOOP; END",
        sql::literal(&target)
    );
    format!("DO {}; DROP TABLE IF EXISTS {target}", sql::literal(&drop_references))
}

/// Plans an alteration. `existing` is the table as it is now.
pub(super) fn plan_alteration(
    table: &TableDef,
    existing: &ExistingTable,
    alteration: &Alteration,
    missing: &[String],
) -> Result<AlterationPlan> {
    let ddl = TableDdl::new(table, missing);
    let mut fallback = None;
    let sql = match alteration {
        Alteration::Drop => drop_sql(&table.name),
        Alteration::Rename(new_name) => ddl.rename(new_name),
        Alteration::AddColumn(index, fill) => {
            ddl.add_column(&table.columns[*index], fill.as_deref(), existing)
        }
        Alteration::DropColumn(name) | Alteration::DropGenerated { name, keeps_values: false } => {
            // A table that inherits from this one keeps the column, until its own source loses it.
            let only = if existing.is_partitioned { "" } else { "ONLY " };
            format!("ALTER TABLE {only}{} DROP COLUMN {}", ddl.target, sql::name(name))
        }
        Alteration::RenameColumn(from, to) => {
            ddl.alter(&format!("RENAME COLUMN {} TO {}", sql::name(from), sql::name(to)))
        }
        Alteration::Retype { column, keeps_values } => {
            let column = &table.columns[*column];
            if !keeps_values {
                fallback = Some(ddl.retype_and_empty(column));
            }
            ddl.retype(column, &sql::name(&column.name))
        }
        Alteration::SetNullable { column: index, nullable: true } => {
            let name = sql::name(&table.columns[*index].name);
            ddl.alter(&format!(
                "ALTER COLUMN {name} DROP IDENTITY IF EXISTS, ALTER COLUMN {name} DROP NOT NULL"
            ))
        }
        Alteration::SetNullable { column: index, nullable: false } => {
            let name = sql::name(&table.columns[*index].name);
            ddl.alter(&format!("ALTER COLUMN {name} SET NOT NULL"))
        }
        Alteration::DropKey => ddl.drop_key(),
        Alteration::AddKey => {
            let key = ddl
                .key_constraint()
                .ok_or_else(|| Error::internal("a key was to be added to a table that has none"))?;
            ddl.alter(&format!("ADD {key}"))
        }
        Alteration::AddGenerated(index) => {
            let declaration = ddl.generated_declaration(&table.generated[*index]);
            ddl.alter(&format!("ADD COLUMN IF NOT EXISTS {declaration}"))
        }
        Alteration::DropGenerated { name, keeps_values: true } => {
            ddl.alter(&format!("ALTER COLUMN {} DROP EXPRESSION", sql::name(name)))
        }
    };
    Ok(AlterationPlan { sql, fallback })
}

/// Builds the clauses and statements for one table.
struct TableDdl<'a> {
    table: &'a TableDef,
    missing: &'a [String],
    /// The table's quoted name.
    target: String,
}

impl<'a> TableDdl<'a> {
    fn new(table: &'a TableDef, missing: &'a [String]) -> Self {
        Self { table, missing, target: sql::table(&table.name) }
    }

    /// The type that a column gets: a plain one in place of one that is missing.
    fn column_type(&self, column: &Column) -> String {
        let wanted = types::created(self.table, column);
        if self.missing.contains(&wanted) { types::plain(column.logical) } else { wanted }
    }

    /// The clause that gives a column its source's collation, if the target has that.
    fn collate_clause(&self, column: &Column) -> String {
        match &column.collation {
            Some(name) if self.table.dialect == POSTGRES && !self.missing.contains(name) => {
                format!(" COLLATE {}", sql::name(name))
            }
            _ => String::new(),
        }
    }

    /// A column's name, type and collation.
    fn declaration(&self, column: &Column) -> String {
        let name = sql::name(&column.name);
        format!("{name} {}{}", self.column_type(column), self.collate_clause(column))
    }

    /// A generated column's declaration with its expression.
    ///
    /// A virtual column is stored too, which every version can do.
    fn generated_declaration(&self, generated: &Generated) -> String {
        let declaration = self.declaration(&generated.column);
        format!("{declaration} GENERATED ALWAYS AS ({}) STORED", generated.expression)
    }

    /// All that CREATE TABLE says of a column that is not computed.
    fn stored_definition(&self, column: &Column) -> String {
        let mut definition = format!("{}{}", self.declaration(column), not_null(column));
        if let Some(Identity { seed, increment }) = self.identity(column) {
            let bound = if increment > 0 { "MINVALUE" } else { "MAXVALUE" };
            definition.push_str(&format!(
                " GENERATED BY DEFAULT AS IDENTITY \
                 (START {seed} {bound} {seed} INCREMENT {increment})"
            ));
        }
        definition
    }

    /// The identity that the column gets, if its type can hold that.
    fn identity(&self, column: &Column) -> Option<Identity> {
        let identity = column.identity.filter(|_| !column.nullable)?;
        // The seed becomes one bound of the sequence, and the type gives the other.
        let largest = match self.column_type(column).as_str() {
            "smallint" => i16::MAX.into(),
            "integer" => i32::MAX.into(),
            "bigint" => i64::MAX,
            _ => return None,
        };
        (-largest..largest).contains(&identity.seed).then_some(identity)
    }

    /// The clause for the table's declared key, if it has one. A primary key cannot hold NULL.
    fn key_constraint(&self) -> Option<String> {
        let key = self.table.declared_key();
        if key.is_empty() {
            return None;
        }
        let allows_null = key.iter().any(|&index| self.table.columns[index].nullable);
        let kind = if allows_null { "UNIQUE" } else { "PRIMARY KEY" };
        Some(format!("{kind} ({})", self.column_names(key)))
    }

    fn column_names(&self, columns: &[usize]) -> String {
        list(columns.iter().map(|&index| sql::name(&self.table.columns[index].name)))
    }

    fn alter(&self, action: &str) -> String {
        format!("ALTER TABLE {} {action}", self.target)
    }

    /// Renames the table by way of a third name, so that it meets no namesake in either schema.
    fn rename(&self, new_name: &TableName) -> String {
        let old_schema = &self.table.name.schema;
        let interim = format!("piste_moving_{}", self.table.id);
        let interim_in = |schema: &str| sql::table(&TableName::new(schema, &interim));
        let mut statements = vec![self.alter(&format!("RENAME TO {interim}"))];
        if new_name.schema != *old_schema {
            let new_schema = sql::name(&new_name.schema);
            statements.push(rename_colliding_parts_sql(&interim_in(old_schema), &new_schema));
            statements
                .push(format!("ALTER TABLE {} SET SCHEMA {new_schema}", interim_in(old_schema)));
        }
        let new_table = sql::name(&new_name.table);
        statements
            .push(format!("ALTER TABLE {} RENAME TO {new_table}", interim_in(&new_name.schema)));
        statements.join("; ")
    }

    /// Adds a column unless it exists. Either way, every row gets the value `fill`, if there is
    /// one.
    fn add_column(&self, column: &Column, fill: Option<&str>, existing: &ExistingTable) -> String {
        let add = self.alter(&format!("ADD COLUMN IF NOT EXISTS {}", self.declaration(column)));
        let Some(fill) = fill else { return add };
        let fill = sql::value(column.logical, fill);
        let name = sql::name(&column.name);
        match existing.columns.iter().find(|present| present.name == column.name) {
            // A default fills the rows without rewriting them.
            None => {
                let drop_default = self.alter(&format!("ALTER COLUMN {name} DROP DEFAULT"));
                format!("{add} DEFAULT {fill}; {drop_default}")
            }
            Some(present) if present.generated => add,
            // The texts are compared, since some types have no equality.
            Some(present) => format!(
                "UPDATE {} SET {name} = {fill} \
                 WHERE {name}::text IS DISTINCT FROM {fill}::{}::text",
                self.target, present.sql_type
            ),
        }
    }

    /// Gives a column its new type, and each row `value` cast to that.
    fn retype(&self, column: &Column, value: &str) -> String {
        let name = sql::name(&column.name);
        let sql_type = self.column_type(column);
        let collate = self.collate_clause(column);
        let retype = self.alter(&format!(
            "ALTER COLUMN {name} TYPE {sql_type}{collate} USING {value}::{sql_type}"
        ));
        if self.identity(column).is_some() {
            return retype;
        }
        format!("{}; {retype}", self.alter(&format!("ALTER COLUMN {name} DROP IDENTITY IF EXISTS")))
    }

    /// Gives a column its new type, with NULL in every row.
    fn retype_and_empty(&self, column: &Column) -> String {
        let name = sql::name(&column.name);
        let loosen = self.alter(&format!(
            "ALTER COLUMN {name} DROP IDENTITY IF EXISTS, ALTER COLUMN {name} DROP NOT NULL, \
             ALTER COLUMN {name} DROP DEFAULT"
        ));
        format!("{loosen}; {}", self.retype(column, "NULL"))
    }

    /// Drops the constraint or the bare index that is the table's key. Only the catalogue knows its name.
    fn drop_key(&self) -> String {
        let find_key = format!(
            "SELECT index_id::regclass AS index, (SELECT conname FROM pg_constraint \
               WHERE conindid = index_id AND conrelid = c.oid AND contype <> 'f') AS name \
             FROM pg_class c, LATERAL (SELECT indexrelid FROM {KEY_INDEX}) k (index_id) \
             WHERE c.oid = {}::regclass",
            sql::literal(&self.target)
        );
        let drop_constraint = sql::literal(&self.alter("DROP CONSTRAINT "));
        let block = format!(
            "DECLARE key record; BEGIN FOR key IN {find_key} \
             LOOP EXECUTE coalesce({drop_constraint} || quote_ident(key.name), 'DROP INDEX ' || key.index); \
             END LOOP; END"
        );
        format!("DO {}", sql::literal(&block))
    }
}

/// The statement that renames those of a table's indexes and sequences whose names are taken in the
/// schema that they are to move to with it. Both names are quoted.
fn rename_colliding_parts_sql(table: &str, schema: &str) -> String {
    let block = format!(
        "DECLARE part record; BEGIN \
         FOR part IN SELECT c.oid::regclass AS name, left(c.relname, 12) || '_' || c.oid AS new_name FROM pg_class c \
           WHERE c.oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = {0}::regclass \
             UNION ALL SELECT seqrelid FROM pg_sequence JOIN pg_depend ON objid = seqrelid WHERE refobjid = {0}::regclass) \
           AND c.relname IN (SELECT relname FROM pg_class WHERE relnamespace = {1}::regnamespace) \
         LOOP EXECUTE format('ALTER TABLE %s RENAME TO %I', part.name, part.new_name); \
         END LOOP; END",
        sql::literal(table),
        sql::literal(schema)
    );
    format!("DO {}", sql::literal(&block))
}

fn not_null(column: &Column) -> &'static str {
    if column.nullable { "" } else { " NOT NULL" }
}

//! Asks SQL Server what its documentation leaves open, mostly by reading the change tables that
//! the cases have filled.

use piste_model::{Error, Result};

use super::row_cases::LARGE_VALUE_CHARS;
use crate::context::Context;
use crate::report::Check;
use crate::session::Session;

struct Probe<'a> {
    context: &'a Context,
    session: Session<'a>,
}

pub(super) fn ask_all(context: &Context) -> Result<Vec<Check>> {
    let mut probe = Probe { context, session: Session::open(context)? };
    Ok(vec![
        Check::of("cdc.command_order", probe.command_order()),
        Check::of("cdc.unchanged_large_value", probe.unchanged_large_value()),
        Check::fact("cdc.added_default", probe.added_default()),
        Check::fact("cdc.scans", probe.scans()),
        Check::fact("cdc.column_set", probe.column_set()),
        Check::fact("cdc.open_ddl", probe.open_ddl()),
    ])
}

impl Probe<'_> {
    /// An expression for a scratch table's object id.
    fn object_id(&self, table: &str) -> Result<String> {
        let name = self.context.database()?.quote_text(&self.context.quoted_table(table)?);
        Ok(format!("OBJECT_ID({name})"))
    }

    /// The quoted name of a scratch table's change table.
    fn change_table(&mut self, table: &str) -> Result<String> {
        let query = format!(
            "SELECT capture_instance FROM cdc.change_tables WHERE source_object_id = {}",
            self.object_id(table)?
        );
        let instance = self.session.value(&query)?;
        let instance = instance.ok_or_else(|| Error::data(format!("{table} has no instance")))?;
        Ok(format!("cdc.{}", self.context.database()?.quote_name(&format!("{instance}_CT"))))
    }

    /// The command ids of a table's change rows that meet a condition, by operation.
    fn command_ids(&mut self, table: &str, condition: &str) -> Result<Vec<i32>> {
        let changes = self.change_table(table)?;
        let query =
            format!("SELECT __$command_id FROM {changes} WHERE {condition} ORDER BY __$operation");
        let cells = self.session.query(&query)?.into_iter().flatten().flatten();
        Ok(cells.filter_map(|id| id.parse().ok()).collect())
    }

    /// Command ids count across the tables of a transaction, and both rows of an update have one.
    fn command_order(&mut self) -> Result<()> {
        let first = self.command_ids("transactions", "id = 2")?;
        let second = self.command_ids("identity", "note = 'b'")?;
        match (&first[..], &second[..]) {
            (&[insert, old, new], &[between])
                if insert < between && between < old && old == new =>
            {
                Ok(())
            }
            _ => Err(Error::data(format!(
                "an insert and an update of one table have the command ids {first:?}, and an \
                 insert into another table between them has {second:?}"
            ))),
        }
    }

    /// The new row of an update has a large value that the update has left alone. In a nullable
    /// column, piste could not tell its absence from NULL.
    fn unchanged_large_value(&mut self) -> Result<()> {
        let changes = self.change_table("large_values")?;
        let query = format!(
            "SELECT CAST(LEN(body) AS int) FROM {changes} WHERE id = 1 AND __$operation = 4"
        );
        let length = self.session.value(&query)?;
        if length != Some(LARGE_VALUE_CHARS.to_string()) {
            return Err(Error::data(format!(
                "an update has left a value of {LARGE_VALUE_CHARS} characters alone, and its \
                 length in the change table's new row is {}",
                length.as_deref().unwrap_or("NULL")
            )));
        }
        Ok(())
    }

    fn added_default(&mut self) -> Result<String> {
        let changes = self.change_table("added_default")?;
        let mut value_in = |operation| -> Result<String> {
            let query = format!("SELECT added FROM {changes} WHERE __$operation = {operation}");
            Ok(self.session.value(&query)?.unwrap_or_else(|| "NULL".into()))
        };
        let old = value_in(3)?;
        let new = value_in(4)?;
        Ok(format!(
            "a default of 7 that was added later is {old} before an update, and {new} after"
        ))
    }

    /// piste tells an idle job from a stopped one by its scans.
    fn scans(&mut self) -> Result<String> {
        let query = "SELECT DATEDIFF(second, MAX(end_time), GETDATE()) \
                     FROM sys.dm_cdc_log_scan_sessions WHERE session_id > 0 AND error_count = 0";
        Ok(match self.session.value(query)? {
            Some(seconds) => format!("the capture job's last recorded scan ended {seconds} s ago"),
            None => "the capture job records no scans".into(),
        })
    }

    /// piste refuses a table with a column set, as it expects CDC to.
    fn column_set(&mut self) -> Result<String> {
        let table = self.context.quoted_table("with_column_set")?;
        let schema = self.context.database()?.quote_text(&self.context.schema());
        self.session.run(&format!(
            "CREATE TABLE {table} \
             (id int PRIMARY KEY, rare int SPARSE, all_rare xml COLUMN_SET FOR ALL_SPARSE_COLUMNS)"
        ))?;
        let enabled = self.session.run(&format!(
            "SET XACT_ABORT OFF; EXEC sys.sp_cdc_enable_table @source_schema = {schema}, \
             @source_name = N'with_column_set', @role_name = NULL, @captured_column_list = N'id, rare'"
        ));
        let open_transactions = self.session.value("SELECT @@TRANCOUNT")?.unwrap_or_default();
        self.session.run("IF @@TRANCOUNT > 0 ROLLBACK; SET XACT_ABORT ON")?;
        self.session.run(&format!("DROP TABLE {table}"))?;
        Ok(match enabled {
            Ok(()) => "CDC takes a table with a column set, if the set is not captured".into(),
            Err(error) => format!(
                "CDC refuses a table with a column set, and leaves {open_transactions} \
                 transactions open: {error}"
            ),
        })
    }

    /// piste looks its tables up by id, so that another table's open DDL does not hold it up.
    fn open_ddl(&mut self) -> Result<String> {
        let id = self.session.value(&format!("SELECT {}", self.object_id("keyless")?))?;
        let id = id.ok_or_else(|| Error::data("a scratch table is missing"))?;
        let mut migration = Session::open(self.context)?;
        let table = self.context.quoted_table("uncommitted")?;
        migration.run(&format!("BEGIN TRANSACTION; CREATE TABLE {table} (id int PRIMARY KEY)"))?;
        self.session.run("SET LOCK_TIMEOUT 0")?;
        let looked_up =
            ["tables", "columns", "indexes", "partitions"].iter().try_for_each(|view| {
                self.session
                    .run(&format!("SELECT object_id FROM sys.{view} WHERE object_id IN ({id})"))
            });
        migration.run("ROLLBACK")?;
        Ok(match looked_up {
            Ok(()) => "a look-up by id passes another table's uncommitted DDL".into(),
            Err(error) => format!("a look-up by id waits for another table's DDL: {error}"),
        })
    }
}

//! Asks Snowflake what its documentation leaves open.

use std::time::Instant;

use piste_home::{Connection, Snowflake};
use piste_model::{Error, Result};
use piste_ops::output::block_on;
use piste_snowflake::sql::{identifier, literal};
use piste_snowflake::{
    OWN_SCHEMA, OnCastFailure, SnowflakeSession, describe_stage_storage, is_purged_before_commit,
    parse_identifier, retype_column,
};

use crate::context::Context;
use crate::report::Check;

/// Two sessions, in which each statement commits by itself unless a transaction was begun.
struct Probe<'a> {
    context: &'a Context,
    session: &'a SnowflakeSession,
    /// Looks on from outside the first one's transaction.
    observer: &'a SnowflakeSession,
}

pub(super) fn run(context: &Context, checks: &mut Vec<Check>) -> Result<()> {
    let Connection::Snowflake(settings) = &context.connection else {
        return Err(Error::internal("these questions are for Snowflake"));
    };
    let session = context.block_on(log_in(settings))?;
    let observer = context.block_on(log_in(settings));
    if let Ok(observer) = &observer {
        checks.extend(Probe { context, session: &session, observer }.ask_all());
    }
    block_on(async {
        session.close().await;
        observer?.close().await;
        Ok(())
    })
}

async fn log_in(settings: &Snowflake) -> Result<SnowflakeSession> {
    let session = SnowflakeSession::login(settings).await?;
    session.set_autocommit(true).await?;
    Ok(session)
}

impl Probe<'_> {
    fn ask_all(&self) -> Vec<Check> {
        let context = self.context;
        vec![
            Check::of(
                "snowflake.changes_in_view",
                context.block_on(self.changes_in_view("retained", "")),
            ),
            Check::fact(
                "snowflake.changes_without_time_travel",
                context.block_on(self.without_time_travel()),
            ),
            Check::of(
                "snowflake.describe_exceptions",
                context.block_on(self.describe_exceptions()),
            ),
            Check::of("snowflake.widen_text", context.block_on(self.widen_text())),
            Check::fact("snowflake.transaction_name", context.block_on(self.transaction_name())),
            Check::with_detail(
                "snowflake.shared_transaction",
                context.block_on(self.shared_transaction()),
            ),
            Check::fact("snowflake.purge", context.block_on(self.purge())),
            Check::fact("snowflake.stage", context.block_on(self.stage())),
        ]
    }

    /// The quoted name of one of the probe's objects, with its database and schema.
    fn object(&self, name: &str) -> Result<String> {
        let in_schema = self.context.quoted_table(&format!("probe_{name}"))?;
        match &self.context.connection {
            Connection::Snowflake(settings) => {
                Ok(format!("{}.{in_schema}", identifier(&parse_identifier(&settings.database))))
            }
            Connection::Host { .. } | Connection::Copied(_) => Ok(in_schema),
        }
    }

    async fn count(&self, table: &str) -> Result<u64> {
        self.session.query(&format!("SELECT COUNT(*) AS N FROM {table}")).await?.sum("N")
    }

    /// A view that reads CHANGES from a stream's offset has the stream's rows, and follows it. The
    /// views of tables that other writers fill rely on that. `options` are those of the table.
    async fn changes_in_view(&self, name: &str, options: &str) -> Result<()> {
        let table = self.object(name)?;
        let stream = self.object(&format!("{name}_stream"))?;
        let view = self.object(&format!("{name}_view"))?;
        let merged = self.object(&format!("{name}_merged"))?;
        let changes =
            format!("CHANGES (INFORMATION => APPEND_ONLY) AT (STREAM => {})", literal(&stream));
        for statement in [
            format!("CREATE TABLE {table} (ID NUMBER(9,0)){options}"),
            format!("CREATE TABLE {merged} (ID NUMBER(9,0))"),
            format!("CREATE STREAM {stream} ON TABLE {table} APPEND_ONLY = TRUE"),
            format!("CREATE VIEW {view} AS SELECT ID FROM {table} {changes}"),
            format!("INSERT INTO {table} VALUES (1), (2)"),
        ] {
            self.session.execute(&statement).await?;
        }
        let before = self.count(&view).await?;
        self.session.execute(&format!("INSERT INTO {merged} SELECT ID FROM {stream}")).await?;
        let after = self.count(&view).await?;
        if (before, after) != (2, 0) {
            return Err(Error::data(format!(
                "the view has {before} rows while the stream has 2, and {after} once that is empty"
            )));
        }
        Ok(())
    }

    async fn without_time_travel(&self) -> Result<String> {
        let subject = "CHANGES of a table whose retention is 0 days";
        match self.changes_in_view("unretained", " DATA_RETENTION_TIME_IN_DAYS = 0").await {
            Ok(()) => Ok(format!("a view can read {subject}")),
            Err(error) if error.is_transient() => Err(error),
            Err(refusal) => Ok(format!("a view cannot read {subject}: {refusal}")),
        }
    }

    /// An apply describes this table before it logs its first conflict.
    async fn describe_exceptions(&self) -> Result<()> {
        let table = format!("{OWN_SCHEMA}.EXCEPTIONS");
        let described = self.session.execute(&format!("DESCRIBE TABLE {table}")).await;
        described.map_err(|error| error.advice(format!("Grant this role SELECT on {table}")))
    }

    /// A text column can be lengthened whether piste has created it, with the empty collation, or
    /// someone else has, without one.
    async fn widen_text(&self) -> Result<()> {
        let table = self.object("widened")?;
        let columns = "WITH_COLLATION VARCHAR(1) COLLATE '', WITHOUT_COLLATION VARCHAR(1)";
        self.session.execute(&format!("CREATE TABLE {table} ({columns})")).await?;
        for column in ["WITH_COLLATION", "WITHOUT_COLLATION"] {
            let widened =
                retype_column(self.session, &table, column, "VARCHAR(2)", OnCastFailure::Fail);
            widened.await.map_err(|error| error.context(column))?;
        }
        self.session.execute(&format!("INSERT INTO {table} VALUES ('ab', 'ab')")).await
    }

    /// An apply finds the transaction of a killed predecessor by its name.
    async fn transaction_name(&self) -> Result<String> {
        let name = format!("PISTE_SELFTEST_{}$Name", self.context.run_id);
        self.session.execute(&format!("BEGIN TRANSACTION NAME {}", identifier(&name))).await?;
        let listed = self.observer.query("SHOW TRANSACTIONS").await;
        self.session.execute("ROLLBACK").await?;
        let listed = listed?;
        let is_alike = |listed: &&str| listed.to_lowercase().contains(&self.context.run_id);
        let mut alike = listed.rows().filter_map(|row| row.get("name")).filter(is_alike);
        Ok(match alike.find(|listed| listed.to_lowercase().contains("$name")) {
            Some(listed) if listed == name => {
                "SHOW TRANSACTIONS gives a name back unchanged".into()
            }
            Some(listed) => format!("SHOW TRANSACTIONS gives {name} back as {listed}"),
            None => "SHOW TRANSACTIONS does not give a transaction's name".into(),
        })
    }

    /// Two statements that one session runs at the same time belong to its one transaction. The
    /// times show whether they overlap.
    async fn shared_transaction(&self) -> Result<String> {
        let (first, second) = (self.object("first")?, self.object("second")?);
        for table in [&first, &second] {
            self.session.execute(&format!("CREATE TABLE {table} (ID NUMBER(9,0))")).await?;
        }
        self.session.execute("BEGIN TRANSACTION").await?;
        let timings = self.time_merges(&first, &second).await;
        self.session.execute("ROLLBACK").await?;
        let timings = timings?;
        let left = self.count(&first).await? + self.count(&second).await?;
        if left > 0 {
            let problem = format!("{left} merged rows have outlasted the ROLLBACK");
            return Err(Error::data(problem).advice("Give each apply parallelstatements=1"));
        }
        Ok(timings)
    }

    async fn time_merges(&self, first: &str, second: &str) -> Result<String> {
        let merge = async |table: &str, id: u32| {
            let statement = format!(
                "MERGE INTO {table} AS T USING (SELECT {id} AS ID) AS S ON T.ID = S.ID \
                 WHEN NOT MATCHED THEN INSERT (ID) VALUES (S.ID)"
            );
            self.session.execute(&statement).await
        };
        let start = Instant::now();
        merge(first, 1).await?;
        merge(second, 1).await?;
        let one_by_one = start.elapsed().as_millis();
        let start = Instant::now();
        let (one, other) = tokio::join!(merge(first, 2), merge(second, 2));
        one.and(other)?;
        let together = start.elapsed().as_millis();
        Ok(format!("two MERGEs take {one_by_one} ms one after another, and {together} ms together"))
    }

    async fn purge(&self) -> Result<String> {
        let (stage, table) = (self.object("purge_stage")?, self.object("copied")?);
        let is_early = is_purged_before_commit(self.session, &stage, &table).await?;
        let moment = if is_early { "at the COPY" } else { "not before the COMMIT" };
        Ok(format!("PURGE deletes a file {moment}"))
    }

    async fn stage(&self) -> Result<String> {
        let stage = self.object("stage")?;
        self.session.execute(&format!("CREATE STAGE {stage}")).await?;
        describe_stage_storage(self.session, &stage).await
    }
}

//! Creates, shares and drops capture instances on behalf of a trail.
//!
//! `piste.instances` records which trail reads which instance. One that piste created is dropped
//! when no trail reads it; any other is left alone. Several tasks use the registry at once, each
//! with its own connection.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use piste_model::{Error, Position, Result, TableDef, TableName};
use uuid::Uuid;

use super::current_table::{CurrentTable, changed_meanwhile};
use super::instances::{CaptureInstance, Instances};
use super::watermarks;
use crate::catalog::{self, ObjectId};
use crate::cdc::{self, OWN_INSTANCE_PREFIX};
use crate::connection::{Connection, LockTimeout};
use crate::errors::unless_refused;
use crate::readiness::SourceReadiness;
use crate::sql;

/// SQL Server allows no more.
const MAX_INSTANCES_PER_TABLE: usize = 2;
/// After a failure to create a table's instance, the next try waits this long, and then twice as long.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(60);

/// Keeps an instance from being dropped before its table is read from it, for as long as it is held.
pub(super) type Reservation = Arc<()>;

/// A table that needs an instance with all its columns.
#[derive(Clone)]
pub(super) struct InstanceRequest {
    pub(super) current: Arc<CurrentTable>,
    /// The instance from which the trail still reads it.
    pub(super) in_use: Option<String>,
    /// Its changes are needed from here on, which only an existing instance can have.
    pub(super) since: Option<Position>,
    pub(super) reservation: Weak<()>,
}

/// One trail's use of capture instances.
pub(super) struct InstanceRegistry {
    trail: Uuid,
    allows_partition_switch: bool,
    /// Held while an instance is chosen or released.
    turn: tokio::sync::Mutex<()>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    /// The instances that the trail reads, once that is known.
    followed: Option<HashSet<String>>,
    reserved: Vec<(String, Weak<()>)>,
    failures: HashMap<ObjectId, Failure>,
}

/// Why no instance could be created for one definition of a table.
struct Failure {
    table: Arc<TableDef>,
    error: Error,
    pause: Duration,
    /// `None` if another try would end the same.
    retry_at: Option<Instant>,
}

/// The instance that a table is to be read from.
struct Choice {
    name: String,
    is_new: bool,
}

/// What became of an instance that a trail no longer reads.
#[derive(PartialEq, Eq)]
enum Released {
    Dropped,
    /// Another trail reads it, it is not piste's, or it was gone already.
    LeftAlone,
}

impl InstanceRegistry {
    pub(super) fn new(trail: Uuid, allows_partition_switch: bool) -> Self {
        Self {
            trail,
            allows_partition_switch,
            turn: tokio::sync::Mutex::default(),
            memory: Mutex::default(),
        }
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives each table an instance that has a position, or says why it has none. An error among
    /// the `requests` is passed on.
    ///
    /// It creates all before it waits for the capture job, once, and only if it has to.
    pub(super) async fn provide(
        &self,
        connection: &mut Connection,
        requests: Vec<Result<InstanceRequest>>,
    ) -> Result<Vec<Result<CaptureInstance>>> {
        let ids: Vec<_> =
            requests.iter().flatten().map(|request| request.current.object()).collect();
        let mut instances = Instances::read(connection, &ids).await?;
        let mut choices = Vec::new();
        let mut needs_job = false;
        for request in requests {
            let choose = async {
                let request = request?;
                let existing = instances.of(request.current.object());
                let choice = self.share_or_create(connection, &request, existing).await?;
                needs_job |= choice.is_new
                    || !instances.named(&request.current.table, &choice.name)?.has_started();
                Ok((request.current, choice))
            };
            choices.push(choose.await);
        }
        if needs_job {
            // The watermark gives the job something to record, and so the new instances a start.
            watermarks::wait_for_capture_job(connection).await?;
            instances = Instances::read(connection, &ids).await?;
        }
        let mut provided = Vec::new();
        for choice in choices {
            provided.push(match choice {
                Ok((current, choice)) => {
                    self.check_fit(connection, &current, &choice, &instances).await
                }
                Err(error) => Err(error),
            });
        }
        Ok(provided)
    }

    async fn check_fit(
        &self,
        connection: &mut Connection,
        current: &CurrentTable,
        choice: &Choice,
        instances: &Instances,
    ) -> Result<CaptureInstance> {
        let table = &current.table;
        let instance = instances.named(table, &choice.name)?;
        let Some(misfit) = instance.misfit(table) else { return Ok(instance.clone()) };
        let described = catalog::describe_unlocked(connection, &[current.object()]).await?.tables;
        let is_unchanged =
            described.get(&current.object()).is_some_and(|now| now.columns == table.columns);
        if !choice.is_new || !is_unchanged {
            return Err(changed_meanwhile(table));
        }
        let failure = Failure {
            table: table.clone(),
            error: misfit.clone(),
            pause: MAX_PAUSE,
            retry_at: None,
        };
        self.memory().failures.insert(current.object(), failure);
        Err(misfit)
    }

    /// The SQL with which a DBA enables CDC on these tables, and lets a user read them.
    pub(super) async fn script(
        &self,
        connection: &mut Connection,
        tables: &[CurrentTable],
        quoted_user: &str,
    ) -> Result<Vec<String>> {
        let instances = instances_if_readable(connection, &Vec::from_iter(tables)).await?;
        let mut script = Vec::new();
        for current in tables {
            let existing = instances.of(current.object());
            if !existing.iter().any(|instance| instance.captures(&current.table)) {
                let taken: Vec<_> =
                    existing.iter().map(|instance| instance.name.as_str()).collect();
                script.push(self.enable_sql(current, &free_instance_name(current, &taken)?));
            }
            script.push(grant_sql(&current.table.name, quoted_user));
        }
        Ok(script)
    }

    /// Chooses an instance that has every column of the table.
    ///
    /// It shares an existing one if it can, since each one more slows the source. To make room for
    /// a new one it may release any instance but the one in use.
    async fn share_or_create(
        &self,
        connection: &mut Connection,
        request: &InstanceRequest,
        existing: &[CaptureInstance],
    ) -> Result<Choice> {
        let current = &request.current;
        let _turn = self.turn.lock().await;
        if request.reservation.strong_count() == 0 {
            return Err(changed_meanwhile(&current.table));
        }
        let suits = |instance: &&CaptureInstance| {
            instance.captures(&current.table)
                && request.since.as_ref().is_none_or(|since| instance.has_all_changes_after(since))
        };
        if let Some(instance) = existing.iter().find(suits) {
            self.record_use(connection, &instance.name, request).await?;
            return Ok(Choice { name: instance.name.clone(), is_new: false });
        }
        if request.since.is_some() {
            return Err(Error::data(format!(
                "CDC does not have all changes of {} since that position. \
                 Start without startlsn, and load it",
                current.table.name
            )));
        }
        let last_pause = self.check_pause_is_over(current)?;
        let mut taken: Vec<_> = existing.iter().map(|instance| instance.name.as_str()).collect();
        let note_failure = |error: Error| self.note_failure(current, error, last_pause);
        for index in (0..taken.len()).rev() {
            if taken.len() == MAX_INSTANCES_PER_TABLE
                && request.in_use.as_deref() != Some(taken[index])
                && self.release(connection, taken[index]).await.map_err(note_failure)?
                    == Released::Dropped
            {
                taken.remove(index);
            }
        }
        let name = free_instance_name(current, &taken)?;
        self.record_use(connection, &name, request).await?;
        self.create(connection, current, &name).await.map_err(note_failure)?;
        self.memory().failures.remove(&current.object());
        Ok(Choice { name, is_new: true })
    }

    /// Gives the table's last error again until it may be tried anew. Returns the pause that has ended.
    fn check_pause_is_over(&self, current: &CurrentTable) -> Result<Option<Duration>> {
        let memory = self.memory();
        let failure = memory.failures.get(&current.object());
        match failure.filter(|failure| failure.table.columns == current.table.columns) {
            Some(failure) if failure.retry_at.is_none_or(|time| Instant::now() < time) => {
                Err(failure.error.clone())
            }
            failure => Ok(failure.map(|failure| failure.pause)),
        }
    }

    fn note_failure(
        &self,
        current: &CurrentTable,
        error: Error,
        last_pause: Option<Duration>,
    ) -> Error {
        let pause = last_pause.map_or(FIRST_PAUSE, |last| MAX_PAUSE.min(2 * last));
        let retry_at = Some(Instant::now() + pause);
        let failure =
            Failure { table: current.table.clone(), error: error.clone(), pause, retry_at };
        self.memory().failures.insert(current.object(), failure);
        error
    }

    async fn create(
        &self,
        connection: &mut Connection,
        current: &CurrentTable,
        instance: &str,
    ) -> Result<()> {
        let table = &current.table.name;
        tracing::info!("enabling CDC on {table}");
        let enable = self.enable_sql(current, instance);
        let grant = grant_sql(table, &sql::name(&connection.user));
        connection.call_cdc_procedure(&enable, LockTimeout::Short).await.map_err(|error| {
            error
                .config_advice(format!("Have a DBA run: {enable} {grant}"))
                .context(format!("cannot enable CDC on {table}"))
        })
    }

    /// Takes the names of the instances that the trail reads from now on. Returns whether that may
    /// have left one unused.
    pub(super) fn set_followed(&self, instances: HashSet<String>) -> bool {
        let mut memory = self.memory();
        let reserved_before = memory.reserved.len();
        let has_others = memory.followed.as_ref() != Some(&instances);
        memory.followed = Some(instances);
        // Until now, an instance whose reservation has ended may have been about to be followed.
        memory.reserved.retain(|(_, reservation)| reservation.strong_count() > 0);
        has_others || memory.reserved.len() < reserved_before
    }

    fn is_needed(&self, instance: &str) -> bool {
        let memory = self.memory();
        memory.followed.as_ref().is_none_or(|followed| followed.contains(instance))
            || memory.reserved.iter().any(|(name, _)| name == instance)
    }

    /// Releases every instance that the trail has used and no longer needs. Returns why some could
    /// not be dropped.
    pub(super) async fn release_unused(&self, connection: &mut Connection) -> Result<Vec<Error>> {
        if !SourceReadiness::read(connection).await?.can_list_instances() {
            return Ok(Vec::new());
        }
        let mut failures = Vec::new();
        let sql = "SELECT capture_instance FROM piste.instances WHERE trail = @P1";
        for row in connection.rows(sql, &[&self.trail]).await? {
            let instance = row.text(0)?;
            let _turn = self.turn.lock().await;
            if !self.is_needed(&instance) {
                failures.extend(self.release(connection, &instance).await.err());
            }
        }
        Ok(failures)
    }

    async fn record_use(
        &self,
        connection: &mut Connection,
        instance: &str,
        request: &InstanceRequest,
    ) -> Result<()> {
        self.memory().reserved.push((instance.to_owned(), request.reservation.clone()));
        let sql = "IF NOT EXISTS \
                     (SELECT 1 FROM piste.instances WHERE trail = @P1 AND capture_instance = @P2) \
                   INSERT INTO piste.instances (trail, capture_instance) VALUES (@P1, @P2)";
        connection.execute(sql, &[&self.trail, &instance]).await
    }

    /// Ends the trail's use of an instance, and drops it if it is piste's and has no other reader.
    async fn release(&self, connection: &mut Connection, instance: &str) -> Result<Released> {
        // A name that is not committed only makes the procedure wait for the table's lock.
        let table_unless_shared = "SELECT SCHEMA_NAME(t.schema_id), t.name FROM cdc.change_tables AS c \
             JOIN sys.tables AS t WITH (NOLOCK) ON t.object_id = c.source_object_id \
             WHERE c.capture_instance = @P2 AND NOT EXISTS \
               (SELECT 1 FROM piste.instances WHERE capture_instance = @P2 AND trail <> @P1)";
        let rows = connection.rows(table_unless_shared, &[&self.trail, &instance]).await?;
        let released = match rows.last() {
            Some(row) if instance.starts_with(OWN_INSTANCE_PREFIX) => {
                drop_instance(connection, &TableName::new(row.text(0)?, row.text(1)?), instance)
                    .await?;
                Released::Dropped
            }
            _ => Released::LeftAlone,
        };
        let sql = "DELETE FROM piste.instances WHERE trail = @P1 AND capture_instance = @P2";
        connection.execute(sql, &[&self.trail, &instance]).await?;
        Ok(released)
    }

    /// The statement that creates a capture instance.
    fn enable_sql(&self, current: &CurrentTable, instance: &str) -> String {
        let TableDef { name, columns, .. } = current.table.as_ref();
        let mut options = String::new();
        // Where a server takes a table with a column set at all, it needs a list of the others.
        if current.catalog.has_column_set {
            let names = sql::list(columns.iter().map(|column| sql::name(&column.name)));
            options += &format!(", @captured_column_list = {}", sql::literal(&names));
        }
        if !self.allows_partition_switch {
            options += ", @allow_partition_switch = 0";
        }
        format!(
            "EXEC sys.sp_cdc_enable_table @source_schema = {}, @source_name = {}, @role_name = NULL, \
             @capture_instance = N'{instance}', @supports_net_changes = 0{options};",
            sql::literal(&name.schema),
            sql::literal(&name.table),
        )
    }
}

/// The tables' instances, or none in a database that is not prepared, or not for this login.
pub(super) async fn instances_if_readable(
    connection: &mut Connection,
    tables: &[&CurrentTable],
) -> Result<Instances> {
    let ids: Vec<_> = tables
        .iter()
        .copied()
        .filter(|table| table.catalog.has_cdc)
        .map(CurrentTable::object)
        .collect();
    Ok(unless_refused(Instances::read(connection, &ids).await)?.unwrap_or_default())
}

async fn drop_instance(
    connection: &mut Connection,
    table: &TableName,
    instance: &str,
) -> Result<()> {
    tracing::info!("dropping capture instance {instance} of {table}");
    let disable = cdc::disable_sql(table, instance);
    connection.call_cdc_procedure(&disable, LockTimeout::Short).await.map_err(|error| {
        error
            .context(format!("cannot disable CDC on {table}"))
            .config_advice(format!("Have a DBA run: {disable}"))
    })
}

/// A name for a new instance of a table. Fails if those that are `taken` leave no room for it.
fn free_instance_name(current: &CurrentTable, taken: &[&str]) -> Result<String> {
    if taken.len() < MAX_INSTANCES_PER_TABLE {
        for number in 1..=MAX_INSTANCES_PER_TABLE {
            let name = format!("{OWN_INSTANCE_PREFIX}{}_{number}", current.object());
            if !taken.contains(&name.as_str()) {
                return Ok(name);
            }
        }
    }
    Err(Error::config(format!(
        "SQL Server allows {} two capture instances, and neither of {} has all its columns. \
         piste drops only its own: have the other's owner drop it with sys.sp_cdc_disable_table",
        current.table.name,
        taken.join(" and ")
    )))
}

fn grant_sql(table: &TableName, quoted_user: &str) -> String {
    format!("GRANT SELECT ON {} TO {quoted_user};", sql::table(table))
}

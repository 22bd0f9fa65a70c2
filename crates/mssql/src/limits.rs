//! Finds out why a database cannot have CDC, before anything is changed in it.

use piste_model::{Error, Result};

use crate::connection::{Connection, Row};

const EXPRESS_ENGINE: i32 = 4;
const SMALL_AZURE_TIERS: [&str; 4] = ["Basic", "S0", "S1", "S2"];
/// The first build of SQL Server 2022 whose CDC works with accelerated database recovery.
const FIRST_BUILD_WITH_ADR: [u32; 3] = [16, 0, 4185];
/// Azure gives this version whatever it runs, and accelerated recovery came after it.
const FIRST_VERSION_WITH_ADR: [u32; 3] = [15, 0, 0];

/// Why the server would refuse to enable CDC for the database. `None` if it has CDC already.
pub(crate) async fn database_refusal(connection: &mut Connection) -> Result<Option<Error>> {
    // Older servers lack some of the view's columns, so those are found by name.
    let sql = "SELECT CAST(SERVERPROPERTY('EngineEdition') AS int), \
                 CAST(SERVERPROPERTY('Edition') AS nvarchar(128)), \
                 CAST(SERVERPROPERTY('ProductVersion') AS nvarchar(128)), \
                 CAST(DATABASEPROPERTYEX(DB_NAME(), 'ServiceObjective') AS nvarchar(128)), d.* \
               FROM sys.databases AS d WHERE d.name = DB_NAME()";
    let row = connection.row(sql, &[]).await?;
    if row.by_name("is_cdc_enabled") == Some(true) {
        return Ok(None);
    }
    let database = &connection.database;
    Ok(reason(&row)?
        .map(|reason| Error::config(format!("database {database} cannot have CDC: {reason}"))))
}

fn reason(row: &Row) -> Result<Option<String>> {
    let edition: &str = row.get(1)?;
    let version: Vec<u32> =
        row.get::<&str>(2)?.split('.').filter_map(|part| part.parse().ok()).collect();
    let fails_with_adr =
        (&FIRST_VERSION_WITH_ADR[..]..&FIRST_BUILD_WITH_ADR[..]).contains(&&version[..]);
    let is_on = |column| row.by_name(column) == Some(true);
    let tier = row.optional::<&str>(3)?.filter(|tier| SMALL_AZURE_TIERS.contains(tier));
    let reason = if row.get::<i32>(0)? == EXPRESS_ENGINE || edition.starts_with("Web") {
        format!("the server is {edition}. It needs Standard, Enterprise or Developer")
    } else if let Some(tier) = tier {
        format!("its service tier is {tier}. Scale it to S3 or higher, or to a vCore tier")
    } else if row.by_name::<i32>("delayed_durability").is_some_and(|setting| setting != 0) {
        "it has delayed durability. Run ALTER DATABASE CURRENT SET DELAYED_DURABILITY = DISABLED;"
            .into()
    } else if is_on("is_change_feed_enabled") {
        "it has a change feed for Synapse Link or Fabric. Turn that off first".into()
    } else if is_on("is_accelerated_database_recovery_on") && fails_with_adr {
        "it has accelerated database recovery, which needs SQL Server 2022 CU18 for that. Update \
         the server, or run ALTER DATABASE CURRENT SET ACCELERATED_DATABASE_RECOVERY = OFF;"
            .into()
    } else {
        return Ok(None);
    };
    Ok(Some(reason))
}

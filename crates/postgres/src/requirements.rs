//! What a server and a login must have to be a source.

use piste_model::{Error, Result};

use crate::client::Client;
use crate::sql;
use crate::versions::OLDEST_SOURCE;

/// An SQL condition: the login may open a replication connection.
pub(crate) const MAY_REPLICATE: &str = "(SELECT rolreplication OR rolsuper FROM pg_roles WHERE rolname = current_user)
    OR EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE'))";

/// The slots that a new capture needs: its own, and one for an instant whenever a load needs a
/// snapshot.
pub(crate) const SLOTS_FOR_NEW_CAPTURE: usize = 2;

/// Fails if the server is too old to be a source.
pub(crate) fn check_version(client: &Client) -> Result<()> {
    if client.version < OLDEST_SOURCE {
        return Err(Error::config(format!(
            "the server is older than PostgreSQL {OLDEST_SOURCE}, which a source must be"
        )));
    }
    Ok(())
}

/// All that keeps the server from being a source. `slots` is how many more are needed.
pub(crate) async fn server_problems(client: &mut Client, slots: usize) -> Result<Vec<Error>> {
    let sql = format!(
        "SELECT current_setting('wal_level'), {MAY_REPLICATE},
          current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
          current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication)"
    );
    let [wal_level, may_replicate, free_slots, free_senders] = client.row(&sql).await?;
    // A negative count stands for none.
    let is_too_few = |free: &str| free.parse::<usize>().unwrap_or(0) < slots;
    let mut problems = Vec::new();
    if let Err(too_old) = check_version(client) {
        problems.push(too_old);
    }
    if wal_level != "logical" {
        problems.push(Error::config(format!(
            "wal_level is {wal_level}: run ALTER SYSTEM SET wal_level = logical; \
             and restart the server"
        )));
    }
    if client.is_standby {
        problems.push(Error::config(
            "the server is a standby: connect to the primary, or list every host in server",
        ));
    }
    if may_replicate != "t" {
        let user = sql::name(&client.host.user);
        problems.push(Error::config(format!(
            "{user} may not replicate: run ALTER ROLE {user} REPLICATION;"
        )));
    }
    if is_too_few(&free_slots) {
        problems.push(Error::config(format!(
            "{slots} free replication slots are needed, and there are {free_slots}: \
             raise max_replication_slots, or drop unused ones"
        )));
    }
    if is_too_few(&free_senders) {
        problems.push(Error::config(format!(
            "{slots} free WAL senders are needed, and there are {free_senders}: \
             raise max_wal_senders"
        )));
    }
    Ok(problems)
}

/// Fails with one error that names all the problems, if there are any.
pub(crate) fn fail_with_all(problems: Vec<Error>) -> Result<()> {
    match problems.into_iter().reduce(|all, next| all.advice(format!("Also, {next}"))) {
        Some(all) => Err(all),
        None => Ok(()),
    }
}

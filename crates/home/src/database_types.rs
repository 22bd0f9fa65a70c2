//! The declarations of the types of database that piste has a connector for.

mod mssql;
mod postgres;
mod snowflake;

use crate::database_type::DatabaseTypes;

pub(crate) const ALL: DatabaseTypes =
    &[&mssql::DATABASE_TYPE, &postgres::DATABASE_TYPE, &snowflake::DATABASE_TYPE];

//! What a database's `money` stands for. The type stores a whole number, and `lc_monetary` says
//! how many of its digits come after the point.

use piste_model::{Error, Result};

use crate::client::Client;

/// Reads how many digits the database's money has after the point. As in
/// [`piste_model::Column::money_digits`], that is `None` for dollars and cents.
///
/// The database's setting counts, or else the server's. A setting of piste's own role says nothing
/// about the application. It hides the server's, which is then taken to be the database's locale.
pub(super) async fn money_digits(client: &mut Client) -> Result<Option<u8>> {
    let sql = "SET LOCAL lc_monetary TO DEFAULT;
        SELECT set_config('lc_monetary', coalesce(
          (SELECT substr(item, length('lc_monetary=') + 1) FROM pg_db_role_setting, unnest(setconfig) item
           WHERE setdatabase = d.oid AND setrole = 0 AND item LIKE 'lc_monetary=%'),
          (SELECT CASE WHEN source LIKE '%user' THEN d.datctype::text ELSE setting END FROM pg_settings WHERE name = 'lc_monetary')), true)
        FROM pg_database d WHERE datname = current_database();
        SELECT 1::money::text = '$1.00', scale(1::money::numeric)";
    let [is_dollars, digits] = client.row(sql).await?;
    if is_dollars == "t" {
        return Ok(None);
    }
    Ok(Some(digits.parse().map_err(Error::internal)?))
}

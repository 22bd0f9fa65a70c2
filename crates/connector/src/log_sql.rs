//! The query that finds out which keys have a current row by a change log. No I/O.

use piste_model::{Meta, WriteMode, changelog};

use crate::{ModeSql, WorkTableLayout};

/// Among a log's rows with one time and number, a repair's delete follows the source's change, and
/// a loaded row follows both.
const RANK_OF_WRITE: u8 = 1;
const RANK_OF_DELETE: u8 = 2;
const RANK_OF_LOAD: u8 = 3;

/// The query of [`crate::Lookup::Matches`], if the table is a change log. `incoming` is what
/// follows FROM to give the rows of `S`.
pub fn current_log_rows(sql: &impl ModeSql, incoming: &str) -> Option<String> {
    let table = sql.definition();
    if table.write_mode != WriteMode::Changelog {
        return None;
    }
    let value = |column| format!("T.{}", sql.quoted_column(column));
    let meta = |meta| table.meta_column(meta).map(value);
    let op = meta(Meta::Op)?;
    let time = meta(Meta::CommittedAt)?;
    let seq = format!("COALESCE({}, 0)", meta(Meta::Seq)?);
    let log = sql.target_rows();
    let order = format!("{time} AS piste_time, {seq} AS piste_seq");

    let keys: Vec<_> = table.key.iter().copied().map(value).collect();
    let old_keys: Option<Vec<_>> = (0..keys.len()).map(|place| meta(Meta::OldKey(place))).collect();
    let old_keys = old_keys?;
    let has_old_key: Vec<_> = old_keys.iter().map(|key| format!("{key} IS NOT NULL")).collect();
    let rank = format!(
        "CASE WHEN {op} = '{}' THEN {RANK_OF_DELETE} WHEN {op} = '{}' THEN {RANK_OF_LOAD} \
         ELSE {RANK_OF_WRITE} END",
        changelog::DELETE,
        changelog::LOAD
    );
    // A change of the key counts as a delete of the old one.
    let entries = format!(
        "SELECT {}, {order}, {rank} AS piste_rank FROM {log} WHERE {op} <> '{}' \
         UNION ALL SELECT {}, {time}, {seq}, {RANK_OF_DELETE} FROM {log} WHERE {}",
        keys.join(", "),
        changelog::TRUNCATE,
        old_keys.join(", "),
        has_old_key.join(" OR ")
    );
    let ordinal = format!("S.C{}", WorkTableLayout::of(table).ordinal);
    let latest_first = format!(
        "SELECT {ordinal} AS piste_row, T.piste_time, T.piste_seq, T.piste_rank, \
         ROW_NUMBER() OVER (PARTITION BY {ordinal} \
         ORDER BY T.piste_time DESC, T.piste_seq DESC, T.piste_rank DESC) AS piste_place \
         FROM {incoming} JOIN ({entries}) AS T ON {}",
        sql.has_same_key()
    );
    let truncations = format!(
        "SELECT {order}, ROW_NUMBER() OVER (ORDER BY {time} DESC, {seq} DESC) AS piste_place \
         FROM {log} WHERE {}",
        sql.and_own(format!("{op} = '{}'", changelog::TRUNCATE))
    );
    Some(format!(
        "SELECT L.piste_row, L.piste_place FROM ({latest_first}) AS L \
         LEFT JOIN ({truncations}) AS X ON X.piste_place = 1 \
         WHERE L.piste_place = 1 AND L.piste_rank <> {RANK_OF_DELETE} \
         AND (X.piste_time IS NULL OR L.piste_time > X.piste_time \
         OR (L.piste_time = X.piste_time AND L.piste_seq >= X.piste_seq))"
    ))
}

//! Runs the statements of a write, and adds up the rows that they touch.

use piste_connector::RowCounts;
use piste_model::{Error, Result};

use crate::client::{ResultSet, SnowflakeSession};
use crate::plan::{Effect, InsertPurpose, Statement};

/// The row counts in the result of one statement.
struct AffectedRows {
    inserted: usize,
    updated: usize,
    deleted: usize,
}

impl AffectedRows {
    fn of(result: &ResultSet) -> Result<Self> {
        let count = |column| result.sum(column).map(|rows| rows as usize);
        Ok(Self {
            // The second is COPY's name for it.
            inserted: count("number of rows inserted")? + count("rows_loaded")?,
            updated: count("number of rows updated")?,
            deleted: count("number of rows deleted")?,
        })
    }
}

/// Runs the statements in order, in the session's open transaction.
pub(crate) async fn run_statements(
    session: &SnowflakeSession,
    statements: &[Statement],
) -> Result<RowCounts> {
    let mut counts = RowCounts::default();
    let mut saved_duplicates = 0;
    for statement in statements {
        let affected = AffectedRows::of(&session.query(&statement.sql).await?)?;
        match statement.effect {
            Effect::Uncounted => {}
            Effect::Inserts { rows, purpose } => {
                check_all_arrived(affected.inserted, rows)?;
                if purpose == InsertPurpose::Append {
                    counts.written += rows;
                }
            }
            Effect::ChangesTarget => {
                counts.written += affected.inserted + affected.updated;
                counts.deleted += affected.deleted;
            }
            Effect::MergesFiles { rows, ref count_query } => {
                counts.written += affected.inserted + affected.updated;
                counts.deleted += affected.deleted;
                if counts.written + counts.deleted == 0 {
                    let arrived = session.query(count_query).await?.sum("N")?;
                    check_all_arrived(arrived as usize, rows)?;
                }
            }
            Effect::FillsUnchangedCells => counts.pre_images_found = Some(affected.updated),
            Effect::SavesDuplicates => saved_duplicates = affected.inserted,
        }
    }
    // Duplicates that were deleted and inserted again have not changed.
    counts.written = counts.written.saturating_sub(saved_duplicates);
    counts.deleted = counts.deleted.saturating_sub(saved_duplicates);
    Ok(counts)
}

/// Fails unless every row has arrived. The usual cause is a file that went missing from the stage,
/// which Snowflake does not report.
fn check_all_arrived(inserted: usize, expected: usize) -> Result<()> {
    if inserted != expected {
        return Err(Error::transient(format!(
            "{inserted} rows arrived instead of {expected}, so nothing was written"
        )));
    }
    Ok(())
}

//! Starts the change stream, or changes its tables, and deals with what a restart of the source's
//! server may have lost.

use piste_connector::{SchemaChange, SchemaChangeKind, Source};
use piste_model::Result;
use piste_trail::Tables;

use crate::loads::Loads;
use crate::recorder::Recorder;
use crate::table_records::record_change;

/// Has the source give the changes of the trail's tables, from the trail's end on.
///
/// If the server has restarted, unfinished loads begin again, and a table whose definition was
/// read beyond the trail's end waits for a reload.
pub(crate) async fn follow<S: Source>(
    recorder: &mut Recorder<'_, S>,
    loads: &mut Loads<S::Loader>,
) -> Result<()> {
    let continuity = recorder.follow_from_trail_end().await?;
    if continuity.restarted {
        loads.restart_unfinished(&mut recorder.writer)?;
    }
    if !continuity.tables_to_reload.is_empty() {
        let mut record = Tables::default();
        for table in continuity.tables_to_reload {
            let reason = "the server restarted just as its capture began".to_owned();
            let change_kind = SchemaChangeKind::NeedsReload(reason);
            let change = SchemaChange { table, statements: Vec::new(), change_kind };
            record_change(recorder.config, recorder.state(), change, &mut record)?;
        }
        recorder.write_tables(record)?;
        recorder.follow_from_trail_end().await?;
    }
    // The source's notes name the restarted server, so they are stored last.
    recorder.record_progress()
}

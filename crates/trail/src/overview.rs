//! Finds what a trail's end says about its tables, without decoding the rows before it.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{SourcePoint, TableId, TableName};

use crate::frame::{FrameHeader, RecordKind};
use crate::segment::SegmentReader;
use crate::{CaptureState, CapturedTable, End, LoadPhase, Result, Trail, payload};

/// The fields of [`CaptureState`] that show how far a capture has come.
#[derive(Debug, PartialEq, Eq)]
pub struct Overview {
    pub point: Option<SourcePoint>,
    pub gap: Option<String>,
    pub tables: BTreeMap<TableId, CapturedTable>,
}

impl From<CaptureState> for Overview {
    fn from(CaptureState { point, gap, tables, .. }: CaptureState) -> Self {
        Self { point, gap, tables }
    }
}

impl Overview {
    /// The name that a table has in the trail, if it is still there.
    pub fn name_of(&self, table: TableId) -> Option<&TableName> {
        self.tables.get(&table).map(|table| &table.definition.table.name)
    }
}

impl Trail {
    /// That part of [`Self::state`]. It verifies the checksums of the last segment, and decodes
    /// rows only while a load is under way.
    pub fn overview(&self, end: &End) -> Result<Overview> {
        let state = self.state_without_loads(end, Checksums::Verify)?;
        // Only the rows tell how far such a load is, and whether it has to start again.
        if state.tables.values().any(|table| matches!(table.load, LoadPhase::Reading { .. })) {
            return self.state(end).map(Overview::from);
        }
        Ok(state.into())
    }

    /// How far the source had been read at `end`. Of the frames with rows, it reads at most one.
    pub fn newest_point(&self, end: &End) -> Result<Option<SourcePoint>> {
        Ok(self.state_without_loads(end, Checksums::Skip)?.point)
    }

    /// As [`DefinitionCache::at`], for a caller that asks only once.
    pub fn definitions(&self, end: &End) -> Result<Arc<CaptureState>> {
        DefinitionCache::default().at(self, end)
    }

    /// The state at `end`, but for the progress of loads.
    fn state_without_loads(&self, end: &End, checksums: Checksums) -> Result<CaptureState> {
        let mut segment = SegmentReader::open_required(&self.folder, end.trail, end.segment)?;
        let mut state = segment.read_state()?;
        // The offset and header of the last frame of changes, unless a later record gives a point.
        let mut last_changes = None;
        while segment.offset < end.offset {
            let header = segment.peek_header()?;
            match header.kind {
                RecordKind::Changes => last_changes = Some((segment.offset, header)),
                RecordKind::Source | RecordKind::Progress => last_changes = None,
                _ => {}
            }
            if has_rows(&header) && checksums == Checksums::Verify {
                segment.read_stored(&header)?;
            }
            pass_frame(&mut segment, &header, &mut state)?;
        }
        if let Some((offset, header)) = last_changes {
            segment.offset = offset;
            let payload = segment.read_payload(&header)?;
            // No transaction is open at a durable end, so this one is committed.
            let commit = payload::decode_last_commit(&payload);
            state.point = Some(commit.map_err(|problem| segment.damaged(problem))?);
        }
        Ok(state)
    }
}

/// Whether the frames with rows are read only to verify them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Checksums {
    Verify,
    Skip,
}

/// Keeps the definitions at a trail's end, so that the next end costs only the records in between.
#[derive(Default)]
pub struct DefinitionCache(Option<(End, Arc<CaptureState>)>);

impl DefinitionCache {
    /// The capture's state at `end`, but for what changes and load rows do to it. So the tables'
    /// definitions and announced loads are current, and points and the progress of loads are not.
    pub fn at(&mut self, trail: &Trail, end: &End) -> Result<Arc<CaptureState>> {
        let mut segment = SegmentReader::open_required(&trail.folder, end.trail, end.segment)?;
        let mut state = match self.0.take() {
            Some((earlier, state)) if is_in_segment_before(&earlier, end) => {
                segment.offset = earlier.offset;
                segment.next_seq = earlier.seq + 1;
                state
            }
            _ => Arc::new(segment.read_state()?),
        };
        while segment.offset < end.offset {
            let header = segment.peek_header()?;
            // This copies the state only if a caller still has the last one.
            pass_frame(&mut segment, &header, Arc::make_mut(&mut state))?;
        }
        self.0 = Some((*end, state.clone()));
        Ok(state)
    }
}

fn is_in_segment_before(earlier: &End, end: &End) -> bool {
    earlier.trail == end.trail && earlier.segment == end.segment && earlier.offset <= end.offset
}

fn has_rows(header: &FrameHeader) -> bool {
    matches!(header.kind, RecordKind::Changes | RecordKind::LoadRows)
}

/// Passes the next frame, and takes its record into the state unless that has rows.
fn pass_frame(
    segment: &mut SegmentReader,
    header: &FrameHeader,
    state: &mut CaptureState,
) -> Result<()> {
    if has_rows(header) {
        segment.skip(header);
    } else {
        let record = segment.read_record(header, state)?;
        state.advance(header.first_seq, &record);
    }
    Ok(())
}

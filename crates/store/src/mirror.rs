//! A process's own copy of a stored trail: the open segment, and a cache of closed ones.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use piste_home::Home;
use piste_machine::DiskFile;
use piste_model::{Error, Result};
use piste_trail::{End, Mirror, SegmentInfo};

use crate::piece::StoredEnd;
use crate::segments::{self, StoredSegment};
use crate::store::Store;

/// Each segment in the cache is an open file.
const MAX_CACHED_FILES: usize = 64;

/// A file without a name, so that nothing is left of it after a kill.
pub(crate) type File = Arc<dyn DiskFile>;

pub(crate) struct StoreMirror {
    pub(crate) store: Store,
    home: Home,
    cache_bytes: u64,
    state: Mutex<State>,
    on_change: Mutex<Option<Box<dyn Fn() + Send>>>,
}

struct State {
    end: StoredEnd,
    /// It may have bytes beyond the end, which are about to become part of the trail.
    open: File,
    closed: BTreeMap<u64, StoredSegment>,
    /// Closed segments, with the one that was used last at the back.
    cached: VecDeque<(u64, File)>,
}

impl fmt::Debug for StoreMirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> Result<()> {
    file.write_at(bytes, offset).map_err(|cause| {
        Error::transient(format!("cannot write the trail's cache in the home: {cause}"))
    })
}

pub(crate) fn new_file(home: &Home, bytes: &[u8]) -> Result<File> {
    let file = File::from(home.temporary_file()?);
    write_at(&file, bytes, 0)?;
    Ok(file)
}

impl StoreMirror {
    pub(crate) fn new(
        store: Store,
        home: Home,
        cache_bytes: u64,
        end: StoredEnd,
        open: File,
        closed: BTreeMap<u64, StoredSegment>,
    ) -> Self {
        let state = Mutex::new(State { end, open, closed, cached: VecDeque::new() });
        Self { store, home, cache_bytes, state, on_change: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn home(&self) -> &Home {
        &self.home
    }

    /// The end, and the open segment's file.
    pub(crate) fn open_segment(&self) -> (StoredEnd, File) {
        let state = self.lock();
        (state.end, state.open.clone())
    }

    /// Moves the end within the open segment, whose file has the bytes.
    pub(crate) fn move_end(&self, end: StoredEnd) {
        let mut state = self.lock();
        state.end = end;
        state.closed.retain(|&number, _| number >= end.oldest_segment);
        drop(state);
        if let Some(on_change) = &*self.on_change.lock().unwrap_or_else(PoisonError::into_inner) {
            on_change();
        }
    }

    /// Moves the end to a later segment. If the one that was open `is_whole`, it stays in the cache.
    pub(crate) fn change_segment(
        &self,
        end: StoredEnd,
        open: File,
        closed: BTreeMap<u64, StoredSegment>,
        is_whole: bool,
    ) {
        let mut state = self.lock();
        let earlier = (state.end.segment, std::mem::replace(&mut state.open, open));
        state.end = end;
        state.closed.extend(closed);
        if is_whole {
            state.keep(earlier, self.cache_bytes);
        }
        drop(state);
        self.move_end(end);
    }
}

impl State {
    /// Puts a segment in the cache, which then has at most `cache_bytes` or that segment alone.
    fn keep(&mut self, segment: (u64, File), cache_bytes: u64) {
        self.cached.retain(|(number, _)| *number != segment.0 && self.closed.contains_key(number));
        self.cached.push_back(segment);
        let size =
            |(number, _): &(u64, File)| self.closed.get(number).map_or(0, |segment| segment.bytes);
        while self.cached.len() > 1
            && (self.cached.len() > MAX_CACHED_FILES
                || self.cached.iter().map(size).sum::<u64>() > cache_bytes)
        {
            self.cached.pop_front();
        }
    }

    fn file_of(&self, number: u64) -> Option<File> {
        if number == self.end.segment {
            return Some(self.open.clone());
        }
        self.cached.iter().find(|(cached, _)| *cached == number).map(|(_, file)| file.clone())
    }
}

impl Mirror for StoreMirror {
    fn end(&self) -> End {
        self.lock().end.in_trail()
    }

    fn numbers(&self) -> RangeInclusive<u64> {
        let end = self.lock().end;
        end.oldest_segment..=end.segment
    }

    fn first_after_gaps(&self) -> u64 {
        let state = self.lock();
        let expected = (0..state.end.segment).rev();
        let whole = state
            .closed
            .keys()
            .rev()
            .zip(expected)
            .take_while(|(found, expected)| *found == expected);
        state.end.segment - whole.count() as u64
    }

    fn describe(&self, number: u64) -> Option<(SegmentInfo, u64)> {
        let path = self.location(number);
        let state = self.lock();
        let end = state.end;
        let (first_seq, created, bytes) = match state.closed.get(&number) {
            Some(closed) => (closed.first_seq, closed.created, closed.bytes),
            None if number == end.segment => (end.first_seq, end.created, end.offset),
            None => return None,
        };
        Some((SegmentInfo { path, trail: end.trail, number, first_seq, created }, bytes))
    }

    fn location(&self, number: u64) -> PathBuf {
        let state = self.lock();
        let key = match state.closed.get(&number) {
            Some(closed) => closed.key(),
            None if number == state.end.segment => crate::piece::FOLDER.to_owned(),
            None => format!("{}/{number:010}_*", segments::FOLDER),
        };
        format!("{}/{key}", self.store.url()).into()
    }

    fn open(&self, number: u64) -> Result<Option<Box<dyn DiskFile>>> {
        let (present, stored) = {
            let state = self.lock();
            (state.file_of(number), state.closed.get(&number).copied())
        };
        let file = match (present, stored) {
            (Some(file), _) => file,
            (None, None) => return Ok(None),
            (None, Some(stored)) => match self.store.block_on(self.store.segment(&stored))? {
                Some(bytes) => new_file(&self.home, &bytes)?,
                None => return Ok(None),
            },
        };
        if stored.is_some() {
            self.lock().keep((number, file.clone()), self.cache_bytes);
        }
        Ok(Some(Box::new(file)))
    }

    fn watch(&self, on_change: Box<dyn Fn() + Send>) {
        *self.on_change.lock().unwrap_or_else(PoisonError::into_inner) = Some(on_change);
    }
}

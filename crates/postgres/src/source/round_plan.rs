//! Decides whether a backlog is read in a round, and how far. No I/O.
//!
//! The server gathers a whole round before it sends any of it, beyond `work_mem` in a temporary
//! file. And it reads its log again from the slot's `restart_lsn`, which an open transaction holds
//! back. So a limit on the log from there to the round's end bounds both costs, also where one
//! transaction is huge.

use super::round::RoundSize;

/// The most of the log that a round reads again.
const MAX_REREAD_BYTES: u64 = 256 << 20;
/// The most that it reads for the first time.
const MAX_NEW_BYTES: u64 = 256 << 20;
/// For so many bytes that a round reads again, it needs a backlog of another `roundbytes`.
const REREAD_BYTES_PER_STEP: u64 = 128 << 20;
/// With larger messages, or with more of the log to each, a stream is about as fast.
const MAX_MEAN_MESSAGE_BYTES: u64 = 2 << 10;
const MAX_MEAN_LOG_BYTES: u64 = 16 << 10;
/// So much of the log with no message in it says little of what follows, and is quickly read.
const MAX_SILENT_BYTES: u64 = 64 << 20;
/// The size of a page of the log.
const PAGE_BYTES: u64 = 8 << 10;

/// Places in the log, as LSNs.
#[derive(Clone, Copy)]
pub(super) struct SlotPlaces {
    pub(super) restart: u64,
    /// The trail has all through here.
    pub(super) reached: u64,
    pub(super) log_end: u64,
}

/// Where the next round ends. `None` if the log is to be streamed. `previous` is the round that
/// has just ended, if one has.
pub(super) fn next_round_end(
    places: SlotPlaces,
    round_bytes: u64,
    previous: Option<RoundSize>,
) -> Option<u64> {
    let SlotPlaces { restart, reached, log_end } = places;
    let reread = reached.saturating_sub(restart);
    let backlog = log_end.saturating_sub(reached);
    let mut least_backlog = round_bytes + round_bytes * reread / REREAD_BYTES_PER_STEP;
    if previous.is_some() {
        // To start a stream costs as much as a round, so that waits for a smaller rest.
        least_backlog /= 2;
    }
    if reread > MAX_REREAD_BYTES || backlog < least_backlog.max(1) {
        return None;
    }
    // The first round is small, since it may show that rounds gain nothing, and the applies have
    // no work while one is gathered. Each later one is twice what it reads again, so that all of
    // them together take linear time.
    let wanted = match previous {
        None => round_bytes.max(reread),
        Some(previous) => 2 * previous.log_bytes.max(reread),
    };
    let wanted = wanted.min(MAX_NEW_BYTES.max(round_bytes));
    // A small rest goes with this round.
    Some(if backlog < wanted + least_backlog.max(wanted / 4) { log_end } else { reached + wanted })
}

/// Where a round is cut in halves, unless it is too small. That is the start of a page: within a
/// page's header, both halves could have the commit that follows it.
pub(super) fn middle_of(start: u64, end: u64) -> Option<u64> {
    let middle = start.midpoint(end) / PAGE_BYTES * PAGE_BYTES;
    (middle > start).then_some(middle)
}

/// Whether a stream would have taken longer over this round's part of the log.
pub(super) fn has_gained(round: RoundSize) -> bool {
    let has_small_messages = round.message_bytes <= round.messages * MAX_MEAN_MESSAGE_BYTES;
    has_small_messages && round.log_bytes <= round.messages * MAX_MEAN_LOG_BYTES + MAX_SILENT_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    /// The bytes that rounds read in all, and how far they get, with a `restart_lsn` that stays.
    fn read_by_rounds(log_end: u64) -> (u64, u64) {
        let mut places = SlotPlaces { restart: 0, reached: 0, log_end };
        let mut previous = None;
        let mut read = 0;
        while let Some(end) = next_round_end(places, 32 * MB, previous) {
            previous = Some(RoundSize { log_bytes: end - places.reached, ..RoundSize::default() });
            places.reached = end;
            read += end;
        }
        (read, places.reached)
    }

    #[test]
    fn an_old_open_transaction_ends_the_rounds_before_they_read_much_again() {
        assert_eq!(read_by_rounds(10 * MB), (0, 0));
        assert_eq!(read_by_rounds(150 * MB), (278 * MB, 150 * MB));
        let (read, reached) = read_by_rounds(100_000 * MB);
        assert!(reached < 512 * MB && read < 2 * reached, "{read} bytes for {reached}");
    }

    #[test]
    fn a_round_is_halved_at_the_start_of_a_page_within_it() {
        assert_eq!(middle_of(MB + 40, 3 * MB), Some(2 * MB));
        assert_eq!(middle_of(MB, MB + 16_000), None);
    }

    #[test]
    fn rounds_gain_nothing_with_large_or_few_messages() {
        let round =
            |messages, message_bytes| RoundSize { log_bytes: 32 * MB, messages, message_bytes };
        assert!(has_gained(round(100_000, 20 * MB)));
        assert!(!has_gained(round(4_000, 32 * MB)));
        assert!(!has_gained(RoundSize { log_bytes: 128 * MB, ..round(10, 1_000) }));
        assert!(has_gained(round(0, 0)), "a backlog may begin with other databases' log");
    }
}

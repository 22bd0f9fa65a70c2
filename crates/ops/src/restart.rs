//! Decides whether the supervisor starts a process. No I/O.

use piste_model::Seq;
use serde::{Deserialize, Serialize};

use crate::state::State;
use crate::status::ProcessStatus;

/// What an operator has decided about the starts of one process.
pub(crate) struct RestartPolicy {
    /// It was stopped or promoted, so no supervisor starts it.
    pub(crate) keep_stopped: bool,
    pub(crate) autostart: bool,
    /// How often it is restarted without progress in between.
    pub(crate) max_restarts: u32,
}

/// What the supervisor is to do with a process at one check.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum StartDecision {
    Leave,
    Start,
    /// It has failed. `attempt` counts from 1.
    Restart {
        attempt: u32,
    },
}

/// What the supervisor remembers of one process's starts, from check to check.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RestartHistory {
    /// How often it has been restarted since it last made progress.
    restarts: u32,
    /// Where it stood in the trail at the last check.
    sequence: Option<Seq>,
    /// A supervisor has stopped it in order to end itself, so the next one starts it again.
    #[serde(rename = "shut_down")]
    pub(crate) stopped_by_supervisor: bool,
}

impl RestartHistory {
    /// Decides about the process, and records this check.
    pub(crate) fn decide(
        &mut self,
        status: &ProcessStatus,
        policy: &RestartPolicy,
    ) -> StartDecision {
        if status.healthy || status.sequence > self.sequence {
            self.restarts = 0;
        }
        let decision = match status.state {
            _ if policy.keep_stopped => StartDecision::Leave,
            State::Prepared if policy.autostart => StartDecision::Start,
            State::Stopped if self.stopped_by_supervisor => StartDecision::Start,
            State::Stopped if policy.autostart && !status.stopped_on_purpose => {
                StartDecision::Start
            }
            State::Failed | State::Dead if self.restarts < policy.max_restarts => {
                self.restarts += 1;
                StartDecision::Restart { attempt: self.restarts }
            }
            _ => StartDecision::Leave,
        };
        self.sequence = status.sequence;
        self.stopped_by_supervisor = false;
        decision
    }
}

#[cfg(test)]
mod tests {
    use super::StartDecision::{Leave, Restart, Start};
    use super::*;

    const MANUAL: RestartPolicy =
        RestartPolicy { keep_stopped: false, autostart: false, max_restarts: 2 };
    const AUTOSTART: RestartPolicy = RestartPolicy { autostart: true, ..MANUAL };

    fn status(state: State, sequence: Seq) -> ProcessStatus {
        ProcessStatus { state, sequence: Some(sequence), ..ProcessStatus::default() }
    }

    #[test]
    fn restarts_run_out_unless_the_process_makes_progress() {
        let mut history = RestartHistory::default();
        assert_eq!(history.decide(&status(State::Failed, 7), &MANUAL), Restart { attempt: 1 });
        assert_eq!(history.decide(&status(State::Dead, 7), &MANUAL), Restart { attempt: 2 });
        assert_eq!(history.decide(&status(State::Failed, 7), &MANUAL), Leave);
        assert_eq!(history.decide(&status(State::Failed, 8), &MANUAL), Restart { attempt: 1 });
    }

    #[test]
    fn autostart_does_not_undo_what_an_operator_has_stopped() {
        let mut history = RestartHistory::default();
        assert_eq!(history.decide(&status(State::Prepared, 0), &MANUAL), Leave);
        assert_eq!(history.decide(&status(State::Prepared, 0), &AUTOSTART), Start);
        assert_eq!(history.decide(&status(State::Stopped, 0), &AUTOSTART), Start);

        let signalled = ProcessStatus { stopped_on_purpose: true, ..status(State::Stopped, 0) };
        assert_eq!(history.decide(&signalled, &AUTOSTART), Leave);
        let keep_stopped = RestartPolicy { keep_stopped: true, ..AUTOSTART };
        assert_eq!(history.decide(&status(State::Dead, 0), &keep_stopped), Leave);
    }

    #[test]
    fn what_a_supervisor_has_stopped_is_started_once_by_the_next() {
        let mut history = RestartHistory { stopped_by_supervisor: true, ..Default::default() };
        let signalled = ProcessStatus { stopped_on_purpose: true, ..status(State::Stopped, 0) };
        assert_eq!(history.decide(&signalled, &MANUAL), Start);
        assert_eq!(history.decide(&signalled, &MANUAL), Leave);
    }
}

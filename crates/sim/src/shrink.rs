//! Makes a failing plan shorter, so that its cause is plain to see.

use piste_model::Result;

use crate::plan::Plan;
use crate::run::run;

/// The words before the first detail, which tell one kind of violation from another.
fn kind_of(violation: &str) -> Vec<&str> {
    let words = violation.split(' ').filter(|word| word.chars().all(char::is_alphabetic));
    words.take(3).collect()
}

/// Leaves out runs of steps, ever shorter ones, for as long as the plan still fails alike.
/// Returns the shortest plan that it has found, with its violation.
pub(crate) fn shrink(mut plan: Plan, mut violation: String) -> Result<(Plan, String)> {
    let mut length = plan.steps.len().div_ceil(2);
    while length > 0 {
        let steps_before = plan.steps.len();
        let mut start = 0;
        while start < plan.steps.len() {
            let mut shorter = plan.clone();
            shorter.steps.drain(start..plan.steps.len().min(start + length));
            match run(&shorter)?.violation {
                Some(found) if kind_of(&found) == kind_of(&violation) => {
                    plan = shorter;
                    violation = found;
                }
                _ => start += length,
            }
        }
        if plan.steps.len() == steps_before {
            length /= 2;
        }
    }
    Ok((plan, violation))
}

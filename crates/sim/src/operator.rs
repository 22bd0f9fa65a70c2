//! What an operator does: changes settings, and follows the advice in piste's messages.

use std::collections::BTreeSet;
use std::time::Duration;

use piste_home::{Process, RequestKind};
use piste_model::{Checkpoint, LoadOption, Result, SuspensionCause};

use crate::pipeline::{CAPTURE_ID, Environment, Supervisor, apply_process, configure_apply};
use crate::plan::Plan;
use crate::setting::{NewSetting, asks_for_earlier_settings};

/// Tables that ask for a reload get one after this many seconds.
const RELOAD_SECONDS: u32 = 20;

/// Applies go by their index in the plan.
pub(crate) struct Operator<'a> {
    plan: &'a Plan,
    environment: Environment,
    /// The applies that are without their new setting for a while.
    set_back: BTreeSet<usize>,
}

impl<'a> Operator<'a> {
    pub(crate) fn new(plan: &'a Plan, environment: Environment) -> Self {
        Self { plan, environment, set_back: BTreeSet::new() }
    }

    /// Stops every copy of the apply, and starts one with its new setting.
    pub(crate) async fn change_settings(
        &self,
        supervisor: &mut Supervisor,
        index: usize,
    ) -> Result<()> {
        supervisor.kill_second_owner().await;
        let setting = self.plan.applies[index].new_setting;
        self.environment.targets[index].lock().take_setting(setting);
        self.restart_with(supervisor, index, setting).await
    }

    /// Takes an apply's new setting away if a table asks for that, and gives it back at the next call.
    pub(crate) async fn set_back_if_asked(
        &mut self,
        supervisor: &mut Supervisor,
        index: usize,
    ) -> Result<()> {
        if self.set_back.remove(&index) {
            return self
                .restart_with(supervisor, index, self.plan.applies[index].new_setting)
                .await;
        }
        let Some(checkpoint) = self.checkpoint(index)? else { return Ok(()) };
        if checkpoint.suspended().any(|(_, it)| asks_for_earlier_settings(&it.reason)) {
            self.set_back.insert(index);
            self.restart_with(supervisor, index, None).await?;
        }
        Ok(())
    }

    async fn restart_with(
        &self,
        supervisor: &mut Supervisor,
        index: usize,
        new_setting: Option<NewSetting>,
    ) -> Result<()> {
        self.environment.world.record(&format!("an apply gets the setting {new_setting:?}"));
        configure_apply(&self.environment.home, self.plan, index, new_setting)?;
        supervisor.restart(apply_process(index), Duration::ZERO).await;
        Ok(())
    }

    /// How far an apply has come. Its position runs ahead of the target's over what needs no write.
    pub(crate) fn checkpoint(&self, index: usize) -> Result<Option<Checkpoint>> {
        let stored = self.environment.targets[index].lock().committed.checkpoint.clone();
        Ok(match self.environment.home.position(apply_process(index).id)? {
            Some(position) if position.target_commit == stored.id => Some(position.checkpoint),
            _ => stored.checkpoint,
        })
    }

    pub(crate) fn reload_all(&self, index: usize) -> Result<()> {
        let apply = Some(apply_process(index).id);
        let reload = RequestKind::reload("%.%".into(), Some(LoadOption::Recreate), apply);
        self.environment.request(Process::capture(CAPTURE_ID), reload)
    }

    /// Does what the messages of an apply's suspended tables say: it resumes them, and from time to
    /// time reloads those that ask for that.
    pub(crate) fn lift_suspensions(&self, index: usize, second: u32) -> Result<()> {
        let Some(checkpoint) = self.checkpoint(index)? else { return Ok(()) };
        let asks_for_reload = |reason: &str| reason.to_lowercase().contains("reload");
        let needs_reload = !checkpoint.needs_reload.is_empty()
            || checkpoint.suspended().any(|(_, suspension)| asks_for_reload(&suspension.reason));
        if second % RELOAD_SECONDS == RELOAD_SECONDS / 2
            && needs_reload
            && !self.set_back.contains(&index)
        {
            self.reload_all(index)?;
        }
        let must_go_on_by_itself = |cause| {
            use SuspensionCause::{Lock, NameOf, Publishing};
            matches!(cause, Lock | Publishing | NameOf(_))
        };
        if checkpoint.suspended().any(|(_, suspension)| !must_go_on_by_itself(suspension.cause)) {
            let resume = RequestKind::Resume { tables: "%.%".into() };
            self.environment.request(apply_process(index), resume)?;
        }
        Ok(())
    }
}

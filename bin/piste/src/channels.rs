//! `prepare`, `alter`, `show`, `remove` and `test` for a notification channel.

use piste_home::{Home, Subject};
use piste_model::{Error, Result};
use piste_ops::channels::{self, Event, Notification};
use piste_ops::output::Output;
use serde_json::json;

use crate::parameters::Parameters;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Prepare,
    Alter,
    Show,
    Remove,
    Test,
}

pub(crate) fn run(
    home: &Home,
    verb: Verb,
    mut parameters: Parameters,
    output: &mut Output,
) -> Result<()> {
    let id: u32 = parameters.take_number("id")?.ok_or_else(|| Error::usage("id is missing"))?;
    let mut settings = match verb {
        Verb::Prepare if home.channel_file(id).exists() => {
            return Err(Error::config(format!(
                "channel {id} exists already. Change it with piste alter channel id={id}"
            )));
        }
        Verb::Prepare => home.new_settings(Subject::Channel),
        _ => home.channel_settings(id)?,
    };
    if matches!(verb, Verb::Prepare | Verb::Alter) {
        parameters.apply_to(&mut settings)?;
    } else {
        parameters.allow(&["id"])?;
    }
    let text = match verb {
        Verb::Prepare | Verb::Alter => {
            channels::check(&settings.channel()?)?;
            home.save_channel(id, &settings)?;
            format!(
                "Saved channel {id}. Try it with piste test channel id={id}, and name it in a process's notification"
            )
        }
        Verb::Show => settings.shown().to_string().trim_end().to_owned(),
        Verb::Remove => home.remove_channel(id).map(|()| format!("Removed channel {id}"))?,
        Verb::Test => {
            channels::send(
                &settings.channel()?,
                &Notification::new(
                    home,
                    Event::Test,
                    None,
                    "a test",
                    &format!("Channel {id} works."),
                ),
            )?;
            format!("Sent a test through channel {id}")
        }
    };
    output.result(&json!({ "channel": id, "parameters": settings.shown() }), text)
}

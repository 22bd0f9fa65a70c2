//! `prepare`, `alter`, `show`, `remove` and `test` for a notification channel.

use piste_home::{Home, Settings, Subject};
use piste_model::{Error, Result};
use piste_ops::channels::{self, Event, Notification};
use piste_ops::output::Output;
use serde_json::json;

use crate::parameters::Parameters;

/// Stores a new channel.
pub fn prepare(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    let id = parameters.take_id()?;
    if home.channel_file(id).exists() {
        let advice = format!("Change it with piste alter channel id={id}");
        return Err(Error::config(format!("channel {id} exists already")).advice(advice));
    }
    save(home, id, home.new_settings(Subject::Channel), &parameters, output)
}

/// Changes the settings of a channel.
pub fn alter(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    let id = parameters.take_id()?;
    save(home, id, home.channel_settings(id)?, &parameters, output)
}

/// Prints the settings of a channel, without secrets.
pub fn show(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let (id, settings) = existing_channel(home, parameters)?;
    print(id, &settings, settings.shown().to_string().trim_end(), output)
}

pub fn remove(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let (id, settings) = existing_channel(home, parameters)?;
    home.remove_channel(id)?;
    print(id, &settings, &format!("Removed channel {id}"), output)
}

/// Sends a test message through a channel.
pub fn test(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let (id, settings) = existing_channel(home, parameters)?;
    let details = format!("Channel {id} works.");
    let notification = Notification::new(home, Event::Test, None, "a test", &details);
    channels::send(&settings.channel()?, &notification)?;
    print(id, &settings, &format!("Sent a test through channel {id}"), output)
}

/// The id and settings of a channel, for a command that takes only `id`.
fn existing_channel(home: &Home, mut parameters: Parameters) -> Result<(u32, Settings)> {
    let id = parameters.take_id()?;
    let settings = home.channel_settings(id)?;
    parameters.allow_only(&["id"])?;
    Ok((id, settings))
}

fn save(
    home: &Home,
    id: u32,
    mut settings: Settings,
    changes: &Parameters,
    output: &mut Output,
) -> Result<()> {
    changes.apply_to(&mut settings)?;
    channels::check(&settings.channel()?)?;
    home.save_channel(id, &settings)?;
    let text = format!(
        "Saved channel {id}. Try it with piste test channel id={id}, \
         and name it in a process's notification"
    );
    print(id, &settings, &text, output)
}

fn print(id: u32, settings: &Settings, text: &str, output: &mut Output) -> Result<()> {
    output.result(&json!({ "channel": id, "parameters": settings.shown() }), text)
}

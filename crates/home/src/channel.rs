//! Where notifications go. A channel is one TOML file, like a process.

use std::path::PathBuf;

use piste_model::{Error, Result};

use crate::catalog::Subject;
use crate::connection::Tls;
use crate::files::if_present;
use crate::layout::Home;
use crate::secret::Secret;
use crate::settings::Settings;
use crate::settings_file::{read_settings, write_settings};

/// The settings of a notification channel, typed and complete.
pub enum Channel {
    Email(Mailer),
    Webhook { url: Secret, tls: Tls },
}

/// An SMTP server, and the addresses of the e-mail that goes through it.
pub struct Mailer {
    pub server: String,
    pub port: u16,
    pub tls: Tls,
    /// TLS starts after the STARTTLS command, and not with the first byte.
    pub starttls: bool,
    /// The user and the password.
    pub login: Option<(String, Secret)>,
    pub from: String,
    /// Addresses with commas or semicolons between them.
    pub to: String,
}

impl Settings {
    /// Converts the settings of a channel. Fails if one that it needs is missing.
    pub fn channel(&self) -> Result<Channel> {
        if self.get("type") == Some("webhook") {
            return Ok(Channel::Webhook { url: self.required_secret("url")?, tls: self.tls()? });
        }
        Ok(Channel::Email(Mailer {
            server: self.required("server")?,
            port: self.required("port")?,
            tls: self.tls()?,
            starttls: self.is_on("starttls"),
            login: self.smtp_login()?,
            from: self.required("from")?,
            to: self.required("to")?,
        }))
    }

    fn smtp_login(&self) -> Result<Option<(String, Secret)>> {
        if !self.is_given("user") && !self.is_given("password") {
            return Ok(None);
        }
        Ok(Some((self.required("user")?, self.required_secret("password")?)))
    }
}

impl Home {
    pub fn channel_file(&self, id: u32) -> PathBuf {
        self.config_directory().join(format!("channel-{id}.toml"))
    }

    pub fn channel_settings(&self, id: u32) -> Result<Settings> {
        let path = self.channel_file(id);
        if !path.exists() {
            return Err(Error::config(format!(
                "there is no channel {id}. Run piste prepare channel id={id} ..."
            )));
        }
        read_settings(&path, self.new_settings(Subject::Channel))
    }

    pub fn save_channel(&self, id: u32, settings: &Settings) -> Result<()> {
        write_settings(&self.channel_file(id), settings)
    }

    pub fn remove_channel(&self, id: u32) -> Result<()> {
        let path = self.channel_file(id);
        if_present("remove", &path, std::fs::remove_file(&path)).map(drop)
    }
}

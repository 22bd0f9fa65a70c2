//! Sends a notification by e-mail or to a webhook.

use std::time::Duration;

use lettre::message::header::ContentType;
use lettre::message::{Mailbox, Mailboxes};
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{self as smtp, TlsParameters};
use lettre::{Message, SmtpTransport, Transport};
use piste_home::{Channel, Home, Mailer, Process, Secret, Tls};
use piste_model::{Error, Result};
use reqwest::Url;
use serde::Serialize;

use crate::output::block_on;

const TIMEOUT: Duration = Duration::from_secs(20);

/// Why a notification is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Trouble,
    Recovery,
    Test,
}

/// One message to a channel. A webhook gets all of it as JSON, and chat services show its `text`.
#[derive(Debug, Serialize)]
pub struct Notification {
    pub event: Event,
    pub host: String,
    pub home: String,
    #[serde(flatten)]
    pub process: Option<Process>,
    pub subject: String,
    pub text: String,
}

impl Notification {
    pub fn new(
        home: &Home,
        event: Event,
        process: Option<Process>,
        headline: &str,
        details: &str,
    ) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let home = home.root().display().to_string();
        let subject = format!("piste on {host}: {}", headline.replace(char::is_control, " "));
        let text = format!("{subject}\n\n{details}\n\nFor more, run: piste status --home {home}\n");
        Self { event, host, home, process, subject, text }
    }
}

/// Refuses a channel whose addresses are malformed. It makes no connection.
pub fn check(channel: &Channel) -> Result<()> {
    match channel {
        Channel::Email(mailer) => {
            recipients(mailer)?;
            sender(mailer)?;
        }
        Channel::Webhook { url, .. } => {
            // The variable or file that holds the address may be there only for the supervisor.
            if url.reveal().is_ok() {
                webhook_url(url)?;
            }
        }
    }
    Ok(())
}

pub fn send(channel: &Channel, notification: &Notification) -> Result<()> {
    match channel {
        Channel::Email(mailer) => send_email(mailer, notification).map_err(|error| {
            error.context(format!("cannot send e-mail through {}:{}", mailer.server, mailer.port))
        }),
        Channel::Webhook { url, tls } => block_on(call_webhook(url, tls, notification))
            .map_err(|error| error.context("cannot call the webhook")),
    }
}

/// The PEM text of the further certificate authorities that `tlsca` names, if it is given.
fn read_authorities(tls: &Tls) -> Result<Option<Vec<u8>>> {
    let Tls::Verify { authorities: Some(path) } = tls else { return Ok(None) };
    let pem = std::fs::read(path).map_err(|cause| Error::file("read tlsca", path, &cause))?;
    Ok(Some(pem))
}

fn malformed_address(parameter: &str, value: &str) -> Error {
    Error::usage(format!("{parameter} must be an e-mail address, not '{value}'"))
}

fn sender(mailer: &Mailer) -> Result<Mailbox> {
    mailer.from.parse().map_err(|_| malformed_address("from", &mailer.from))
}

fn recipients(mailer: &Mailer) -> Result<Mailboxes> {
    let list = mailer.to.replace(';', ",");
    list.trim_matches([',', ' ']).parse().map_err(|_| malformed_address("to", &mailer.to))
}

fn send_email(mailer: &Mailer, notification: &Notification) -> Result<()> {
    let recipients = recipients(mailer)?;
    let mut builder = Message::builder().from(sender(mailer)?);
    for recipient in recipients {
        builder = builder.to(recipient);
    }
    let transport = smtp_transport(mailer)?;
    let message = builder
        .subject(&notification.subject)
        .message_id(None)
        .header(ContentType::TEXT_PLAIN)
        .body(notification.text.clone())
        .map_err(Error::config)?;
    match transport.send(&message) {
        Ok(_) => Ok(()),
        Err(cause) if cause.is_permanent() || cause.is_tls() => Err(Error::config(cause)),
        Err(cause) => Err(Error::transient(cause)),
    }
}

fn smtp_transport(mailer: &Mailer) -> Result<SmtpTransport> {
    let mut builder = SmtpTransport::builder_dangerous(&mailer.server)
        .port(mailer.port)
        .tls(smtp_tls(mailer)?)
        .timeout(Some(TIMEOUT));
    if let Some((user, password)) = &mailer.login {
        builder = builder.credentials(Credentials::new(user.clone(), password.reveal()?));
    }
    Ok(builder.build())
}

fn smtp_tls(mailer: &Mailer) -> Result<smtp::Tls> {
    if mailer.tls == Tls::Off {
        return Ok(smtp::Tls::None);
    }
    let mut builder = TlsParameters::builder(mailer.server.clone())
        .dangerous_accept_invalid_certs(mailer.tls == Tls::Trust);
    if let Some(pem) = read_authorities(&mailer.tls)? {
        let certificate = smtp::Certificate::from_pem(&pem).map_err(Error::config)?;
        builder = builder.add_root_certificate(certificate);
    }
    let parameters = builder.build().map_err(Error::config)?;
    if mailer.starttls {
        Ok(smtp::Tls::Required(parameters))
    } else {
        Ok(smtp::Tls::Wrapper(parameters))
    }
}

fn webhook_url(secret: &Secret) -> Result<Url> {
    match secret.reveal()?.trim().parse::<Url>() {
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(url),
        _ => Err(Error::usage(format!("{} must start with https:// or http://", secret.origin()))),
    }
}

async fn call_webhook(url: &Secret, tls: &Tls, notification: &Notification) -> Result<()> {
    let pem = read_authorities(tls)?.unwrap_or_default();
    let authorities = reqwest::Certificate::from_pem_bundle(&pem).map_err(Error::config)?;
    let client = reqwest::Client::builder()
        .timeout(TIMEOUT)
        .redirect(reqwest::redirect::Policy::none())
        .tls_certs_merge(authorities)
        .tls_danger_accept_invalid_certs(*tls == Tls::Trust)
        .build()
        .map_err(Error::config)?;
    let request = client.post(webhook_url(url)?).json(notification);
    let status = request.send().await.map_err(root_cause_without_url)?.status();
    if !status.is_success() {
        return Err(Error::transient(format!("it answered {status}")));
    }
    Ok(())
}

/// The innermost cause of a failed request. The address often holds a token, so no error shows it.
fn root_cause_without_url(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let mut cause: &dyn std::error::Error = &error;
    while let Some(inner) = cause.source() {
        cause = inner;
    }
    Error::transient(cause)
}

//! Logs in at one server, with each kind of password.

use fallible_iterator::FallibleIterator;
use piste_home::{ChannelBinding, Host};
use piste_model::{Error, ErrorClass, Result};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::{AuthenticationSaslBody, Message};
use postgres_protocol::message::frontend;

use super::connection::Client;
use super::errors::{connection_failed, server_error};
use super::password::{self, Password};
use super::settings::{self, Purpose};
use super::tls::{self, OpenSocket};

/// Logs in at one server, and sets its session up.
pub(super) async fn connect_to(host: &Host, application: &str, purpose: Purpose) -> Result<Client> {
    let connect = async {
        let timeout = host.connect_timeout.min(host.timeout);
        let password = password::find(host)?;
        let logged_in =
            tokio::time::timeout(timeout, log_in(host, password, application, purpose)).await;
        let no_answer = |_| connection_failed(format!("no answer within {} s", timeout.as_secs()));
        let mut client = logged_in.map_err(no_answer)??;
        settings::set_up_session(&mut client, purpose).await?;
        Ok(client)
    };
    connect.await.map_err(|error: Error| {
        error.context(format!("cannot connect to PostgreSQL at {}:{}", host.server, host.port))
    })
}

async fn log_in(
    host: &Host,
    password: Result<Password>,
    application: &str,
    purpose: Purpose,
) -> Result<Client> {
    let OpenSocket { socket, binding_hash } = tls::open_socket(host).await?;
    let mut client = Client::new(socket, host);
    // A pooler refuses most other start-up parameters, or drops them without a word.
    let mut parameters = vec![
        ("user", host.user.as_str()),
        ("database", &host.database),
        ("application_name", application),
        ("client_encoding", "UTF8"),
        ("standard_conforming_strings", "on"),
    ];
    if purpose == Purpose::Replication {
        parameters.push(("replication", "database"));
    }
    client.outgoing.send(|out| frontend::startup_message(parameters, out)).await?;
    let outcome = authenticate(&mut client, host, password, binding_hash).await;
    outcome.map_err(|error| purpose.explain_login_failure(error))?;
    Ok(client)
}

/// Answers the server's requests for the password, until it is ready for a query.
async fn authenticate(
    client: &mut Client,
    host: &Host,
    password: Result<Password>,
    binding_hash: Option<Vec<u8>>,
) -> Result<()> {
    let secret = || password.as_ref().map(|found| found.text.as_bytes()).map_err(Error::clone);
    let user = &host.user;
    let binding = host.postgres.channel_binding;
    // Present from the start of a SCRAM exchange until the server has proved itself too.
    let mut scram: Option<ScramSha256> = None;
    let mut lacks_binding = binding == ChannelBinding::Require;
    loop {
        let outgoing = &mut client.outgoing;
        match (client.incoming.next().await.map_err(explain_refused_certificate)?, &mut scram) {
            (Message::AuthenticationSasl(offer), None) if offers(&offer, SCRAM_SHA_256)? => {
                let (mechanism, bound_to) =
                    choose_mechanism(&offer, binding, binding_hash.clone())?;
                let exchange = ScramSha256::new(secret()?, bound_to);
                let message = exchange.message();
                outgoing
                    .send(|out| frontend::sasl_initial_response(mechanism, message, out))
                    .await?;
                scram = Some(exchange);
            }
            (Message::AuthenticationSaslContinue(body), Some(exchange)) => {
                exchange.update(body.data()).map_err(Error::config)?;
                outgoing.send(|out| frontend::sasl_response(exchange.message(), out)).await?;
            }
            (Message::AuthenticationSaslFinal(body), Some(exchange)) => {
                exchange.finish(body.data()).map_err(Error::config)?;
                scram = None;
                lacks_binding = false;
            }
            (Message::ErrorResponse(body), _) => {
                let origin = password.as_ref().map_or("password", |found| &found.origin);
                let advice = format!("Check user ({user}), {origin} and pg_hba.conf");
                return Err(server_error(&body).config_advice(advice));
            }
            (Message::NoticeResponse(_), _) => {}
            (_, None) if lacks_binding => return Err(no_channel_binding()),
            (Message::AuthenticationMd5Password(body), None) => {
                let hash = md5_hash(user.as_bytes(), secret()?, body.salt());
                outgoing.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            (Message::AuthenticationCleartextPassword, None) => {
                let secret = secret()?;
                outgoing.send(|out| frontend::password_message(secret, out)).await?;
            }
            (Message::AuthenticationOk, None) => {
                let advice = format!("Check dbname ({}), and the rights of {user}", host.database);
                let ready = client.read_until_ready().await;
                return ready.map_err(|error| error.config_advice(advice));
            }
            _ => {
                return Err(Error::config(
                    "the server asks for a kind of login other than a password or a certificate",
                ));
            }
        }
    }
}

fn offers(offer: &AuthenticationSaslBody, mechanism: &str) -> Result<bool> {
    offer.mechanisms().any(|name| Ok(name == mechanism)).map_err(connection_failed)
}

fn choose_mechanism(
    offer: &AuthenticationSaslBody,
    binding: ChannelBinding,
    hash: Option<Vec<u8>>,
) -> Result<(&'static str, sasl::ChannelBinding)> {
    match (binding, hash) {
        (ChannelBinding::Off, _) | (ChannelBinding::Prefer, None) => {
            Ok((SCRAM_SHA_256, sasl::ChannelBinding::unsupported()))
        }
        (_, Some(hash)) if offers(offer, SCRAM_SHA_256_PLUS)? => {
            Ok((SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash)))
        }
        // This tells a server that did offer it that someone has removed the offer.
        (ChannelBinding::Prefer, Some(_)) => {
            Ok((SCRAM_SHA_256, sasl::ChannelBinding::unrequested()))
        }
        (ChannelBinding::Require, _) => Err(no_channel_binding()),
    }
}

fn no_channel_binding() -> Error {
    Error::config("channelbinding=require, and the server offers no login that is bound to TLS")
        .advice("That needs TLS up to the server itself, and scram-sha-256 in pg_hba.conf")
}

/// In TLS 1.3 a server refuses the client's certificate only after the handshake, with an alert.
fn explain_refused_certificate(error: Error) -> Error {
    if !error.to_string().contains("received fatal alert") {
        return error;
    }
    error.with_class(ErrorClass::Config).advice("Check tlscert, and the server's ssl_ca_file")
}

//! Logs in at one server, with each kind of password.

use std::time::Duration;

use fallible_iterator::FallibleIterator;
use piste_home::Host;
use piste_model::{Error, Result};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::{AuthenticationSaslBody, Message};
use postgres_protocol::message::frontend;

use super::connection::Client;
use super::errors::{connection_failed, server_error};
use super::settings::{self, Purpose};
use super::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Logs in at one server, and sets its session up.
pub(super) async fn connect_to(host: &Host, application: &str, purpose: Purpose) -> Result<Client> {
    let connect = async {
        let timeout = CONNECT_TIMEOUT.min(host.timeout);
        let logged_in = tokio::time::timeout(timeout, log_in(host, application, purpose)).await;
        let mut client = logged_in.map_err(|_| connection_failed("no answer in time"))??;
        settings::set_up_session(&mut client, purpose).await?;
        Ok(client)
    };
    connect.await.map_err(|error: Error| {
        error.context(format!("cannot connect to PostgreSQL at {}:{}", host.server, host.port))
    })
}

async fn log_in(host: &Host, application: &str, purpose: Purpose) -> Result<Client> {
    let mut client = Client::new(tls::open_socket(host).await?, host);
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
    authenticate(&mut client, host).await.map_err(|error| purpose.explain_login_failure(error))?;
    Ok(client)
}

/// Answers the server's requests for the password, until it is ready for a query.
async fn authenticate(client: &mut Client, host: &Host) -> Result<()> {
    let password = host.password.reveal()?;
    let password = password.as_bytes();
    let user = &host.user;
    // Present from the start of a SCRAM exchange until the server has proved itself too.
    let mut scram: Option<ScramSha256> = None;
    loop {
        let outgoing = &mut client.outgoing;
        match (client.incoming.next().await?, &mut scram) {
            (Message::AuthenticationSasl(offer), None) if offers_scram(&offer)? => {
                let exchange = ScramSha256::new(password, ChannelBinding::unsupported());
                let message = exchange.message();
                outgoing
                    .send(|out| frontend::sasl_initial_response(SCRAM_SHA_256, message, out))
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
            }
            (Message::AuthenticationMd5Password(body), None) => {
                let hash = md5_hash(user.as_bytes(), password, body.salt());
                outgoing.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            (Message::AuthenticationCleartextPassword, None) => {
                outgoing.send(|out| frontend::password_message(password, out)).await?;
            }
            (Message::AuthenticationOk, None) => {
                let advice = format!("Check dbname ({}), and the rights of {user}", host.database);
                let ready = client.read_until_ready().await;
                return ready.map_err(|error| error.config_advice(advice));
            }
            (Message::ErrorResponse(body), _) => {
                let origin = host.password.origin();
                let advice = format!("Check user ({user}), {origin} and pg_hba.conf");
                return Err(server_error(&body).config_advice(advice));
            }
            (Message::NoticeResponse(_), _) => {}
            _ => {
                return Err(Error::config(
                    "the server asks for a kind of login other than a password",
                ));
            }
        }
    }
}

fn offers_scram(offer: &AuthenticationSaslBody) -> Result<bool> {
    offer.mechanisms().any(|name| Ok(name == SCRAM_SHA_256)).map_err(connection_failed)
}

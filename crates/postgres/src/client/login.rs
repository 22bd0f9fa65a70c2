//! Connecting: TLS, and each kind of password.

use std::sync::Arc;
use std::time::Duration;

use fallible_iterator::FallibleIterator;
use piste_home::{Host, Tls};
use piste_model::{Error, Result};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Client, Purpose, Socket, lost, refusal};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

impl Client {
    /// Logs in at one server, and sets its session up.
    pub(super) async fn connect_to(
        host: &Host,
        application: &str,
        purpose: Purpose,
    ) -> Result<Self> {
        let connect = async {
            let mut client = Self::new(open(host).await?, host);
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
            client.log_in(host).await.map_err(|error| purpose.explain_refusal(error))?;
            Ok::<_, Error>(client)
        };
        let client = async {
            let timeout = CONNECT_TIMEOUT.min(host.timeout);
            let connected = tokio::time::timeout(timeout, connect).await;
            let mut client = connected.map_err(|_| lost("no answer in time"))??;
            client.set_up_session(purpose).await?;
            Ok(client)
        };
        client.await.map_err(|error: Error| {
            error.context(format!("cannot connect to PostgreSQL at {}:{}", host.server, host.port))
        })
    }

    async fn log_in(&mut self, host: &Host) -> Result<()> {
        let (password, mut scram) = (host.password.reveal()?, None);
        let (password, user) = (password.as_bytes(), &host.user);
        loop {
            match (self.incoming.next().await?, &mut scram) {
                (Message::AuthenticationSasl(offer), None)
                    if offer
                        .mechanisms()
                        .any(|name| Ok(name == SCRAM_SHA_256))
                        .map_err(lost)? =>
                {
                    let exchange: &ScramSha256 =
                        scram.insert(ScramSha256::new(password, ChannelBinding::unsupported()));
                    self.outgoing
                        .send(|out| {
                            frontend::sasl_initial_response(SCRAM_SHA_256, exchange.message(), out)
                        })
                        .await?;
                }
                (Message::AuthenticationSaslContinue(body), Some(exchange)) => {
                    exchange.update(body.data()).map_err(Error::config)?;
                    self.outgoing
                        .send(|out| frontend::sasl_response(exchange.message(), out))
                        .await?;
                }
                (Message::AuthenticationSaslFinal(body), Some(exchange)) => {
                    exchange.finish(body.data()).map_err(Error::config)?;
                    scram = None;
                }
                (Message::AuthenticationMd5Password(body), None) => {
                    let hash = md5_hash(user.as_bytes(), password, body.salt());
                    self.outgoing
                        .send(|out| frontend::password_message(hash.as_bytes(), out))
                        .await?;
                }
                (Message::AuthenticationCleartextPassword, None) => {
                    self.outgoing.send(|out| frontend::password_message(password, out)).await?
                }
                (Message::AuthenticationOk, None) => {
                    let ready = self.outcomes(None, None).await.map(drop);
                    return ready.map_err(|error| {
                        error.config_advice(format!(
                            "Check dbname ({}), and the rights of {user}",
                            host.database
                        ))
                    });
                }
                (Message::ErrorResponse(body), _) => {
                    return Err(refusal(&body).config_advice(format!(
                        "Check user ({user}), {} and pg_hba.conf",
                        host.password.origin()
                    )));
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
}

async fn open(host: &Host) -> Result<Box<dyn Socket>> {
    let mut socket = TcpStream::connect((host.server.as_str(), host.port)).await.map_err(lost)?;
    socket.set_nodelay(true).map_err(lost)?;
    let verifier: Arc<dyn ServerCertVerifier> = match &host.tls {
        Tls::Off => return Ok(Box::new(socket)),
        Tls::Trust => Arc::new(AnyCertificate),
        Tls::Verify { authorities } => {
            let read = |path| CertificateDer::pem_file_iter(path)?.collect::<Result<Vec<_>, _>>();
            let own = authorities.as_ref().map(|path| {
                read(path).map_err(|cause| {
                    Error::config(format!("cannot read tlsca {}: {cause}", path.display()))
                })
            });
            let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
            Arc::new(
                rustls_platform_verifier::Verifier::new_with_extra_roots(
                    own.transpose()?.unwrap_or_default(),
                    provider,
                )
                .map_err(Error::config)?,
            )
        }
    };
    let mut request = bytes::BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(lost)?;
    if socket.read_u8().await.map_err(lost)? != b'S' {
        return Err(Error::config(
            "the server does not offer TLS. Give it a certificate, or use tls=off",
        ));
    }
    let config = ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ));
    let config = config
        .with_safe_default_protocol_versions()
        .map_err(Error::config)?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    let name = ServerName::try_from(host.server.clone()).map_err(Error::config)?;
    match tokio_rustls::TlsConnector::from(Arc::new(config)).connect(name, socket).await {
        Ok(secured) => Ok(Box::new(secured)),
        Err(cause) if cause.kind() == std::io::ErrorKind::InvalidData => Err(Error::config(cause).advice(
            "Name a PEM file with the certificate of the server's authority in tlsca, and the server as its certificate does; or skip the check with tls=trust",
        )),
        Err(cause) => Err(lost(cause)),
    }
}

/// What `tls=trust` asks for.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        rustls::crypto::aws_lc_rs::default_provider()
            .signature_verification_algorithms
            .supported_schemes()
    }
}

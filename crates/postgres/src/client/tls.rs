//! Opens a socket to a server, with the TLS that the `tls` parameter asks for.

use std::path::Path;
use std::sync::Arc;

use piste_home::{Host, Tls};
use piste_model::{Error, Result};
use postgres_protocol::message::frontend;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use rustls_platform_verifier::Verifier;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::errors::connection_failed;
use super::wire::Socket;

/// The server's answer when it agrees to TLS.
const ACCEPTS_TLS: u8 = b'S';

pub(super) async fn open_socket(host: &Host) -> Result<Box<dyn Socket>> {
    let address = (host.server.as_str(), host.port);
    let mut socket = TcpStream::connect(address).await.map_err(connection_failed)?;
    // The receive buffer keeps its default size. One of 64 KiB speeds up a stream of small rows
    // without TLS by a third, and slows one of 8 KB rows six to twelve times.
    socket.set_nodelay(true).map_err(connection_failed)?;
    let verifier: Arc<dyn ServerCertVerifier> = match &host.tls {
        Tls::Off => return Ok(Box::new(socket)),
        Tls::Trust => Arc::new(AnyCertificate),
        Tls::Verify { authorities } => Arc::new(platform_verifier(authorities.as_deref())?),
    };
    request_tls(&mut socket).await?;
    let config = ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(Error::config)?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    let name = ServerName::try_from(host.server.clone()).map_err(Error::config)?;
    match TlsConnector::from(Arc::new(config)).connect(name, socket).await {
        Ok(secured) => Ok(Box::new(secured)),
        Err(cause) if cause.kind() == std::io::ErrorKind::InvalidData => Err(Error::config(cause)
            .advice(
                "Name a PEM file with the certificate of the server's authority in tlsca, \
                 and the server as its certificate does; or skip the check with tls=trust",
            )),
        Err(cause) => Err(connection_failed(cause)),
    }
}

/// A verifier that trusts the system's authorities, and those in the `tlsca` file.
fn platform_verifier(tlsca: Option<&Path>) -> Result<Verifier> {
    let extra_roots = match tlsca {
        Some(path) => read_certificates(path).map_err(|cause| {
            Error::config(format!("cannot read tlsca {}: {cause}", path.display()))
        })?,
        None => Vec::new(),
    };
    Verifier::new_with_extra_roots(extra_roots, Arc::new(default_provider())).map_err(Error::config)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, pem::Error> {
    CertificateDer::pem_file_iter(path)?.collect()
}

async fn request_tls(socket: &mut TcpStream) -> Result<()> {
    let mut request = bytes::BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(connection_failed)?;
    let answer = socket.read_u8().await.map_err(connection_failed)?;
    if answer != ACCEPTS_TLS {
        return Err(Error::config(
            "the server does not offer TLS. Give it a certificate, or use tls=off",
        ));
    }
    Ok(())
}

/// A verifier that accepts any certificate, for `tls=trust`.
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
        default_provider().signature_verification_algorithms.supported_schemes()
    }
}

//! Opens a socket to a server, with the TLS that the `tls` parameter asks for.

use std::path::Path;
use std::sync::Arc;

use piste_home::{Host, Tls};
use piste_model::{Error, Result};
use postgres_protocol::message::frontend;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, InconsistentKeys};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::certificate::binding_hash;
use super::errors::connection_failed;
use super::verifier::{Verifier, read_certificates};
use super::wire::Socket;

/// The server's answer when it agrees to TLS.
const ACCEPTS_TLS: u8 = b'S';

pub(super) struct OpenSocket {
    pub(super) socket: Box<dyn Socket>,
    /// What a login can be bound to, if the socket has TLS.
    pub(super) binding_hash: Option<Vec<u8>>,
}

impl OpenSocket {
    fn plain(socket: impl Socket + 'static) -> Self {
        Self { socket: Box::new(socket), binding_hash: None }
    }
}

pub(super) async fn open_socket(host: &Host) -> Result<OpenSocket> {
    if host.server.starts_with('/') {
        let path = Path::new(&host.server).join(format!(".s.PGSQL.{}", host.port));
        return Ok(OpenSocket::plain(UnixStream::connect(path).await.map_err(connection_failed)?));
    }
    let address = (host.server.as_str(), host.port);
    let mut socket = TcpStream::connect(address).await.map_err(connection_failed)?;
    // The receive buffer keeps its default size. One of 64 KiB speeds up a stream of small rows
    // without TLS by a third, and slows one of 8 KB rows six to twelve times.
    socket.set_nodelay(true).map_err(connection_failed)?;
    if host.tls == Tls::Off {
        return Ok(OpenSocket::plain(socket));
    }
    let config = client_config(host)?;
    if !offers_tls(&mut socket).await? {
        if host.postgres.may_be_unencrypted {
            return Ok(OpenSocket::plain(socket));
        }
        return Err(Error::config(
            "the server does not offer TLS. Give it a certificate, or use tls=off",
        ));
    }
    let name = ServerName::try_from(host.server.clone()).map_err(Error::config)?;
    let secured = TlsConnector::from(Arc::new(config)).connect(name, socket).await;
    let secured = secured.map_err(handshake_error)?;
    let certificate = secured.get_ref().1.peer_certificates().and_then(<[_]>::first);
    Ok(OpenSocket { binding_hash: certificate.and_then(binding_hash), socket: Box::new(secured) })
}

fn client_config(host: &Host) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(Error::config)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(host)?));
    let Some((certificate, key)) = &host.postgres.client_certificate else {
        return Ok(builder.with_no_client_auth());
    };
    let identity = SingleCertAndKey::from(read_identity(certificate, key)?);
    Ok(builder.with_client_cert_resolver(Arc::new(identity)))
}

/// Reads the client's certificate and key. Each login does that anew, so both can be renewed.
fn read_identity(certificate_file: &Path, key_file: &Path) -> Result<CertifiedKey> {
    let chain = read_certificates("tlscert", certificate_file)?;
    if chain.is_empty() {
        return Err(Error::config(format!(
            "tlscert {} has no certificate in PEM",
            certificate_file.display()
        )));
    }
    let unusable = |cause: &dyn std::fmt::Display| {
        Error::config(format!("cannot use the key in {}: {cause}", key_file.display()))
            .advice("tlskey names the key of tlscert, in PEM and without a passphrase")
    };
    let pem =
        std::fs::read(key_file).map_err(|cause| Error::file("read tlskey", key_file, &cause))?;
    // The parser's errors may quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(&pem).map_err(|_| unusable(&"there is none"))?;
    let key =
        default_provider().key_provider.load_private_key(key).map_err(|cause| unusable(&cause))?;
    let identity = CertifiedKey::new(chain, key);
    match identity.keys_match() {
        Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
            Err(unusable(&"it belongs to another certificate"))
        }
        // rustls cannot read a certificate of version 1, which the server can.
        _ => Ok(identity),
    }
}

async fn offers_tls(socket: &mut TcpStream) -> Result<bool> {
    let mut request = bytes::BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(connection_failed)?;
    Ok(socket.read_u8().await.map_err(connection_failed)? == ACCEPTS_TLS)
}

fn handshake_error(cause: std::io::Error) -> Error {
    let Some(refusal) = cause.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>())
    else {
        return connection_failed(cause);
    };
    let advice = match refusal {
        rustls::Error::InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        ) => {
            "Name the server as its certificate does, or check only the authority with tls=verifyca"
        }
        rustls::Error::InvalidCertificate(
            CertificateError::Expired | CertificateError::ExpiredContext { .. },
        ) => "Renew the server's certificate, or skip the check with tls=trust",
        _ => {
            "Name a PEM file in tlsca with the certificate of the server's authority, or with the \
             server's own if that is self-signed; or skip the check with tls=trust"
        }
    };
    Error::config(refusal).advice(advice)
}

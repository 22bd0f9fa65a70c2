//! Decides whether a server's certificate is accepted.
//!
//! rustls follows the rules of the web. libpq also takes a self-signed certificate, one of X.509
//! version 1, and one with only a common name, all of which PostgreSQL's manual has people make.

use std::path::Path;
use std::sync::Arc;

use piste_home::{ChannelBinding, Host, Tls};
use piste_model::{Error, Result};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::certificate::ParsedCertificate;

type Verdict<T> = Result<T, rustls::Error>;

#[derive(Debug)]
pub(super) struct Verifier {
    /// `None` accepts any certificate.
    authorities: Option<Authorities>,
    /// The server has to prove that it has its certificate's key.
    checks_key: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

/// Whose certificates are accepted.
#[derive(Debug)]
struct Authorities {
    /// The certificates in `tlsca`.
    named: Vec<CertificateDer<'static>>,
    /// It knows those, and unless any name is accepted the system's.
    standard: Arc<dyn ServerCertVerifier>,
    accepts_any_name: bool,
}

/// Reads the certificates in the PEM file that a parameter names.
pub(super) fn read_certificates(
    parameter: &str,
    path: &Path,
) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    read.map_err(|cause| {
        Error::config(format!("cannot read {parameter} {}: {cause}", path.display()))
    })
}

impl Verifier {
    pub(super) fn new(host: &Host) -> Result<Self> {
        let authorities = match &host.tls {
            Tls::Verify { authorities } => {
                Some(Authorities::new(authorities.as_deref(), host.postgres.accepts_any_name)?)
            }
            Tls::Trust | Tls::Off => None,
        };
        // Otherwise anyone could show the real server's certificate, and pass the bound login on.
        let binds_login = host.postgres.channel_binding != ChannelBinding::Off;
        Ok(Self {
            checks_key: authorities.is_some() || binds_login,
            authorities,
            algorithms: default_provider().signature_verification_algorithms,
        })
    }

    /// Checks a signature of the handshake. `standard` is rustls's own check, for all but version 1.
    fn check_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
        standard: impl FnOnce() -> Verdict<HandshakeSignatureValid>,
    ) -> Verdict<HandshakeSignatureValid> {
        if !self.checks_key {
            return Ok(HandshakeSignatureValid::assertion());
        }
        let Some(old) = version_1(certificate) else { return standard() };
        let of_scheme = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        match of_scheme {
            Some((_, algorithms)) if old.has_signed(message, signed.signature(), algorithms) => {
                Ok(HandshakeSignatureValid::assertion())
            }
            _ => Err(CertificateError::BadSignature.into()),
        }
    }
}

fn version_1(certificate: &CertificateDer<'_>) -> Option<ParsedCertificate> {
    ParsedCertificate::parse(certificate).ok().filter(ParsedCertificate::is_version_1)
}

impl Authorities {
    fn new(tlsca: Option<&Path>, accepts_any_name: bool) -> Result<Self> {
        let named =
            tlsca.map(|path| read_certificates("tlsca", path)).transpose()?.unwrap_or_default();
        let provider = Arc::new(default_provider());
        // A public authority certifies anyone under some name.
        let standard: Arc<dyn ServerCertVerifier> = if accepts_any_name {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(named.clone());
            let builder = WebPkiServerVerifier::builder_with_provider(roots.into(), provider);
            builder.build().map_err(|cause| Error::config(format!("tlsca: {cause}")))?
        } else {
            let platform =
                rustls_platform_verifier::Verifier::new_with_extra_roots(named.clone(), provider);
            Arc::new(platform.map_err(Error::config)?)
        };
        Ok(Self { named, standard, accepts_any_name })
    }

    fn check(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
        algorithms: &WebPkiSupportedAlgorithms,
    ) -> Verdict<()> {
        // The very certificate in `tlsca` identifies the server better than a name does.
        if self.named.iter().any(|pinned| pinned == certificate) {
            return Ok(ParsedCertificate::parse(certificate)?.check_dates(now)?);
        }
        if let Some(old) = version_1(certificate) {
            let mut issuers =
                self.named.iter().filter_map(|der| ParsedCertificate::parse(der).ok());
            if !issuers.any(|issuer| issuer.has_issued(&old, algorithms.all)) {
                return Err(CertificateError::UnknownIssuer.into());
            }
            old.check_dates(now)?;
            return self.check_common_name(certificate, name, CertificateError::NotValidForName);
        }
        match self.standard.verify_server_cert(certificate, intermediates, name, &[], now) {
            // The name is checked last, so all else is right.
            Err(rustls::Error::InvalidCertificate(
                refusal @ (CertificateError::NotValidForName
                | CertificateError::NotValidForNameContext { .. }),
            )) if !self.named.is_empty() => self.check_common_name(certificate, name, refusal),
            outcome => outcome.map(drop),
        }
    }

    fn check_common_name(
        &self,
        certificate: &CertificateDer<'_>,
        name: &ServerName<'_>,
        refusal: CertificateError,
    ) -> Verdict<()> {
        if self.accepts_any_name
            || ParsedCertificate::parse(certificate)?.has_common_name(&name.to_str())
        {
            return Ok(());
        }
        Err(refusal.into())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        if let Some(authorities) = &self.authorities {
            authorities.check(certificate, intermediates, name, now, &self.algorithms)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.check_signature(message, certificate, signed, || {
            rustls::crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.check_signature(message, certificate, signed, || {
            rustls::crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

//! Reads the parts of a certificate that rustls does not give, also from one of X.509 version 1.

use aws_lc_rs::digest::{self, SHA256, SHA384, SHA512};
use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, SubjectAltName};
use x509_cert::{Certificate, Version};

/// The object ids of the signature algorithms with RSA and with ECDSA, by their hash. Channel
/// binding takes SHA-256 in place of MD5 and SHA-1.
static BINDING_HASHES: [(&digest::Algorithm, &[&str]); 3] = [
    (
        &SHA256,
        &[
            "1.2.840.113549.1.1.4",
            "1.2.840.113549.1.1.5",
            "1.2.840.113549.1.1.11",
            "1.2.840.10045.4.1",
            "1.2.840.10045.4.3.2",
        ],
    ),
    (&SHA384, &["1.2.840.113549.1.1.12", "1.2.840.10045.4.3.3"]),
    (&SHA512, &["1.2.840.113549.1.1.13", "1.2.840.10045.4.3.4"]),
];

pub(super) struct ParsedCertificate(Certificate);

impl ParsedCertificate {
    pub(super) fn parse(der: &CertificateDer<'_>) -> Result<Self, CertificateError> {
        Certificate::from_der(der).map(Self).map_err(|_| CertificateError::BadEncoding)
    }

    pub(super) fn is_version_1(&self) -> bool {
        self.0.tbs_certificate().version() == Version::V1
    }

    pub(super) fn is_self_issued(&self) -> bool {
        self.0.tbs_certificate().subject() == self.0.tbs_certificate().issuer()
    }

    pub(super) fn check_dates(&self, now: UnixTime) -> Result<(), CertificateError> {
        let validity = self.0.tbs_certificate().validity();
        if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
            Err(CertificateError::NotValidYet)
        } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
            Err(CertificateError::Expired)
        } else {
            Ok(())
        }
    }

    /// Whether its key has made this signature, by one of the algorithms.
    pub(super) fn has_signed(
        &self,
        message: &[u8],
        signature: &[u8],
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> bool {
        let key = self.0.tbs_certificate().subject_public_key_info().subject_public_key.raw_bytes();
        algorithms
            .iter()
            .any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
    }

    /// Whether it is an authority's, and has signed the other certificate.
    pub(super) fn has_issued(
        &self,
        other: &Self,
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> bool {
        let own = self.0.tbs_certificate();
        let is_authority = match own.get_extension::<BasicConstraints>() {
            Ok(Some((_, constraints))) => constraints.ca,
            _ => self.is_version_1() && self.is_self_issued(),
        };
        let signed = other.0.tbs_certificate();
        let signature = other.0.signature().raw_bytes();
        is_authority
            && own.subject() == signed.issuer()
            && signed.to_der().is_ok_and(|message| self.has_signed(&message, signature, algorithms))
    }

    /// Whether its common name is the host's. As in libpq, that counts only if it lists no other
    /// names of the same kind.
    pub(super) fn has_common_name(&self, host: &str) -> bool {
        let own = self.0.tbs_certificate();
        let is_address = host.parse::<std::net::IpAddr>().is_ok();
        let is_same_kind = |name: &GeneralName| match name {
            GeneralName::IpAddress(_) => is_address,
            GeneralName::DnsName(_) => !is_address,
            _ => false,
        };
        match own.get_extension::<SubjectAltName>() {
            Ok(Some((_, names))) if names.0.iter().any(is_same_kind) => return false,
            Err(_) => return false,
            Ok(_) => {}
        }
        let Ok(Some(name)) = own.subject().common_name() else { return false };
        let name = name.value();
        match (name.strip_prefix("*."), host.split_once('.')) {
            (Some(domain), Some((_, host_domain))) if !is_address => {
                domain.eq_ignore_ascii_case(host_domain)
            }
            _ => name.eq_ignore_ascii_case(host),
        }
    }
}

/// The hash of a server's certificate to which SCRAM binds a login, by RFC 5929. `None` if its
/// kind of signature has none.
pub(super) fn binding_hash(der: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let signature = ParsedCertificate::parse(der).ok()?.0.signature_algorithm().oid.to_string();
    let (hash, _) = BINDING_HASHES.iter().find(|(_, ids)| ids.contains(&signature.as_str()))?;
    Some(digest::digest(hash, der).as_ref().to_vec())
}

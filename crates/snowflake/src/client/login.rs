//! Builds the body of a login request: credentials and session parameters.

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{KeyPair, RsaKeyPair};
use base64::prelude::*;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use piste_home::{Login, Secret, Snowflake};
use piste_model::{Error, Result};
use pkcs8::der::pem::LineEnding;
use pkcs8::{EncryptedPrivateKeyInfoRef, SecretDocument};
use serde_json::{Value, json};

use super::endpoint::account_name;
use super::reply::{NEEDS_SECOND_FACTOR, Reply};

const JWT_LIFETIME_SECONDS: u64 = 60;

/// The JSON to post for a login. It holds the password or token.
pub(super) fn body(settings: &Snowflake) -> Result<Value> {
    let account = account_name(&settings.account);
    let (client, version) = settings.client_id.split_once('/').unwrap_or((&settings.client_id, ""));
    let mut data = json!({
        "ACCOUNT_NAME": account,
        "LOGIN_NAME": settings.user,
        "CLIENT_APP_ID": client,
        "CLIENT_APP_VERSION": version,
        "CLIENT_ENVIRONMENT": { "APPLICATION": "piste", "OS": std::env::consts::OS },
        // Set here, so that no default of the account or user changes what a statement does.
        "SESSION_PARAMETERS": {
            // If the transaction is aborted from outside, later statements must not commit alone.
            "AUTOCOMMIT": false,
            "TRANSACTION_ABORT_ON_ERROR": true,
            "ERROR_ON_NONDETERMINISTIC_MERGE": true,
            "QUOTED_IDENTIFIERS_IGNORE_CASE": false,
            // A result must not be cut short, nor a bad row diverted to a table of errors.
            "ROWS_PER_RESULTSET": 0,
            "OPT_OUT_ERROR_LOGGING": true,
            "GO_QUERY_RESULT_FORMAT": "ARROW",
            "LOCK_TIMEOUT": 120,
            "TIMEZONE": "UTC",
            "DATE_INPUT_FORMAT": "AUTO",
            "TIME_INPUT_FORMAT": "AUTO",
            "TIMESTAMP_INPUT_FORMAT": "AUTO",
            "CLIENT_SESSION_KEEP_ALIVE": true,
            "QUERY_TAG": "piste",
        },
    });
    match &settings.login {
        Login::Password(password) => data["PASSWORD"] = password.reveal()?.into(),
        Login::AccessToken(token) => {
            data["AUTHENTICATOR"] = "PROGRAMMATIC_ACCESS_TOKEN".into();
            data["TOKEN"] = token.reveal()?.trim().into();
        }
        Login::OAuth(token) => {
            data["AUTHENTICATOR"] = "OAUTH".into();
            data["TOKEN"] = token.reveal()?.trim().into();
        }
        Login::KeyPair { key, passphrase } => {
            data["AUTHENTICATOR"] = "SNOWFLAKE_JWT".into();
            let subject = format!("{account}.{}", settings.user.to_uppercase());
            data["TOKEN"] = signed_jwt(&subject, key, passphrase.as_ref())?.into();
        }
    }
    Ok(json!({ "data": data }))
}

/// Tells the operator which settings to check after a rejected login.
pub(super) fn advice(settings: &Snowflake, refusal: &Reply) -> String {
    let user = &settings.user;
    let check =
        |secret: &Secret| format!("Check account, user ({user}), role and {}", secret.origin());
    match &settings.login {
        Login::Password(_) if refusal.has_code(&NEEDS_SECOND_FACTOR) => format!(
            "A password alone does not log in user {user}, and piste cannot give a second factor. \
             Give privatekeyfile or token in place of password"
        ),
        Login::Password(secret) => format!(
            "{}. Most accounts no longer take a password alone: give privatekeyfile or token",
            check(secret)
        ),
        Login::AccessToken(secret) => {
            format!(
                "{}. A token expires, and by default its user needs a network policy",
                check(secret)
            )
        }
        Login::OAuth(secret) => format!("{}, which may have expired", check(secret)),
        Login::KeyPair { key, .. } => format!(
            "Check account, role and this machine's clock, and that RSA_PUBLIC_KEY of user {user} \
             belongs to {}",
            key.origin()
        ),
    }
}

/// The private key in PEM, without encryption.
fn plain_pem(key: &Secret, passphrase: Option<&Secret>) -> Result<String> {
    // A key that went through an environment file often has its line ends written as \n.
    let pem = key.reveal()?.replace(r"\n", "\n");
    let refusal = |problem: &str| Error::config(format!("{} {problem}", key.origin()));
    if pem.contains(",ENCRYPTED") {
        return Err(refusal(
            "is encrypted in OpenSSL's old form. Convert it: openssl pkcs8 -topk8 -in KEY -out COPY",
        ));
    }
    let passphrase = match (pem.contains("ENCRYPTED PRIVATE KEY"), passphrase) {
        (false, None) => return Ok(pem),
        (false, Some(_)) => {
            return Err(refusal("is not encrypted, so privatekeypassphrase has no effect"));
        }
        (true, None) => return Err(refusal("is encrypted. Give privatekeypassphrase")),
        (true, Some(passphrase)) => passphrase,
    };
    let words = passphrase.reveal()?;
    let decrypt = || -> pkcs8::Result<_> {
        let (_, document) = SecretDocument::from_pem(pem.trim())?;
        let plain = EncryptedPrivateKeyInfoRef::try_from(document.as_bytes())?.decrypt(words)?;
        Ok(plain.to_pem("PRIVATE KEY", LineEnding::LF)?.to_string())
    };
    decrypt().map_err(|_| {
        let problem = format!("cannot be decrypted with {}", passphrase.origin());
        refusal(&problem).advice(
            "If that is right, convert the key: openssl pkcs8 -topk8 -v2 aes256 -in KEY -out COPY",
        )
    })
}

/// Signs a short-lived token with the user's private key. `subject` is `ACCOUNT.USER`.
fn signed_jwt(subject: &str, secret: &Secret, passphrase: Option<&Secret>) -> Result<String> {
    let pem = plain_pem(secret, passphrase)?;
    let unusable = || {
        Error::config(format!(
            "{} is no RSA private key of 2048 bits or more in PEM \
             (BEGIN PRIVATE KEY or BEGIN RSA PRIVATE KEY)",
            secret.origin()
        ))
    };
    let key = EncodingKey::from_rsa_pem(pem.as_bytes()).map_err(|_| unusable())?;
    let key_pair = RsaKeyPair::from_der(key.as_bytes()).map_err(|_| unusable())?;
    let public_key = key_pair.public_key().as_der().map_err(|_| unusable())?;
    let fingerprint = BASE64_STANDARD.encode(digest(&SHA256, public_key.as_ref()));
    let now = jsonwebtoken::get_current_timestamp();
    let claims = json!({
        "iss": format!("{subject}.SHA256:{fingerprint}"),
        "sub": subject,
        "iat": now,
        "exp": now + JWT_LIFETIME_SECONDS,
    });
    jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &key).map_err(|_| unusable())
}

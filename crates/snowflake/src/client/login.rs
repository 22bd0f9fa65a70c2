//! Builds the body of a login request: credentials and session parameters.

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{KeyPair, RsaKeyPair};
use base64::prelude::*;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use piste_home::{Login, Secret, Snowflake};
use piste_model::{Error, Result};
use serde_json::{Value, json};

use super::endpoint::account_name;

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
        Login::KeyPair(key) => {
            data["AUTHENTICATOR"] = "SNOWFLAKE_JWT".into();
            let subject = format!("{account}.{}", settings.user.to_uppercase());
            data["TOKEN"] = signed_jwt(&subject, key)?.into();
        }
    }
    Ok(json!({ "data": data }))
}

/// Tells the operator which settings to check after a rejected login.
pub(super) fn advice(settings: &Snowflake) -> String {
    let user = &settings.user;
    match &settings.login {
        Login::Password(secret) | Login::AccessToken(secret) => {
            format!("Check account, user ({user}), role and {}", secret.origin())
        }
        Login::KeyPair(key) => {
            format!(
                "Check account and role, and that RSA_PUBLIC_KEY of user {user} belongs to {}",
                key.origin()
            )
        }
    }
}

/// Signs a short-lived token with the user's private key. `subject` is `ACCOUNT.USER`.
fn signed_jwt(subject: &str, secret: &Secret) -> Result<String> {
    // A key that went through an environment file often has its line ends written as \n.
    let pem = secret.reveal()?.replace(r"\n", "\n");
    if pem.contains("ENCRYPTED PRIVATE KEY") || pem.contains(",ENCRYPTED") {
        return Err(Error::config(format!(
            "{} is encrypted, and piste takes no passphrase. Write a copy without one: \
             openssl pkcs8 -topk8 -nocrypt -in KEY -out COPY",
            secret.origin()
        )));
    }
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

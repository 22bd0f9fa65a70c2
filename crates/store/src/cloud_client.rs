//! Builds the client for a store from piste's parameters and the cloud's own variables.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as S3};
use object_store::azure::{AzureConfigKey as Azure, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Gcs};
use object_store::local::LocalFileSystem;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use piste_home::{Secret, StoreKind, StoreSettings};
use piste_model::{Error, Result};

/// Each request has a deadline that follows its size, and the library's own must not come first.
const NO_TIMEOUT: &str = "1day";

/// Makes the client. This reads the secrets, and sends nothing.
pub(crate) fn connect(settings: &StoreSettings) -> Result<Arc<dyn ObjectStore>> {
    let unusable = |cause| Error::config(format!("trailstore {}: {cause}", settings.url));
    Ok(match settings.kind {
        StoreKind::S3 => Arc::new(s3(settings)?.build().map_err(unusable)?),
        StoreKind::Azure => Arc::new(azure(settings)?.build().map_err(unusable)?),
        StoreKind::Gcs => Arc::new(gcs(settings)?.build().map_err(unusable)?),
        StoreKind::Folder => Arc::new(LocalFileSystem::new().with_fsync(true)),
    })
}

/// Callers try again themselves, and report the outage meanwhile.
fn few_retries() -> RetryConfig {
    RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() }
}

fn reveal(secret: Option<&Secret>) -> Result<Option<String>> {
    secret.map(Secret::reveal).transpose()
}

/// A credential or region as it can go into a header. The library panics at a line break there.
fn header_text(name: &str, value: Option<String>) -> Result<Option<String>> {
    let value = value.map(|value| value.trim().to_owned());
    if value.as_ref().is_some_and(|value| !value.chars().all(|one| one.is_ascii_graphic())) {
        return Err(Error::config(format!(
            "trailstore: its {name} has a space, a line break or a character that is not ASCII"
        )));
    }
    Ok(value)
}

/// An endpoint that is given without TLS is meant so.
fn is_plain_http(endpoint: Option<String>) -> bool {
    endpoint.is_some_and(|endpoint| endpoint.to_lowercase().starts_with("http://"))
}

fn s3(settings: &StoreSettings) -> Result<AmazonS3Builder> {
    let has_own_login = settings.access_key.is_some() || settings.secret_key.is_some();
    let mut builder = AmazonS3Builder::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy().to_lowercase();
        if let (Ok(key), Some(value)) = (name.parse(), value.to_str())
            && name.starts_with("aws_")
            // A session's token belongs to the environment's own keys.
            && !(has_own_login && key == S3::Token)
            && !value.is_empty()
        {
            builder = builder.with_config(key, value);
        }
    }
    for (key, value) in [
        (S3::S3Endpoint, settings.endpoint.clone()),
        (S3::Region, settings.region.clone()),
        (S3::AccessKeyId, reveal(settings.access_key.as_ref())?),
        (S3::SecretAccessKey, reveal(settings.secret_key.as_ref())?),
        (S3::Token, reveal(settings.token.as_ref())?),
    ] {
        builder = value.into_iter().fold(builder, |builder, value| builder.with_config(key, value));
    }
    for key in [S3::Region, S3::AccessKeyId, S3::SecretAccessKey, S3::Token] {
        let value = header_text(key.as_ref(), builder.get_config_value(&key))?;
        builder = value.into_iter().fold(builder, |builder, value| builder.with_config(key, value));
    }
    let logins = [
        S3::AccessKeyId,
        S3::WebIdentityTokenFile,
        S3::ContainerCredentialsRelativeUri,
        S3::ContainerCredentialsFullUri,
    ];
    let may_ask_instance = !std::env::var("AWS_EC2_METADATA_DISABLED")
        .is_ok_and(|off| off.eq_ignore_ascii_case("true"));
    if !may_ask_instance && logins.iter().all(|key| builder.get_config_value(key).is_none()) {
        return Err(Error::config(format!("trailstore {} has no credentials", settings.url)).advice(
            "Give trailaccesskey and trailsecretkey, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
        ));
    }
    let endpoint =
        builder.get_config_value(&S3::S3Endpoint).or(builder.get_config_value(&S3::Endpoint));
    Ok(builder
        .with_allow_http(is_plain_http(endpoint))
        .with_config(S3::Client(ClientConfigKey::Timeout), NO_TIMEOUT)
        .with_retry(few_retries())
        .with_url(settings.url.as_str()))
}

fn azure(settings: &StoreSettings) -> Result<MicrosoftAzureBuilder> {
    let mut builder = MicrosoftAzureBuilder::from_env();
    for (key, value) in [
        (Azure::Endpoint, settings.endpoint.clone()),
        (Azure::AccountName, reveal(settings.access_key.as_ref())?),
        (Azure::AccessKey, reveal(settings.secret_key.as_ref())?),
        (Azure::SasKey, reveal(settings.token.as_ref())?),
    ] {
        builder = value.into_iter().fold(builder, |builder, value| builder.with_config(key, value));
    }
    for key in [Azure::AccountName, Azure::AccessKey, Azure::SasKey, Azure::Token] {
        let value = header_text(key.as_ref(), builder.get_config_value(&key))?;
        builder = value.into_iter().fold(builder, |builder, value| builder.with_config(key, value));
    }
    let endpoint = builder.get_config_value(&Azure::Endpoint);
    Ok(builder
        .with_allow_http(is_plain_http(endpoint))
        .with_config(Azure::Client(ClientConfigKey::Timeout), NO_TIMEOUT)
        .with_retry(few_retries())
        .with_url(settings.url.as_str()))
}

fn gcs(settings: &StoreSettings) -> Result<GoogleCloudStorageBuilder> {
    let mut builder = GoogleCloudStorageBuilder::from_env();
    for (key, value) in [
        (Gcs::BaseUrl, settings.endpoint.clone()),
        (Gcs::ServiceAccountKey, reveal(settings.secret_key.as_ref())?),
        (Gcs::BearerToken, header_text("trailtoken", reveal(settings.token.as_ref())?)?),
    ] {
        builder = value.into_iter().fold(builder, |builder, value| builder.with_config(key, value));
    }
    let allows_http = is_plain_http(builder.get_config_value(&Gcs::BaseUrl));
    Ok(builder
        .with_config(Gcs::Client(ClientConfigKey::AllowHttp), allows_http.to_string())
        .with_config(Gcs::Client(ClientConfigKey::Timeout), NO_TIMEOUT)
        .with_retry(few_retries())
        .with_url(settings.url.as_str()))
}

//! Builds the one HTTP PUT that stores a file in S3, Azure Blob Storage or Google Cloud Storage.

use std::collections::HashMap;

use aws_lc_rs::digest::{SHA256, digest};
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::HttpRequestBody;
use piste_model::{Error, Result};
use reqwest::{Client, RequestBuilder, Url};
use serde::Deserialize;

use super::payload::Payload;

/// The storage service behind a stage.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cloud {
    S3,
    Azure,
    Gcs,
}

/// An HTTP header's name and value.
type Header = (String, String);

/// Where a stage keeps its files, and temporary credentials for it, as the reply to a PUT
/// statement gives them. Which fields are set depends on the cloud.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct StageInfo {
    location_type: String,
    /// `bucket/prefix/`
    location: String,
    region: Option<String>,
    end_point: Option<String>,
    storage_account: Option<String>,
    presigned_url: Option<String>,
    use_regional_url: Option<bool>,
    use_virtual_url: Option<bool>,
    creds: Option<HashMap<String, Option<String>>>,
}

impl StageInfo {
    /// The authenticated request that stores a file under `name`.
    pub(super) fn upload_request(
        &self,
        client: &Client,
        name: &str,
        payload: &Payload,
    ) -> Result<RequestBuilder> {
        let cloud = self.cloud()?;
        let mut url = self.url(name)?;
        let metadata = metadata_headers(cloud, payload);
        let put_with_metadata = |url: &str| {
            let mut request = client.put(url);
            for (name, value) in &metadata {
                request = request.header(name, value);
            }
            request
        };
        let request = match cloud {
            Cloud::S3 => {
                let headers = self.signed_s3_headers(&url, &metadata, payload)?;
                client.put(url.as_str()).headers(headers)
            }
            Cloud::Azure => {
                let token = self.credential("AZURE_SAS_TOKEN");
                url.set_query(token.map(|token| token.trim_start_matches('?')));
                put_with_metadata(url.as_str()).header("x-ms-blob-type", "BlockBlob")
            }
            Cloud::Gcs => match self.credential("GCS_ACCESS_TOKEN") {
                Some(token) => put_with_metadata(url.as_str()).bearer_auth(token),
                None => {
                    let presigned_url =
                        non_empty(&self.presigned_url).ok_or_else(no_credentials)?;
                    put_with_metadata(presigned_url)
                }
            },
        };
        Ok(request.body(payload.body.clone()))
    }

    fn cloud(&self) -> Result<Cloud> {
        match self.location_type.as_str() {
            "S3" => Ok(Cloud::S3),
            "AZURE" => Ok(Cloud::Azure),
            "GCS" => Ok(Cloud::Gcs),
            other => Err(Error::data(format!("piste cannot upload to a stage in '{other}'"))),
        }
    }

    fn credential(&self, name: &str) -> Option<&str> {
        non_empty(self.creds.as_ref()?.get(name)?)
    }

    /// The host that Snowflake names in place of the cloud's usual one, if any.
    fn endpoint(&self) -> Option<&str> {
        let endpoint = non_empty(&self.end_point)?;
        Some(endpoint.trim_start_matches("https://").trim_end_matches('/'))
    }

    fn lowercase_region(&self) -> String {
        self.region.as_deref().unwrap_or_default().to_ascii_lowercase()
    }

    /// The address of a file in the stage.
    fn url(&self, name: &str) -> Result<Url> {
        let (bucket, prefix) = self.location.split_once('/').unwrap_or((&self.location, ""));
        let bucket_address = match self.cloud()? {
            Cloud::S3 => self.s3_address(bucket),
            Cloud::Azure => self.azure_address(bucket),
            Cloud::Gcs => self.gcs_address(bucket),
        };
        let mut url = Url::parse(&format!("https://{bucket_address}"))
            .map_err(|cause| Error::data(format!("the stage's address: {cause}")))?;
        let mut path = url.path().trim_end_matches('/').to_owned();
        let folders = prefix.split('/').filter(|folder| !folder.is_empty());
        for segment in folders.chain([name]) {
            path += &format!("/{}", percent_encoded(segment));
        }
        url.set_path(&path);
        Ok(url)
    }

    fn s3_address(&self, bucket: &str) -> String {
        if let Some(endpoint) = self.endpoint() {
            return format!("{bucket}.{endpoint}");
        }
        let region = self.lowercase_region();
        if region.starts_with("cn-") {
            format!("{bucket}.s3.{region}.amazonaws.com.cn")
        } else if !region.is_empty() {
            // The global host may answer with a redirect, which loses the signature.
            format!("{bucket}.s3.{region}.amazonaws.com")
        } else {
            format!("{bucket}.s3.amazonaws.com")
        }
    }

    fn azure_address(&self, container: &str) -> String {
        let account = self.storage_account.as_deref().unwrap_or_default();
        let domain = self.endpoint().unwrap_or("core.windows.net").trim_start_matches("blob.");
        format!("{account}.blob.{domain}/{container}")
    }

    fn gcs_address(&self, bucket: &str) -> String {
        let host_names_bucket = self.use_virtual_url == Some(true);
        let region = self.lowercase_region();
        let is_regional = self.use_regional_url == Some(true) || region == "me-central2";
        match self.endpoint() {
            Some(endpoint) if host_names_bucket => endpoint.to_owned(),
            Some(endpoint) => format!("{endpoint}/{bucket}"),
            None if host_names_bucket => format!("{bucket}.storage.googleapis.com"),
            None if is_regional => format!("storage.{region}.rep.googleapis.com/{bucket}"),
            None => format!("storage.googleapis.com/{bucket}"),
        }
    }

    /// The metadata headers together with AWS's signature over them and the body.
    fn signed_s3_headers(
        &self,
        url: &Url,
        metadata: &[Header],
        payload: &Payload,
    ) -> Result<http::HeaderMap> {
        let credential = |name| self.credential(name).map(str::to_owned);
        let credential = AwsCredential {
            key_id: credential("AWS_KEY_ID").ok_or_else(no_credentials)?,
            secret_key: credential("AWS_SECRET_KEY").ok_or_else(no_credentials)?,
            token: credential("AWS_TOKEN"),
        };
        // The signer takes a request of its own kind, and only the hash of the real body.
        let mut builder = http::Request::put(url.as_str());
        for (name, value) in metadata {
            builder = builder.header(name, value);
        }
        let mut request = builder.body(HttpRequestBody::empty()).map_err(Error::data)?;
        let body_hash = digest(&SHA256, &payload.body);
        let region = non_empty(&self.region).unwrap_or("us-east-1");
        AwsAuthorizer::new(&credential, "s3", region)
            .try_authorize(&mut request, Some(body_hash.as_ref()))
            .map_err(Error::data)?;
        let (head, _) = request.into_parts();
        Ok(head.headers)
    }
}

/// The headers that store the file's digest and envelope as its metadata, where Snowflake looks.
fn metadata_headers(cloud: Cloud, payload: &Payload) -> Vec<Header> {
    let prefix = match cloud {
        Cloud::S3 => "x-amz-meta-",
        Cloud::Azure => "x-ms-meta-",
        Cloud::Gcs => "x-goog-meta-",
    };
    let header = |name: &str, value: String| (format!("{prefix}{name}"), value);
    let digest_name = if cloud == Cloud::Azure { "sfcdigest" } else { "sfc-digest" };
    let mut headers = vec![header(digest_name, payload.digest.clone())];

    let Some(envelope) = &payload.envelope else { return headers };
    if cloud == Cloud::S3 {
        headers.push(header("x-amz-key", envelope.wrapped_key.clone()));
        headers.push(header("x-amz-iv", envelope.iv.clone()));
        headers.push(header("x-amz-matdesc", envelope.material_description.clone()));
    } else {
        headers.push(header("encryptiondata", envelope.encryption_data()));
        headers.push(header("matdesc", envelope.material_description.clone()));
    }
    headers
}

/// A segment of a path with all but the unreserved characters escaped. S3 checks a signature
/// against that form, though an address may leave more of them as they are.
fn percent_encoded(segment: &str) -> String {
    let mut encoded = String::new();
    for byte in segment.bytes() {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            encoded.push(byte.into());
        } else {
            encoded += &format!("%{byte:02X}");
        }
    }
    encoded
}

/// A field's text, unless it is null or empty. Snowflake uses both for "not set".
fn non_empty(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

fn no_credentials() -> Error {
    Error::data("Snowflake's reply to PUT holds no credentials for the stage. Try another clientid")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_of_stage_has_its_address() {
        for (mut info, expected) in [
            (json!({"locationType": "S3"}), "b.s3.amazonaws.com"),
            (json!({"locationType": "S3", "region": "eu-west-1"}), "b.s3.eu-west-1.amazonaws.com"),
            (
                json!({"locationType": "S3", "region": "cn-north-1", "endPoint": null}),
                "b.s3.cn-north-1.amazonaws.com.cn",
            ),
            (json!({"locationType": "S3", "endPoint": "s3-fips.example"}), "b.s3-fips.example"),
            (
                json!({
                    "locationType": "AZURE",
                    "storageAccount": "a",
                    "endPoint": "blob.core.windows.net",
                }),
                "a.blob.core.windows.net/b",
            ),
            (json!({"locationType": "GCS", "endPoint": ""}), "storage.googleapis.com/b"),
            (json!({"locationType": "GCS", "useVirtualUrl": true}), "b.storage.googleapis.com"),
            (
                json!({"locationType": "GCS", "region": "US-EAST4", "useRegionalUrl": true}),
                "storage.us-east4.rep.googleapis.com/b",
            ),
        ] {
            info["location"] = "b/p q+$/".into();
            let url = serde_json::from_value::<StageInfo>(info).unwrap().url("0.parquet").unwrap();
            assert_eq!(url.as_str(), format!("https://{expected}/p%20q%2B%24/0.parquet"));
        }
    }
}

//! The settings of the object store that keeps a trail, and which processes use one.

use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use piste_model::{Error, Result};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::files::{if_present, read_json_on, write_json_on};
use crate::layout::Home;
use crate::process::{Process, ProcessKind};
use crate::secret::Secret;
use crate::settings::Settings;

/// The parameters that say how to reach a store, and how to read it.
const ACCESS_PARAMETERS: [&str; 7] = [
    "trailendpoint",
    "trailregion",
    "trailaccesskey",
    "trailsecretkey",
    "trailtoken",
    "trailkey",
    "trailreadkey",
];

/// The service behind a store's URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreKind {
    S3,
    Azure,
    Gcs,
    Folder,
}

impl StoreKind {
    fn of(url: &Url) -> Option<Self> {
        match (url.scheme(), url.host_str()) {
            ("s3" | "s3a", Some(_)) => Some(Self::S3),
            ("az" | "azure" | "abfs" | "abfss", Some(_)) => Some(Self::Azure),
            ("gs", Some(_)) => Some(Self::Gcs),
            ("file", None) => Some(Self::Folder),
            _ => None,
        }
    }

    fn takes(self, parameter: &str) -> bool {
        match parameter {
            "trailkey" | "trailreadkey" => true,
            "trailregion" => self == Self::S3,
            "trailaccesskey" => matches!(self, Self::S3 | Self::Azure),
            _ => self != Self::Folder,
        }
    }
}

/// Where a trail is kept for other hosts. What is not given comes from the cloud's variables.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreSettings {
    pub url: Url,
    pub kind: StoreKind,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key: Option<Secret>,
    pub secret_key: Option<Secret>,
    pub token: Option<Secret>,
    /// Encrypts what is written.
    pub key: Option<Secret>,
    /// Further keys, one a line, that only decrypt.
    pub read_keys: Option<Secret>,
}

/// Checks a store's URL, and returns it as it is stored. The error follows the parameter's name.
pub(crate) fn normalise_store_url(text: &str) -> Result<String, String> {
    let url =
        if text.starts_with('/') { Url::from_file_path(text).ok() } else { Url::parse(text).ok() };
    let Some(url) = url.filter(|url| StoreKind::of(url).is_some()) else {
        return Err("must be s3://BUCKET/FOLDER, az://CONTAINER/FOLDER, gs://BUCKET/FOLDER or \
                    file:///FOLDER. The address of an S3 server goes in trailendpoint"
            .to_owned());
    };
    let has_login = url.password().is_some()
        || (!url.username().is_empty() && !url.scheme().starts_with("abfs"));
    if has_login || url.query().is_some() || url.fragment().is_some() {
        return Err("takes no login or options: give trailaccesskey, trailsecretkey or trailtoken"
            .to_owned());
    }
    if url.port().is_some() {
        return Err("names a bucket, and no server: give that in trailendpoint".to_owned());
    }
    if url.scheme() == "file" && url.path() == "/" {
        return Err("must name a folder of the trail's own".to_owned());
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

fn checked_endpoint(text: String) -> Result<String> {
    let is_plain = |url: Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
    };
    if !Url::parse(&text).is_ok_and(is_plain) {
        return Err(Error::usage(
            "trailendpoint must be https://HOST[:PORT] or http://HOST[:PORT], with no login",
        ));
    }
    Ok(text)
}

impl Settings {
    /// The store that `trailstore` names, if it is set.
    pub fn store(&self) -> Result<Option<StoreSettings>> {
        let Some(text) = self.optional::<String>("trailstore")? else { return Ok(None) };
        let url = Url::parse(&text).map_err(Error::internal)?;
        let kind =
            StoreKind::of(&url).ok_or_else(|| Error::internal("trailstore was not checked"))?;
        let secret = |name| self.get(name).map(|text| Secret::parse(name, text));
        Ok(Some(StoreSettings {
            url,
            kind,
            endpoint: self.optional("trailendpoint")?.map(checked_endpoint).transpose()?,
            region: self.optional("trailregion")?,
            access_key: secret("trailaccesskey"),
            secret_key: secret("trailsecretkey"),
            token: secret("trailtoken"),
            key: secret("trailkey"),
            read_keys: secret("trailreadkey"),
        }))
    }

    /// Refuses a parameter of a store that would have no effect.
    pub(crate) fn check_store_parameters(&self) -> Result<()> {
        let kind = self.get("trailstore").and_then(|url| StoreKind::of(&Url::parse(url).ok()?));
        for name in ACCESS_PARAMETERS.into_iter().filter(|name| self.is_given(name)) {
            if !self.is_given("trailstore") {
                return Err(Error::usage(format!("{name} has no effect without trailstore")));
            }
            if kind.is_some_and(|kind| !kind.takes(name)) {
                return Err(Error::usage(format!(
                    "{name} has no effect with this kind of trailstore"
                )));
            }
        }
        // A variable may not be set yet.
        if let Ok(Some(endpoint)) = self.optional("trailendpoint") {
            checked_endpoint(endpoint)?;
        }
        Ok(())
    }
}

/// The content of a capture's `store.json`: the store that has all of its trail, and since when.
#[derive(Serialize, Deserialize)]
struct StoreInUse {
    url: String,
    since: DateTime<Utc>,
}

impl Home {
    /// The store that a process with these settings writes or reads.
    ///
    /// An apply without one of its own reads that of the home's capture, once that has the trail.
    /// What only the capture's disk has may be written anew after the loss of that disk.
    pub fn store_for(
        &self,
        kind: ProcessKind,
        settings: &Settings,
    ) -> Result<Option<StoreSettings>> {
        if kind != ProcessKind::Apply || settings.is_given("trailstore") {
            return settings.store();
        }
        let home = self.local();
        let Some(capture) = home.find_capture(settings.capture_name().unwrap_or_default())? else {
            return Ok(None);
        };
        let Some(store) = home.settings(Process::capture(capture))?.store()? else {
            return Ok(None);
        };
        let is_in_use = home.store_in_use_since(capture, &store)?.is_some();
        Ok((is_in_use || home.trail(capture).end()?.is_none()).then_some(store))
    }

    /// The same for a process that is prepared here.
    pub fn store_of(&self, process: Process) -> Result<Option<StoreSettings>> {
        self.store_for(process.kind, &self.local().settings(process)?)
    }

    fn store_file(&self, capture: u32) -> PathBuf {
        self.state_directory(Process::capture(capture)).join("store.json")
    }

    /// Since when the home's applies read the capture's trail from this store, if they do.
    pub fn store_in_use_since(
        &self,
        capture: u32,
        store: &StoreSettings,
    ) -> Result<Option<DateTime<Utc>>> {
        let in_use: Option<StoreInUse> = read_json_on(self.disk(), &self.store_file(capture))?;
        Ok(in_use.filter(|in_use| in_use.url == store.url.as_str()).map(|in_use| in_use.since))
    }

    /// Has the home's applies read the capture's trail from this store.
    pub fn use_store(&self, capture: u32, store: &StoreSettings) -> Result<()> {
        if self.store_in_use_since(capture, store)?.is_some() {
            return Ok(());
        }
        let in_use = StoreInUse { url: store.url.to_string(), since: self.machine().now() };
        write_json_on(self.disk(), &self.store_file(capture), &in_use)
    }

    /// For a capture that goes on without a store.
    pub fn forget_store(&self, capture: u32) -> Result<()> {
        let path: &Path = &self.store_file(capture);
        if_present("remove", path, self.disk().remove(path)).map(drop)
    }
}

#[cfg(test)]
#[test]
fn a_url_names_a_bucket_and_nothing_secret() {
    for (typed, stored) in [
        ("S3://bucket/a b/", "s3://bucket/a%20b"),
        ("/mnt/piste/", "file:///mnt/piste"),
        ("abfss://box@acme.dfs.core.windows.net/x", "abfss://box@acme.dfs.core.windows.net/x"),
    ] {
        assert_eq!(normalise_store_url(typed).unwrap(), stored);
    }
    for typed in [
        "bucket/x",
        "file://relative/x",
        "s3://id:hush@bucket",
        "az://box?sig=hush",
        "s3://host:9000/b",
    ] {
        assert!(!normalise_store_url(typed).unwrap_err().contains("hush"), "{typed}");
    }
}

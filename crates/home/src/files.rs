//! File operations with piste's errors, and state files as versioned JSON.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use piste_machine::{Disk, RealMachine};
use piste_model::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The format of every configuration and state file that this release writes.
pub(crate) const FILE_VERSION: u32 = 1;

/// Creates a folder and its parents, unless it is there.
pub(crate) fn create_directory(disk: &dyn Disk, path: &Path) -> Result<()> {
    disk.create_directory(path).map_err(|cause| Error::file("create", path, &cause))
}

/// Replaces a file whole, with mode 0600.
pub(crate) fn replace(disk: &dyn Disk, path: &Path, bytes: &[u8]) -> Result<()> {
    create_directory(disk, path.parent().unwrap_or(path))?;
    disk.replace(path, bytes).map_err(|cause| Error::file("write", path, &cause))
}

/// Converts the result of a file operation: `None` if it failed because there is no such file.
pub(crate) fn if_present<T>(action: &str, path: &Path, result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::file(action, path, &cause)),
    }
}

/// The files in `directory` that have the extension, sorted by name.
pub(crate) fn list(disk: &dyn Disk, directory: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = if_present("list", directory, disk.list(directory))?.unwrap_or_default();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    Ok(paths)
}

/// Refuses a file that a newer release has written.
pub(crate) fn check_version(path: &Path, version: i64) -> Result<()> {
    if version > FILE_VERSION.into() {
        let path = path.display();
        return Err(Error::config(format!(
            "{path} has format {version}, which a newer piste wrote: upgrade piste"
        )));
    }
    Ok(())
}

/// Replaces a state file whole with `content`, to which it adds the format's version.
pub fn write_json(path: &Path, content: &impl Serialize) -> Result<()> {
    write_json_on(&RealMachine, path, content)
}

/// Reads a file that [`write_json`] has written. `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read_json_on(&RealMachine, path)
}

pub(crate) fn write_json_on(disk: &dyn Disk, path: &Path, content: &impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u32,
        #[serde(flatten)]
        content: T,
    }
    let json = serde_json::to_vec(&Versioned { version: FILE_VERSION, content })
        .map_err(Error::internal)?;
    replace(disk, path, &json)
}

pub(crate) fn read_json_on<T: DeserializeOwned>(disk: &dyn Disk, path: &Path) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Version {
        version: i64,
    }
    let Some(json) = if_present("read", path, disk.read(path))? else { return Ok(None) };
    let damaged =
        |cause| Error::data(format!("{} is damaged ({cause}): delete it", path.display()));
    let Version { version } = serde_json::from_slice(&json).map_err(damaged)?;
    check_version(path, version)?;
    serde_json::from_slice(&json).map(Some).map_err(damaged)
}

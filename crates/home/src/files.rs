use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use piste_model::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The format of every configuration and state file that this release writes.
pub(crate) const FILE_VERSION: u32 = 1;

/// Creates folders that only their owner may enter, since trails hold the source's rows.
pub(crate) fn create_directory(path: &Path) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
    let create = || -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        for folder in missing.iter().rev() {
            give_to_folder_owner(&File::open(folder)?, folder)?;
        }
        Ok(())
    };
    create().map_err(|cause| Error::file("create", path, &cause))
}

/// What root makes in another user's home must stay that user's, whose workers read it.
pub(crate) fn give_to_folder_owner(file: &File, path: &Path) -> io::Result<()> {
    let Some(folder) = path.parent() else { return Ok(()) };
    let folder = folder.metadata()?;
    if file.metadata()?.uid() == 0 && folder.uid() != 0 && rustix::process::geteuid().is_root() {
        fchown(file, Some(folder.uid()), Some(folder.gid()))?;
    }
    Ok(())
}

/// Replaces a file whole, with mode 0600.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let directory = path.parent().unwrap_or(path);
    create_directory(directory)?;
    let write = || -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        give_to_folder_owner(draft.as_file(), path)?;
        draft.write_all(bytes)?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        File::open(directory)?.sync_all()
    };
    write().map_err(|cause| Error::file("write", path, &cause))
}

/// `None` where the operation failed only because there is no such file.
pub(crate) fn if_present<T>(action: &str, path: &Path, result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::file(action, path, &cause)),
    }
}

/// The files in `directory` that have the extension, by name.
pub(crate) fn list(directory: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>());
    let mut paths = if_present("list", directory, paths)?.unwrap_or_default();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    Ok(paths)
}

pub(crate) fn check_version(path: &Path, version: i64) -> Result<()> {
    if version > FILE_VERSION.into() {
        let path = path.display();
        return Err(Error::config(format!(
            "{path} has format {version}, which a newer piste wrote: upgrade piste"
        )));
    }
    Ok(())
}

pub fn write_json(path: &Path, content: &impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u32,
        #[serde(flatten)]
        content: T,
    }
    let json = serde_json::to_vec(&Versioned { version: FILE_VERSION, content });
    replace(path, &json.map_err(Error::data)?)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Version {
        version: i64,
    }
    let Some(json) = if_present("read", path, fs::read(path))? else { return Ok(None) };
    let damaged =
        |cause| Error::data(format!("{} is damaged ({cause}): delete it", path.display()));
    check_version(path, serde_json::from_slice::<Version>(&json).map_err(damaged)?.version)?;
    serde_json::from_slice(&json).map(Some).map_err(damaged)
}

//! Models on the Hugging Face hub, kept in the cache that its own tools use.
//!
//! A repository's folder there holds `blobs/ETAG`, links to them under `snapshots/COMMIT/`, the commit of `refs/main`,
//! and an empty file under `.no_exist/COMMIT/` for each name that the hub doesn't have.

mod client;
mod progress;
#[cfg(test)]
pub(crate) mod tests;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use client::https;
use client::{Client, Failure};
pub use progress::progress_bar;

use crate::tensors::{Header, Index};
use crate::{Error, Sink, gguf};

#[derive(Clone)]
pub struct Settings {
    endpoint: String,
    cache: PathBuf,
    /// Baton's own cache.
    own: PathBuf,
    token: Option<String>,
    offline: bool,
}

impl Settings {
    pub fn from_environment() -> Self {
        Self::from_variables(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let user = PathBuf::from(variable("HOME").unwrap_or_default());
        let path =
            |name| variable(name).map(|path| path.strip_prefix("~/").map_or((&path).into(), |rest| user.join(rest)));
        let caches = path("XDG_CACHE_HOME").unwrap_or(user.join(".cache"));
        let home = path("HF_HOME").unwrap_or(caches.join("huggingface"));
        let token = variable("HF_TOKEN")
            .or_else(|| fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Self {
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            cache: path("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            own: path("BATON_CACHE").unwrap_or(caches.join("baton")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: ["1", "on", "yes", "true"].contains(&offline.as_str()),
        }
    }
}

/// Where Baton keeps what doesn't belong in the hub's own cache.
pub fn cache_folder() -> PathBuf {
    Settings::from_environment().own
}

pub fn is_id(text: &str) -> bool {
    text.split('/').count() <= 2 && text.split('/').all(is_name)
}

/// Whether `text` is safe as one part of a path or a URL.
fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// One commit of one model.
pub struct Repository {
    id: String,
    commit: String,
    folder: PathBuf,
    locks: PathBuf,
    /// By commit and file: the file's size as eight little-endian bytes, then its header. The number is that format's.
    headers: PathBuf,
    /// Absent when the hub is not to be asked.
    client: Option<Client>,
}

impl Repository {
    pub fn at(settings: Settings, id: &str, commit: &str) -> Result<Self, Error> {
        if !is_id(id) || !is_name(commit) {
            return Err(Error::NoSuchModel(format!("{id}@{commit}")));
        }
        let name = format!("models--{}", id.replace('/', "--"));
        let (folder, locks) = (settings.cache.join(&name), settings.cache.join(".locks").join(&name));
        let client = (!settings.offline).then(|| Client::new(settings.endpoint, settings.token));
        let headers = settings.own.join("headers-1").join(&name);
        Ok(Self { id: id.into(), commit: commit.into(), folder, locks, headers, client })
    }

    /// The head of the main branch, or the cached one when the hub can't or mustn't be asked.
    pub fn latest(settings: Settings, id: &str) -> Result<Self, Error> {
        Self::head(settings, id, "config.json", |client| Ok(client.describe(id, "main", "config.json")?.commit))
    }

    /// The same, with the names of its files. Without the hub, they are those that this host has seen.
    pub fn listed(settings: Settings, id: &str) -> Result<(Self, Vec<String>), Error> {
        let mut names = Vec::new();
        let list = |client: &Client| client.list(id).map(|(commit, listed)| (names = listed, commit).1);
        let repository = Self::head(settings, id, "list of files", list)?;
        if repository.is_offline() {
            [repository.cached(""), repository.headers.join(&repository.commit)]
                .iter()
                .for_each(|root| walk(root, "", &mut names));
        }
        Ok((repository, names))
    }

    /// `ask` finds the commit, by way of `what`.
    fn head(
        settings: Settings,
        id: &str,
        what: &str,
        ask: impl FnOnce(&Client) -> Result<String, Failure>,
    ) -> Result<Self, Error> {
        let mut repository = Self::at(settings, id, "main")?;
        let reference = repository.folder.join("refs/main");
        let cached =
            fs::read_to_string(&reference).ok().map(|text| text.trim().to_owned()).filter(|text| is_name(text));
        let asked = repository.client.as_ref().map(ask);
        repository.commit = match (asked, cached) {
            (Some(Ok(commit)), cached) => {
                if cached.as_ref() != Some(&commit) {
                    replace(&reference, |temporary| fs::write(temporary, &commit))?;
                }
                commit
            }
            (None, Some(commit)) => commit,
            (None, None) => return Err(repository.not_cached(what)),
            (Some(Err(failure)), Some(commit)) => {
                tracing::warn!("using the cached copy: {}", repository.explain(what, failure));
                repository.client = None;
                commit
            }
            (Some(Err(failure)), None) => return Err(repository.explain(what, failure)),
        };
        Ok(repository)
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn is_offline(&self) -> bool {
        self.client.is_none()
    }

    /// Where the file would be in the cache.
    pub fn cached(&self, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(&self.commit).join(name)
    }

    /// Gives `sink` a part of a file, and returns the whole file's size. `None` if there is no such file to be had.
    pub fn range(&self, name: &str, start: u64, bytes: u64, sink: Sink) -> Result<Option<u64>, Error> {
        match self.client.as_ref().map(|client| client.range([&self.id, &self.commit, name], start, bytes, sink)) {
            None | Some(Err(Failure::NotFound)) => Ok(None),
            Some(outcome) => outcome.map(Some).map_err(|failure| self.explain(name, failure)),
        }
    }

    /// Of a file of tensors, without the rest. It is remembered, for when the hub is down.
    pub(crate) fn header(&self, name: &str) -> Result<Option<Header>, Error> {
        let path = self.headers.join(&self.commit).join(name);
        if let Some((size, bytes)) = fs::read(&path).unwrap_or_default().split_first_chunk()
            && let header = (Header { bytes: bytes.to_vec(), file_bytes: u64::from_le_bytes(*size) })
            && Index::parse(name, &header).is_ok()
        {
            return Ok(Some(header));
        }
        let (mut start, mut bytes) = ([0; 8], Vec::new());
        let mut rest = &mut start[..];
        let Some(file_bytes) = self.range(name, 0, 8, &mut |piece| rest.write_all(piece))? else { return Ok(None) };
        if name.ends_with(gguf::EXTENSION) {
            let mut remote = Remote { repository: self, name, file_bytes, bytes: start.into(), given: 0 };
            let length = gguf::header::Header::read(name, &mut remote, file_bytes)?.bytes;
            bytes = remote.bytes;
            bytes.truncate(length as usize);
        } else {
            self.range(name, 8, Header::length(name, start, file_bytes)?, &mut |piece| bytes.write_all(piece))?;
        }
        _ = replace(&path, |temporary| fs::write(temporary, [&file_bytes.to_le_bytes(), &bytes[..]].concat()));
        Ok(Some(Header { bytes, file_bytes }))
    }

    /// The cached file, after downloading it if need be. `None` if there is no such file to be had.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        let link = self.cached(name);
        let absent = self.folder.join(".no_exist").join(&self.commit).join(name);
        if link.exists() {
            return Ok(Some(link));
        }
        let Some(client) = self.client.as_ref().filter(|_| !absent.exists()) else { return Ok(None) };
        let file = match client.describe(&self.id, &self.commit, name) {
            Ok(file) => file,
            Err(Failure::NotFound) => {
                // The marker only saves a request, and a cache may be read-only.
                _ = replace(&absent, |temporary| fs::write(temporary, ""));
                return Ok(None);
            }
            Err(failure) => return Err(self.explain(name, failure)),
        };

        let (blobs, lock) = (self.folder.join("blobs"), self.locks.join(format!("{}.lock", file.etag)));
        [&blobs, &self.locks]
            .into_iter()
            .try_for_each(|folder| fs::create_dir_all(folder).map_err(Error::io(folder)))?;
        let _lock = File::create(&lock).and_then(|lock| lock.lock().map(|()| lock)).map_err(Error::io(&lock))?;
        let blob = blobs.join(&file.etag);
        if !blob.exists() {
            let partial = blobs.join(format!("{}.incomplete", file.etag));
            client.download(&file, name, &partial).map_err(|failure| self.explain(name, failure))?;
            fs::rename(&partial, &blob).map_err(Error::io(&blob))?;
        }
        let target = Path::new(&"../".repeat(1 + name.split('/').count())).join("blobs").join(&file.etag);
        replace(&link, |temporary| std::os::unix::fs::symlink(&target, temporary))?;
        Ok(Some(link))
    }

    pub fn not_cached(&self, name: &str) -> Error {
        let Self { id, folder, .. } = self;
        Error::Hub(format!("{name} of {id} is not in {}; go online, with HF_HUB_OFFLINE unset", folder.display()))
    }

    fn explain(&self, name: &str, failure: Failure) -> Error {
        let id = &self.id;
        Error::Hub(match failure {
            Failure::NotFound => {
                format!(
                    "there is no folder {id}, and the hub has no such model with a {name}; check the name, and for GGUF files add their type, as in {id}:Q4_K_M"
                )
            }
            Failure::Denied(status) => {
                format!(
                    "the hub refused {id} ({status}); check the name, and set HF_TOKEN if the model is private or gated"
                )
            }
            Failure::Limited(seconds) => {
                format!("the hub has had too many requests; try again in {seconds} s, or set HF_TOKEN")
            }
            Failure::Disk(reason) => {
                format!("cannot store {name} in {}: {reason}; make room or set HF_HOME", self.folder.display())
            }
            Failure::Transfer(reason) => {
                format!("cannot fetch {name} of {id}: {reason}; check the network and HF_ENDPOINT")
            }
        })
    }
}

/// The start of a file on the hub, fetched as far as it is read, since a GGUF header doesn't give its own length.
struct Remote<'a> {
    repository: &'a Repository,
    name: &'a str,
    file_bytes: u64,
    bytes: Vec<u8>,
    given: usize,
}

impl io::Read for Remote<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.given == self.bytes.len() {
            let start = self.given as u64;
            let more = (3 * start).clamp(1 << 16, 1 << 23).min(self.file_bytes.saturating_sub(start));
            self.repository
                .range(self.name, start, more, &mut |piece| self.bytes.write_all(piece))
                .map_err(io::Error::other)?;
        }
        (&self.bytes[self.given..]).read(out).inspect(|count| self.given += count)
    }
}

/// Adds the names of the files under `folder`, each after `prefix`.
fn walk(folder: &Path, prefix: &str, names: &mut Vec<String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            walk(&entry.path(), &(name + "/"), names)
        } else {
            names.push(name)
        }
    }
}

/// Makes `path` in one step, so that other processes never see half of it.
fn replace(path: &Path, create: impl Fn(&Path) -> io::Result<()>) -> Result<(), Error> {
    let temporary = path.with_added_extension(format!("{}.tmp", std::process::id()));
    _ = fs::remove_file(&temporary);
    (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| create(&temporary))
        .and_then(|()| fs::rename(&temporary, path))
        .map_err(Error::io(path))
}

//! Models on the Hugging Face hub, kept in the cache that its own tools use.
//!
//! A repository's folder there holds `blobs/ETAG`, links to them under `snapshots/COMMIT/`, the commit of each
//! branch or tag under `refs/`, and an empty file under `.no_exist/COMMIT/` for each name that the hub doesn't have.

mod client;
mod progress;
mod retry;
mod settings;
#[cfg(test)]
pub(crate) mod tests;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use client::{Client, RemoteFile};
pub use progress::{downloading, progress_bar};
use retry::Failure;
pub use settings::{Settings, cache_folder};

use crate::tensors::{Header, Index};
use crate::{Error, Sink, gguf};

pub fn is_id(text: &str) -> bool {
    text.split('/').count() <= 2 && text.split('/').all(is_name)
}

/// Whether `text` is safe as one part of a path or a URL.
fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Files that change answers. A cache that neither has them nor knows them to be absent may be only partly filled.
const DECIDING_FILES: [&str; 5] =
    ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja", "adapter_config.json"];

/// One commit of one model.
pub struct Repository {
    id: String,
    commit: String,
    folder: PathBuf,
    locks: PathBuf,
    /// By commit and file: the file's size as eight little-endian bytes, then its header. The number is that format's.
    headers: PathBuf,
    /// By commit and file: the hub's hash of the file.
    versions: PathBuf,
    /// Absent when the hub is not to be asked.
    client: Option<Client>,
    /// It failed to say what the commit is, so it is asked only for what can't be done without.
    is_down: bool,
}

impl Repository {
    pub fn at(settings: Settings, id: &str, commit: &str) -> Result<Self, Error> {
        if !is_id(id) || !is_name(commit) {
            return Err(Error::NoSuchModel(format!("{id}@{commit}")));
        }
        let name = format!("models--{}", id.replace('/', "--"));
        let folder = settings.cache.join(&name);
        let locks = settings.cache.join(".locks").join(&name);
        let client = (!settings.offline).then(|| Client::new(&settings));
        let [headers, versions] = ["headers-1", "versions-1"].map(|folder| settings.own.join(folder).join(&name));
        Ok(Self { id: id.into(), commit: commit.into(), folder, locks, headers, versions, client, is_down: false })
    }

    /// The commit that `revision` stands for, or the cached one when the hub can't or mustn't be asked.
    pub fn latest(settings: Settings, id: &str, revision: &str) -> Result<Self, Error> {
        let ask = |client: &Client| Ok((client.describe(id, revision, "config.json")?.commit, Vec::new()));
        Ok(Self::resolve(settings, id, revision, "config.json", ask)?.0)
    }

    /// The same, with the names of its files. Without the hub, they are those that this host has seen.
    pub fn listed(settings: Settings, id: &str, revision: &str) -> Result<(Self, Vec<String>), Error> {
        Self::resolve(settings, id, revision, "list of files", |client| client.list(id, revision))
    }

    /// `ask` finds the commit and any names of files, by way of `what`.
    fn resolve(
        settings: Settings,
        id: &str,
        revision: &str,
        what: &str,
        ask: impl Fn(&Client) -> Result<(String, Vec<String>), Failure>,
    ) -> Result<(Self, Vec<String>), Error> {
        if revision.is_empty() || !crate::reading::stays_inside(revision) {
            return Err(Error::Revision("must be a branch, a tag or a commit"));
        }
        let mut repository = Self::at(settings, id, "main")?;
        let reference = repository.folder.join("refs").join(revision);
        let what = &format!("{what} at {revision}");
        let is_commit = revision.len() == 40 && revision.chars().all(|c| c.is_ascii_hexdigit());
        let cached = if is_commit { Some(revision.into()) } else { fs::read_to_string(&reference).ok() };
        let cached = cached.map(|text| text.trim().to_owned()).filter(|text| is_name(text));
        let seen = cached.as_ref().map(|commit| repository.seen_files(commit)).unwrap_or_default();
        // A cached model that has been opened before is better than a wait.
        let has = |ending: &str| seen.iter().any(|name| name.ends_with(ending));
        let is_known =
            |name: &&str| has(name) || cached.as_ref().is_some_and(|it| repository.absence(it, name).exists());
        let was_opened = has(gguf::EXTENSION) || (has(".safetensors") && DECIDING_FILES.iter().all(is_known));
        let asked = repository
            .client
            .as_ref()
            .map(|client| if was_opened { ask(client) } else { client.retry(|| ask(client)) });
        let (commit, names) = match (asked, cached) {
            (Some(Ok((commit, names))), cached) => {
                if !is_commit && cached.as_ref() != Some(&commit) {
                    replace(&reference, |temporary| fs::write(temporary, &commit))?;
                }
                (commit, names)
            }
            (None, Some(commit)) => (commit, seen),
            (None, None) => return Err(repository.not_cached(what)),
            (Some(Err(failure)), Some(commit)) if !seen.is_empty() => {
                tracing::warn!("using the cached copy: {}", repository.explain(what, failure));
                repository.is_down = true;
                (commit, seen)
            }
            (Some(Err(failure)), _) => return Err(repository.explain(what, failure)),
        };
        Ok((Self { commit, ..repository }, names))
    }

    /// The names of the files that this host has, whole or as headers.
    fn seen_files(&self, commit: &str) -> Vec<String> {
        let mut names = Vec::new();
        [&self.folder.join("snapshots"), &self.headers]
            .iter()
            .for_each(|root| walk(&root.join(commit), "", &mut names));
        names
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn is_offline(&self) -> bool {
        self.client.is_none()
    }

    pub fn is_down(&self) -> bool {
        self.is_down
    }

    /// The cached file of that version, from whichever commit.
    pub fn blob(&self, version: &str) -> Option<PathBuf> {
        Some(self.folder.join("blobs").join(version)).filter(|blob| is_name(version) && blob.exists())
    }

    pub fn has(&self, name: &str) -> Result<bool, Error> {
        let is_seen = self.cached(name).exists() || self.headers.join(&self.commit).join(name).exists();
        Ok(is_seen || (!self.is_down && self.describe(name)?.is_some()))
    }

    /// The hub's hash of a file, which other commits leave alone. If that can't be asked for, the commit stands in.
    pub fn version(&self, name: &str) -> Result<String, Error> {
        let path = self.versions.join(&self.commit).join(name);
        let linked =
            fs::read_link(self.cached(name)).ok().and_then(|blob| Some(blob.file_name()?.to_str()?.to_owned()));
        if let Some(version) = linked.or_else(|| fs::read_to_string(&path).ok()).filter(|version| is_name(version)) {
            return Ok(version);
        }
        let Some(file) = (if self.is_down { None } else { self.describe(name)? }) else {
            return Ok(self.commit.clone());
        };
        _ = replace(&path, |temporary| fs::write(temporary, &file.etag));
        Ok(file.etag)
    }

    /// The marker that says that a commit has no such file.
    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// `None` if there is no such file to be had.
    fn describe(&self, name: &str) -> Result<Option<RemoteFile>, Error> {
        let absent = self.absence(&self.commit, name);
        let Some(client) = self.client.as_ref().filter(|_| !absent.exists()) else { return Ok(None) };
        match client.retry(|| client.describe(&self.id, &self.commit, name)) {
            Ok(file) => Ok(Some(file)),
            Err(Failure::NotFound { is_certain }) => {
                // The marker only saves a request, and a cache may be read-only.
                _ = is_certain.then(|| replace(&absent, |temporary| fs::write(temporary, "")));
                Ok(None)
            }
            Err(failure) => Err(self.explain(name, failure)),
        }
    }

    /// Where the file would be in the cache.
    pub fn cached(&self, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(&self.commit).join(name)
    }

    /// Gives `sink` a part of a file, and returns the whole file's size. `None` if there is no such file to be had.
    pub fn range(&self, name: &str, start: u64, bytes: u64, sink: Sink) -> Result<Option<u64>, Error> {
        match self.client.as_ref().map(|client| client.range([&self.id, &self.commit, name], start, bytes, sink)) {
            None | Some(Err(Failure::NotFound { .. })) => Ok(None),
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
        let mut start = [0; 8];
        let mut bytes = Vec::new();
        let mut rest = &mut start[..];
        let Some(file_bytes) = self.range(name, 0, 8, &mut |piece| rest.write_all(piece))? else { return Ok(None) };
        if name.ends_with(gguf::EXTENSION) {
            let mut remote = Remote { repository: self, name, file_bytes, bytes: start.into(), given: 0 };
            let length = gguf::header::GgufHeader::read(name, &mut remote, file_bytes)?.bytes;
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
        if link.exists() {
            return Ok(Some(link));
        }
        let Some((client, file)) = self.client.as_ref().zip(self.describe(name)?) else { return Ok(None) };

        let blobs = self.folder.join("blobs");
        let lock = self.locks.join(format!("{}.lock", file.etag));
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
            Failure::NoRanges => return Error::NoRanges(format!("{name} of {id}")),
            Failure::NotFound { .. } => {
                format!(
                    "there is no folder {id}, and the hub has no such model with a {name}; check the name, and for GGUF files add their type, as in {id}:Q4_K_M"
                )
            }
            Failure::Denied(status) => {
                format!(
                    "the hub refused {id} ({status}); check the name, and set HF_TOKEN if the model is private or gated"
                )
            }
            Failure::Busy(429, _) => {
                "the hub keeps answering that it has had too many requests; try later, or set HF_TOKEN".into()
            }
            Failure::Busy(status, _) => format!("cannot fetch {name} of {id}: the hub answers {status}; try later"),
            Failure::Disk(reason) => {
                format!("cannot store {name} in {}: {reason}; make room or set HF_HOME", self.folder.display())
            }
            Failure::Unreachable(reason) | Failure::Transfer(reason) | Failure::Invalid(reason) => {
                format!("cannot fetch {name} of {id}: {reason}; check the network, any proxy and HF_ENDPOINT")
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

//! A stage's way to its tensors: its own disk, its cache, the hub, and last the coordinator.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use baton_wire::{Manifest, ModelSource, TensorEntry, WeightFile};
use indicatif::ProgressBar;

use super::cache::Cache;
use super::{Sink, Supplier, digest_of, each_in_parallel, read_range, version_of};
use crate::{Error, ModelFiles, Tensor, TensorFile, hub};

/// After the hub has failed, no fetch waits for it again for this long.
const HUB_REST: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    All,
    /// As many as the cache has room for.
    WhatFits,
}

pub struct Store {
    cache: Cache,
    hub: hub::Settings,
    hub_failed: Mutex<Option<Instant>>,
    /// Local tensors found equal to the coordinator's: their own file's version, and their place in the cache.
    compared: Mutex<HashSet<(String, PathBuf)>>,
}

enum Place {
    /// A shard on this host. If it is not the coordinator's very file, its version.
    Local {
        file: Arc<File>,
        start: u64,
        copy: Option<String>,
    },
    Cached,
}

struct Found {
    entry: TensorEntry,
    place: Place,
    /// Its name in the cache, which also identifies its bytes.
    path: PathBuf,
}

/// Tensors that are all on this host.
pub struct Weights {
    tensors: HashMap<String, Found>,
    files: Vec<WeightFile>,
}

impl Weights {
    /// The weights called `name`, if there are any.
    pub fn find(&self, name: &str) -> Result<Option<Tensor>, Error> {
        let Some(found) = self.tensors.get(name) else { return Ok(None) };
        let (file, start) = match &found.place {
            Place::Local { file, start, .. } => (file.clone(), *start),
            Place::Cached => (Arc::new(File::open(&found.path).map_err(Error::io(&found.path))?), 0),
        };
        Tensor::new(file, &self.files[found.entry.file as usize].name, start, &found.entry).map(Some)
    }
}

/// One call of [`Store::gather`].
struct Gathering<'a> {
    store: &'a Store,
    manifest: &'a Manifest,
    files: ModelFiles,
    coordinator: &'a dyn Supplier,
    bar: ProgressBar,
    progress: &'a (dyn Fn(u64) -> bool + Sync),
}

impl Store {
    /// Its cache is under `root`, and holds at most `limit` bytes.
    pub fn new(root: &Path, limit: u64) -> Self {
        Self::with_hub(root, limit, hub::Settings::from_environment())
    }

    pub(crate) fn with_hub(root: &Path, limit: u64, hub: hub::Settings) -> Self {
        Self { cache: Cache::new(root, limit), hub, hub_failed: Mutex::default(), compared: Mutex::default() }
    }

    /// Blocks. `progress` is told how many bytes are left, and stops the work by returning false.
    pub fn gather(
        &self,
        manifest: &Manifest,
        need: Need,
        coordinator: &dyn Supplier,
        progress: &(dyn Fn(u64) -> bool + Sync),
    ) -> Result<Weights, Error> {
        let files = ModelFiles::at(manifest.model.clone(), self.hub.clone())?;
        let mut gathering =
            Gathering { store: self, manifest, files, coordinator, bar: ProgressBar::hidden(), progress };
        let mut found = gathering.locate()?;

        let spare_bytes = || self.cache.spare_bytes(&found.iter().map(|found| &*found.path).collect());
        let (mut total, limit) = (0u64, if need == Need::All { self.cache.limit } else { spare_bytes() });
        found.retain(|found| {
            total = total.saturating_add(if matches!(found.place, Place::Cached) { found.entry.bytes } else { 0 });
            need == Need::All || total <= limit
        });
        if need == Need::All && total > limit {
            let needed = total.div_ceil(1 << 20);
            return Err(Error::Cache(format!(
                "its weights need a cache of {needed} MiB; raise the stage's --cache-size"
            )));
        }
        let compared = self.compared.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let is_settled = |found: &&Found| match &found.place {
            Place::Local { copy, .. } => {
                copy.clone().is_none_or(|version| compared.contains(&(version, found.path.clone())))
            }
            Place::Cached => Cache::holds(&found.path, found.entry.bytes),
        };
        let work: Vec<_> = found.iter().filter(|found| !is_settled(found)).collect();
        if work.iter().any(|found| matches!(found.place, Place::Cached)) {
            let cached = found.iter().filter(|found| matches!(found.place, Place::Cached));
            self.cache.make_room(
                &cached.clone().map(|found| &*found.path).collect(),
                cached.map(|found| found.entry.bytes).sum(),
            )?;
        }
        if !work.is_empty() {
            let bytes = work.iter().map(|found| found.entry.bytes).fold(0, u64::saturating_add);
            gathering.bar = hub::progress_bar(&format!("{} tensors", work.len()), bytes);
        }
        each_in_parallel(&work, |found| gathering.settle(found))?;
        let tensors = found.into_iter().map(|found| (found.entry.name.clone(), found)).collect();
        Ok(Weights { tensors, files: manifest.files.clone() })
    }
}

impl Gathering<'_> {
    fn locate(&self) -> Result<Vec<Found>, Error> {
        let (ModelSource::Folder(model) | ModelSource::Hub { id: model, .. }) = &self.manifest.model;
        let mut opened = HashMap::new();
        let locate = |entry: &TensorEntry| {
            let shard =
                self.manifest.files.get(entry.file as usize).filter(|shard| crate::files::stays_inside(&shard.name));
            let shard = shard.ok_or_else(|| Error::Fetch("the coordinator named a file outside the model".into()))?;
            let path = self.store.cache.path(&[model, &shard.name, &shard.version, &entry.name]);
            if let Some(local) = self.files.on_disk(&shard.name).filter(|_| !opened.contains_key(&entry.file)) {
                let file = TensorFile::open(&local)?;
                let version = version_of(&file.file).map_err(Error::io(&local))?;
                // A commit settles what a file in the hub's cache holds.
                let is_copy = matches!(self.manifest.model, ModelSource::Folder(_)) && version != shard.version;
                opened.insert(entry.file, (file, is_copy.then_some(version)));
            }
            let Some((local, copy)) = opened.get(&entry.file) else {
                return Ok(Found { entry: entry.clone(), place: Place::Cached, path });
            };
            let ours = local
                .index
                .tensors
                .get(&entry.name)
                .filter(|ours| (&ours.dtype, &ours.shape) == (&entry.dtype, &entry.shape));
            let start = ours.ok_or_else(|| self.different(entry))?.start;
            Ok(Found {
                entry: entry.clone(),
                place: Place::Local { file: local.file.clone(), start, copy: copy.clone() },
                path,
            })
        };
        self.manifest.tensors.iter().map(locate).collect()
    }

    fn shard(&self, entry: &TensorEntry) -> &str {
        &self.manifest.files[entry.file as usize].name
    }

    fn different(&self, entry: &TensorEntry) -> Error {
        let path = self.files.on_disk(self.shard(entry)).unwrap_or_default();
        let advice = "copy the coordinator's file there, or remove it and the stage will fetch what it needs";
        Error::Different(format!("{} in {} is not the same as the coordinator's; {advice}", entry.name, path.display()))
    }

    fn advance(&self, bytes: u64) -> io::Result<()> {
        self.bar.inc(bytes);
        let left = self.bar.length().unwrap_or(0).saturating_sub(self.bar.position());
        if (self.progress)(left) { Ok(()) } else { Err(io::Error::other("it is no longer wanted")) }
    }

    /// Compares a local copy with the coordinator's, or fetches what has none.
    fn settle(&self, Found { entry, place, path }: &Found) -> Result<(), Error> {
        let Place::Local { file, start, copy } = place else {
            return self.store.cache.fill(path, entry.bytes, |from, sink| self.fetch(entry, from, sink));
        };
        let ours = digest_of(|sink| {
            read_range(file, *start, entry.bytes, &mut |piece| {
                self.advance(piece.len() as u64).and_then(|()| sink(piece))
            })
        });
        if ours.map_err(Error::io(self.shard(entry).as_ref()))? != self.coordinator.digest(&entry.name)? {
            return Err(self.different(entry));
        }
        self.store
            .compared
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend(copy.clone().map(|version| (version, path.clone())));
        Ok(())
    }

    fn fetch(&self, entry: &TensorEntry, from: u64, sink: Sink) -> Result<(), Error> {
        self.advance(from).map_err(|error| Error::Fetch(error.to_string()))?;
        let (reached, stopped) = (AtomicU64::new(from), AtomicBool::new(false));
        let mut sink = |piece: &[u8]| {
            let taken = self.advance(piece.len() as u64).and_then(|()| sink(piece));
            reached.fetch_add(piece.len() as u64, Relaxed);
            taken.inspect_err(|_| stopped.store(true, Relaxed))
        };
        let hub_failed = || self.store.hub_failed.lock().unwrap_or_else(PoisonError::into_inner);
        if self.files.is_online() && hub_failed().is_none_or(|when| when.elapsed() > HUB_REST) {
            match self.files.read_remote(
                self.shard(entry),
                entry.start.saturating_add(from),
                entry.bytes - from,
                &mut sink,
            ) {
                Err(error) if !stopped.load(Relaxed) => {
                    if hub_failed().replace(Instant::now()).is_none_or(|when| when.elapsed() > HUB_REST) {
                        tracing::warn!("asking the coordinator for the weights instead: {error}");
                    }
                }
                outcome => return outcome,
            }
        }
        self.coordinator.read(&entry.name, reached.load(Relaxed), &mut sink)
    }
}

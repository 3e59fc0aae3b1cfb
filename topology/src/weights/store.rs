//! A stage's way to its tensors: its own disk, its cache, the hub, and last the coordinator.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use baton_wire::{Manifest, ModelSource, TensorEntry, WeightFile};
use indicatif::ProgressBar;

use super::Supplier;
use super::cache::{Cache, Checksum};
use super::fetch::{Run, runs};
use super::found::{Found, Place};
use crate::reading::{digest_of, each_in_parallel, read_range, version_of};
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
            Place::Cached => {
                let file = File::open(&found.path).map_err(Error::io(&found.path))?;
                // A disk can decay with no write to show for it, so an earlier plan's check doesn't count.
                if !found.is_sound.get_or_init(|| found.has_checksum_of(&file)) {
                    return Err(Error::Cache(found.discard()));
                }
                (Arc::new(file), 0)
            }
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
        let mut total = 0u64;
        let limit = if need == Need::All { self.cache.limit } else { spare_bytes() };
        found.retain(|found| {
            total = total.saturating_add(if found.is_cached() { found.entry.bytes } else { 0 });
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
            Place::Cached => self.cache.still_holds(&found.path),
        };
        let work: Vec<_> = found.iter().filter(|found| !is_settled(found)).collect();
        if work.iter().any(|found| found.is_cached()) {
            let cached = found.iter().filter(|found| found.is_cached());
            self.cache.make_room(
                &cached.clone().map(|found| &*found.path).collect(),
                cached.map(|found| found.entry.bytes).sum(),
            )?;
        }
        if !work.is_empty() {
            let bytes = work.iter().map(|found| found.entry.bytes).fold(0, u64::saturating_add);
            gathering.bar = hub::progress_bar(&format!("{} tensors", work.len()), bytes);
        }
        let held = each_in_parallel(&work, |found| gathering.verify(found))?;
        let mut lacking: Vec<_> =
            work.iter().zip(held).filter(|(_, is_held)| !is_held).map(|(found, _)| *found).collect();
        each_in_parallel(&runs(&mut lacking), |run| gathering.fetch(run))?;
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
                self.manifest.files.get(entry.file as usize).filter(|shard| crate::reading::stays_inside(&shard.name));
            let shard = shard.ok_or_else(|| Error::Fetch("the coordinator named a file outside the model".into()))?;
            let path_at = |version: &str| self.store.cache.path(&[model, &shard.name, version, &entry.stored_name]);
            let path = path_at(&shard.version);
            if let Some(local) = (!opened.contains_key(&entry.file)).then(|| self.files.copy_on_disk(shard)).flatten() {
                let file = TensorFile::open(&local)?;
                let version = version_of(&file.file).map_err(Error::io(&local))?;
                // A commit settles what a file in the hub's cache holds.
                let is_copy = matches!(self.manifest.model, ModelSource::Folder(_)) && version != shard.version;
                opened.insert(entry.file, (file, is_copy.then_some(version)));
            }
            let Some((local, copy)) = opened.get(&entry.file) else {
                // A tensor that was cached without its file's hash is named for the commit.
                if let ModelSource::Hub { commit, .. } = &self.manifest.model
                    && !path.exists()
                {
                    Cache::rename(&path_at(commit), &path);
                }
                return Ok(Found::new(entry, Place::Cached, path));
            };
            let ours = local
                .index
                .tensors
                .get(&entry.stored_name)
                .filter(|ours| (&ours.dtype, &ours.shape) == (&entry.dtype, &entry.shape));
            let start = ours.ok_or_else(|| self.different(entry))?.start;
            Ok(Found::new(entry, Place::Local { file: local.file.clone(), start, copy: copy.clone() }, path))
        };
        self.manifest.tensors.iter().map(locate).collect()
    }

    fn shard(&self, entry: &TensorEntry) -> &str {
        &self.manifest.files[entry.file as usize].name
    }

    fn different(&self, entry: &TensorEntry) -> Error {
        let path = self.files.on_disk(self.shard(entry)).unwrap_or_default();
        let advice = "copy the coordinator's file there, or remove it and the stage will fetch what it needs";
        Error::Different(format!(
            "{} in {} is not the same as the coordinator's; {advice}",
            entry.stored_name,
            path.display()
        ))
    }

    fn advance(&self, bytes: u64) -> Result<(), Error> {
        self.bar.inc(bytes);
        let left = self.bar.length().unwrap_or(0).saturating_sub(self.bar.position());
        if (self.progress)(left) { Ok(()) } else { Err(Error::Fetch("they are no longer wanted".into())) }
    }

    /// Whether this host has the tensor. A local copy that differs from the coordinator's is an error.
    fn verify(&self, found: &Found) -> Result<bool, Error> {
        let Found { entry, place, path, .. } = found;
        let Place::Local { file, start, copy } = place else { return self.verify_cached(found) };
        let ours = digest_of(|sink| {
            read_range(file, *start, entry.bytes, &mut |piece| {
                self.advance(piece.len() as u64).map_err(io::Error::other).and_then(|()| sink(piece))
            })
        });
        if Some(ours.map_err(Error::io(self.shard(entry).as_ref()))?) != self.coordinator.digest(&entry.name)? {
            return Err(self.different(entry));
        }
        self.store
            .compared
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend(copy.clone().map(|version| (version, path.clone())));
        Ok(true)
    }

    fn verify_cached(&self, found: &Found) -> Result<bool, Error> {
        let Found { entry, path, .. } = found;
        let cache = &self.store.cache;
        let Ok(file) = File::open(path) else { return Ok(false) };
        let is_sound = file.metadata().is_ok_and(|about| about.len() == entry.bytes)
            && if Checksum::exists(path) { found.has_checksum_of(&file) } else { self.adopt(found, &file)? };
        if !is_sound {
            found.discard();
            return Ok(false);
        }
        cache.note_use(path, &file);
        _ = found.is_sound.set(true);
        self.advance(entry.bytes).map(|()| true)
    }

    /// Gives a checksum to a cached file that has none, unless the coordinator knows that its bytes are wrong.
    fn adopt(&self, Found { entry, path, .. }: &Found, file: &File) -> Result<bool, Error> {
        let mut checksum = Checksum::default();
        let ours =
            digest_of(|sink| read_range(file, 0, entry.bytes, &mut |piece| sink(piece).map(|()| checksum.add(piece))));
        let Ok(ours) = ours else { return Ok(false) };
        if self.coordinator.digest(&entry.name)?.is_some_and(|theirs| theirs != ours) {
            return Ok(false);
        }
        checksum.save(path).map(|()| true).map_err(|error| self.store.cache.failure(error))
    }

    /// Of `tensors` that lie together in one file.
    fn fetch(&self, tensors: &[&Found]) -> Result<(), Error> {
        let first = &tensors[0].entry;
        let advance = |bytes| self.advance(bytes);
        let mut run = Run::new(&self.store.cache, tensors, &advance)?;
        let hub_failed = || self.store.hub_failed.lock().unwrap_or_else(PoisonError::into_inner);
        if self.files.is_online()
            && hub_failed().is_none_or(|when| when.elapsed() > HUB_REST)
            && let Err(error) =
                run.fill_from(|start, bytes, sink| self.files.read_remote(self.shard(first), start, bytes, sink))?
            && hub_failed().replace(Instant::now()).is_none_or(|when| when.elapsed() > HUB_REST)
        {
            tracing::warn!("asking the coordinator for the weights instead: {error}");
        }
        run.fill_from(|start, bytes, sink| self.coordinator.read(first.file, start, bytes, sink))?
    }
}

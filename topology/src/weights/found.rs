//! A tensor that a stage needs, and where on its host it lies.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use baton_wire::TensorEntry;

use super::cache::{Cache, Checksum};

pub enum Place {
    /// A shard on this host. If it is not the coordinator's very file, its version.
    Local {
        file: Arc<File>,
        start: u64,
        copy: Option<String>,
    },
    Cached,
}

pub struct Found {
    pub entry: TensorEntry,
    pub place: Place,
    /// Its name in the cache, which also identifies its bytes.
    pub path: PathBuf,
    /// Whether its cached file matches its checksum, once that has been worked out for this plan.
    pub is_sound: OnceLock<bool>,
}

impl Found {
    pub fn new(entry: &TensorEntry, place: Place, path: PathBuf) -> Self {
        Self { entry: entry.clone(), place, path, is_sound: OnceLock::new() }
    }

    pub fn end(&self) -> u64 {
        self.entry.start.saturating_add(self.entry.bytes)
    }

    pub fn is_cached(&self) -> bool {
        matches!(self.place, Place::Cached)
    }

    pub fn has_checksum_of(&self, file: &File) -> bool {
        Checksum::of(&self.path).is_some_and(|checksum| checksum.is_whole(self.entry.bytes) && checksum.matches(file))
    }

    /// Also says so in the log.
    pub fn discard(&self) -> String {
        Cache::remove(&self.path);
        let problem = format!("the cached copy of {} in {} is damaged", self.entry.stored_name, self.path.display());
        tracing::warn!("{problem}, and will be fetched again");
        problem
    }
}

//! A folder of tensors, one to a file, that stays under a size. Several processes may share it.
//!
//! A file is named for a hash of all that determines its bytes. It grows as `NAME.part`, which a later fetch carries on
//! from, and gets its name only once it is whole and on disk.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};

use super::Sink;
use crate::Error;

/// The number is the version of this layout.
const FOLDER: &str = "weights-1";

const LATELY: Duration = Duration::from_secs(3600);

pub struct Cache {
    folder: PathBuf,
    pub limit: u64,
}

impl Cache {
    pub fn new(root: &Path, limit: u64) -> Self {
        Self { folder: root.join(FOLDER), limit }
    }

    pub fn path(&self, identity: &[&str]) -> PathBuf {
        let hash = digest(&SHA256, identity.join("\0").as_bytes());
        self.folder.join(HEXLOWER.encode(&hash.as_ref()[..16]))
    }

    /// The time of last use, size and path of each file but those `wanted`, oldest first.
    fn others(&self, wanted: &HashSet<&Path>) -> Vec<(SystemTime, u64, PathBuf)> {
        let describe = |entry: fs::DirEntry| {
            let about = entry.metadata().ok()?;
            Some((about.modified().ok()?, about.len(), entry.path()))
        };
        let mut others: Vec<_> =
            fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(describe).collect();
        others.retain(|(.., path)| !wanted.contains(&*path.with_extension("")));
        others.sort();
        others
    }

    /// The room for `wanted` that leaves alone all that was used lately.
    pub fn spare_bytes(&self, wanted: &HashSet<&Path>) -> u64 {
        let recent = self.others(wanted).into_iter().filter(|(used, ..)| used.elapsed().unwrap_or_default() < LATELY);
        self.limit.saturating_sub(recent.map(|(_, bytes, _)| bytes).sum())
    }

    /// Deletes the files used longest ago until `wanted`, which fit the limit and have `bytes` in all, have room.
    pub fn make_room(&self, wanted: &HashSet<&Path>, bytes: u64) -> Result<(), Error> {
        fs::create_dir_all(&self.folder).map_err(|error| self.failure(error))?;
        let others = self.others(wanted);
        let mut total = bytes + others.iter().map(|(_, bytes, _)| bytes).sum::<u64>();
        for (_, bytes, path) in others {
            let is_free = || File::open(&path).is_ok_and(|file| file.try_lock().is_ok());
            if total > self.limit && is_free() && fs::remove_file(&path).is_ok() {
                total -= bytes;
            }
        }
        Ok(())
    }

    /// Whether the file is there and whole, in which case it counts as just used.
    pub fn holds(path: &Path, bytes: u64) -> bool {
        let Ok(file) = File::open(path) else { return false };
        _ = file.set_modified(SystemTime::now());
        file.metadata().is_ok_and(|about| about.len() == bytes)
    }

    /// Completes the file with what `fetch` gives, from the offset that it is told.
    pub fn fill(
        &self,
        path: &Path,
        bytes: u64,
        fetch: impl FnOnce(u64, Sink) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (partial, failed) = (path.with_extension("part"), |error| self.failure(error));
        let mut file = File::options().create(true).append(true).open(&partial).map_err(failed)?;
        file.lock().map_err(failed)?;
        // Whoever held the lock may have finished it.
        if Self::holds(path, bytes) {
            return fs::remove_file(&partial).or(Ok(()));
        }
        let from = file.metadata().map_err(failed)?.len();
        let from = if from > bytes { file.set_len(0).map(|()| 0).map_err(failed)? } else { from };
        let mut full_disk = None;
        if from < bytes {
            let fetched =
                fetch(from, &mut |piece| file.write_all(piece).map_err(|error| full_disk.insert(error).kind().into()));
            full_disk.map_or(fetched, |error| Err(failed(error)))?;
        }
        if file.metadata().map_err(failed)?.len() != bytes {
            _ = fs::remove_file(&partial);
            return Err(Error::Fetch("a tensor arrived with the wrong size".into()));
        }
        file.sync_data().and_then(|()| fs::rename(&partial, path)).map_err(failed)
    }

    fn failure(&self, error: io::Error) -> Error {
        let advice = "make room, or set BATON_CACHE or --cache-size";
        Error::Cache(format!("cannot store weights in {}: {error}; {advice}", self.folder.display()))
    }
}

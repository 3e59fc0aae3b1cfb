//! A folder of tensors, one to a file, that stays under a size. Several processes may share it.
//!
//! A file is named for a hash of all that determines its bytes. It grows as `NAME.part`, which a later fetch carries on
//! from, and gets its name only once it is whole. A second folder has the checksum of each under the same name.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use crc32fast::Hasher;
use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};

use crate::Error;
use crate::reading::read_range;

/// The numbers are the versions of these layouts.
const FOLDER: &str = "weights-1";
const CHECKSUMS: &str = "checksums-1";

const LATELY: Duration = Duration::from_secs(3600);

/// A growing file's checksum is saved this often, so a kill loses at most this much of it.
const SAVE_BYTES: u64 = 16 << 20;

pub struct Cache {
    folder: PathBuf,
    pub limit: u64,
    /// The files that this process has found sound, each with its [`stamp`] at that time.
    sound: Mutex<HashMap<PathBuf, [i64; 3]>>,
}

/// The CRC-32 of a file's first `bytes`. It is stored as both numbers in text.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Checksum {
    bytes: u64,
    crc: u32,
}

impl Checksum {
    fn place(path: &Path) -> PathBuf {
        let root = path.ancestors().nth(2).unwrap_or(path);
        root.join(CHECKSUMS).join(path.file_stem().unwrap_or_default())
    }

    /// The one that was saved for the cached file `path`.
    pub fn of(path: &Path) -> Option<Self> {
        let text = fs::read_to_string(Self::place(path)).ok()?;
        let (bytes, crc) = text.split_once(' ')?;
        Some(Self { bytes: bytes.parse().ok()?, crc: crc.parse().ok()? })
    }

    pub fn exists(path: &Path) -> bool {
        Self::place(path).exists()
    }

    pub fn save(self, path: &Path) -> io::Result<()> {
        fs::write(Self::place(path), format!("{} {}", self.bytes, self.crc))
    }

    pub fn add(&mut self, piece: &[u8]) {
        let mut hasher = Hasher::new_with_initial(self.crc);
        hasher.update(piece);
        *self = Self { bytes: self.bytes + piece.len() as u64, crc: hasher.finalize() };
    }

    pub fn is_whole(self, bytes: u64) -> bool {
        self.bytes == bytes
    }

    pub fn matches(self, file: &File) -> bool {
        let mut found = Self::default();
        let read = read_range(file, 0, self.bytes, &mut |piece| {
            found.add(piece);
            Ok(())
        });
        read.is_ok() && found == self
    }
}

/// Any write to a file changes this.
fn stamp(file: &File) -> Option<[i64; 3]> {
    file.metadata().ok().map(|about| [about.ino() as i64, about.ctime(), about.ctime_nsec()])
}

impl Cache {
    pub fn new(root: &Path, limit: u64) -> Self {
        Self { folder: root.join(FOLDER), limit, sound: Mutex::default() }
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
        for folder in [&self.folder, &self.folder.with_file_name(CHECKSUMS)] {
            fs::create_dir_all(folder).map_err(|error| self.failure(error))?;
        }
        let others = self.others(wanted);
        let mut total = bytes + others.iter().map(|(_, bytes, _)| bytes).sum::<u64>();
        for (_, bytes, path) in others {
            let is_free = || File::open(&path).is_ok_and(|file| file.try_lock().is_ok());
            if total > self.limit && is_free() && Self::remove(&path) {
                total -= bytes;
            }
        }
        Ok(())
    }

    pub fn remove(path: &Path) -> bool {
        fs::remove_file(path).is_ok_and(|()| {
            _ = fs::remove_file(Checksum::place(path));
            true
        })
    }

    /// With its checksum, if it has one.
    pub fn rename(from: &Path, to: &Path) {
        if from.exists() {
            _ = fs::remove_file(Checksum::place(to));
            _ = fs::rename(Checksum::place(from), Checksum::place(to));
            _ = fs::rename(from, to);
        }
    }

    fn sound(&self) -> MutexGuard<'_, HashMap<PathBuf, [i64; 3]>> {
        self.sound.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the file was found sound and has not been written since, in which case it counts as just used.
    pub fn still_holds(&self, path: &Path) -> bool {
        let known = self.sound().remove(path);
        let file = File::open(path).ok().filter(|file| known.is_some() && stamp(file) == known);
        file.inspect(|file| self.note_use(path, file)).is_some()
    }

    /// Of a file that has been found sound.
    pub fn note_use(&self, path: &Path, file: &File) {
        _ = file.set_modified(SystemTime::now());
        self.sound().extend(stamp(file).map(|stamp| (path.to_owned(), stamp)));
    }

    /// Opens the file to add to it, after waiting for any other process that is doing so. `None` if that completed it.
    pub fn fill<'a>(&'a self, path: &'a Path, bytes: u64) -> Result<Option<Filling<'a>>, Error> {
        let partial = path.with_extension("part");
        let failed = |error| self.failure(error);
        let file = loop {
            let file = File::options().create(true).read(true).append(true).open(&partial).map_err(failed)?;
            file.lock().map_err(failed)?;
            if path.exists() {
                _ = fs::remove_file(&partial);
                return Ok(None);
            }
            // Whoever held the lock may have renamed or removed it.
            if fs::metadata(&partial).ok().map(|about| about.ino()) == Some(file.metadata().map_err(failed)?.ino()) {
                break file;
            }
        };
        let checksum =
            Checksum::of(path).filter(|saved| saved.bytes < bytes && saved.matches(&file)).unwrap_or_default();
        file.set_len(checksum.bytes).map_err(failed)?;
        Ok(Some(Filling { cache: self, path, file, checksum, saved: checksum.bytes }))
    }

    pub fn failure(&self, error: io::Error) -> Error {
        let advice = "make room, or set BATON_CACHE or --cache-size";
        Error::Cache(format!("cannot store weights in {}: {error}; {advice}", self.folder.display()))
    }
}

/// A file that is being fetched. If it is dropped, a later fetch carries on from there.
pub struct Filling<'a> {
    cache: &'a Cache,
    path: &'a Path,
    file: File,
    checksum: Checksum,
    /// The length that the saved checksum covers.
    saved: u64,
}

impl Filling<'_> {
    /// The bytes that it has so far.
    pub fn length(&self) -> u64 {
        self.checksum.bytes
    }

    pub fn write(&mut self, piece: &[u8]) -> Result<(), Error> {
        self.file.write_all(piece).map_err(|error| self.cache.failure(error))?;
        self.checksum.add(piece);
        if self.length() - self.saved >= SAVE_BYTES { self.save() } else { Ok(()) }
    }

    fn save(&mut self) -> Result<(), Error> {
        self.saved = self.length();
        self.checksum.save(self.path).map_err(|error| self.cache.failure(error))
    }

    pub fn finish(mut self) -> Result<(), Error> {
        self.save()?;
        let partial = self.path.with_extension("part");
        self.file
            .sync_data()
            .and_then(|()| fs::rename(partial, self.path))
            .map_err(|error| self.cache.failure(error))?;
        self.cache.note_use(self.path, &self.file);
        Ok(())
    }
}

impl Drop for Filling<'_> {
    fn drop(&mut self) {
        if self.saved < self.length() {
            _ = self.save();
        }
    }
}

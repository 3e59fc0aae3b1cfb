//! How tensors get from where they are to the stage that needs them.
//!
//! The coordinator opens the [`Checkpoint`] and gives each stage a manifest of its own tensors. The stage's [`Store`]
//! finds each on its own disk, or fetches it into its cache from the hub or else from the coordinator.

mod cache;
mod check;
mod checkpoint;
mod fetch;
mod shards;
mod store;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

pub use checkpoint::Checkpoint;
use ring::digest::{Context, SHA256};
pub use store::{Need, Store, Weights};

use crate::Error;

const PIECE_BYTES: u64 = 1 << 20;
const THREADS: usize = 4;

/// Takes a tensor's bytes in order. An error stops the transfer.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> io::Result<()>;

/// The coordinator's copy of the tensors. Both calls block.
pub trait Supplier: Sync {
    /// A range of one of the manifest's files.
    fn read(&self, file: u32, start: u64, bytes: u64, sink: Sink) -> Result<(), Error>;
    /// A tensor's SHA-256, unless the coordinator would have to download the tensor for it.
    fn digest(&self, tensor: &str) -> Result<Option<Vec<u8>>, Error>;
}

/// Two processes that find the same version have the same file, also over a network file system.
pub(crate) fn version_of(file: &File) -> io::Result<String> {
    let about = file.metadata()?;
    Ok(format!("{}-{}-{}.{}", about.ino(), about.size(), about.mtime(), about.mtime_nsec()))
}

pub(crate) fn read_range(file: &File, start: u64, bytes: u64, sink: Sink) -> io::Result<()> {
    let mut piece = vec![0; bytes.min(PIECE_BYTES) as usize];
    (0..bytes).step_by(PIECE_BYTES as usize).try_for_each(|offset| {
        let piece = &mut piece[..(bytes - offset).min(PIECE_BYTES) as usize];
        file.read_exact_at(piece, start + offset).and_then(|()| sink(piece))
    })
}

/// The SHA-256 of all that `read` gives its sink.
pub(crate) fn digest_of<E>(read: impl FnOnce(Sink) -> Result<(), E>) -> Result<Vec<u8>, E> {
    let mut context = Context::new(&SHA256);
    read(&mut |piece| {
        context.update(piece);
        Ok(())
    })?;
    Ok(context.finish().as_ref().to_vec())
}

/// Does `work` for each item on a few threads, since each waits on a disk or a network. It stops at an error.
pub(crate) fn each_in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, Error> + Sync,
) -> Result<Vec<R>, Error> {
    let queue = std::sync::Mutex::new(items.iter().enumerate());
    let take = |skip: usize| queue.lock().unwrap_or_else(std::sync::PoisonError::into_inner).nth(skip);
    let worker = || -> Vec<_> {
        let done = |(index, item)| (index, work(item).inspect_err(|_| _ = take(usize::MAX)));
        std::iter::from_fn(|| take(0)).map(done).collect()
    };
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS.min(items.len())).map(|_| scope.spawn(worker)).collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

//! What reading any of a model's files takes: safe names, reads in pieces, digests and a few threads.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path};

use ring::digest::{Context, SHA256};

use crate::Error;

const PIECE_BYTES: u64 = 1 << 20;
pub(crate) const THREADS: usize = 4;

/// Takes a tensor's bytes in order. An error stops the transfer.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> io::Result<()>;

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

pub(crate) fn refuse_pointer(name: &str, start: &[u8]) -> Result<(), Error> {
    match start.starts_with(b"version ") {
        true => Err(Error::Unsupported { what: format!("the Git LFS pointer {name}"), instead: "run `git lfs pull`" }),
        false => Ok(()),
    }
}

/// Whether a file of this name lies within a model's folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

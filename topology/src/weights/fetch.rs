//! Fetching tensors into the cache. Those that lie together in a file take one request.

use std::io;

use super::cache::{Cache, Filling};
use super::found::Found;
use crate::Error;
use crate::reading::{Sink, THREADS};

/// Files may pad between tensors. So much is cheaper to fetch and drop than another request.
const MAX_GAP_BYTES: u64 = 1024;

/// A run ends once it is this long, which lies between these bounds so that every thread has some.
const RUN_BYTES: [u64; 2] = [32 << 20, 2 << 30];

/// Sorts `tensors`, and cuts them into runs of neighbours.
pub fn runs<'a>(tensors: &'a mut [&'a Found]) -> Vec<&'a [&'a Found]> {
    tensors.sort_by_key(|found| (found.entry.file, found.entry.start));
    let total = tensors.iter().map(|found| found.entry.bytes).fold(0, u64::saturating_add);
    let most = (total / (2 * THREADS as u64)).clamp(RUN_BYTES[0], RUN_BYTES[1]);
    let mut length = 0u64;
    let continues = |last: &&Found, next: &&Found| {
        let gap = next.entry.start.checked_sub(last.end()).filter(|_| last.entry.file == next.entry.file);
        length = length.saturating_add(last.entry.bytes);
        let continues = gap.is_some_and(|gap| gap <= MAX_GAP_BYTES) && length < most;
        length *= u64::from(continues);
        continues
    };
    tensors.chunk_by(continues).collect()
}

/// Deals a range of a file out to the cached files of the tensors in it.
pub struct Run<'a> {
    cache: &'a Cache,
    /// Those that are not whole yet, and the first one's file unless another process has completed it.
    rest: &'a [&'a Found],
    filling: Option<Filling<'a>>,
    /// Of the next byte to arrive.
    position: u64,
    /// Is told of the bytes that the cache gains, or turns out to have. An error stops the run.
    advance: &'a dyn Fn(u64) -> Result<(), Error>,
}

impl<'a> Run<'a> {
    pub fn new(
        cache: &'a Cache,
        tensors: &'a [&'a Found],
        advance: &'a dyn Fn(u64) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let mut run = Self { cache, rest: tensors, filling: None, position: 0, advance };
        run.open_next().map(|()| run)
    }

    /// Takes the rest from `read`, which is given a start and a length. The inner error is that source's own failure,
    /// after which another may carry on.
    pub fn fill_from(
        &mut self,
        read: impl FnOnce(u64, u64, Sink) -> Result<(), Error>,
    ) -> Result<Result<(), Error>, Error> {
        let (Some(start), Some(last)) = (self.wanted(), self.rest.last()) else { return Ok(Ok(())) };
        let mut own_failure = None;
        self.position = start;
        let outcome = read(start, last.end() - start, &mut |piece| {
            self.take(piece).map_err(|error| io::Error::other(own_failure.insert(error).to_string()))
        });
        let short = || Error::Fetch("a tensor arrived with the wrong size".into());
        own_failure.map_or(Ok(outcome.and(self.rest.is_empty().then_some(()).ok_or_else(short))), Err)
    }

    /// The position of the first byte that the cache lacks.
    fn wanted(&self) -> Option<u64> {
        Some(self.rest.first()?.entry.start + self.filling.as_ref()?.length())
    }

    /// Goes on to the first tensor that is not whole.
    fn open_next(&mut self) -> Result<(), Error> {
        while let Some(Found { entry, path, .. }) = self.rest.first() {
            self.filling = self.cache.fill(path, entry.bytes)?;
            let had = self.filling.as_ref().map_or(entry.bytes, Filling::length);
            (self.advance)(had)?;
            if had < entry.bytes {
                break;
            }
            self.close()?;
        }
        Ok(())
    }

    fn close(&mut self) -> Result<(), Error> {
        self.rest = &self.rest[1..];
        self.filling.take().map_or(Ok(()), Filling::finish)
    }

    fn take(&mut self, piece: &[u8]) -> Result<(), Error> {
        let (start, end) = (self.position, self.position + piece.len() as u64);
        self.position = end;
        (self.advance)(0)?;
        while let Some(from) = self.wanted().filter(|&from| from < end)
            && let Some(filling) = &mut self.filling
        {
            let to = end.min(self.rest[0].end());
            filling.write(&piece[(from - start) as usize..(to - start) as usize])?;
            (self.advance)(to - from)?;
            if to == self.rest[0].end() {
                self.close()?;
                self.open_next()?;
            }
        }
        Ok(())
    }
}

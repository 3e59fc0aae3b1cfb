//! One ordered stream of bytes, striped over several QUIC streams.
//!
//! A QUIC stream's window must be small to survive heavy loss, and one such window would not fill a long link.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use quinn::{RecvStream, SendStream};
use tokio::io::{AsyncRead, ReadBuf};

use crate::Error;

/// The QUIC streams of one channel.
pub(crate) const LANES: usize = 16;

/// quinn closes a connection once a stream's unread data has over 1,024 gaps, which it looks for when that is in over
/// 2,048 pieces. This window holds fewer of the smallest packets, so losing every other one is survived.
pub(crate) const STREAM_WINDOW_BYTES: u32 = 2 << 20;

/// A window is renewed a little late, so a stripe that needed all of it would wait for the reader on every lap.
const STRIPE_BYTES: usize = STREAM_WINDOW_BYTES as usize / 2;

/// Makes a channel of [`LANES`] streams, given in the order in which they were opened.
pub(crate) fn join(streams: Vec<(SendStream, RecvStream)>) -> (Striped<SendStream>, Striped<RecvStream>) {
    // The first bytes go on the newest stream, since data on it tells the peer of all the earlier ones.
    let (sending, receiving) = streams.into_iter().rev().unzip();
    (Striped { lanes: sending, position: 0 }, Striped { lanes: receiving, position: 0 })
}

/// One direction of a channel.
pub(crate) struct Striped<S> {
    lanes: Vec<S>,
    /// Bytes since the last stripe on the first lane began.
    position: usize,
}

impl<S> Striped<S> {
    /// The lane of the next byte, and how many bytes its stripe has left.
    fn lane(&mut self) -> (&mut S, usize) {
        (&mut self.lanes[self.position / STRIPE_BYTES], STRIPE_BYTES - self.position % STRIPE_BYTES)
    }

    fn advance(&mut self, bytes: usize) {
        self.position = (self.position + bytes) % (LANES * STRIPE_BYTES);
    }
}

impl Striped<SendStream> {
    pub fn set_priority(&self, priority: i32) {
        for lane in &self.lanes {
            _ = lane.set_priority(priority);
        }
    }

    pub async fn write(&mut self, mut bytes: Bytes) -> Result<(), Error> {
        while !bytes.is_empty() {
            let (lane, room) = self.lane();
            let length = room.min(bytes.len());
            lane.write_chunk(bytes.split_to(length)).await.map_err(Error::closed)?;
            self.advance(length);
        }
        Ok(())
    }

    /// Ends the stream, and waits until the peer has everything or has gone.
    pub async fn finish(mut self) {
        self.lanes.retain_mut(|lane| lane.finish().is_ok());
        for lane in &self.lanes {
            _ = lane.stopped().await;
        }
    }
}

impl AsyncRead for Striped<RecvStream> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let (lane, room) = self.lane();
        let length = ready!(lane.poll_read(context, buffer.initialize_unfilled_to(room.min(buffer.remaining()))))?;
        buffer.advance(length);
        self.advance(length);
        Poll::Ready(Ok(()))
    }
}

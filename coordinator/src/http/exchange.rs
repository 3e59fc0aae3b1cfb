//! One request and its reply, watched for whether the server is waiting for the client.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::Instant;

/// A large reply is handed over in pieces, so that each piece that is asked for shows that the client still reads.
const PIECE_BYTES: usize = 32 << 10;

pub struct Exchange {
    /// Since the request began while its body arrives, and later since a piece of the reply was handed over.
    waiting_since: Mutex<Option<Instant>>,
    /// The body and the rest of its last frame, until it is given up.
    reply: Mutex<Option<(Body, Bytes)>>,
    /// The connection's.
    last_active: Arc<Mutex<Instant>>,
}

impl Drop for Exchange {
    fn drop(&mut self) {
        *lock(&self.last_active) = Instant::now();
    }
}

/// Goes with a request's body, which is dropped once it has been read.
struct Uploading(Arc<Exchange>);

impl Drop for Uploading {
    fn drop(&mut self) {
        *lock(&self.0.waiting_since) = None;
    }
}

impl Exchange {
    pub fn begin(last_active: Arc<Mutex<Instant>>) -> Arc<Self> {
        Arc::new(Self { waiting_since: Some(Instant::now()).into(), reply: Mutex::default(), last_active })
    }

    pub fn waiting_since(&self) -> Option<Instant> {
        *lock(&self.waiting_since)
    }

    pub fn upload(self: &Arc<Self>, body: Incoming) -> Body {
        let uploading = Uploading(self.clone());
        Body::new(body.map_err(move |error| {
            let _uploading = &uploading;
            error
        }))
    }

    pub fn reply(self: Arc<Self>, body: Body) -> ReplyBody {
        *lock(&self.reply) = Some((body, Bytes::new()));
        *lock(&self.waiting_since) = Some(Instant::now());
        ReplyBody(self)
    }

    /// Dropping the reply ends its work on every stage. Other exchanges on the same connection go on.
    pub fn give_up_if_unread_for(&self, limit: Duration) -> bool {
        self.waiting_since().is_some_and(|since| since.elapsed() >= limit) && lock(&self.reply).take().is_some()
    }
}

pub struct ReplyBody(Arc<Exchange>);

impl HttpBody for ReplyBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let mut reply = lock(&self.0.reply);
        // An error breaks the stream off, so the client can't take it for complete.
        let Some((body, rest)) = &mut *reply else {
            return Poll::Ready(Some(Err(axum::Error::new("not read in time"))));
        };
        *lock(&self.0.waiting_since) = None;
        if rest.is_empty() {
            match ready!(Pin::new(body).poll_frame(context)).map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => *rest = data,
                Some(Ok(Err(trailers))) => return Poll::Ready(Some(Ok(trailers))),
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => return Poll::Ready(None),
            }
        }
        *lock(&self.0.waiting_since) = Some(Instant::now());
        Poll::Ready(Some(Ok(Frame::data(rest.split_to(rest.len().min(PIECE_BYTES))))))
    }

    fn is_end_stream(&self) -> bool {
        lock(&self.0.reply).as_ref().is_some_and(|(body, rest)| rest.is_empty() && body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let exact = |(body, rest): &(Body, Bytes)| Some(body.size_hint().exact()? + rest.len() as u64);
        lock(&self.0.reply).as_ref().and_then(exact).map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

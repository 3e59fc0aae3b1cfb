//! Sending a request's answers, whole or as server-sent events, in any dialect.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use rand::distr::{Alphanumeric, SampleString};
use serde::Serialize;

use super::Api;
use super::error::ApiError;
use crate::answer::{Answers, Totals};
use crate::{Piece, Refusal, Request};

/// A stream that pauses, as in a failover, sends a comment this often.
const KEEP_ALIVE: std::time::Duration = std::time::Duration::from_secs(1);

pub trait Dialect: Send + 'static {
    /// Each of `answers` is all the pieces of a choice in one.
    fn whole(self, answers: Vec<Piece>, totals: &Totals) -> impl Serialize;
    fn piece(&mut self, choice: usize, piece: Piece, totals: &Totals) -> Vec<Event>;
    fn end(self, totals: &Totals) -> Vec<Event>;
    /// It must not be possible to take this for a good end.
    fn failure(self, error: ApiError) -> Event;
}

pub async fn send(api: &Api, request: Request, streams: bool, dialect: impl Dialect) -> Result<Response, Refusal> {
    let mut answers = Answers::start(api.engine()?, request).await?;
    if !streams {
        let wholes = answers.wholes().await?;
        // Many log-probabilities take a while to write out.
        let write = move || Json(dialect.whole(wholes, &answers.totals)).into_response();
        return tokio::task::spawn_blocking(write)
            .await
            .map_err(|_| Refusal::Internal("the reply could not be written".into()));
    }
    let step = |state: Option<(Answers, _)>| async move {
        let (mut answers, mut dialect) = state?;
        Some(match answers.next().await {
            Some(Ok((choice, piece))) => {
                (Dialect::piece(&mut dialect, choice, piece, &answers.totals), Some((answers, dialect)))
            }
            Some(Err(refusal)) => (vec![Dialect::failure(dialect, refusal.into())], None),
            None => (Dialect::end(dialect, &answers.totals), None),
        })
    };
    let events = stream::unfold(Some((answers, dialect)), step).flat_map(stream::iter);
    Ok(Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new().interval(KEEP_ALIVE)).into_response())
}

pub fn data(value: &impl Serialize) -> Event {
    Event::default().data(serde_json::to_string(value).unwrap_or_default())
}

/// An event that is named after the `type` of its data.
pub fn typed(value: &impl Serialize) -> Event {
    let value = serde_json::to_value(value).unwrap_or_default();
    data(&value).event(value["type"].as_str().unwrap_or_default())
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", rand::random::<u128>())
}

/// Mistral's templates take no other form of id.
pub fn new_call_id() -> String {
    Alphanumeric.sample_string(&mut rand::rng(), 9)
}

/// A token that is not whole characters is spelled out, as in `bytes:\xf0\x9f`, so that different ones stay different.
pub fn token_name(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}")),
    }
}

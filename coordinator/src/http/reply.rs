//! Sending a request's answers, whole or as server-sent events, in either dialect.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use serde::Serialize;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use super::Api;
use super::error::ApiError;
use crate::{Answer, Piece, Refusal, Request, Usage};

/// A stream that pauses, as in a failover, sends a comment this often.
const KEEP_ALIVE: std::time::Duration = std::time::Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Delivery {
    pub stream: bool,
    /// End a stream with a chunk of usage.
    pub usage: bool,
    /// And put the usage so far on every chunk.
    pub continuous_usage: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Whole,
    FirstChunk,
    LaterChunk,
}

pub struct Dialect {
    pub id_prefix: &'static str,
    pub whole_object: &'static str,
    pub chunk_object: &'static str,
    /// The dialect's own fields of a choice. The flag says whether log-probabilities were asked for.
    pub choice: fn(&Piece, Form, bool) -> Value,
}

/// A choice's index, its next piece, and its usage with that piece.
type Progress = (usize, Result<Piece, Refusal>, Usage);

/// All the answers to one request, as their pieces arrive.
struct Reply {
    pieces: SelectAll<BoxStream<'static, Progress>>,
    usages: Vec<Usage>,
    begun: Vec<bool>,
    /// Choices for each prompt.
    n: usize,
    logprobs: bool,
    dialect: &'static Dialect,
    envelope: Value,
}

#[derive(Serialize)]
struct Body<C> {
    #[serde(flatten)]
    rest: Value,
    choices: Vec<C>,
}

pub async fn send(
    api: &Api,
    request: Request,
    delivery: Delivery,
    dialect: &'static Dialect,
) -> Result<Response, ApiError> {
    let (n, logprobs) = (request.n, request.logprobs.is_some());
    let answers = api.engine()?.submit(request).await?;
    let pieces = |(index, answer): (usize, Answer)| {
        let next =
            move |mut answer: Answer| async move { Some(((index, answer.next().await?, answer.usage()), answer)) };
        stream::unfold(answer, next).boxed()
    };
    let reply = Reply {
        usages: answers.iter().map(Answer::usage).collect(),
        begun: vec![false; answers.len()],
        pieces: stream::select_all(answers.into_iter().enumerate().map(pieces)),
        n,
        logprobs,
        dialect,
        envelope: json!({
            "id": format!("{}-{:032x}", dialect.id_prefix, rand::random::<u128>()),
            "object": if delivery.stream { dialect.chunk_object } else { dialect.whole_object },
            "created": chrono::Utc::now().timestamp(),
            "model": api.name,
        }),
    };
    if delivery.stream { Ok(reply.stream(delivery)) } else { reply.whole().await }
}

impl Reply {
    async fn whole(mut self) -> Result<Response, ApiError> {
        let mut wholes: Vec<_> = self.usages.iter().map(|_| Piece::default()).collect();
        while let Some((index, piece)) = self.next().await.transpose()? {
            wholes[index].text += &piece.text;
            wholes[index].scores.extend(piece.scores);
            wholes[index].finish = piece.finish;
        }
        // Many log-probabilities take a while to write out, and far more room as a tree than as text.
        let write = move || {
            let choice = |(index, whole): (usize, Piece)| to_raw_value(&self.choice(index, &whole, Form::Whole));
            let choices = wholes.into_iter().enumerate().map(choice).collect::<Result<Vec<_>, _>>();
            choices.map(|choices| Json(self.body(choices, true)).into_response()).ok()
        };
        let response = tokio::task::spawn_blocking(write).await.ok().flatten();
        Ok(response.ok_or(Refusal::Internal("the reply could not be written".into()))?)
    }

    /// A stream that fails ends with an error event and no `[DONE]`, so that it can't be taken for a good one.
    fn stream(self, delivery: Delivery) -> Response {
        let step = move |reply: Option<Self>| async move {
            let mut reply = reply?;
            Some(match reply.next().await {
                Some(Ok((index, piece))) => {
                    let form = if std::mem::replace(&mut reply.begun[index], true) {
                        Form::LaterChunk
                    } else {
                        Form::FirstChunk
                    };
                    let chunk = reply
                        .body(vec![reply.choice(index, &piece, form)], delivery.usage && delivery.continuous_usage);
                    (vec![json!(chunk).to_string()], Some(reply))
                }
                Some(Err(refusal)) => (vec![ApiError::from(refusal).body().to_string()], None),
                None => {
                    let usage = delivery.usage.then(|| json!(reply.body::<Value>(Vec::new(), true)).to_string());
                    (usage.into_iter().chain(["[DONE]".into()]).collect(), None)
                }
            })
        };
        let events = stream::unfold(Some(self), step).flat_map(stream::iter);
        Sse::new(events.map(|data| Ok::<_, Infallible>(Event::default().data(data))))
            .keep_alive(KeepAlive::new().interval(KEEP_ALIVE))
            .into_response()
    }

    async fn next(&mut self) -> Option<Result<(usize, Piece), Refusal>> {
        let (index, piece, usage) = self.pieces.next().await?;
        self.usages[index] = usage;
        Some(piece.map(|piece| (index, piece)))
    }

    fn choice(&self, index: usize, piece: &Piece, form: Form) -> Value {
        let mut choice = (self.dialect.choice)(piece, form, self.logprobs);
        choice["index"] = index.into();
        choice["finish_reason"] = piece.finish.map(|finish| finish.name()).into();
        choice
    }

    fn body<C>(&self, choices: Vec<C>, with_usage: bool) -> Body<C> {
        let mut body = self.envelope.clone();
        if with_usage {
            // A prompt counts once, however many choices it has.
            let prompts = |count: fn(&Usage) -> usize| self.usages.iter().step_by(self.n).map(count).sum::<usize>();
            let answers = |count: fn(&Usage) -> usize| self.usages.iter().map(count).sum::<usize>();
            let (prompt, completion) = (prompts(|usage| usage.prompt_tokens), answers(|usage| usage.completion_tokens));
            body["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": prompts(|usage| usage.cached_tokens)},
                "completion_tokens_details": {
                    "accepted_prediction_tokens": answers(|usage| usage.accepted_drafts),
                    "rejected_prediction_tokens": answers(|usage| usage.rejected_drafts),
                },
            });
        }
        Body { rest: body, choices }
    }
}

/// A token that is not whole characters is spelled out, as in `bytes:\xf0\x9f`, so that different ones stay different.
pub fn token_name(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}")),
    }
}

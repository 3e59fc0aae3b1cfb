//! `POST /v1/completions`.

use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::response::Response;
use baton_wire::Token;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Shared;
use super::error::ApiError;
use super::fields::Fields;
use super::reply::{self, Dialect, Form, token_name};
use crate::{Piece, Prompt, Request, TokenScore};

const DEFAULT_MAX_TOKENS: usize = 16;
const DIALECT: Dialect =
    Dialect { id_prefix: "cmpl", whole_object: "text_completion", chunk_object: "text_completion", choice };

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

pub async fn create(State(api): Shared, body: Result<Bytes, BytesRejection>) -> Result<Response, ApiError> {
    let mut fields = Fields::parse(body)?;
    let tokens = |ids: Vec<u32>| Prompt::Tokens(ids.into_iter().map(Token).collect());
    let prompts = match fields.require("prompt")? {
        Prompts::Text(text) => vec![Prompt::Text(text)],
        Prompts::Tokens(ids) => vec![tokens(ids)],
        Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
        Prompts::TokenLists(lists) => lists.into_iter().map(tokens).collect(),
    };
    let (echo, logprobs) = (fields.take("echo")?.unwrap_or(false), fields.take("logprobs")?);
    let (request, delivery) = fields.finish(&api, prompts)?;
    let max_tokens = request.max_tokens.or(Some(DEFAULT_MAX_TOKENS));
    reply::send(&api, Request { echo, logprobs, max_tokens, ..request }, delivery, &DIALECT).await
}

fn choice(piece: &Piece, _: Form, logprobs: bool) -> Value {
    let column = |cell: fn(&TokenScore) -> Value| piece.scores.iter().map(cell).collect::<Value>();
    let logprobs = logprobs.then(|| {
        json!({
            "tokens": column(|score| token_name(&score.bytes).into()),
            "token_logprobs": column(|score| score.logprob.into()),
            "top_logprobs": column(top),
            "text_offset": column(|score| score.offset.into()),
        })
    });
    json!({"text": piece.text, "logprobs": logprobs})
}

/// The likeliest tokens, and the chosen one even if it isn't among them.
fn top(score: &TokenScore) -> Value {
    let Some(own) = score.logprob else { return Value::Null };
    let mut top = Map::new();
    for (bytes, logprob) in score.top.iter().map(|(bytes, logprob)| (bytes, *logprob)).chain([(&score.bytes, own)]) {
        top.entry(token_name(bytes)).or_insert(logprob.into());
    }
    top.into()
}

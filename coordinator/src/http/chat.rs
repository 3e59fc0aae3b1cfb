//! `POST /v1/chat/completions`.

use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::response::Response;
use serde_json::{Map, Value, json};

use super::Shared;
use super::error::ApiError;
use super::fields::Fields;
use super::reply::{self, Dialect, Form, token_name};
use crate::{Piece, Prompt, Refusal, Request, TokenScore};

const DIALECT: Dialect =
    Dialect { id_prefix: "chatcmpl", whole_object: "chat.completion", chunk_object: "chat.completion.chunk", choice };

pub async fn create(State(api): Shared, body: Result<Bytes, BytesRejection>) -> Result<Response, ApiError> {
    let mut fields = Fields::parse(body)?;
    let messages: Vec<_> = fields.require("messages")?;
    if messages.is_empty() {
        return Err(Refusal::invalid("messages", "must not be empty").into());
    }
    let read =
        |(index, fields)| message(fields).map_err(|problem| Refusal::invalid(&format!("messages[{index}]"), problem));
    let messages = messages.into_iter().enumerate().map(read).collect::<Result<_, _>>()?;
    let variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
    let logprobs = match (fields.take("logprobs")?.unwrap_or(false), fields.take("top_logprobs")?.unwrap_or(0)) {
        (false, 1..) => return Err(Refusal::invalid("top_logprobs", "needs logprobs to be true").into()),
        (wanted, alternatives) => wanted.then_some(alternatives),
    };
    let (request, delivery) = fields.finish(&api, vec![Prompt::Chat { messages, variables }])?;
    reply::send(&api, Request { logprobs, ..request }, delivery, &DIALECT).await
}

/// A message as templates expect it, with its content as one string.
fn message(mut fields: Map<String, Value>) -> Result<Value, &'static str> {
    fields.retain(|_, value| !value.is_null());
    if fields.remove("tool_calls").is_some_and(|calls| calls != json!([])) {
        return Err("tool calls are not supported");
    }
    let role = match fields.get("role").and_then(Value::as_str) {
        Some("developer") => "system",
        Some(role @ ("system" | "user" | "assistant")) => role,
        _ => return Err("role must be system, developer, user or assistant"),
    };
    let content = match fields.get("content") {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
            texts
                .collect::<Option<Vec<_>>>()
                .ok_or("only text parts are supported, not images, audio or files")?
                .join("\n")
        }
        _ => return Err("content must be a string or a list of text parts"),
    };
    (fields["role"], fields["content"]) = (role.into(), content.into());
    Ok(fields.into())
}

fn choice(piece: &Piece, form: Form, logprobs: bool) -> Value {
    let entry =
        |bytes: &[u8], logprob: Option<f32>| json!({"token": token_name(bytes), "logprob": logprob, "bytes": bytes});
    let scored = |score: &TokenScore| {
        let mut scored = entry(&score.bytes, score.logprob);
        scored["top_logprobs"] = score.top.iter().map(|(bytes, logprob)| entry(bytes, Some(*logprob))).collect();
        scored
    };
    let logprobs = logprobs.then(|| json!({"content": piece.scores.iter().map(scored).collect::<Value>()}));
    match form {
        Form::Whole => json!({"message": {"role": "assistant", "content": piece.text}, "logprobs": logprobs}),
        // The role comes with the first token, since benchmarks take any chunk for one.
        Form::FirstChunk => json!({"delta": {"role": "assistant", "content": piece.text}, "logprobs": logprobs}),
        Form::LaterChunk => json!({"delta": {"content": piece.text}, "logprobs": logprobs}),
    }
}

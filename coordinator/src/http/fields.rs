//! Reading a request body field by field, so that none is accepted and then ignored.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Number, Value, json};

use super::error::ApiError;
use super::reply::Delivery;
use super::{Api, MAX_BODY_BYTES};
use crate::{Prompt, Refusal, Request};

/// Fields that ask nothing of the answer.
const INERT: [&str; 7] =
    ["user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"];

/// The fields of a JSON object that have not been read yet. Null means unset.
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: Result<Bytes, BytesRejection>) -> Result<Self, ApiError> {
        let body = body.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError::new(status, format!("a request can have at most {MAX_BODY_BYTES} bytes"))
            }
            status => ApiError::new(status, rejection.body_text()),
        })?;
        let invalid =
            |error| Refusal::Invalid { param: None, message: format!("the body must be a JSON object: {error}") };
        Ok(Self::new(serde_json::from_slice(&body).map_err(invalid)?))
    }

    fn new(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Refusal> {
        self.0.remove(name).map(serde_json::from_value).transpose().map_err(|error| Refusal::invalid(name, error))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Refusal> {
        self.take(name)?.ok_or_else(|| Refusal::invalid(name, "is required"))
    }

    /// Reads the fields that both dialects share, which must be all that are left.
    pub fn finish(mut self, api: &Api, prompts: Vec<Prompt>) -> Result<(Request, Delivery), ApiError> {
        if let Some(model) = self.take::<String>("model")? {
            api.check_name(&model)?;
        }
        let defaults = Request::new(prompts);
        let request = Request {
            n: self.take("n")?.unwrap_or(defaults.n),
            max_tokens: self.take("max_completion_tokens")?.or(self.take("max_tokens")?),
            temperature: self.take("temperature")?.unwrap_or(defaults.temperature),
            top_p: self.take("top_p")?.unwrap_or(defaults.top_p),
            top_k: match self.take::<i64>("top_k")?.unwrap_or(0) {
                ..-1 => Err(Refusal::invalid("top_k", "must be positive, or 0 or -1 for no limit"))?,
                top_k => top_k.clamp(0, u32::MAX.into()) as u32,
            },
            seed: self.take::<Number>("seed")?.map(seed).transpose()?,
            stop: match self.0.remove("stop").unwrap_or(json!([])) {
                Value::String(stop) => vec![stop],
                list => serde_json::from_value(list)
                    .map_err(|_| Refusal::invalid("stop", "must be a string or a list of strings"))?,
            },
            ignore_eos: self.take("ignore_eos")?.unwrap_or(false),
            timeout: self.take("timeout")?.map(timeout).transpose()?,
            ..defaults
        };
        let mut options = Self::new(self.take("stream_options")?.unwrap_or_default());
        let delivery = Delivery {
            stream: self.take("stream")?.unwrap_or(false),
            usage: options.take("include_usage")?.unwrap_or(false),
            continuous_usage: options.take("continuous_usage_stats")?.unwrap_or(false),
        };
        let mut left = self.0.iter().chain(&options.0);
        match left.find(|(name, value)| !INERT.contains(&name.as_str()) && !asks_nothing(name, value)) {
            Some((name, _)) => Err(Refusal::invalid(name, "is not supported by this server; leave it out").into()),
            None => Ok((request, delivery)),
        }
    }
}

fn seed(number: Number) -> Result<u64, Refusal> {
    number
        .as_u64()
        .or(number.as_i64().map(i64::cast_unsigned))
        .ok_or_else(|| Refusal::invalid("seed", "must be a 64-bit integer"))
}

fn timeout(seconds: f64) -> Result<Duration, Refusal> {
    let timeout = Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero());
    timeout.ok_or_else(|| Refusal::invalid("timeout", "must be a positive number of seconds"))
}

/// Many clients send the defaults of options that they don't use.
fn asks_nothing(name: &str, value: &Value) -> bool {
    match name {
        "frequency_penalty" | "presence_penalty" | "min_p" | "min_tokens" => value.as_f64() == Some(0.0),
        "repetition_penalty" | "length_penalty" | "best_of" => value.as_f64() == Some(1.0),
        "use_beam_search" | "echo" | "include_obfuscation" => value == false,
        "skip_special_tokens" => value == true,
        "logit_bias" => *value == json!({}),
        "tools" | "functions" | "stop_token_ids" => *value == json!([]),
        "tool_choice" => value == "none" || value == "auto",
        "response_format" => *value == json!({"type": "text"}),
        "suffix" => value == "",
        _ => false,
    }
}

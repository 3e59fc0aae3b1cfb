//! The one request type that every client dialect is translated into, its limits, and the ways it can be refused.

use std::time::Duration;

use baton_wire::Token;
use serde_json::{Map, Value};

/// Prompts times `n`.
pub const MAX_CHOICES: usize = 256;
const MAX_LOGPROBS: u32 = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub enum Prompt {
    Text(String),
    Tokens(Vec<Token>),
    /// Messages for the model's chat template, and further variables for it.
    Chat {
        messages: Vec<Value>,
        variables: Map<String, Value>,
    },
}

pub struct Request {
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub n: usize,
    /// The rest of the context by default.
    pub max_tokens: Option<usize>,
    pub temperature: f32,
    /// Zero is no limit.
    pub top_k: u32,
    pub top_p: f32,
    /// Drawn at random by default. Choice i of a prompt uses `seed + i`.
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// Begin each answer with its prompt.
    pub echo: bool,
    /// Report each token's log-probability, and this many of the likeliest alternatives.
    pub logprobs: Option<u32>,
    /// It fails if it has not ended after this long.
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{message}")]
    Invalid { param: Option<String>, message: String },
    #[error("{0}")]
    TooLong(String),
    #[error("the queue is full; try again shortly")]
    Overloaded,
    #[error("the pipeline is unavailable: {0}")]
    Unavailable(String),
    #[error("the request did not end within its timeout")]
    TimedOut,
    #[error("{0}")]
    Internal(String),
}

impl Refusal {
    pub(crate) fn invalid(param: &str, problem: impl std::fmt::Display) -> Self {
        Self::Invalid { param: Some(param.into()), message: format!("{param}: {problem}") }
    }
}

impl Request {
    /// One choice, sampled from the model's own distribution.
    pub fn new(prompts: Vec<Prompt>) -> Self {
        Self {
            prompts,
            n: 1,
            max_tokens: None,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            seed: None,
            stop: Vec::new(),
            ignore_eos: false,
            echo: false,
            logprobs: None,
            timeout: None,
        }
    }

    /// The checks that need no tokens.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let (param, problem) = if self.prompts.is_empty() {
            ("prompt", "must not be empty".into())
        } else if self.n == 0 || self.n.saturating_mul(self.prompts.len()) > MAX_CHOICES {
            ("n", format!("n times the number of prompts must be from 1 to {MAX_CHOICES}"))
        } else if self.max_tokens == Some(0) && !self.echo {
            ("max_tokens", "must be at least 1".into())
        } else if !(self.temperature >= 0.0 && self.temperature.is_finite()) {
            ("temperature", "must be a finite number, 0 or more".into())
        } else if !(0.0..=1.0).contains(&self.top_p) {
            ("top_p", "must be from 0 to 1".into())
        } else if self.logprobs > Some(MAX_LOGPROBS) {
            ("logprobs", format!("at most {MAX_LOGPROBS} alternatives can be reported"))
        } else if self.stop.len() > MAX_STOPS
            || self.stop.iter().any(|stop| stop.is_empty() || stop.len() > MAX_STOP_BYTES)
        {
            ("stop", format!("must be at most {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes"))
        } else {
            return Ok(());
        };
        Err(Refusal::invalid(param, problem))
    }
}

//! What an answer yields: the one kind of event that every client dialect is translated from.

use std::time::Duration;

use baton_wire::Token;

use super::confidence::{Confidence, Signal, Window};
use crate::text::Parts;

/// What an answer has gained. A token's text may come in a later piece than the token.
#[derive(Debug, Default)]
pub struct Piece {
    pub parts: Parts,
    pub tokens: Vec<Token>,
    /// These four are empty unless they were asked for.
    pub scores: Vec<TokenScore>,
    pub(crate) signals: Vec<Signal>,
    pub(crate) window: Option<Window>,
    pub pooled: Vec<f32>,
    /// Set on the last piece.
    pub ending: Option<Ending>,
}

impl Piece {
    pub(crate) fn confidence(&self) -> Option<Confidence> {
        Some(Confidence { window: self.window?, tokens: self.signals.clone() })
    }

    pub(crate) fn append(&mut self, later: Self) {
        later.parts.into_iter().for_each(|part| self.parts.add(part));
        self.tokens.extend(later.tokens);
        self.scores.extend(later.scores);
        self.signals.extend(later.signals);
        self.pooled.extend(later.pooled);
        self.window = later.window.or(self.window);
        self.ending = later.ending;
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// One of the model's end tokens, or of the request's.
    Token(Token),
    /// A stop string.
    Text(String),
    /// The model has called tools, and awaits their results.
    ToolCalls,
    Repetition,
    Length,
}

impl Ending {
    /// As OpenAI and vLLM call it.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Token(_) | Self::Text(_) => "stop",
            Self::ToolCalls => "tool_calls",
            Self::Repetition => "repetition",
            Self::Length => "length",
        }
    }
}

#[derive(Debug)]
pub struct TokenScore {
    pub token: Token,
    /// A token's bytes need not be whole characters.
    pub bytes: Vec<u8>,
    /// A prompt's first token has none.
    pub logprob: Option<f32>,
    pub top: Vec<(Token, Vec<u8>, f32)>,
    /// In characters from the start of the choice's text.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of the completion's that were reasoning, with its marks.
    pub reasoning_tokens: usize,
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
    /// From the request's arrival to the first token, and to the latest.
    pub token_times: Option<(Duration, Duration)>,
}

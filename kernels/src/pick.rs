//! What sampling is asked for, and what it gives.

/// The most top tokens that a [`Pick`] may ask for.
pub const MAX_TOP_TOKENS: usize = 512;

/// A changed logit is kept within this, so that no penalty makes one infinite.
pub(crate) const MAX_EDITED_LOGIT: usize = 1_000_000_000;

/// How to pick a token from one row of logits. It is edited, then cut by `top_n_sigma`, `top_k`, `top_p` and `min_p`.
#[derive(Clone, Copy, Debug)]
pub struct Pick<'a> {
    /// Take this column instead of sampling, to score it.
    pub forced: Option<u32>,
    /// Zero is greedy, and then the lowest column wins a tie.
    pub temperature: f32,
    /// Zero is no limit.
    pub top_k: usize,
    pub top_p: f32,
    /// The least probability, relative to the likeliest token's.
    pub min_p: f32,
    /// How far under the highest a logit may be, in standard deviations of those allowed. Zero is no limit.
    pub top_n_sigma: f32,
    /// With the token, these two determine its noise.
    pub seed: u64,
    pub position: u32,
    /// Report the pick's log-probability, and this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// With those, report the entropy.
    pub entropy: bool,
    pub edit: Option<&'a LogitsEdit>,
}

impl Pick<'_> {
    pub const GREEDY: Self = Self {
        forced: None,
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        top_n_sigma: 0.0,
        seed: 0,
        position: 0,
        logprobs: None,
        entropy: false,
        edit: None,
    };
}

/// What is done to a row's logits for the draw. Its scores are still those of the raw ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogitsEdit {
    /// At most one for a column.
    pub changes: Vec<Change>,
    /// A bit for each column, from the lowest bit of the first word. With none set, nothing is picked.
    pub allowed: Option<Vec<u32>>,
}

impl LogitsEdit {
    pub fn allows(&self, column: usize) -> bool {
        self.allowed.as_ref().is_none_or(|words| words[column / 32] >> (column % 32) & 1 == 1)
    }
}

/// The bias is added, then `repetition` divides a positive logit or multiplies another, then the penalty is taken off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    pub column: u32,
    pub bias: f32,
    pub repetition: f32,
    pub penalty: f32,
}

impl Change {
    pub fn none(column: u32) -> Self {
        Self { column, bias: 0.0, repetition: 1.0, penalty: 0.0 }
    }

    pub(crate) fn apply(&self, logit: f32) -> f32 {
        let logit = logit + self.bias;
        let most = MAX_EDITED_LOGIT as f32;
        let changed = if logit > 0.0 { logit / self.repetition } else { logit * self.repetition } - self.penalty;
        if changed > -most { changed.min(most) } else { -most }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub token: u32,
    /// Of the raw logits, before temperature and thresholds.
    pub logprob: Option<f32>,
    pub top: Vec<(u32, f32)>,
    /// In nats.
    pub entropy: Option<f32>,
}

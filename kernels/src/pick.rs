//! What sampling is asked for, and what it gives.

/// The most top tokens that a [`Pick`] may ask for.
pub const MAX_TOP_TOKENS: usize = 512;

/// How to pick a token from one row of logits.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    /// Take this column instead of sampling, to score it.
    pub forced: Option<u32>,
    /// Zero is greedy, and then the lowest column wins a tie.
    pub temperature: f32,
    /// Zero is no limit.
    pub top_k: usize,
    pub top_p: f32,
    /// With the token, these two determine its noise.
    pub seed: u64,
    pub position: u32,
    /// Report the pick's log-probability, and this many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub token: u32,
    /// Of the raw logits, before temperature and thresholds.
    pub logprob: Option<f32>,
    pub top: Vec<(u32, f32)>,
}

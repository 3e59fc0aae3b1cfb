//! What an answer took, as OpenAI's chat and completions report it.

use schemars::JsonSchema;
use serde::Serialize;

use crate::engine::answer::Usage;

#[derive(Serialize, JsonSchema)]
pub struct Timing {
    /// From the request's arrival.
    time_to_first_token_ms: f64,
    /// From the first token to the last.
    decode_time_ms: f64,
    /// Of the tokens after the first, over that time. Null for a single token.
    tokens_per_second: Option<f64>,
}

impl From<Usage> for Timing {
    fn from(usage: Usage) -> Self {
        let (first, last) = usage.token_times.unwrap_or_default();
        let seconds = (last - first).as_secs_f64();
        Self {
            time_to_first_token_ms: first.as_secs_f64() * 1e3,
            decode_time_ms: seconds * 1e3,
            tokens_per_second: (seconds > 0.0).then(|| usage.completion_tokens.saturating_sub(1) as f64 / seconds),
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct CompletionUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    reasoning_tokens: usize,
    prompt_tokens_details: CachedTokens,
    completion_tokens_details: CompletionDetails,
    #[serde(flatten)]
    timing: Timing,
}

#[derive(Serialize, JsonSchema)]
pub struct CachedTokens {
    pub cached_tokens: usize,
}

/// The predictions are drafts.
#[derive(Serialize, JsonSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
    accepted_prediction_tokens: usize,
    rejected_prediction_tokens: usize,
}

impl From<Usage> for CompletionUsage {
    fn from(usage: Usage) -> Self {
        let Usage { prompt_tokens, completion_tokens, reasoning_tokens, cached_tokens, .. } = usage;
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            reasoning_tokens,
            prompt_tokens_details: CachedTokens { cached_tokens },
            completion_tokens_details: CompletionDetails {
                reasoning_tokens,
                accepted_prediction_tokens: usage.accepted_drafts,
                rejected_prediction_tokens: usage.rejected_drafts,
            },
            timing: usage.into(),
        }
    }
}

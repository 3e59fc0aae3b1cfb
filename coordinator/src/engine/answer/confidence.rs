//! How sure the model was of an answer's tokens.

use std::collections::HashSet;

use baton_wire::Scored;
use schemars::JsonSchema;
use serde::Serialize;

/// Of the model's own distribution at one position, before any sampling setting.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Signal {
    pub token_id: u32,
    /// In nats.
    pub entropy: f32,
    /// The likeliest token's log-probability less the runner-up's.
    pub margin: f32,
}

/// Over the answer's latest tokens.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Window {
    pub tokens: usize,
    pub mean_entropy: f32,
    pub max_entropy: f32,
    pub mean_margin: f32,
    pub min_margin: f32,
    /// How many of them are the same token as an earlier one of them.
    pub repeat_count: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct Confidence {
    pub(super) tokens: Vec<Signal>,
    pub(super) window: Window,
}

impl Signal {
    pub fn of(scored: &Scored) -> Option<Self> {
        let margin = scored.top.first()?.1 - scored.top.get(1)?.1;
        Some(Self { token_id: scored.token.0, entropy: scored.entropy?, margin })
    }
}

impl Window {
    pub fn of(signals: &[Signal], size: usize) -> Option<Self> {
        let latest = &signals[signals.len().saturating_sub(size)..];
        let entropies = latest.iter().map(|it| it.entropy);
        let margins = latest.iter().map(|it| it.margin);
        let distinct: HashSet<_> = latest.iter().map(|it| it.token_id).collect();
        Some(Self {
            tokens: latest.len(),
            mean_entropy: entropies.clone().sum::<f32>() / latest.len() as f32,
            max_entropy: entropies.reduce(f32::max)?,
            mean_margin: margins.clone().sum::<f32>() / latest.len() as f32,
            min_margin: margins.reduce(f32::min)?,
            repeat_count: latest.len() - distinct.len(),
        })
    }
}

//! What each part of a model costs in memory, and so in time.

use std::ops::Range;

use baton_wire::{MAX_UNSETTLED_TOKENS, PAGE_TOKENS, Quantization};

use crate::{Error, LayerKind, ModelConfig, Share};

/// The MTP head on the terminal stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drafting {
    None,
    /// The checkpoint's own, which drafts with the whole LM head.
    Native,
    /// One from a file, with a copy of this many rows of the LM head.
    File {
        draft_vocab: usize,
    },
}

/// What every stage must hold besides its weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room {
    pub kv_tokens: usize,
    /// Each running sequence of a model with recurrent layers needs one.
    pub states: usize,
}

impl Room {
    /// What a plan tries for, unless told.
    pub const USUAL: Self = Self { kv_tokens: 32_768, states: 32 };
}

/// Sizes in bytes. A decode step reads every weight once, so they stand for time as well as memory.
pub struct Footprint {
    /// For each layer and the end, the totals of the layers before it: weights, a KV page, and a state slot.
    before: Vec<[u64; 3]>,
    /// The embedding table, or the LM head.
    table: u64,
    tied: bool,
    /// The MTP head's weights and its share of a KV page, or zeros.
    drafter: [u64; 2],
}

impl Footprint {
    pub fn new(config: &ModelConfig, quantization: Quantization, drafting: Drafting) -> Self {
        let &ModelConfig { hidden, heads, kv_heads, head_dim, .. } = config;
        let bytes = |weights: usize| match quantization {
            Quantization::None => (weights * config.weight_bytes) as u64,
            Quantization::Q8_0 => (weights / 32 * 34) as u64,
        };
        let mlp = 3 * config.intermediate;
        let attention = hidden * ((heads * (2 + usize::from(config.attention_gate)) + 2 * kv_heads) * head_dim + mlp);
        let page = (2 * 2 * kv_heads * head_dim * PAGE_TOKENS) as u64;
        let layer = |kind: &LayerKind| match (kind, config.delta) {
            (LayerKind::Recurrent, Some(delta)) => {
                let values = delta.value_heads * delta.value_dim;
                let logged = 2 * delta.key_heads * delta.key_dim + values + 2 * delta.value_heads;
                let state = values * delta.key_dim + (MAX_UNSETTLED_TOKENS + delta.taps - 1) * logged;
                [bytes(hidden * (logged + 2 * values + mlp)), 0, 4 * state as u64]
            }
            _ => [bytes(attention), page, 0],
        };
        let drafter = |rows: usize| [bytes(attention + (2 * hidden + rows) * hidden), page + 4 * hidden as u64];
        let add = |total: &mut [u64; 3], layer: [u64; 3]| {
            *total = [0, 1, 2].map(|part| total[part].saturating_add(layer[part]));
            Some(*total)
        };
        Self {
            before: [[0; 3]].into_iter().chain(config.kinds.iter().map(layer).scan([0; 3], add)).collect(),
            table: bytes(config.vocab * hidden),
            tied: config.tied,
            drafter: match drafting {
                Drafting::None => [0, 0],
                Drafting::Native => drafter(0),
                Drafting::File { draft_vocab } => drafter(draft_vocab),
            },
        }
    }

    /// What the first of a stage's `shards` holds: the largest share of each layer, and the tables and MTP head whole.
    pub fn of_first_shard(
        config: &ModelConfig,
        quantization: Quantization,
        drafting: Drafting,
        shards: usize,
    ) -> Result<Self, Error> {
        let before = Self::new(&Share::new(config, 0, shards)?.narrow(config), quantization, drafting).before;
        Ok(Self { before, ..Self::new(config, quantization, drafting) })
    }

    /// What a step reads on the stage that has `layers`, with or without the LM head and the MTP head.
    pub fn step_bytes(&self, layers: &Range<usize>, heads: bool) -> u64 {
        let heads = if heads && self.is_terminal(layers) { self.table + self.drafter[0] } else { 0 };
        (self.before[layers.end][0] - self.before[layers.start][0]).saturating_add(heads)
    }

    /// That stage's weights, a KV cache of `kv_tokens`, and so many recurrent states.
    pub fn least_bytes(&self, layers: &Range<usize>, Room { kv_tokens, states }: Room) -> u64 {
        let cache = self.page_bytes(layers).saturating_mul(kv_tokens.div_ceil(PAGE_TOKENS) as u64);
        self.weight_bytes(layers)
            .saturating_add(cache)
            .saturating_add(self.state_bytes(layers).saturating_mul(states as u64))
    }

    /// The weights of the stage that has `layers`.
    pub fn weight_bytes(&self, layers: &Range<usize>) -> u64 {
        let terminal = self.is_terminal(layers);
        let embeds = layers.start == 0 || (terminal && self.drafter[0] > 0);
        let tables = if self.tied { u64::from(embeds || terminal) } else { u64::from(embeds) + u64::from(terminal) };
        self.sum(layers, 0).saturating_add(tables * self.table)
    }

    /// One KV page on that stage.
    pub fn page_bytes(&self, layers: &Range<usize>) -> u64 {
        self.sum(layers, 1)
    }

    /// One sequence's recurrent state on that stage, with the log that its checkpoints are kept in.
    pub fn state_bytes(&self, layers: &Range<usize>) -> u64 {
        self.sum(layers, 2)
    }

    fn is_terminal(&self, layers: &Range<usize>) -> bool {
        layers.end + 1 == self.before.len()
    }

    fn sum(&self, layers: &Range<usize>, part: usize) -> u64 {
        let drafter = self.drafter.get(part).filter(|_| self.is_terminal(layers)).unwrap_or(&0);
        (self.before[layers.end][part] - self.before[layers.start][part]).saturating_add(*drafter)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::tests::config;

    #[test]
    fn the_small_model_has_its_known_size() {
        let footprint = Footprint::new(&config(json!({})).unwrap(), Quantization::None, Drafting::None);
        // The checkpoint's 134,515,008 weights, less the 35,136 of its norms.
        assert_eq!(footprint.weight_bytes(&(0..30)), 2 * 134_479_872);
    }

    #[test]
    fn a_published_hybrid_config_has_its_known_sizes() {
        let config = ModelConfig::parse(include_str!("../../tests/fixtures/qwen3.5-27b.json")).unwrap();
        let (footprint, all) = (Footprint::new(&config, Quantization::None, Drafting::None), 0..64);
        // All of its 26,895,998,464 weights but the norms, convolutions and decays.
        assert!((2 * 26_893_000_000..2 * 26_895_998_464).contains(&footprint.weight_bytes(&all)));
        assert_eq!(footprint.page_bytes(&all), 16 * 65_536);
        assert_eq!(footprint.state_bytes(&all), 48 * 4 * (48 * 128 * 128 + 35 * (10_240 + 96)));
        assert!(config.claims_mtp && config.rotary_dim == 64 && !config.tied);
    }
}

//! What each part of a model costs, and the cut into stages that follows from it.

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

/// Sizes in bytes. A decode step reads every weight once, so they stand for time as well as memory.
pub struct Footprint {
    /// Each layer's weights, its share of a KV page, and its share of a state slot.
    layers: Vec<[u64; 3]>,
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
        Self {
            layers: config.kinds.iter().map(layer).collect(),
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
        let layers = Self::new(&Share::new(config, 0, shards)?.narrow(config), quantization, drafting).layers;
        Ok(Self { layers, ..Self::new(config, quantization, drafting) })
    }

    /// Each stage's layers, so that the slowest stage is as fast as it can be. The last one also runs the heads.
    pub fn split(&self, stages: usize) -> Result<Vec<Range<usize>>, Error> {
        if !(1..=self.layers.len()).contains(&stages) {
            return Err(Error::StageCount { layers: self.layers.len(), stages });
        }
        // From the last stage back, each takes what it can under the least limit that the layers left allow.
        let (mut split, mut end) = (Vec::new(), self.layers.len());
        for left in (1..=stages).rev() {
            let (mut low, mut high) = (0, u64::MAX);
            while low < high {
                let limit = low.midpoint(high);
                let start = (0..left).fold(end, |end, _| self.reach(end, limit));
                if start == 0 { high = limit } else { low = limit + 1 }
            }
            let start = self.reach(end, low).max(left - 1);
            split.insert(0, start..std::mem::replace(&mut end, start));
        }
        Ok(split)
    }

    /// The earliest that a stage which ends at `end` can start, if it may read `limit` bytes in a step.
    fn reach(&self, end: usize, limit: u64) -> usize {
        let mut total = if end == self.layers.len() { self.table + self.drafter[0] } else { 0 };
        let fits = |layer: &&[u64; 3]| {
            total = total.saturating_add(layer[0]);
            total <= limit
        };
        end - self.layers[..end].iter().rev().take_while(fits).count()
    }

    /// The weights of the stage that has `layers`.
    pub fn weight_bytes(&self, layers: &Range<usize>) -> u64 {
        let terminal = layers.end == self.layers.len();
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

    fn sum(&self, layers: &Range<usize>, part: usize) -> u64 {
        let drafter = self.drafter.get(part).filter(|_| layers.end == self.layers.len());
        self.layers[layers.clone()]
            .iter()
            .map(|layer| &layer[part])
            .chain(drafter)
            .fold(0, |sum, bytes| sum.saturating_add(*bytes))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::config::tests::config;

    #[test]
    fn the_lm_head_counts_as_eight_layers_of_the_small_model() {
        let footprint = Footprint::new(&config(json!({})).unwrap(), Quantization::None, Drafting::None);
        assert_eq!(footprint.split(2).unwrap(), [0..19, 19..30]);
        // The checkpoint's 134,515,008 weights, less the 35,136 of its norms.
        assert_eq!(footprint.weight_bytes(&(0..30)), 2 * 134_479_872);
        assert!(footprint.split(31).is_err() && footprint.split(0).is_err());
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

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_cut_into_three_is_better(layers in 3..20usize, vocab in 1..200_000usize) {
            let config = config(json!({"num_hidden_layers": layers, "vocab_size": vocab})).unwrap();
            let footprint = Footprint::new(&config, Quantization::None, Drafting::None);
            let slowest = |a: usize, b: usize| {
                (a.max(b - a) as u64 * footprint.layers[0][0]).max((layers - b) as u64 * footprint.layers[0][0] + footprint.table)
            };
            let best = (1..layers).flat_map(|a| (a + 1..layers).map(move |b| slowest(a, b))).min().unwrap();
            let split = footprint.split(3).unwrap();
            prop_assert!(split[0].start == 0 && split[2].end == layers && split.iter().all(|range| !range.is_empty()));
            prop_assert_eq!(slowest(split[1].start, split[1].end), best);
        }
    }
}

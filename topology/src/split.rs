//! What each part of a model costs, and the cut into stages that follows from it.

use std::ops::Range;

use baton_wire::{PAGE_TOKENS, Quantization};

use crate::{Error, ModelConfig};

/// Sizes in bytes. A decode step reads every weight once, so they stand for time as well as memory.
pub struct Footprint {
    layers: usize,
    layer: u64,
    /// The embedding table, or the LM head.
    table: u64,
    tied: bool,
    /// The MTP head with its part of the LM head, or 0.
    drafter: u64,
    /// One layer's share of a KV page.
    layer_page: u64,
    /// The hidden state that the MTP head keeps with each page.
    hidden_row: u64,
}

impl Footprint {
    /// `draft_vocab` is the number of tokens that an MTP head may draft, if there is one.
    pub fn new(config: &ModelConfig, quantization: Quantization, draft_vocab: Option<usize>) -> Self {
        let bytes = |weights: usize| match quantization {
            Quantization::None => (weights * config.weight_bytes) as u64,
            Quantization::Q8_0 => (weights / 32 * 34) as u64,
        };
        let layer = config.hidden * (2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.intermediate);
        Self {
            layers: config.layers(),
            layer: bytes(layer),
            table: bytes(config.vocab * config.hidden),
            tied: config.tied,
            drafter: draft_vocab.map_or(0, |tokens| bytes(layer + (2 * config.hidden + tokens) * config.hidden)),
            layer_page: (2 * 2 * config.kv_heads * config.head_dim * PAGE_TOKENS) as u64,
            hidden_row: 4 * config.hidden as u64,
        }
    }

    /// Each stage's layers, so that the slowest stage is as fast as it can be. The last one also runs the heads.
    pub fn split(&self, stages: usize) -> Result<Vec<Range<usize>>, Error> {
        if !(1..=self.layers).contains(&stages) {
            return Err(Error::StageCount { layers: self.layers, stages });
        }
        let mut counts = vec![1; stages];
        let heads = |stage: usize| if stage + 1 == stages { self.table + self.drafter } else { 0 };
        for _ in stages..self.layers {
            let cost = |stage: &usize| self.layer.saturating_mul(counts[*stage] as u64).saturating_add(heads(*stage));
            let lightest = (0..stages).min_by_key(cost).unwrap_or(0);
            counts[lightest] += 1;
        }
        let mut end = 0;
        let range = |count: usize| {
            end += count;
            end - count..end
        };
        Ok(counts.into_iter().map(range).collect())
    }

    /// The weights of the stage that has `layers`.
    pub fn weight_bytes(&self, layers: &Range<usize>) -> u64 {
        let terminal = layers.end == self.layers;
        let embeds = layers.start == 0 || (terminal && self.drafter > 0);
        let tables = if self.tied { u64::from(embeds || terminal) } else { u64::from(embeds) + u64::from(terminal) };
        let rest = tables * self.table + if terminal { self.drafter } else { 0 };
        self.layer.saturating_mul(layers.len() as u64).saturating_add(rest)
    }

    /// One KV page on the stage that has `layers`.
    pub fn page_bytes(&self, layers: &Range<usize>) -> u64 {
        let drafts = layers.end == self.layers && self.drafter > 0;
        self.layer_page * layers.len() as u64 + if drafts { self.layer_page + self.hidden_row } else { 0 }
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
        let footprint = Footprint::new(&config(json!({})).unwrap(), Quantization::None, None);
        assert_eq!(footprint.split(2).unwrap(), [0..19, 19..30]);
        // The checkpoint's 134,515,008 weights, less the 35,136 of its norms.
        assert_eq!(footprint.weight_bytes(&(0..30)), 2 * 134_479_872);
        assert!(footprint.split(31).is_err() && footprint.split(0).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_cut_into_three_is_better(layers in 3..20usize, vocab in 1..200_000usize) {
            let config = config(json!({"num_hidden_layers": layers, "vocab_size": vocab})).unwrap();
            let footprint = Footprint::new(&config, Quantization::None, None);
            let slowest = |a: usize, b: usize| {
                (a.max(b - a) as u64 * footprint.layer).max((layers - b) as u64 * footprint.layer + footprint.table)
            };
            let best = (1..layers).flat_map(|a| (a + 1..layers).map(move |b| slowest(a, b))).min().unwrap();
            let split = footprint.split(3).unwrap();
            prop_assert!(split[0].start == 0 && split[2].end == layers && split.iter().all(|range| !range.is_empty()));
            prop_assert_eq!(slowest(split[1].start, split[1].end), best);
        }
    }
}

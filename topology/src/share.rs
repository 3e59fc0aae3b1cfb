//! How the devices of one stage divide each layer's heads, FFN and experts among them.

use std::ops::Range;

use crate::{DeltaConfig, Error, ExpertConfig, ModelConfig};

/// The FFN is cut between blocks of quantised weights, if it has enough of them.
const FFN_BLOCK: usize = 32;

/// One shard's part of every layer. The first shard's is the largest.
#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    pub rank: usize,
    pub shards: usize,
    pub heads: Range<usize>,
    /// Those that its heads read. When shards outnumber them, several hold the same one.
    pub kv_heads: Range<usize>,
    /// The same two of the recurrent layers.
    pub value_heads: Range<usize>,
    pub key_heads: Range<usize>,
    pub ffn: Range<usize>,
    /// Whole routed experts, and a part of the shared one's width.
    pub experts: Range<usize>,
    pub shared_ffn: Range<usize>,
}

/// A rank's part of `count` things, cut between blocks if there are enough. Unless there are none, each gets some.
fn cut(count: usize, block: usize, rank: usize, shards: usize) -> Option<Range<usize>> {
    let block = if count >= block * shards { block } else { 1 };
    let edge = |rank: usize| count.min((rank * count.div_ceil(block)).div_ceil(shards) * block);
    (count == 0 || count >= shards).then(|| edge(rank)..edge(rank + 1))
}

/// A rank's heads and the shared heads that they read, if they divide evenly.
fn divide(heads: usize, shared: usize, rank: usize, shards: usize) -> Option<[Range<usize>; 2]> {
    let even = heads.is_multiple_of(shards) && (shared.is_multiple_of(shards) || shards.is_multiple_of(shared));
    even.then(|| [heads, shared].map(|count| rank * count / shards..((rank + 1) * count).div_ceil(shards)))
}

impl Share {
    pub fn new(config: &ModelConfig, rank: usize, shards: usize) -> Result<Self, Error> {
        Self::divided(config, rank, shards).ok_or_else(|| {
            let fitting = (1..=config.heads).filter(|&shards| Self::divided(config, 0, shards).is_some());
            Error::Shards { shards, fitting: fitting.collect() }
        })
    }

    fn divided(config: &ModelConfig, rank: usize, shards: usize) -> Option<Self> {
        let [heads, kv_heads] = divide(config.heads, config.kv_heads, rank, shards)?;
        let [value_heads, key_heads] = match config.delta {
            Some(delta) => divide(delta.value_heads, delta.key_heads, rank, shards)?,
            None => [0..0, 0..0],
        };
        let (experts, shared) = config.experts.as_ref().map_or((0, 0), |experts| (experts.count, experts.shared_width));
        let [ffn, shared_ffn] = [config.intermediate, shared].map(|width| cut(width, FFN_BLOCK, rank, shards));
        let (ffn, shared_ffn, experts) = (ffn?, shared_ffn?, cut(experts, 1, rank, shards)?);
        Some(Self { rank, shards, heads, kv_heads, value_heads, key_heads, ffn, experts, shared_ffn })
    }

    /// The config of a model whose layers are this share of `whole`'s.
    pub fn narrow(&self, whole: &ModelConfig) -> ModelConfig {
        let (key_heads, value_heads) = (self.key_heads.len(), self.value_heads.len());
        ModelConfig {
            heads: self.heads.len(),
            kv_heads: self.kv_heads.len(),
            intermediate: self.ffn.len(),
            delta: whole.delta.map(|delta| DeltaConfig { key_heads, value_heads, ..delta }),
            experts: whole.experts.clone().map(|experts| ExpertConfig {
                held: self.experts.len(),
                shared_width: self.shared_ffn.len(),
                ..experts
            }),
            ..whole.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_cover_a_published_model_and_replicate_its_four_kv_heads() {
        let config = ModelConfig::parse(include_str!("../../tests/fixtures/configs/Qwen3.5-27B.json")).unwrap();
        let shares: Vec<_> = (0..8).map(|rank| Share::new(&config, rank, 8).unwrap()).collect();
        assert!(shares.iter().flat_map(|share| share.heads.clone()).eq(0..24));
        assert!(shares.iter().flat_map(|share| share.kv_heads.clone()).eq([0, 0, 1, 1, 2, 2, 3, 3]));
        assert!(shares.iter().flat_map(|share| share.key_heads.clone()).eq(0..16));
        assert!(shares.iter().flat_map(|share| share.ffn.clone()).eq(0..config.intermediate));
        assert!(shares.iter().all(|share| share.ffn.start.is_multiple_of(32)));
        let refusal = Share::new(&config, 0, 3).unwrap_err().to_string();
        assert!(refusal.contains("3 devices") && refusal.contains("[1, 2, 4, 8]"), "{refusal}");
    }
}

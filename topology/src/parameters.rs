//! How many weights a model has.

use crate::{LayerKind, ModelConfig};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parameters {
    pub trunk: u64,
    /// The part of the trunk that is in routed experts, and how much of all of it one token uses.
    pub routed: u64,
    pub active: u64,
    /// If the config claims an MTP head.
    pub mtp: u64,
}

/// One layer's.
#[derive(Clone, Copy)]
pub(crate) struct Counts {
    /// In matrices that every token uses, in the routed experts, and in norms, biases and the like.
    pub dense: u64,
    pub routed: u64,
    small: u64,
}

impl ModelConfig {
    /// The layer after the last is the MTP head.
    pub(crate) fn counts(&self, layer: usize) -> Counts {
        let [hidden, heads, kv_heads, head_dim] =
            [self.hidden, self.heads, self.kv_heads, self.head_dim].map(|size| size as u64);
        let if_so = |holds: bool, count: u64| if holds { count } else { 0 };
        let (mixer, mixer_small) = match (self.kinds.get(layer), self.delta, self.latent) {
            (Some(LayerKind::Recurrent), Some(delta), _) => {
                let (values, gates) = ((delta.value_heads * delta.value_dim) as u64, 2 * delta.value_heads as u64);
                let channels = (2 * delta.key_heads * delta.key_dim) as u64 + values;
                (
                    hidden * (channels + gates + 2 * values),
                    channels * delta.taps as u64 + gates + delta.value_dim as u64,
                )
            }
            (_, _, Some(latent)) => {
                let [rank, still, value, query_rank] =
                    [latent.rank, latent.still_dim, latent.value_dim, latent.query_rank.unwrap_or(0)]
                        .map(|size| size as u64);
                let queries =
                    if query_rank == 0 { hidden * heads * head_dim } else { query_rank * (hidden + heads * head_dim) };
                let keys = hidden * (rank + head_dim - still) + rank * heads * (still + value);
                (queries + keys + heads * value * hidden, rank + query_rank)
            }
            _ => {
                let qkv = (heads * (1 + u64::from(self.attention_gate)) + 2 * kv_heads) * head_dim;
                let small =
                    if_so(self.qkv_bias, qkv) + if_so(self.output_bias, hidden) + if_so(self.qk_norm, 2 * head_dim);
                (hidden * (qkv + heads * head_dim), small)
            }
        };
        let (ffn, routed, ffn_small) = match self.experts_of(layer) {
            Some(experts) => (
                hidden * (3 * experts.shared_width + experts.count + usize::from(experts.shared_gate)) as u64,
                hidden * (3 * experts.width * experts.held) as u64,
                if_so(experts.sigmoid, experts.count as u64),
            ),
            None => {
                (3 * hidden * self.intermediate as u64, 0, if_so(self.mlp_bias, 2 * self.intermediate as u64 + hidden))
            }
        };
        let is_head = layer == self.layers();
        let small = mixer_small + ffn_small + 2 * hidden + if_so(is_head, 3 * hidden);
        Counts { dense: mixer + ffn + if_so(is_head, 2 * hidden * hidden), routed, small }
    }

    /// The share of the routed experts that so many rows are expected to use between them.
    pub(crate) fn share_in_use(&self, rows: usize) -> f64 {
        let of_one = self.experts.as_ref().map_or(0.0, |experts| experts.chosen as f64 / experts.count as f64);
        1.0 - (1.0 - of_one).powi(rows as i32)
    }

    pub fn parameters(&self) -> Parameters {
        let total = |Counts { dense, routed, small }| dense + routed + small;
        let sum = |part: &dyn Fn(Counts) -> u64| {
            (0..self.layers()).map(|layer| part(self.counts(layer))).fold(0, u64::saturating_add)
        };
        let tables = (self.vocab * if self.tied { 1 } else { 2 } + 1) as u64 * self.hidden as u64;
        let (trunk, routed) = (sum(&total).saturating_add(tables), sum(&|counts| counts.routed));
        let active = trunk - routed + (routed as f64 * self.share_in_use(1)) as u64;
        Parameters { trunk, routed, active, mtp: if self.claims_mtp { total(self.counts(self.layers())) } else { 0 } }
    }
}

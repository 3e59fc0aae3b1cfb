//! The matrices that a LoRA adapter may change, and the memory that adapters take.

use crate::{FeedForward, Mixer, ModelSpec, Weight};

/// How many adapters the stages hold at once, and their highest rank. It is zeros unless adapters are enabled.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AdapterRoom {
    pub slots: usize,
    pub rank: usize,
}

impl ModelSpec {
    /// A layer's matrices, in groups. Each group has the forms in which the same outputs may be stored.
    pub fn adaptable(&self, index: usize) -> Vec<Vec<Vec<Weight>>> {
        let scope = &self.layer_scope(index);
        let layer = self.layer(index);
        let mut groups = Vec::new();
        if let Mixer::Attention(attention) = &layer.mixer.body {
            let weights = attention.weights(scope);
            let [queries, keys, values] = weights.qkv.map(|linear| linear.weight);
            groups.push(match attention.keys_from {
                Some(_) => queries.required(),
                None => vec![vec![queries, keys, values], vec![weights.fused.weight]],
            });
            groups.push(weights.output.weight.required());
        }
        if let FeedForward::Dense(mlp) = &layer.feed_forward.body {
            let weights = mlp.weights(scope);
            let apart = weights.gate.into_iter().chain([weights.up]).map(|linear| linear.weight).collect();
            groups.push([apart].into_iter().chain(weights.fused.map(|fused| vec![fused])).collect());
            groups.push(weights.down.weight.required());
        }
        groups
    }

    /// For a layer, as F16.
    pub(crate) fn adapter_bytes(&self, index: usize, AdapterRoom { slots, rank }: AdapterRoom) -> u64 {
        if slots == 0 {
            return 0;
        }
        let sides: usize = self.adaptable(index).iter().flat_map(|forms| &forms[0]).flat_map(|it| &it.shape).sum();
        (2 * slots * rank.next_multiple_of(16)) as u64 * sides as u64
    }
}

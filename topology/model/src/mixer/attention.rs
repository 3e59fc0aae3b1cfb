//! Attention with grouped queries.

use crate::limits::{MAX_DIMENSION, MAX_HEAD_DIM, positive, require, within};
use crate::{Error, Forms, Linear, Norm, Rank, Rope, Scope, Weight};

#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Its module, within a layer.
    pub name: &'static str,
    /// Otherwise a token sees its whole sequence.
    pub is_causal: bool,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many vectors of the model's width it reads, side by side.
    pub joined_inputs: usize,
    pub rope: Option<Rope>,
    pub relative_bias: Option<RelativeBias>,
    /// A token sees this many tokens at most, itself included.
    pub window: Option<usize>,
    /// Multiplies the product of a query and a key.
    pub scale: f32,
    /// For each query head and each key head.
    pub qk_norms: Option<[Norm; 2]>,
    /// Those take all the queries at once and all the keys, instead of a head at a time.
    pub norms_span_heads: bool,
    /// Each value head has a norm like that of the keys, with no weights.
    pub norms_values: bool,
    /// The keys' matrix gives the values too.
    pub keys_are_values: bool,
    /// It has only queries, and reads the cache of the layer with this number.
    pub keys_from: Option<usize>,
    /// Each head has a learnt score for one more key, whose value is zero.
    pub sinks: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Each query head is followed by a gate for its output.
    pub gated: bool,
}

/// T5's positions: each head adds a learnt value to a score, by the bucket that the distance to the key falls in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RelativeBias {
    /// All the layers of the encoder share one table, and so do those of the decoder.
    pub(crate) name: &'static str,
    pub(crate) buckets: usize,
    /// All keys from this distance on share the last bucket.
    pub reach: usize,
}

impl RelativeBias {
    pub fn weight(&self, heads: usize) -> Weight {
        Weight { name: self.name.into(), shape: vec![self.buckets, heads] }
    }

    /// For a key so far after its query. Near keys have one each, and the rest are spaced by their logarithm.
    pub fn bucket(&self, distance: isize, is_causal: bool) -> usize {
        let count = if is_causal { self.buckets } else { self.buckets / 2 };
        let first = if distance > 0 && !is_causal { count } else { 0 };
        let size = if is_causal { distance.min(0) } else { distance }.unsigned_abs();
        let exact = count / 2;
        // In F32, as it was in training, since some distances lie on a bucket's very edge.
        let share = libm::logf(size as f32 / exact as f32) / libm::log(self.reach as f64 / exact as f64) as f32;
        first + if size < exact { size } else { (exact + (share * (count - exact) as f32) as usize).min(count - 1) }
    }
}

pub struct AttentionWeights {
    pub qkv: [Linear; 3],
    /// The same three, one after another. Its weight and its bias may each be stored in place of theirs.
    pub fused: Linear,
    pub sinks: Option<Weight>,
    pub output: Linear,
}

impl Attention {
    /// Causal, with no positions and none of the options.
    pub(crate) fn plain(heads: usize, head_dim: usize) -> Self {
        Self {
            name: "self_attn",
            is_causal: true,
            joined_inputs: 1,
            heads,
            kv_heads: heads,
            head_dim,
            rope: None,
            relative_bias: None,
            window: None,
            scale: 1.0 / (head_dim as f32).sqrt(),
            qk_norms: None,
            norms_span_heads: false,
            norms_values: false,
            keys_are_values: false,
            keys_from: None,
            sinks: false,
            qkv_bias: false,
            output_bias: false,
            gated: false,
        }
    }

    /// With norms on queries and keys that are otherwise like `norm`.
    pub(crate) fn with_qk_norms(self, norm: Norm) -> Self {
        let norm = Norm { width: self.head_dim, ..norm };
        Self { qk_norms: Some([norm.named("self_attn.q_norm"), norm.named("self_attn.k_norm")]), ..self }
    }

    pub(crate) fn with_biases(self, bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..self }
    }

    pub fn weights(&self, scope: &Scope) -> AttentionWeights {
        let scope = scope.within(self.name);
        let queries = self.heads * self.head_dim * (1 + usize::from(self.gated));
        let keys = self.kv_heads * self.head_dim;
        let input = |name, outputs| scope.linear(name, [outputs, self.joined_inputs * scope.hidden], self.qkv_bias);
        AttentionWeights {
            qkv: [
                input("q_proj", queries),
                input("k_proj", keys),
                input(if self.keys_are_values { "k_proj" } else { "v_proj" }, keys),
            ],
            fused: input("qkv_proj", queries + 2 * keys),
            sinks: self.sinks.then(|| scope.tensor("sinks", &[self.heads])),
            output: scope.linear("o_proj", [scope.hidden, self.heads * self.head_dim], self.output_bias),
        }
    }

    pub(crate) fn tensors(&self, scope: &Scope) -> Vec<Forms> {
        let AttentionWeights { qkv, fused, sinks, output } = self.weights(scope);
        if self.keys_from.is_some() {
            let [queries, ..] = qkv;
            let norm = self.qk_norms.map(|[norm, _]| norm.weight(scope).required());
            return queries.required().chain(output.required()).chain(norm).collect();
        }
        let weights = vec![qkv.iter().map(|linear| linear.weight.clone()).collect(), vec![fused.weight]];
        let biases = fused.bias.map(|bias| vec![qkv.into_iter().flat_map(|linear| linear.bias).collect(), vec![bias]]);
        let norms = self.qk_norms.iter().flatten().map(|norm| norm.weight(scope)).chain(sinks);
        let norms = norms.chain(self.relative_bias.map(|bias| bias.weight(self.heads)));
        [weights].into_iter().chain(biases).chain(output.required()).chain(norms.map(Weight::required)).collect()
    }

    pub(super) fn cached_values(&self) -> usize {
        2 * self.kv_heads * self.head_dim
    }

    pub(crate) fn share(&self, rank: Rank) -> Option<Self> {
        rank.divides_heads(self.heads, self.kv_heads).then(|| Self {
            heads: rank.heads(self.heads).len(),
            kv_heads: rank.heads(self.kv_heads).len(),
            ..self.clone()
        })
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        within("num_attention_heads", self.heads, 1..=MAX_DIMENSION / MAX_HEAD_DIM)?;
        within("num_key_value_heads", self.kv_heads, 1..=self.heads)?;
        within("head_dim", self.head_dim, 2..=MAX_HEAD_DIM)?;
        require(self.heads.is_multiple_of(self.kv_heads), "num_key_value_heads must divide num_attention_heads")?;
        require(self.head_dim.is_multiple_of(2), "head_dim must be even")?;
        require(self.window != Some(0), "sliding_window must be positive")?;
        for bias in self.relative_bias.iter() {
            within("relative_attention_num_buckets", bias.buckets, 4..=1024)?;
            within("relative_attention_max_distance", bias.reach, bias.buckets / 2 + 1..=1 << 16)?;
        }
        positive("attention_multiplier or query_pre_attn_scalar", self.scale)?;
        self.rope.iter().try_for_each(|rope| rope.check(self.head_dim))
    }
}

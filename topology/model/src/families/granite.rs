//! Granite's mixtures of experts: Llama's attention, and a multiplier at every joint.

use super::source::{DEFAULTS, Defaults, Source};
use crate::{Attention, Error, Layer, Mixer, ModelSpec};

/// As they are published, and as transformers 5 holds them.
const ALIASES: &[(&str, &str)] = &[
    ("mlp.gate", "block_sparse_moe.router.layer|block_sparse_moe.router"),
    ("mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight|block_sparse_moe.experts.gate_up_proj"),
    ("mlp.experts.down_proj", "block_sparse_moe.output_linear.weight|block_sparse_moe.experts.down_proj"),
];

pub fn granitemoe(source: Source) -> Result<ModelSpec, Error> {
    let source = source.with(Defaults { max_positions: 2048, ..DEFAULTS });
    let keys = &source.text;
    let attention = source.attention()?.with_biases(keys.or("attention_bias", false)?);
    let attention = Mixer::Attention(Attention { scale: keys.or("attention_multiplier", 1.0)?, ..attention });
    let mut layer = Layer::pre_normed(source.norm()?, attention, source.experts("intermediate_size", 2)?.into());
    layer.mixer.scale = keys.or("residual_multiplier", 1.0)?;
    layer.feed_forward.scale = layer.mixer.scale;

    let mut spec = source.model(|_| layer.clone())?;
    spec.embedding_scale = keys.or("embedding_multiplier", 1.0)?;
    spec.head.logit_scale = 1.0 / keys.or("logits_scaling", 1.0)?;
    spec.storage.aliases = ALIASES;
    Ok(spec)
}

//! Qwen2, Qwen3 and Qwen3-MoE.

use super::source::{DEFAULTS, Defaults, Source};
use crate::{Attention, Error, FeedForward, Layer, ModelSpec};

/// If the window is in use, the layers from `first` on have it.
fn windows(source: &Source, first: usize) -> Result<Vec<Option<usize>>, Error> {
    let in_use = source.text.or("use_sliding_window", false)?;
    source.windows(source.text.nullable("sliding_window", 4096)?.filter(|_| in_use), |layer| layer >= first)
}

pub fn qwen2(source: Source) -> Result<ModelSpec, Error> {
    let windows = windows(&source, source.text.or("max_window_layers", 28)?)?;
    source.dense_model(Attention { qkv_bias: true, ..source.attention()? }, &windows, source.mlp()?)
}

/// With norms on queries and keys.
pub fn attention(source: &Source) -> Result<Attention, Error> {
    Ok(source.attention()?.with_biases(source.text.or("attention_bias", false)?).with_qk_norms(source.norm()?))
}

pub fn qwen3(source: Source) -> Result<ModelSpec, Error> {
    let source = source.with(Defaults { head_dim: Some(128), ..DEFAULTS });
    let windows = windows(&source, source.text.or("max_window_layers", 28)?)?;
    source.dense_model(attention(&source)?, &windows, source.mlp()?)
}

pub fn qwen3_moe(source: Source) -> Result<ModelSpec, Error> {
    let source = source.with(Defaults { kv_heads: Some(4), ..DEFAULTS });
    let keys = &source.text;
    let norm = source.norm()?;
    let attention = attention(&source)?;
    let windows = windows(&source, 0)?;
    let mlp = source.mlp()?;
    let mut experts = source.experts("moe_intermediate_size", 8)?;
    experts.routing.normalize = keys.or("norm_topk_prob", false)?;
    let dense_layers: Vec<usize> = keys.or("mlp_only_layers", Vec::new())?;
    let step = keys.or("decoder_sparse_step", 1)?;
    source.model(|layer| {
        let is_sparse = layer == source.layers || (!dense_layers.contains(&layer) && (layer + 1).is_multiple_of(step));
        let feed_forward: FeedForward = if is_sparse { experts.into() } else { mlp.into() };
        Layer::pre_normed(norm, attention.with_window(windows[layer]), feed_forward)
    })
}

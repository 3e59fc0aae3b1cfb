//! Qwen2, Qwen3 and Qwen3-MoE.

use super::{Source, USUAL, Usual};
use crate::{Error, ExpertConfig, LayerKind, ModelConfig};

/// If the window is in use, the layers from `first` on have it.
fn windowed(source: &Source, first: usize) -> Result<Vec<LayerKind>, Error> {
    let in_use = source.text.or("use_sliding_window", false)?;
    let window = source.text.nullable("sliding_window", 4096)?.filter(|_| in_use);
    source.kinds(false, |layer| LayerKind::Attention { window: window.filter(|_| layer >= first) }, window)
}

pub fn qwen2(source: &Source) -> Result<ModelConfig, Error> {
    let kinds = windowed(source, source.text.or("max_window_layers", 28)?)?;
    Ok(ModelConfig { kinds, qkv_bias: true, ..source.decoder(USUAL)? })
}

/// With norms on queries and keys.
pub fn normed(source: &Source, usual: Usual) -> Result<ModelConfig, Error> {
    let bias = source.text.or("attention_bias", false)?;
    Ok(ModelConfig { qkv_bias: bias, output_bias: bias, qk_norm: true, ..source.decoder(usual)? })
}

pub fn qwen3(source: &Source) -> Result<ModelConfig, Error> {
    let kinds = windowed(source, source.text.or("max_window_layers", 28)?)?;
    Ok(ModelConfig { kinds, ..normed(source, Usual { head_dim: Some(128), ..USUAL })? })
}

pub fn qwen3_moe(source: &Source) -> Result<ModelConfig, Error> {
    let (dense, step) =
        (source.text.or("mlp_only_layers", Vec::<usize>::new())?, source.text.or("decoder_sparse_step", 1)?);
    let experts = source.experts(|layer| !dense.contains(&layer) && (layer + 1).is_multiple_of(step))?;
    Ok(ModelConfig {
        kinds: windowed(source, 0)?,
        experts: Some(ExpertConfig { normalize: source.text.or("norm_topk_prob", false)?, ..experts }),
        ..normed(source, Usual { kv_heads: Some(4), ..USUAL })?
    })
}

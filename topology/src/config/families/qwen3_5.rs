//! Qwen3.5 and its successors: Gated DeltaNet, with gated attention in every few layers.

use super::{Source, USUAL, Usual, qwen};
use crate::{DeltaConfig, Error, ExpertConfig, LayerKind, ModelConfig};

pub fn dense(source: &Source) -> Result<ModelConfig, Error> {
    let (keys, interval) = (&source.text, source.text.or("full_attention_interval", 4)?);
    let kind = |layer: usize| match (layer + 1).is_multiple_of(interval) {
        true => LayerKind::Attention { window: None },
        false => LayerKind::Recurrent,
    };
    let kinds = source.kinds(true, kind, None)?;
    let delta = || {
        Ok(DeltaConfig {
            key_heads: keys.need("linear_num_key_heads")?,
            value_heads: keys.need("linear_num_value_heads")?,
            key_dim: keys.need("linear_key_head_dim")?,
            value_dim: keys.need("linear_value_head_dim")?,
            taps: keys.need("linear_conv_kernel_dim")?,
        })
    };
    Ok(ModelConfig {
        delta: kinds.contains(&LayerKind::Recurrent).then(delta).transpose()?,
        kinds,
        claims_mtp: keys.or("mtp_num_hidden_layers", 0usize)? > 0,
        attention_gate: true,
        norm_offset: 1.0,
        ..qwen::normed(source, Usual { head_dim: Some(256), rotary_share: Some(0.25), ..USUAL })?
    })
}

pub fn sparse(source: &Source) -> Result<ModelConfig, Error> {
    let shared_width = source.text.or("shared_expert_intermediate_size", 512)?;
    let experts = ExpertConfig { shared_width, shared_gate: shared_width > 0, ..source.experts(|_| true)? };
    Ok(ModelConfig { experts: Some(experts), ..dense(source)? })
}

//! Qwen3.5 and its successors: Gated DeltaNet, with gated attention in every few layers.

use super::qwen;
use super::source::{DEFAULTS, Defaults, LayerType, Source};
use crate::{Attention, Error, Experts, FeedForward, GatedDelta, Layer, Mixer, ModelSpec, Norm};

pub fn dense(source: Source) -> Result<ModelSpec, Error> {
    let mlp = source.mlp()?;
    hybrid(source, mlp.into())
}

pub fn sparse(source: Source) -> Result<ModelSpec, Error> {
    let shared_width = source.text.or("shared_expert_intermediate_size", 512)?;
    let experts = source.experts("moe_intermediate_size", 8)?.with_shared(shared_width);
    hybrid(source, Experts { shared_gate: shared_width > 0, ..experts }.into())
}

fn hybrid(source: Source, feed_forward: FeedForward) -> Result<ModelSpec, Error> {
    let source = source.with(Defaults { head_dim: Some(256), rotary_share: Some(0.25), norm_offset: 1.0, ..DEFAULTS });
    let keys = &source.text;
    keys.only("hidden_act", "silu", "only silu is, in Gated DeltaNet")?;
    let norm = source.norm()?;
    let attention = Mixer::Attention(Attention { gated: true, ..qwen::attention(&source)? });
    let interval = keys.or("full_attention_interval", 4)?;
    let types = source.layer_types(LayerType::Linear, |layer| !(layer + 1).is_multiple_of(interval))?;
    let mixer = |kind| if kind == LayerType::Linear { delta(&source, norm) } else { Ok(attention.clone()) };
    let mixers = types.into_iter().map(mixer).collect::<Result<Vec<_>, _>>()?;
    let mut spec = source.model(|layer| Layer::pre_normed(norm, mixers[layer].clone(), feed_forward))?;
    spec.mtp.claimed = keys.or("mtp_num_hidden_layers", 0usize)? > 0;
    Ok(spec)
}

fn delta(source: &Source, norm: Norm) -> Result<Mixer, Error> {
    let keys = &source.text;
    let value_dim = keys.need("linear_value_head_dim")?;
    Ok(Mixer::GatedDelta(GatedDelta {
        key_heads: keys.need("linear_num_key_heads")?,
        value_heads: keys.need("linear_num_value_heads")?,
        key_dim: keys.need("linear_key_head_dim")?,
        value_dim,
        taps: keys.need("linear_conv_kernel_dim")?,
        norm: Norm { name: "linear_attn.norm", width: value_dim, offset: 0.0, ..norm },
    }))
}

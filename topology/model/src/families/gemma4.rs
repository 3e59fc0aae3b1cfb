//! Gemma 4's text model: Gemma 3's, with wider heads for full attention, normed values and perhaps experts. E2B and
//! E4B also have per-layer embeddings, and their later layers share the cache of earlier ones.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::gemma3::{GEMMA, sandwich};
use super::source::{Defaults, LayerType, Source};
use crate::keys::{Keys, invalid};
use crate::limits::{require, within};
use crate::{Attention, Branches, Error, Experts, FeedForward, Layer, LayerEmbedding, Mixer, ModelSpec, Rope};

pub const GEMMA4: Defaults = Defaults { vocab: Some(262_144), norm_offset: 0.0, ..GEMMA };

const ALIASES: &[(&str, &str)] = &[
    ("router_norm.weight", "router.scale"),
    ("mlp.gate.per_expert_scale", "router.per_expert_scale"),
    ("mlp.gate", "router.proj"),
    ("mlp.experts", "experts"),
];

const GGUF_ALIASES: &[(&str, &str)] = &[
    ("router_norm.weight", "ffn_gate_inp.scale"),
    ("mlp.gate.per_expert_scale", "ffn_down_exps.scale"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
];

pub fn gemma4(source: Source) -> Result<ModelSpec, Error> {
    text_model(source.with(GEMMA4), 256, 512)
}

/// The 12B, which differs only in its defaults and in how it takes images and audio.
pub fn unified(source: Source) -> Result<ModelSpec, Error> {
    text_model(source.with(Defaults { max_positions: 262_144, ..GEMMA4 }), 0, 1024)
}

fn text_model(source: Source, usual_layer_input: usize, usual_window: usize) -> Result<ModelSpec, Error> {
    let mut spec = without_sharing(&source, usual_layer_input, usual_window)?;
    let shared = source.text.or("num_kv_shared_layers", 0)?;
    within("num_kv_shared_layers", shared, 0..=source.layers - 1)?;
    let is_wide = source.text.or("use_double_wide_mlp", false)?;
    let (holders, readers) = spec.layers.split_at_mut(source.layers - shared);
    for layer in readers {
        if let Mixer::Attention(own) = &mut layer.mixer.body {
            let fits = |(_, it): &(usize, &Attention)| it.kv_heads == own.kv_heads;
            own.keys_from = last_with_own_keys(holders, own).filter(fits).map(|(index, _)| index);
            require(own.keys_from.is_some(), "num_kv_shared_layers leaves a layer with no earlier one of its type")?;
        }
        if let FeedForward::Dense(mlp) | FeedForward::Experts(Experts { shared: Some(mlp), .. }) =
            &mut layer.feed_forward.body
        {
            mlp.width = mlp.width.saturating_mul(1 + usize::from(is_wide));
        }
    }
    Ok(spec)
}

/// The last of some `layers` that has a cache of its own, heads as wide as those of `reader`, and a window if
/// that has one.
pub fn last_with_own_keys<'a>(layers: &'a [Layer], reader: &Attention) -> Option<(usize, &'a Attention)> {
    layers.iter().enumerate().rev().find_map(|(index, layer)| match &layer.mixer.body {
        Mixer::Attention(it)
            if it.keys_from.is_none()
                && (it.window.is_some(), it.head_dim) == (reader.window.is_some(), reader.head_dim) =>
        {
            Some((index, it))
        }
        _ => None,
    })
}

/// The model as if every layer had its own cache.
pub fn without_sharing(source: &Source, usual_layer_input: usize, usual_window: usize) -> Result<ModelSpec, Error> {
    let keys = &source.text;
    let mut types = source.layer_types(LayerType::Sliding, |layer| !(layer + 1).is_multiple_of(6))?;
    // transformers sees to this.
    types[source.layers - 1] = LayerType::Full;
    let window = keys.or("sliding_window", usual_window)?;
    let mixer = |(layer, kind)| {
        let window = (kind == LayerType::Sliding).then_some(window);
        Ok(attention(source, layer, window.is_none())?.with_window(window))
    };
    let mixers = types.into_iter().enumerate().map(mixer).collect::<Result<Vec<_>, Error>>()?;
    let norm = source.norm()?;
    let feed_forwards = [feed_forward(source, true)?, feed_forward(source, false)?];
    let unscaled: Vec<usize> = keys.or("layers_without_expert_scales", Vec::new())?;
    let feed_forward = |layer| feed_forwards[usize::from(unscaled.contains(&layer))];

    let mut spec = source
        .model(|layer| Layer { has_scalar: true, ..sandwich(norm, mixers[layer].clone(), feed_forward(layer)) })?;
    if let Some(width @ 1..) = keys.nullable("hidden_size_per_layer_input", usual_layer_input)? {
        let is_whole = keys.or("vocab_size_per_layer_input", spec.vocab)? == spec.vocab;
        require(is_whole, "vocab_size_per_layer_input must be vocab_size")?;
        let post_norm = norm.named("post_per_layer_input_norm");
        let embedding = LayerEmbedding { width, activation: source.mlp()?.activation, post_norm };
        spec.layers.iter_mut().for_each(|layer| layer.embedding = Some(embedding));
    }
    spec.embedding_scale = (source.hidden as f32).sqrt();
    spec.storage.aliases = ALIASES;
    spec.storage.gguf_aliases = GGUF_ALIASES;
    Ok(spec)
}

fn attention(source: &Source, layer: usize, is_full: bool) -> Result<Attention, Error> {
    let keys = &source.text;
    let mut attention =
        source.attention_with_rope_of(&Keys(&json!({})))?.with_biases(keys.or("attention_bias", false)?);
    attention.keys_are_values = is_full && keys.or("attention_k_eq_v", false)?;
    if let Some(by_layer) = keys.get::<BTreeMap<String, Value>>("per_layer_config")? {
        // The MTP head's layer is like the last.
        let own = by_layer.iter().find(|(number, _)| number.parse() == Ok(layer.min(source.layers - 1)));
        for (name, value) in own.and_then(|(_, own)| own.as_object()).into_iter().flatten() {
            let size = value.as_u64().ok_or_else(|| invalid(format!("{name} in per_layer_config")))? as usize;
            match name.as_str() {
                "head_dim" => attention.head_dim = size,
                "num_key_value_heads" => attention.kv_heads = size,
                _ => keys.only("per_layer_config", (), "only head_dim and num_key_value_heads may be in it")?,
            }
        }
    } else if is_full {
        attention.head_dim = keys.or("global_head_dim", 512)?;
        let kv_heads = keys.get("num_global_key_value_heads")?.filter(|_| attention.keys_are_values);
        attention.kv_heads = kv_heads.unwrap_or(attention.kv_heads);
    }
    let (layer_type, usual) = match is_full {
        true => {
            ("full_attention", json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}))
        }
        false => ("sliding_attention", json!({})),
    };
    let rope = json!({"rope_parameters": keys.0["rope_parameters"].get(layer_type).unwrap_or(&usual)});
    attention.rope = Some(Rope::parse(&Keys(&rope), attention.head_dim, GEMMA.rope_theta, None)?);
    Ok(Attention { scale: 1.0, norms_values: true, ..attention.with_qk_norms(source.norm()?) })
}

fn feed_forward(source: &Source, expert_scales: bool) -> Result<FeedForward, Error> {
    let mlp = source.mlp()?;
    if !source.text.or("enable_moe_block", false)? {
        return Ok(mlp.into());
    }
    let norm = source.norm()?;
    let mut experts = source.experts("moe_intermediate_size|expert_intermediate_size", 0)?;
    experts.routing.chosen = source.text.need("top_k_experts|num_experts_per_tok")?;
    experts.routing.expert_scales = expert_scales;
    let branches = Branches {
        router: norm.named("router_norm"),
        routed_input: norm.named("pre_feedforward_layernorm_2"),
        routed_output: norm.named("post_feedforward_layernorm_2"),
        shared_output: norm.named("post_feedforward_layernorm_1"),
    };
    Ok(Experts { shared: Some(mlp), branches: Some(branches), ..experts }.into())
}

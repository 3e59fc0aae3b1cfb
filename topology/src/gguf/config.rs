//! The `config.json` that a GGUF file's metadata and tensors amount to.

use std::collections::HashMap;

use baton_wire::TensorEntry;
use serde_json::{Value, json};

use super::architectures::{self, ARCHITECTURES, WINDOW, WINDOW_PATTERN};
use super::rope;
use super::view::{View, number};
use crate::{Dtype, Error};
use baton_model::{GGUF_KEY, Widths};

/// Numbers that only change their names.
const KEYS: &[(&str, &str)] = &[
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("context_length", "max_position_embeddings"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.kv_lora_rank", "kv_lora_rank"),
    ("attention.indexer.head_count", "index_n_heads"),
    ("attention.indexer.key_length", "index_head_dim"),
    ("attention.indexer.top_k", "index_topk"),
    ("attention.output_group_count", "o_groups"),
    ("attention.output_lora_rank", "o_lora_rank"),
    ("attention.compress_rope_freq_base", "compress_rope_theta"),
    ("hyper_connection.count", "hc_mult"),
    ("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
    ("hyper_connection.epsilon", "hc_eps"),
    ("hash_layer_count", "num_hash_layers"),
    ("attention.shared_kv_layers", "num_kv_shared_layers"),
    ("rope.freq_base", "rope_theta"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("expert_shared_count", "n_shared_experts"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
    ("expert_weights_scale", "routed_scaling_factor"),
    ("leading_dense_block_count", "first_k_dense_replace"),
    ("full_attention_interval", "full_attention_interval"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
];

/// Keys that change the arithmetic unless an architecture honours them, each with the value that changes nothing.
const NEUTRAL: [(&str, f64); 14] = [
    ("attention.causal", 1.0),
    ("attention.scale", 0.0),
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attention.temperature_scale", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("final_logit_softcapping", 0.0),
    ("embedding_scale", 1.0),
    ("residual_scale", 1.0),
    ("logit_scale", 1.0),
    ("swiglu_clamp_exp", 0.0),
    ("swiglu_clamp_shexp", 0.0),
    ("rope.scaling.alpha", 0.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
];

pub(super) fn config(view: &View) -> Result<Value, Error> {
    let View { file, metadata, architecture, tensors, .. } = view;
    let refuse = |what: String, instead| Err(Error::Unsupported { what: format!("{what} of {file}"), instead });
    if metadata.text("general.type") == Some("adapter") {
        return refuse("the adapter".into(), "merge it into its model with llama-export-lora");
    }
    let Some(particulars) = ARCHITECTURES.iter().find(|it| it.name == *architecture) else {
        return refuse(format!("the architecture {architecture:?}"), architectures::all());
    };
    let is_foreign = |key: &str| !particulars.honours.contains(&key);
    if let Some((key, _)) = KEYS.iter().find(|(key, _)| !view.list(key).is_empty() && is_foreign(key)) {
        return refuse(format!("a value for each layer in {}", view.full(key)), "one for all is");
    }
    for (key, neutral) in NEUTRAL.into_iter().filter(|(key, _)| is_foreign(key)) {
        let values = view.get(key).into_iter().chain(view.list(key).iter().copied());
        if let Some(value) = { values }.find(|&value| value != neutral) {
            return refuse(format!("{} = {value}", view.full(key)), "use a model without it");
        }
    }
    // A window that holds the whole context never slides.
    let window = view
        .get(WINDOW)
        .filter(|&window| window > 0.0 && view.get("context_length").is_none_or(|context| window < context));
    let has_pattern = metadata.0.contains_key(&view.full(WINDOW_PATTERN));
    if window.is_some() && (is_foreign(WINDOW) || (has_pattern && is_foreign(WINDOW_PATTERN))) {
        return refuse(view.full(WINDOW), "this architecture has no such windows");
    }
    let embedding = tensors.get("token_embd.weight").ok_or_else(|| view.lacks("token_embd.weight"))?;
    let heads = view.get("nextn_predict_layers").unwrap_or(0.0);
    let usual_dim = view.need("embedding_length")? / view.need("attention.head_count")?;
    let head_dim = view.get("attention.key_length").unwrap_or(usual_dim);
    let rotary_dim = view.get("rope.dimension_count").unwrap_or(head_dim);
    let in_any_layer = |name: &str| view.layers().any(|layer| view.has(layer, name));

    // Where a key is missing, these are what llama.cpp takes.
    let mut config = json!({
        "model_type": particulars.model_type,
        "vocab_size": embedding.shape[0],
        "num_hidden_layers": number(view.need("block_count")? - heads),
        "num_key_value_heads": null,
        "head_dim": number(head_dim),
        "partial_rotary_factor": rotary_dim / head_dim,
        "rope_scaling": rope::scaling(view)?,
        "sliding_window": window.map(number),
        "tie_word_embeddings": !tensors.contains_key("output.weight"),
        "attention_bias": in_any_layer("attn_q.bias") || in_any_layer("attn_qkv.bias"),
        "mlp_bias": in_any_layer("ffn_up.bias"),
        "use_qk_norm": in_any_layer("attn_q_norm.weight"),
        "mtp_num_hidden_layers": number(heads),
        "num_nextn_predict_layers": number(heads),
        "mlp_only_layers": view.layers().filter(|&layer| view.has(layer, "ffn_up.weight")).collect::<Vec<_>>(),
        "norm_topk_prob": view.get("expert_weights_norm").map_or(architecture.starts_with("qwen"), |flag| flag != 0.0),
        "n_shared_experts": 0,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1,
        "first_k_dense_replace": 0,
        GGUF_KEY: widths(tensors, view.layers().end),
    });
    KEYS.iter().for_each(|(key, name)| view.get(key).into_iter().for_each(|value| config[*name] = number(value)));
    config["scoring_func"] = match view.get("expert_gating_func") {
        None => Value::Null,
        Some(2.0) => "sigmoid".into(),
        Some(4.0) => "sqrtsoftplus".into(),
        Some(_) => "softmax".into(),
    };
    (particulars.finish)(view, &mut config)?;
    Ok(config)
}

fn widths(tensors: &HashMap<String, TensorEntry>, layers: usize) -> Widths {
    let size = |entry: &TensorEntry| {
        let weights = entry.shape.iter().map(|&size| size as f64).product::<f64>();
        let partners = [entry.name.replace("ffn_gate", "ffn_up"), entry.name.replace("ffn_up", "ffn_gate")];
        let is_widened =
            partners.iter().filter_map(|name| tensors.get(name)).any(|partner| partner.dtype != entry.dtype);
        let bits =
            Dtype::named(&entry.dtype, "", "").ok().filter(|_| !is_widened).map_or(32.0, |dtype| dtype.held_bits);
        [weights * bits / 8.0, weights]
    };
    // Bytes and weights, in the shape of the result.
    let mut totals = vec![[[0.0; 2]; 2]; layers + 1];
    for (name, entry) in tensors.iter().collect::<std::collections::BTreeMap<_, _>>() {
        let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
        if let Some(totals) = layer.and_then(|layer| totals.get_mut(layer)) {
            let total = &mut totals[usize::from(name.contains("_exps."))];
            *total = [0, 1].map(|part| total[part] + size(entry)[part]);
        }
    }
    let width = |[bytes, weights]: [f64; 2]| bytes / weights.max(1.0);
    let table =
        |name: &str| tensors.get(name).or(tensors.get("token_embd.weight")).map_or(0.0, |entry| width(size(entry)));
    Widths {
        layers: totals.into_iter().map(|totals| totals.map(width)).collect(),
        tables: ["token_embd.weight", "output.weight"].map(table),
        layer_table: tensors.get("per_layer_token_embd.weight").map(|entry| width(size(entry))),
    }
}

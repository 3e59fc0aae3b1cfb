//! The `config.json` that a GGUF file's metadata and tensors amount to.

use std::collections::HashMap;

use baton_wire::TensorEntry;
use serde_json::{Value, json};

use super::header::{self, Metadata};
use crate::{Dtype, Error};
use baton_model::{GGUF_KEY, MAX_LAYERS, Widths};

/// Each architecture's `model_type`.
const ARCHITECTURES: [(&str, &str); 8] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("glm4moe", "glm4_moe"),
    ("deepseek2", "deepseek_v3"),
];

/// Numbers that only change their names.
const KEYS: [(&str, &str); 21] = [
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("context_length", "max_position_embeddings"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.kv_lora_rank", "kv_lora_rank"),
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

/// Keys that change the arithmetic in ways that no supported family has, each with the value that changes nothing.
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

/// Whole numbers are written as such, which a float's key takes too.
pub(super) fn number(value: f64) -> Value {
    if value.fract() == 0.0 && value.abs() < 1e15 { (value as i64).into() } else { value.into() }
}

/// `floats` reads an F32 tensor.
pub(super) fn config(
    file: &str,
    metadata: &Metadata,
    tensors: &HashMap<String, TensorEntry>,
    floats: impl Fn(&TensorEntry) -> Result<Vec<f32>, Error>,
) -> Result<Value, Error> {
    let refuse = |what: String, instead| Err(Error::Unsupported { what: format!("{what} of {file}"), instead });
    if metadata.text("general.type") == Some("adapter") {
        return refuse("the adapter".into(), "merge it into its model with llama-export-lora");
    }
    let architecture = metadata.text("general.architecture").unwrap_or_default();
    let Some((_, model_type)) = ARCHITECTURES.iter().find(|(name, _)| *name == architecture) else {
        let instead = "llama, qwen2, qwen3, qwen3moe, qwen35, qwen35moe, glm4moe and deepseek2 are";
        return refuse(format!("the architecture {architecture:?}"), instead);
    };
    let full = |key: &str| format!("{architecture}.{key}");
    let get = |key: &str| metadata.number(&full(key));
    let has = |name: &str| tensors.contains_key(name);
    let lacks = |what: String| Error::Damaged { file: file.into(), reason: format!("it has no {what}") };
    let need = |key: &str| get(key).ok_or_else(|| lacks(full(key)));
    if let Some((key, _)) =
        KEYS.iter().find(|(key, _)| matches!(metadata.0.get(&full(key)), Some(header::Value::Numbers(_))))
    {
        return refuse(format!("a value for each layer in {}", full(key)), "one for all is");
    }
    if architecture == "llama" && get("expert_count") > Some(0.0) {
        return refuse("the llama architecture with experts".into(), "it is without them");
    }
    for (key, neutral) in NEUTRAL {
        let values = get(key).into_iter().chain(metadata.numbers(&full(key)).iter().copied());
        if let Some(value) = { values }.find(|&value| value != neutral) {
            return refuse(format!("{} = {value}", full(key)), "use a model without it");
        }
    }
    // A window that holds the whole context never slides.
    let window = get("attention.sliding_window")
        .filter(|&window| window > 0.0 && get("context_length").is_none_or(|context| window < context));
    if window.is_some()
        && (architecture != "llama" || metadata.0.contains_key(&full("attention.sliding_window_pattern")))
    {
        return refuse(full("attention.sliding_window"), "it is in the llama architecture, for all layers alike");
    }
    let embedding = tensors.get("token_embd.weight").ok_or_else(|| lacks("token_embd.weight".into()))?;
    let heads = get("nextn_predict_layers").unwrap_or(0.0);
    let layers = need("block_count")? - heads;
    let head_dim = get("attention.key_length").unwrap_or(need("embedding_length")? / need("attention.head_count")?);
    let rotary_dim = get("rope.dimension_count").unwrap_or(head_dim);
    let is_dense = |layer: &usize| has(&format!("blk.{layer}.ffn_up.weight"));
    let all_layers = 0..(layers as usize).min(MAX_LAYERS);
    let in_any_layer = |name: &str| all_layers.clone().any(|layer| has(&format!("blk.{layer}.{name}")));

    // Where a key is missing, these are what llama.cpp takes.
    let mut config = json!({
        "model_type": model_type,
        "vocab_size": embedding.shape[0],
        "num_hidden_layers": number(layers),
        "num_key_value_heads": null,
        "head_dim": number(head_dim),
        "partial_rotary_factor": rotary_dim / head_dim,
        "rope_scaling": rope_scaling(file, metadata, architecture, tensors.get("rope_freqs.weight"), floats)?,
        "sliding_window": window.map(number),
        "tie_word_embeddings": !has("output.weight"),
        "attention_bias": in_any_layer("attn_q.bias") || in_any_layer("attn_qkv.bias"),
        "mlp_bias": in_any_layer("ffn_up.bias"),
        "use_qk_norm": in_any_layer("attn_q_norm.weight"),
        "mtp_num_hidden_layers": number(heads),
        "num_nextn_predict_layers": number(heads),
        "mlp_only_layers": all_layers.clone().filter(is_dense).collect::<Vec<_>>(),
        "norm_topk_prob": get("expert_weights_norm").map_or(architecture.starts_with("qwen"), |flag| flag != 0.0),
        "n_shared_experts": 0,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1,
        "first_k_dense_replace": 0,
        GGUF_KEY: widths(tensors, all_layers.end),
    });
    KEYS.iter().for_each(|(key, name)| get(key).into_iter().for_each(|value| config[*name] = number(value)));
    if architecture.starts_with("qwen35") {
        let value_heads = need("ssm.time_step_rank")?;
        config["linear_num_value_heads"] = number(value_heads);
        config["linear_value_head_dim"] = number(need("ssm.inner_size")? / value_heads);
        let kind = |layer| if has(&format!("blk.{layer}.ssm_a")) { "linear_attention" } else { "full_attention" };
        config["layer_types"] = all_layers.map(kind).collect();
    }
    if architecture == "deepseek2" {
        // Early files of V3 and R1 don't record their groups.
        if get("expert_group_count").is_none() && get("expert_count") == Some(256.0) {
            config["n_group"] = 8.into();
            config["topk_group"] = 4.into();
        }
        // Newer files give the cache's widths under the plain names.
        let [key, value] = ["key", "value"].map(|kind| {
            get(&format!("attention.{kind}_length_mla")).map_or_else(|| need(&format!("attention.{kind}_length")), Ok)
        });
        (config["qk_nope_head_dim"], config["v_head_dim"]) = (number(key? - rotary_dim), number(value?));
        config["qk_rope_head_dim"] = number(rotary_dim);
        config["partial_rotary_factor"] = Value::Null;
        config["q_lora_rank"] = get("attention.q_lora_rank").filter(|&rank| rank > 0.0).map(number).into();
    }
    const SIGMOID: f64 = 2.0;
    if get("expert_gating_func").map_or(architecture == "deepseek2", |function| function != SIGMOID) {
        config["scoring_func"] = "softmax".into();
    }
    Ok(config)
}

fn rope_scaling(
    file: &str,
    metadata: &Metadata,
    architecture: &str,
    divisors: Option<&TensorEntry>,
    floats: impl Fn(&TensorEntry) -> Result<Vec<f32>, Error>,
) -> Result<Value, Error> {
    let get = |key: &str| metadata.number(&format!("{architecture}.rope.scaling.{key}"));
    let old_factor = metadata.number(&format!("{architecture}.rope.scale_linear"));
    let factor = get("factor").or(old_factor).filter(|&factor| factor != 0.0);
    let kind = metadata.text(&format!("{architecture}.rope.scaling.type")).or(factor.map(|_| "linear"));
    let kind = kind.filter(|&kind| kind != "none");
    let factor = factor.unwrap_or(1.0);
    let refuse = |what: &str| {
        let what = format!("{architecture}.rope.scaling.{what} of {file}");
        Err(Error::Unsupported { what, instead: "use the model's safetensors" })
    };
    let mut multiplier = get("attn_factor").unwrap_or(1.0);
    if multiplier != 1.0 && kind != Some("yarn") {
        return refuse("attn_factor without YaRN");
    }
    // The converter writes a config's `attention_factor` and its `attn_factor` under this one name, though they mean
    // different things. Two values can be told apart: the usual amplitude, and the multiplier that cancels it.
    let usual = 1.0 + 0.1 * libm::log(factor.max(1.0));
    match get("yarn_attn_factor").filter(|_| kind == Some("yarn")) {
        Some(value) if (value * usual - 1.0).abs() < 1e-3 => multiplier *= value,
        Some(value) if (value - usual).abs() >= 1e-3 => return refuse(&format!("yarn_attn_factor = {value}")),
        _ => {}
    }
    Ok(match (kind, divisors) {
        (Some(_), Some(_)) if factor != 1.0 || multiplier != 1.0 => return refuse("factor beside rope_freqs.weight"),
        (_, Some(entry)) => {
            let is_small = entry.dtype == "F32" && entry.bytes <= 4096;
            json!({"rope_type": "divisors", "divisors": if is_small { floats(entry)? } else { Vec::new() }})
        }
        (None, None) => Value::Null,
        (Some(kind), None) => {
            let weight = get("yarn_log_multiplier").map(|tenth| 10.0 * tenth);
            json!({
                "rope_type": kind,
                "factor": factor,
                "original_max_position_embeddings": get("original_context_length"),
                "attn_factor": multiplier,
                "beta_fast": get("yarn_beta_fast"),
                "beta_slow": get("yarn_beta_slow"),
                "mscale": weight,
                "mscale_all_dim": weight,
            })
        }
    })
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
    }
}

//! GGUF's architectures, and the keys of a config that are particular to each.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::view::{View, number};
use crate::Error;

pub(super) const WINDOW: &str = "attention.sliding_window";
pub(super) const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
const KV_HEADS: &str = "attention.head_count_kv";
const MLP_WIDTH: &str = "feed_forward_length";
const CLAMPS: [&str; 2] = ["swiglu_clamp_exp", "swiglu_clamp_shexp"];

type Finish = fn(&View, &mut Value) -> Result<(), Error>;

pub(super) struct Architecture {
    pub name: &'static str,
    pub model_type: &'static str,
    /// The keys that it takes although others refuse them, or refuse a list in them.
    pub honours: &'static [&'static str],
    /// Completes the keys that all architectures have.
    pub finish: Finish,
}

const fn entry(
    name: &'static str,
    model_type: &'static str,
    honours: &'static [&'static str],
    finish: Finish,
) -> Architecture {
    Architecture { name, model_type, honours, finish }
}

const PLAIN: Finish = |_, _| Ok(());

pub(super) const ARCHITECTURES: &[Architecture] = &[
    entry("llama", "llama", &[WINDOW], llama),
    entry("phi3", "phi3", &[WINDOW], PLAIN),
    entry("qwen2", "qwen2", &[], PLAIN),
    entry("qwen3", "qwen3", &[], PLAIN),
    entry("qwen3moe", "qwen3_moe", &[], PLAIN),
    entry("qwen3next", "qwen3_next", &[], gated_delta),
    entry("qwen35", "qwen3_5_text", &[], gated_delta),
    entry("qwen35moe", "qwen3_5_moe_text", &[], gated_delta),
    entry("glm4moe", "glm4_moe", &[], PLAIN),
    entry("glm-dsa", "glm_moe_dsa", &[], glm_dsa),
    entry("deepseek2", "deepseek_v3", &[], deepseek2),
    entry("deepseek32", "deepseek_v32", &[], latent),
    entry("deepseek4", "deepseek_v4", &[WINDOW, CLAMPS[0], CLAMPS[1]], deepseek4),
    entry("minimax-m2", "minimax_m2", &[], PLAIN),
    entry("gpt-oss", "gpt_oss", &[WINDOW], gpt_oss),
    entry("gemma4", "gemma4_text", &[WINDOW, WINDOW_PATTERN, KV_HEADS, MLP_WIDTH, "final_logit_softcapping"], gemma4),
];

/// For a refusal.
pub(super) fn all() -> &'static str {
    static ALL: LazyLock<String> =
        LazyLock::new(|| format!("{} are", Vec::from_iter(ARCHITECTURES.iter().map(|it| it.name)).join(", ")));
    &ALL
}

/// Mixtral goes by this name too.
fn llama(view: &View, config: &mut Value) -> Result<(), Error> {
    if view.get("expert_count") > Some(0.0) {
        config["model_type"] = "mixtral".into();
    }
    Ok(())
}

fn gated_delta(view: &View, config: &mut Value) -> Result<(), Error> {
    let value_heads = view.need("ssm.time_step_rank")?;
    config["linear_num_value_heads"] = number(value_heads);
    config["linear_value_head_dim"] = number(view.need("ssm.inner_size")? / value_heads);
    let kind = |layer| if view.has(layer, "ssm_a") { "linear_attention" } else { "full_attention" };
    config["layer_types"] = view.layers().map(kind).collect();
    Ok(())
}

fn latent(view: &View, config: &mut Value) -> Result<(), Error> {
    // Newer files give the cache's widths under the plain names.
    let width = |kind: &str| {
        view.get(&format!("attention.{kind}_length_mla"))
            .map_or_else(|| view.need(&format!("attention.{kind}_length")), Ok)
    };
    let rotary_dim = view.need("rope.dimension_count")?;
    config["qk_nope_head_dim"] = number(width("key")? - rotary_dim);
    config["v_head_dim"] = number(width("value")?);
    config["qk_rope_head_dim"] = number(rotary_dim);
    config["partial_rotary_factor"] = Value::Null;
    config["q_lora_rank"] = view.get("attention.q_lora_rank").filter(|&rank| rank > 0.0).map(number).into();
    Ok(())
}

/// DeepSeek-V2 and V3, Kimi-K2 and GLM-4.7-Flash.
fn deepseek2(view: &View, config: &mut Value) -> Result<(), Error> {
    // Early files of V3 and R1 don't record their groups.
    if view.get("expert_group_count").is_none() && view.get("expert_count") == Some(256.0) {
        config["n_group"] = 8.into();
        config["topk_group"] = 4.into();
    }
    // Nor do those of GLM-4.7-Flash record their sigmoid, but only that has a bias.
    if config["scoring_func"].is_null() && !view.layers().any(|layer| view.has(layer, "exp_probs_b.bias")) {
        config["scoring_func"] = "softmax".into();
    }
    latent(view, config)
}

fn glm_dsa(view: &View, config: &mut Value) -> Result<(), Error> {
    // Early files of GLM-5.2 have no list, and copies of indexers in every layer. Only its context tells it from GLM-5.
    let shares = view.get("context_length") >= Some(1_048_576.0);
    let by_custom = |layer: usize| view.has(layer, "indexer.attn_k.weight") && (!shares || layer < 2 || layer % 4 == 2);
    let has_own = |layer| view.of_layer("attention.indexer.types", layer).map_or(by_custom(layer), |flag| flag != 0.0);
    config["indexer_types"] = view.layers().map(|layer| if has_own(layer) { "full" } else { "shared" }).collect();
    latent(view, config)
}

fn deepseek4(view: &View, config: &mut Value) -> Result<(), Error> {
    let mut types = Vec::new();
    for layer in view.layers() {
        let biases = view.tensor(layer, "attn_compressor_ape.weight");
        let kind = match biases {
            None => "sliding_attention",
            Some(_) if view.has(layer, "indexer.proj.weight") => "compressed_sparse_attention",
            Some(_) => "heavily_compressed_attention",
        };
        biases.into_iter().for_each(|biases| config["compress_rates"][kind] = biases.shape[0].into());
        types.push(kind);
    }
    config["layer_types"] = types.into();
    config["sliding_window"] = number(view.need(WINDOW)?);
    config["q_lora_rank"] = number(view.need("attention.q_lora_rank")?);
    let limit = view.of_layer(CLAMPS[0], 0).ok_or_else(|| view.lacks(&view.full(CLAMPS[0])))?;
    let differs = |key: &&str| view.layers().any(|layer| view.of_layer(key, layer).is_some_and(|its| its != limit));
    if let Some(key) = CLAMPS.into_iter().find(differs) {
        let what = format!("a value for each layer in {} of {}", view.full(key), view.file);
        return Err(Error::Unsupported { what, instead: "one for all is" });
    }
    config["swiglu_limit"] = limit.into();
    Ok(())
}

fn gpt_oss(_: &View, config: &mut Value) -> Result<(), Error> {
    // The model's own config says so, and GGUF has no key for it.
    if config["rope_scaling"]["rope_type"] == "yarn" {
        config["rope_scaling"]["truncate"] = false.into();
    }
    Ok(())
}

fn gemma4(view: &View, config: &mut Value) -> Result<(), Error> {
    let slides = |layer: usize| view.list(WINDOW_PATTERN).get(layer).is_some_and(|&flag| flag != 0.0);
    let [full_dim, sliding_dim] = [view.need("attention.key_length")?, view.need("attention.key_length_swa")?];
    for layer in view.layers() {
        let kv_heads = view.of_layer(KV_HEADS, layer).ok_or_else(|| view.lacks(&view.full(KV_HEADS)))?;
        let head_dim = if slides(layer) { sliding_dim } else { full_dim };
        config["per_layer_config"][layer.to_string()] =
            json!({"head_dim": number(head_dim), "num_key_value_heads": number(kv_heads)});
    }
    let kind = |layer| if slides(layer) { "sliding_attention" } else { "full_attention" };
    config["layer_types"] = view.layers().map(kind).collect();
    config["sliding_window"] = number(view.need(WINDOW)?);
    let has_values = |layer| view.has(layer, "attn_v.weight") || view.has(layer, "attn_qkv.weight");
    let holders = view.layers().end.saturating_sub(view.get("attention.shared_kv_layers").unwrap_or(0.0) as usize);
    config["attention_k_eq_v"] = (!(0..holders).all(has_values)).into();
    // Any other list of widths won't match the tensors' shapes.
    if let [first, .., last] = view.list(MLP_WIDTH) {
        config["intermediate_size"] = number(*first);
        config["use_double_wide_mlp"] = (last != first).into();
    }
    let mut full = config["rope_scaling"].take();
    full["rope_theta"] = config["rope_theta"].take();
    let sliding_share = view.get("rope.dimension_count_swa").map(|dim| dim / sliding_dim);
    let sliding = json!({"rope_theta": view.get("rope.freq_base_swa"), "partial_rotary_factor": sliding_share});
    config["rope_parameters"] = json!({"full_attention": full, "sliding_attention": sliding});
    config["hidden_size_per_layer_input"] = number(view.get("embedding_length_per_layer_input").unwrap_or(0.0));
    // For NVFP4 the converter multiplies the router's scales into the weights' own, and both have one name.
    let is_folded = |layer: &usize| view.tensor(*layer, "ffn_down_exps.weight").is_some_and(|it| it.dtype == "NVFP4");
    config["layers_without_expert_scales"] = view.layers().filter(is_folded).collect();
    config["enable_moe_block"] = view.has(0, "ffn_gate_inp.weight").into();
    config["final_logit_softcapping"] = view.get("final_logit_softcapping").filter(|&cap| cap != 0.0).into();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_families_know_which_of_them_have_an_architecture() {
        let has_gguf = |name: &str| baton_model::has_gguf(&json!({"model_type": name}));
        assert!(ARCHITECTURES.iter().all(|it| has_gguf(it.model_type)));
        assert!(!["smollm3", "idefics3", "bert", "t5"].into_iter().any(has_gguf));
    }
}

//! What configs are read as, and what is refused.

use serde_json::{Value, json};

use crate::rope::Scaling;
use crate::{Error, ModelSpec};

pub fn published(name: &str) -> ModelSpec {
    let path = format!("{}/../../tests/fixtures/configs/{name}.json", env!("CARGO_MANIFEST_DIR"));
    ModelSpec::parse(&std::fs::read_to_string(path).unwrap()).unwrap()
}

/// SmolLM2-135M's shape, with `changes`.
pub fn config(changes: Value) -> Result<ModelSpec, Error> {
    let mut json = json!({
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true,
    });
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelSpec::parse(&json.to_string())
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let int4 = json!({"weights": {"num_bits": 4, "type": "float", "strategy": "group"}});
    let sparse = |changes: Value| {
        let mut json = json!({"model_type": "glm4_moe", "n_routed_experts": 8, "moe_intermediate_size": 64});
        json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        json
    };
    for (changes, name) in [
        (json!({"model_type": "gpt2"}), "gpt2"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "SequenceClassification"),
        (json!({"rope_scaling": {"type": "longrope", "factor": 4}, "max_position_embeddings": 9}), "short_factor"),
        (json!({"rope_scaling": {"type": "linear", "factor": 0}}), "positive"),
        (json!({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}), "dynamic"),
        (json!({"rope_scaling": {"factor": 2}}), "RoPE scaling"),
        (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}), "low_freq_factor"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"rope_interleaved": true}), "rope_interleaved"),
        (json!({"sliding_window": 4096}), "sliding_window"),
        (json!({"quantization_config": {"quant_method": "hqq"}}), "hqq"),
        (json!({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}), "e5m2"),
        (json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 128]}}), "block size"),
        (json!({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"a": int4}}}), "4-bit"),
        (sparse(json!({"scoring_func": "softmax"})), "softmax"),
        (sparse(json!({"n_group": 3, "num_experts_per_tok": 2})), "n_group"),
        (sparse(json!({"n_group": 4, "num_experts_per_tok": 3})), "num_experts_per_tok"),
        (sparse(json!({"n_routed_experts": 1 << 20})), "number of experts"),
        (sparse(json!({"model_type": "deepseek_v3", "kv_lora_rank": 1024})), "kv_lora_rank"),
        (json!({"num_hidden_layers": 1, "layer_types": ["linear_attention"]}), "linear_attention"),
        (json!({"num_key_value_heads": 2}), "num_key_value_heads"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_hidden_layers": 1u64 << 50}), "num_hidden_layers"),
        (json!({"model_type": "granitemoe", "num_local_experts": 4, "logits_scaling": 0}), "logits_scaling"),
        (json!({"model_type": "smollm3", "no_rope_layers": [1, 0]}), "no_rope_layers"),
        (json!({"final_logit_softcapping": 30}), "final_logit_softcapping"),
        (json!({"model_type": "gemma4_text", "num_kv_shared_layers": 26}), "num_kv_shared_layers"),
        (json!({"model_type": "gemma4_text", "num_kv_shared_layers": 30}), "num_kv_shared_layers"),
        (json!({"model_type": "gemma4_text", "vocab_size_per_layer_input": 7}), "vocab_size_per_layer_input"),
        (sparse(json!({"model_type": "gpt_oss", "num_key_value_heads": 3, "swiglu_limit": -1})), "swiglu_limit"),
        (sparse(json!({"model_type": "minimax_m2", "qk_norm_type": "per_head"})), "per_head"),
        (sparse(json!({"model_type": "glm_moe_dsa", "index_n_heads": 4000})), "index_n_heads"),
        (sparse(json!({"model_type": "glm_moe_dsa", "index_topk_pattern": "SF"})), "first layer"),
        (sparse(json!({"model_type": "glm_moe_dsa", "q_lora_rank": null})), "q_lora_rank"),
        (sparse(json!({"model_type": "deepseek_v4", "compress_ratios": vec![7; 30]})), "layer type 7"),
        (sparse(json!({"model_type": "deepseek_v4", "compress_ratios": [4]})), "too short"),
        (sparse(json!({"model_type": "deepseek_v4", "compress_ratios": vec![4; 30], "hc_mult": 9})), "hc_mult"),
        (json!({"model_type": "gemma3_text", "hidden_activation": "relu"}), "hidden_activation"),
        (json!({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5}}), "rope_parameters"),
        (json!({"hidden_size": "wide"}), "hidden_size"),
    ] {
        let message = config(changes).unwrap_err().to_string();
        assert!(message.contains(name), "{message}");
    }
}

#[test]
fn windows_follow_each_family() {
    let windows = |mut changes: Value| {
        changes["num_hidden_layers"] = 2.into();
        config(changes).unwrap().layers.iter().map(|layer| layer.mixer.body.caches()[0].window()).collect::<Vec<_>>()
    };
    assert_eq!(windows(json!({})), [None, None]);
    assert_eq!(windows(json!({"model_type": "mistral"})), [Some(4096); 2]);
    assert_eq!(windows(json!({"model_type": "mistral", "sliding_window": null})), [None, None]);
    assert_eq!(windows(json!({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1})), [None, None]);
    let sliding =
        json!({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1, "use_sliding_window": true});
    assert_eq!(windows(sliding), [None, Some(9)]);
}

#[test]
fn old_and_new_rope_layouts_agree() {
    let old = config(json!({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}})).unwrap();
    let new = config(json!({"rope_parameters": {"rope_theta": 500.0, "rope_type": "linear", "factor": 2}})).unwrap();
    let rope = old.layers[0].mixer.body.rope().unwrap();
    assert_eq!((rope.theta, &rope.scaling), (500.0, &Some(Scaling::Linear { factor: 2.0 })));
    assert_eq!(old, new);
}

#[test]
fn gemma_s_old_and_new_layouts_agree() {
    let old = json!({
        "model_type": "gemma3_text", "num_hidden_layers": 2, "sliding_window_pattern": 2,
        "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8},
    });
    let new = json!({
        "model_type": "gemma3_text", "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50},
            "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 1e6},
        },
    });
    assert_eq!(config(old).unwrap(), config(new).unwrap());
}

#[test]
fn long_rope_takes_its_short_factors_only_for_a_context_that_needs_no_others() {
    let phi3 = include_str!("../../../../tests/fixtures/tiny/phi3/config.json");
    let original = serde_json::from_str::<Value>(phi3).unwrap()["original_max_position_embeddings"].as_u64().unwrap();
    let served = |config: &str, context| crate::config_for_context(config.into(), context as usize).unwrap();
    assert_eq!(served(phi3, original + 1), phi3);
    let mut short: Value = serde_json::from_str(phi3).unwrap();
    short["rope_parameters"]["long_factor"] = short["rope_parameters"]["short_factor"].clone();
    assert_eq!(ModelSpec::parse(&served(phi3, original)).unwrap(), ModelSpec::parse(&short.to_string()).unwrap());
    let llama = include_str!("../../../../tests/fixtures/tiny/llama/config.json");
    assert_eq!(served(llama, 1), llama);
}

#[test]
fn an_eagle3_head_may_keep_its_model_s_type_and_unused_window_but_must_fit_the_model() {
    let model = include_str!("../../../../tests/fixtures/tiny/llama/config.json");
    let with = |changes: Value| {
        let mut head: Value =
            serde_json::from_str(include_str!("../../../../tests/fixtures/eagle3/original/config.json")).unwrap();
        head.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        crate::config_with_head(model, &head.to_string()).map(|config| ModelSpec::parse(&config).unwrap())
    };
    let copied = json!({"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": false});
    assert_eq!(with(copied).unwrap(), with(json!({})).unwrap());
    assert_eq!(with(json!({"eagle_config": null})).unwrap().mtp.eagle.unwrap().taps, [2, 2, 2]);
    for (changes, words) in [
        (json!({"hidden_size": 64}), "hidden_size"),
        (json!({"num_hidden_layers": 2}), "one layer"),
        (json!({"eagle_aux_hidden_state_layer_ids": [1, 6]}), "lacks"),
        (json!({"draft_vocab_size": 271}), "draft_vocab_size"),
    ] {
        assert!(with(changes).unwrap_err().to_string().contains(words), "{words}");
    }
}

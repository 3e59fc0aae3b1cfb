//! A model's `config.json`, checked. An option that changes the arithmetic is honoured or refused by name.

mod families;
mod keys;
mod rope;
mod storage;

use baton_wire::Assignment;
use keys::invalid;
pub use rope::Rope;
pub use storage::Storage;
pub(crate) use storage::{GGUF_KEY, Widths};

use crate::Error;

/// No dimension of a real model comes near this, and it keeps products of two and all positions far from overflow.
const MAX_DIMENSION: usize = 1 << 24;
pub(crate) const MAX_LAYERS: usize = 4096;
/// As the back ends have them, which `baton-stage` asserts.
pub const MAX_HEAD_DIM: usize = 256;
pub const MAX_LATENT_DIM: usize = 576;
pub const MAX_EXPERTS: usize = 1024;

/// Every supported family is one decoder with different options.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub vocab: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub kinds: Vec<LayerKind>,
    /// The shape of the recurrent layers, if there are any.
    pub delta: Option<DeltaConfig>,
    /// Attention is latent.
    pub latent: Option<LatentConfig>,
    pub experts: Option<ExpertConfig>,
    /// The config says that there is an MTP head. Only the tensors can say for sure.
    pub claims_mtp: bool,
    /// It is stored as one more layer, rather than under `mtp.`.
    pub mtp_follows_layers: bool,
    /// Multiplies the product of a query and a key.
    pub score_scale: f32,
    /// Each query head has a gate for its output.
    pub attention_gate: bool,
    /// Added to the weights of every norm but the recurrent layers' own.
    pub norm_offset: f32,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: bool,
    /// The LM head is the embedding table.
    pub tied: bool,
    pub storage: Storage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LayerKind {
    Attention {
        window: Option<usize>,
    },
    /// Gated DeltaNet.
    Recurrent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaConfig {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub taps: usize,
}

/// Keys and values are made from one short vector for each token, and only that and one rotated key are cached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentConfig {
    /// Queries may pass through a short vector too.
    pub query_rank: Option<usize>,
    pub rank: usize,
    /// The columns of a head that don't turn. They come first.
    pub still_dim: usize,
    pub value_dim: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExpertConfig {
    /// Whether each layer has experts in place of its dense FFN.
    pub sparse: Vec<bool>,
    pub count: usize,
    /// All of them, unless this is the config of a shard.
    pub held: usize,
    pub chosen: usize,
    pub width: usize,
    /// Of the expert that every token uses, or 0. It may have a gate.
    pub shared_width: usize,
    pub shared_gate: bool,
    /// Scores are sigmoids, with a bias for the choice, instead of a softmax.
    pub sigmoid: bool,
    pub groups: usize,
    pub chosen_groups: usize,
    /// The chosen scores are divided by their sum, before they are scaled.
    pub normalize: bool,
    pub scale: f32,
}

impl ModelConfig {
    /// Missing options take the defaults that transformers gives them.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let config = families::parse(&serde_json::from_str(text).map_err(invalid)?)?;
        config.check()?;
        Ok(config)
    }

    /// The config that a stage is given. A stored LM head counts, as in transformers, even if the text says "tied".
    pub fn assigned(assignment: &Assignment) -> Result<Self, Error> {
        let config = Self::parse(&assignment.config)?;
        let has_head = assignment.weights.tensors.iter().any(|entry| entry.name == crate::names::LM_HEAD);
        Ok(Self { tied: config.tied && !has_head, ..config })
    }

    /// If that layer has any. The one after the last is the MTP head, which does in any model with experts.
    pub fn experts_of(&self, layer: usize) -> Option<&ExpertConfig> {
        self.experts.as_ref().filter(|experts| *experts.sparse.get(layer).unwrap_or(&true))
    }

    pub fn layers(&self) -> usize {
        self.kinds.len()
    }

    fn check(&self) -> Result<(), Error> {
        let delta =
            self.delta.unwrap_or(DeltaConfig { key_heads: 1, value_heads: 1, key_dim: 1, value_dim: 1, taps: 1 });
        let mut bounds = vec![
            ("vocab_size", self.vocab, 1, MAX_DIMENSION),
            ("hidden_size", self.hidden, 1, MAX_DIMENSION),
            ("intermediate_size", self.intermediate, 1, MAX_DIMENSION),
            ("num_attention_heads", self.heads, 1, MAX_DIMENSION / MAX_HEAD_DIM),
            ("num_key_value_heads", self.kv_heads, 1, self.heads),
            ("head_dim", self.head_dim, 2, MAX_HEAD_DIM),
            ("head_dim times partial_rotary_factor", self.rope.dim, 2, self.head_dim),
            ("max_position_embeddings", self.max_positions, 2, MAX_DIMENSION),
            ("linear_num_value_heads", delta.value_heads, 1, 4096),
            ("linear_num_key_heads", delta.key_heads, 1, delta.value_heads),
            ("linear_key_head_dim", delta.key_dim, 1, 1024),
            ("linear_value_head_dim", delta.value_dim, 1, 1024),
            ("linear_conv_kernel_dim", delta.taps, 1, 64),
        ];
        if let Some(latent) = self.latent {
            bounds.extend([
                ("q_lora_rank", latent.query_rank.unwrap_or(1), 1, MAX_DIMENSION),
                ("kv_lora_rank", latent.rank, 2, MAX_LATENT_DIM.saturating_sub(self.rope.dim)),
                ("qk_nope_head_dim", latent.still_dim, 1, MAX_HEAD_DIM),
                ("v_head_dim", latent.value_dim, 1, MAX_HEAD_DIM),
            ]);
        }
        if let Some(experts) = &self.experts {
            let in_reach = (experts.count / experts.groups.max(1)).saturating_mul(experts.chosen_groups);
            bounds.extend([
                ("the number of experts", experts.count, 1, MAX_EXPERTS),
                ("moe_intermediate_size", experts.width, 1, MAX_DIMENSION),
                ("the width of the shared experts", experts.shared_width, 0, MAX_DIMENSION),
                ("n_group", experts.groups, 1, (experts.count / 2).max(1)),
                ("topk_group", experts.chosen_groups, 1, experts.groups),
                ("num_experts_per_tok", experts.chosen, 1, in_reach),
            ]);
        }
        for (name, value, least, most) in bounds {
            if !(least..=most).contains(&value) {
                return Err(invalid(format!("{name} is {value}, and must be from {least} to {most}")));
            }
        }
        let rules = [
            (self.heads.is_multiple_of(self.kv_heads), "num_key_value_heads must divide num_attention_heads"),
            (
                delta.value_heads.is_multiple_of(delta.key_heads),
                "linear_num_key_heads must divide linear_num_value_heads",
            ),
            (
                self.head_dim.is_multiple_of(2) && self.rope.dim.is_multiple_of(2),
                "head_dim and its rotated part must be even",
            ),
            (self.norm_epsilon >= 0.0 && self.norm_epsilon.is_finite(), "rms_norm_eps must be finite and not negative"),
            (
                self.rope.is_sound(),
                "rope_theta and the RoPE scaling's factors must be positive, and high_freq_factor the larger",
            ),
            (self.latent.is_none_or(|latent| latent.rank.is_multiple_of(2)), "kv_lora_rank must be even"),
            (
                self.experts.iter().all(|experts| experts.count.is_multiple_of(experts.groups)),
                "n_group must divide the number of experts",
            ),
            (!self.kinds.contains(&LayerKind::Attention { window: Some(0) }), "sliding_window must be positive"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(invalid(rule)))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// SmolLM2-135M's shape, with `changes`.
    pub fn config(changes: Value) -> Result<ModelConfig, Error> {
        let mut json = json!({
            "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
            "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true,
        });
        json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        ModelConfig::parse(&json.to_string())
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        let int4 = json!({"weights": {"num_bits": 4, "type": "int", "strategy": "group"}});
        let sparse = |changes: Value| {
            let mut json = json!({"model_type": "glm4_moe", "n_routed_experts": 8, "moe_intermediate_size": 64});
            json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            json
        };
        for (changes, name) in [
            (json!({"model_type": "gpt2"}), "gpt2"),
            (json!({"architectures": ["LlamaForSequenceClassification"]}), "SequenceClassification"),
            (json!({"rope_scaling": {"type": "longrope", "factor": 4}}), "longrope"),
            (json!({"rope_scaling": {"type": "linear", "factor": 0}}), "positive"),
            (json!({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}), "dynamic"),
            (json!({"rope_scaling": {"factor": 2}}), "RoPE scaling"),
            (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}), "low_freq_factor"),
            (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"rope_interleaved": true}), "rope_interleaved"),
            (json!({"sliding_window": 4096}), "sliding_window"),
            (json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
            (json!({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}), "e5m2"),
            (json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 128]}}), "block size"),
            (
                json!({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"a": int4}}}),
                "4-bit",
            ),
            (sparse(json!({"scoring_func": "softmax"})), "softmax"),
            (sparse(json!({"n_group": 3, "num_experts_per_tok": 2})), "n_group"),
            (sparse(json!({"n_group": 4, "num_experts_per_tok": 3})), "num_experts_per_tok"),
            (sparse(json!({"n_routed_experts": 1 << 20})), "number of experts"),
            (sparse(json!({"model_type": "deepseek_v3", "kv_lora_rank": 1024})), "kv_lora_rank"),
            (json!({"num_hidden_layers": 1, "layer_types": ["linear_attention"]}), "linear_attention"),
            (json!({"num_key_value_heads": 2}), "num_key_value_heads"),
            (json!({"num_attention_heads": 0}), "num_attention_heads"),
            (json!({"num_hidden_layers": 1u64 << 50}), "num_hidden_layers"),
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
            let window = |kind| if let LayerKind::Attention { window } = kind { window } else { panic!("{kind:?}") };
            config(changes).unwrap().kinds.into_iter().map(window).collect::<Vec<_>>()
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
        let new =
            config(json!({"rope_parameters": {"rope_theta": 500.0, "rope_type": "linear", "factor": 2}})).unwrap();
        assert_eq!((old.rope.theta, &old.rope.scaling), (500.0, &Some(rope::Scaling::Linear { factor: 2.0 })));
        assert_eq!(old, new);
    }
}

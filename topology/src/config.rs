//! A model's `config.json`, checked. An option that changes the arithmetic is honoured or refused by name.

use serde::Deserialize;
use serde_json::Value;

use crate::Error;

/// No dimension of a real model comes near this, and it keeps products of two and all positions far from overflow.
const MAX_DIMENSION: usize = 1 << 24;
const MAX_LAYERS: usize = 4096;
const MAX_HEAD_DIM: usize = 256;

/// Every supported family is one decoder with different options.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub vocab: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many of a head's leading columns RoPE turns.
    pub rotary_dim: usize,
    pub kinds: Vec<LayerKind>,
    /// The shape of the recurrent layers, if there are any.
    pub delta: Option<DeltaConfig>,
    /// What the names of the trunk's tensors begin with.
    pub prefix: &'static str,
    /// The config says that there is an MTP head. Only the tensors can say for sure.
    pub claims_mtp: bool,
    /// Each query head has a gate for its output.
    pub attention_gate: bool,
    /// Added to the weights of every norm but the recurrent layers' own.
    pub norm_offset: f32,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    pub rope_theta: f64,
    pub rope_scaling: Option<RopeScaling>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: bool,
    /// The LM head is the embedding table.
    pub tied: bool,
    /// Of one weight, as the config declares it.
    pub weight_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LayerKind {
    Attention {
        window: Option<usize>,
    },
    /// Gated DeltaNet.
    Recurrent,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct DeltaConfig {
    #[serde(rename = "linear_num_key_heads")]
    pub key_heads: usize,
    #[serde(rename = "linear_num_value_heads")]
    pub value_heads: usize,
    #[serde(rename = "linear_key_head_dim")]
    pub key_dim: usize,
    #[serde(rename = "linear_value_head_dim")]
    pub value_dim: usize,
    #[serde(rename = "linear_conv_kernel_dim")]
    pub taps: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
pub enum RopeScaling {
    Linear { factor: f64 },
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_max_position_embeddings: f64 },
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen35,
}

#[derive(Deserialize)]
struct Raw {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    full_attention_interval: Option<usize>,
    mtp_num_hidden_layers: Option<usize>,
}

impl ModelConfig {
    /// Missing options take the defaults that transformers gives them.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let json: Value = serde_json::from_str(text).map_err(invalid)?;
        let family = family(&json)?;
        refuse_other_arithmetic(&json)?;
        // A checkpoint with a vision tower nests its language model. The tower is never loaded.
        let (nested, tied) = (json["model_type"] == "qwen3_5", json["tie_word_embeddings"] == true);
        let json = if nested { json["text_config"].clone() } else { json };
        refuse_other_arithmetic(&json)?;
        let mut raw: Raw = serde_path_to_error::deserialize(&json).map_err(invalid)?;
        // Null means no window, but a missing key means the default one.
        if family != Family::Llama && json.get("sliding_window").is_none() {
            raw.sliding_window = Some(4096);
        }
        let (rope_theta, rope_scaling, rotary_share) = rope(&json, family)?;
        let (hybrid, kinds) = (family == Family::Qwen35, kinds(family, &raw)?);
        let delta = kinds.contains(&LayerKind::Recurrent).then(|| serde_path_to_error::deserialize(&json));
        let head_dim = raw.head_dim.unwrap_or(match family {
            Family::Qwen3 => 128,
            Family::Qwen35 => 256,
            _ => raw.hidden_size / raw.num_attention_heads.max(1),
        });
        let attention_bias =
            matches!(family, Family::Llama | Family::Qwen3 | Family::Qwen35) && raw.attention_bias == Some(true);
        let config = Self {
            vocab: raw.vocab_size,
            hidden: raw.hidden_size,
            intermediate: raw.intermediate_size,
            heads: raw.num_attention_heads,
            kv_heads: raw.num_key_value_heads.unwrap_or(match family {
                Family::Mistral if json.get("num_key_value_heads").is_none() => 8,
                _ => raw.num_attention_heads,
            }),
            head_dim,
            rotary_dim: (head_dim as f64 * rotary_share) as usize,
            kinds,
            delta: delta.transpose().map_err(invalid)?,
            prefix: if nested { "model.language_model" } else { "model" },
            claims_mtp: hybrid && raw.mtp_num_hidden_layers > Some(0),
            attention_gate: hybrid,
            norm_offset: if hybrid { 1.0 } else { 0.0 },
            max_positions: raw.max_position_embeddings.unwrap_or(match family {
                Family::Llama => 2048,
                Family::Mistral => 131_072,
                Family::Qwen2 | Family::Qwen3 | Family::Qwen35 => 32_768,
            }),
            norm_epsilon: raw.rms_norm_eps.unwrap_or(1e-6),
            rope_theta,
            rope_scaling,
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: family == Family::Llama && raw.mlp_bias == Some(true),
            qk_norm: hybrid || family == Family::Qwen3,
            tied: tied || raw.tie_word_embeddings == Some(true),
            weight_bytes: if json["dtype"] == "float32" || json["torch_dtype"] == "float32" { 4 } else { 2 },
        };
        config.check()?;
        Ok(config)
    }

    pub fn layers(&self) -> usize {
        self.kinds.len()
    }

    fn check(&self) -> Result<(), Error> {
        let delta =
            self.delta.unwrap_or(DeltaConfig { key_heads: 1, value_heads: 1, key_dim: 1, value_dim: 1, taps: 1 });
        for (name, value, least, most) in [
            ("vocab_size", self.vocab, 1, MAX_DIMENSION),
            ("hidden_size", self.hidden, 1, MAX_DIMENSION),
            ("intermediate_size", self.intermediate, 1, MAX_DIMENSION),
            ("num_attention_heads", self.heads, 1, MAX_DIMENSION / MAX_HEAD_DIM),
            ("num_key_value_heads", self.kv_heads, 1, self.heads),
            ("head_dim", self.head_dim, 2, MAX_HEAD_DIM),
            ("head_dim times partial_rotary_factor", self.rotary_dim, 2, self.head_dim),
            ("max_position_embeddings", self.max_positions, 2, MAX_DIMENSION),
            ("linear_num_value_heads", delta.value_heads, 1, 4096),
            ("linear_num_key_heads", delta.key_heads, 1, delta.value_heads),
            ("linear_key_head_dim", delta.key_dim, 1, 1024),
            ("linear_value_head_dim", delta.value_dim, 1, 1024),
            ("linear_conv_kernel_dim", delta.taps, 1, 64),
        ] {
            if !(least..=most).contains(&value) {
                return Err(invalid(format!("{name} is {value}, and must be from {least} to {most}")));
            }
        }
        let positive = |values: &[f64]| values.iter().all(|value| *value > 0.0);
        let scaling_is_sound = match self.rope_scaling {
            None => true,
            Some(RopeScaling::Linear { factor }) => factor > 0.0,
            Some(RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: length,
            }) => positive(&[factor, low, length]) && high >= low,
        };
        let rules = [
            (self.heads.is_multiple_of(self.kv_heads), "num_key_value_heads must divide num_attention_heads"),
            (
                delta.value_heads.is_multiple_of(delta.key_heads),
                "linear_num_key_heads must divide linear_num_value_heads",
            ),
            (
                self.head_dim.is_multiple_of(2) && self.rotary_dim.is_multiple_of(2),
                "head_dim and its rotated part must be even",
            ),
            (self.norm_epsilon >= 0.0 && self.norm_epsilon.is_finite(), "rms_norm_eps must be finite and not negative"),
            (self.rope_theta > 0.0, "rope_theta must be positive"),
            (scaling_is_sound, "the RoPE scaling's factors must be positive, and high_freq_factor the larger"),
            (!self.kinds.contains(&LayerKind::Attention { window: Some(0) }), "sliding_window must be positive"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(invalid(rule)))
    }
}

fn invalid(reason: impl ToString) -> Error {
    Error::Config(reason.to_string())
}

fn family(json: &Value) -> Result<Family, Error> {
    let instead = "Baton runs causal language models of the types llama, mistral, qwen2, qwen3 and qwen3_5";
    let family = match json["model_type"].as_str() {
        Some("llama") => Family::Llama,
        Some("mistral") => Family::Mistral,
        Some("qwen2") => Family::Qwen2,
        Some("qwen3") => Family::Qwen3,
        Some("qwen3_5" | "qwen3_5_text") => Family::Qwen35,
        _ => return Err(Error::Unsupported { what: format!("model_type {}", json["model_type"]), instead }),
    };
    match json["architectures"][0].as_str() {
        Some(name) if !name.ends_with("ForCausalLM") && name != "Qwen3_5ForConditionalGeneration" => {
            Err(Error::Unsupported { what: format!("{name:?}"), instead })
        }
        _ => Ok(family),
    }
}

fn refuse_other_arithmetic(json: &Value) -> Result<(), Error> {
    let options = [
        ("hidden_act", Value::from("silu"), "only silu is"),
        ("rope_interleaved", false.into(), "only the half-split rotation is"),
        ("quantization_config", Value::Null, "use the unquantised checkpoint, with --quantization q8_0"),
        ("attn_logit_softcapping", Value::Null, "use a model without it"),
        ("final_logit_softcapping", Value::Null, "use a model without it"),
        ("dual_chunk_attention_config", Value::Null, "use a model without it"),
        ("llama_4_scaling", Value::Null, "use a model without it"),
        ("attn_output_gate", true.into(), "only gated attention is, where a model has the option"),
        ("output_gate_type", "swish".into(), "only swish is"),
        ("mtp_use_dedicated_embeddings", false.into(), "only an MTP head that shares the trunk's is"),
        ("is_causal", true.into(), "only causal attention is"),
    ];
    for (name, supported, instead) in options {
        if !json[name].is_null() && json[name] != supported {
            let what = if json[name].is_object() { name.to_owned() } else { format!("{name} = {}", json[name]) };
            return Err(Error::Unsupported { what, instead });
        }
    }
    Ok(())
}

/// Older configs spread these over `rope_theta` and `rope_scaling`; newer ones gather them in `rope_parameters`.
/// Returns theta, the scaling, and the share of a head that turns.
fn rope(json: &Value, family: Family) -> Result<(f64, Option<RopeScaling>, f64), Error> {
    let mut options = serde_json::Map::new();
    for name in ["rope_theta", "partial_rotary_factor"] {
        options.insert(name.into(), json[name].clone());
    }
    for name in ["rope_parameters", "rope_scaling"] {
        match &json[name] {
            Value::Null => {}
            Value::Object(group) if group.values().any(Value::is_object) => {
                return Err(Error::Unsupported { what: format!("{name} by layer type"), instead: "one set is" });
            }
            Value::Object(group) => options.extend(group.iter().map(|(key, value)| {
                (
                    if key == "type" && !group.contains_key("rope_type") { "rope_type" } else { key }.into(),
                    value.clone(),
                )
            })),
            _ => return Err(invalid(format!("{name} must be an object"))),
        }
    }
    let options = Value::Object(options);
    let partial = &options["partial_rotary_factor"];
    let share = match (family, partial.as_f64()) {
        (Family::Qwen35, Some(share)) => share,
        (Family::Qwen35, None) if partial.is_null() => 0.25,
        (_, share) if partial.is_null() || share == Some(1.0) => 1.0,
        _ => {
            let what = format!("partial_rotary_factor = {partial}");
            return Err(Error::Unsupported { what, instead: "this model_type turns whole heads" });
        }
    };
    let theta: Option<f64> =
        Deserialize::deserialize(&options["rope_theta"]).map_err(|e| invalid(format!("rope_theta: {e}")))?;
    let scaling = match &options["rope_type"] {
        kind if kind == "default" || (kind.is_null() && options["factor"].is_null()) => None,
        kind if kind == "linear" || kind == "llama3" => {
            Some(RopeScaling::deserialize(&options).map_err(|error| invalid(format!("RoPE scaling: {error}")))?)
        }
        kind => {
            return Err(Error::Unsupported { what: format!("RoPE scaling {kind}"), instead: "linear and llama3 are" });
        }
    };
    Ok((theta.unwrap_or(10_000.0), scaling, share))
}

fn kinds(family: Family, raw: &Raw) -> Result<Vec<LayerKind>, Error> {
    let layers = raw.num_hidden_layers;
    if !(1..=MAX_LAYERS).contains(&layers) {
        return Err(invalid(format!("num_hidden_layers is {layers}, and must be from 1 to {MAX_LAYERS}")));
    }
    let (window, first) = match family {
        // transformers would pass over the window, and other servers would apply it.
        Family::Llama if raw.sliding_window.is_some() => {
            return Err(Error::Unsupported {
                what: "sliding_window in a llama model".into(),
                instead: "it is in mistral",
            });
        }
        Family::Llama => (None, 0),
        Family::Mistral => (raw.sliding_window, 0),
        _ => (raw.sliding_window.filter(|_| raw.use_sliding_window == Some(true)), raw.max_window_layers.unwrap_or(28)),
    };
    let Some(kinds) = &raw.layer_types else {
        let kind = |layer: usize| match family {
            Family::Qwen35 if !(layer + 1).is_multiple_of(raw.full_attention_interval.unwrap_or(4)) => {
                LayerKind::Recurrent
            }
            _ => LayerKind::Attention { window: window.filter(|_| layer >= first) },
        };
        return Ok((0..layers).map(kind).collect());
    };
    if kinds.len() != layers {
        return Err(invalid("layer_types must have an entry for each layer"));
    }
    let kind = |name: &String| match name.as_str() {
        "full_attention" => Ok(LayerKind::Attention { window: None }),
        "sliding_attention" if window.is_some() => Ok(LayerKind::Attention { window }),
        "sliding_attention" => Err(invalid("sliding_attention needs a sliding_window in use")),
        "linear_attention" if family == Family::Qwen35 => Ok(LayerKind::Recurrent),
        _ => Err(Error::Unsupported {
            what: format!("layer type {name:?}"),
            instead: "this model_type has no such layer",
        }),
    };
    kinds.iter().map(kind).collect()
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::json;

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
        for (changes, name) in [
            (json!({"model_type": "gpt2"}), "gpt2"),
            (json!({"architectures": ["LlamaForSequenceClassification"]}), "SequenceClassification"),
            (json!({"rope_scaling": {"type": "yarn", "factor": 4}}), "yarn"),
            (json!({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}), "dynamic"),
            (json!({"rope_scaling": {"factor": 2}}), "RoPE scaling"),
            (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}), "low_freq_factor"),
            (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"rope_interleaved": true}), "rope_interleaved"),
            (json!({"sliding_window": 4096}), "sliding_window"),
            (json!({"quantization_config": {"quant_method": "awq"}}), "quantization_config"),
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
        assert_eq!((old.rope_theta, old.rope_scaling), (500.0, Some(RopeScaling::Linear { factor: 2.0 })));
        assert_eq!(old, new);
    }
}

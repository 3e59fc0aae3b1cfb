//! The model families. Each reads its config as transformers does, into options of the layers that all share.

mod deepseek;
mod glm;
mod llama;
mod qwen;
mod qwen3_5;

use std::sync::LazyLock;

use super::keys::{Keys, invalid};
use super::{ExpertConfig, LayerKind, MAX_LAYERS, ModelConfig, Rope, Storage};
use crate::Error;

type Family = fn(&Source) -> Result<ModelConfig, Error>;

/// By `model_type`.
const FAMILIES: [(&str, Family); 11] = [
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_moe", qwen::qwen3_moe),
    ("qwen3_5", qwen3_5::dense),
    ("qwen3_5_text", qwen3_5::dense),
    ("qwen3_5_moe", qwen3_5::sparse),
    ("qwen3_5_moe_text", qwen3_5::sparse),
    ("glm4_moe", glm::glm4_moe),
    ("deepseek_v3", deepseek::v3),
];

/// A config, and the language model's part of it. They differ if it has a vision tower, which is never loaded.
struct Source<'a> {
    outer: Keys<'a>,
    text: Keys<'a>,
}

/// What a family takes for keys that are missing.
#[derive(Clone, Copy)]
struct Usual {
    /// Else the hidden size over the heads.
    head_dim: Option<usize>,
    /// Else as many as there are heads.
    kv_heads: Option<usize>,
    max_positions: usize,
    norm_epsilon: f32,
    /// The share of a head that turns. `None` is all of it, with no choice.
    rotary_share: Option<f64>,
}

const USUAL: Usual =
    Usual { head_dim: None, kv_heads: None, max_positions: 32_768, norm_epsilon: 1e-6, rotary_share: None };

pub(super) fn parse(json: &serde_json::Value) -> Result<ModelConfig, Error> {
    static INSTEAD: LazyLock<String> = LazyLock::new(|| {
        format!("Baton runs causal language models of the types {}", FAMILIES.map(|(name, _)| name).join(", "))
    });
    let instead = INSTEAD.as_str();
    let Some((name, family)) = FAMILIES.iter().find(|(name, _)| json["model_type"] == *name) else {
        return Err(Error::Unsupported { what: format!("model_type {}", json["model_type"]), instead });
    };
    let is_nested = matches!(*name, "qwen3_5" | "qwen3_5_moe");
    let runs = |class: &str| {
        // A bare decoder, such as LlamaModel, is whole if its LM head is tied.
        let is_bare = class.replace('_', "").eq_ignore_ascii_case(&format!("{}model", name.replace('_', "")));
        is_bare || class.ends_with("ForCausalLM") || (is_nested && class.ends_with("ForConditionalGeneration"))
    };
    if let Some(class) = json["architectures"][0].as_str().filter(|class| !runs(class)) {
        return Err(Error::Unsupported { what: format!("{class:?}"), instead });
    }
    let source = Source { outer: Keys(json), text: Keys(if is_nested { &json["text_config"] } else { json }) };
    [&source.outer, &source.text].into_iter().try_for_each(refuse_other_arithmetic)?;
    family(&source)
}

fn refuse_other_arithmetic(keys: &Keys) -> Result<(), Error> {
    keys.only("hidden_act", "silu", "only silu is")?;
    keys.only("rope_interleaved", false, "only the half-split rotation is")?;
    keys.only("attn_output_gate", true, "only gated attention is, where a model has the option")?;
    keys.only("output_gate_type", "swish", "only swish is")?;
    keys.only("mtp_use_dedicated_embeddings", false, "only an MTP head that shares the trunk's is")?;
    keys.only("is_causal", true, "only causal attention is")?;
    keys.only("use_bidirectional_attention", false, "only causal attention is")?;
    ["attn_logit_softcapping", "final_logit_softcapping", "dual_chunk_attention_config", "llama_4_scaling"]
        .into_iter()
        .try_for_each(|name| keys.only(name, (), "use a model without it"))
}

impl Source<'_> {
    fn layers(&self) -> Result<usize, Error> {
        match self.text.need("num_hidden_layers")? {
            layers @ 1..=MAX_LAYERS => Ok(layers),
            layers => Err(invalid(format!("num_hidden_layers is {layers}, and must be from 1 to {MAX_LAYERS}"))),
        }
    }

    /// Full attention and a dense FFN in every layer, with none of the options.
    fn decoder(&self, usual: Usual) -> Result<ModelConfig, Error> {
        let (keys, layers) = (&self.text, self.layers()?);
        let (hidden, heads): (usize, usize) = (keys.need("hidden_size")?, keys.need("num_attention_heads")?);
        let head_dim = keys.or("head_dim", usual.head_dim.unwrap_or(hidden / heads.max(1)))?;
        let rope = Rope::parse(keys, head_dim, usual.rotary_share)?;
        Ok(ModelConfig {
            vocab: keys.need("vocab_size")?,
            hidden,
            intermediate: keys.need("intermediate_size|moe_intermediate_size")?,
            heads,
            kv_heads: keys.nullable("num_key_value_heads", usual.kv_heads.unwrap_or(heads))?.unwrap_or(heads),
            head_dim,
            kinds: vec![LayerKind::Attention { window: None }; layers],
            delta: None,
            latent: None,
            experts: None,
            claims_mtp: false,
            mtp_follows_layers: false,
            attention_gate: false,
            score_scale: 1.0 / (head_dim as f32).sqrt(),
            norm_offset: 0.0,
            max_positions: keys.or("max_position_embeddings", usual.max_positions)?.max(rope.stretched_positions()),
            norm_epsilon: keys.or("rms_norm_eps", usual.norm_epsilon)?,
            rope,
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
            qk_norm: false,
            tied: self.outer.or("tie_word_embeddings", false)? || keys.or("tie_word_embeddings", false)?,
            storage: Storage::parse(&self.outer, keys, layers)?,
        })
    }

    /// As `layer_types` lists them, or else as `usual` gives them. `window` is that of the sliding layers.
    fn kinds(
        &self,
        may_recur: bool,
        usual: impl Fn(usize) -> LayerKind,
        window: Option<usize>,
    ) -> Result<Vec<LayerKind>, Error> {
        let layers = self.layers()?;
        let Some(names) = self.text.get::<Vec<String>>("layer_types")? else {
            return Ok((0..layers).map(usual).collect());
        };
        if names.len() != layers {
            return Err(invalid("layer_types must have an entry for each layer"));
        }
        let kind = |name: &String| match name.as_str() {
            "full_attention" => Ok(LayerKind::Attention { window: None }),
            "sliding_attention" if window.is_some() => Ok(LayerKind::Attention { window }),
            "sliding_attention" => Err(invalid("sliding_attention needs a sliding_window in use")),
            "linear_attention" if may_recur => Ok(LayerKind::Recurrent),
            _ => Err(Error::Unsupported {
                what: format!("layer type {name:?}"),
                instead: "this model_type has no such layer",
            }),
        };
        names.iter().map(kind).collect()
    }

    /// Chosen by softmax in the layers that are `sparse`, with none of the options.
    fn experts(&self, sparse: impl Fn(usize) -> bool) -> Result<ExpertConfig, Error> {
        let count = self.text.need("num_experts|n_routed_experts|num_local_experts")?;
        Ok(ExpertConfig {
            sparse: (0..self.layers()?).map(sparse).collect(),
            count,
            held: count,
            chosen: self.text.or("num_experts_per_tok", 8)?,
            width: self.text.need("moe_intermediate_size")?,
            shared_width: 0,
            shared_gate: false,
            sigmoid: false,
            groups: 1,
            chosen_groups: 1,
            normalize: true,
            scale: 1.0,
        })
    }
}

//! The model families. Each is one function from its config, read as transformers reads it, to a [`ModelSpec`].

mod assistant;
mod bart;
mod bert;
mod config;
mod deepseek;
mod deepseek_v4;
mod eagle3;
mod family;
mod gemma3;
mod gemma4;
mod glm;
mod gpt_oss;
mod granite;
mod llama;
mod mixtral;
mod phi3;
mod qwen;
mod qwen3_5;
mod smollm3;
mod source;
mod stacks;
mod t5;
#[cfg(test)]
pub(crate) mod tests;
mod towers;

use std::sync::LazyLock;

use baton_wire::Assignment;
pub use config::{config_for_context, config_with_head, config_with_tied_head, config_with_vision, is_head_config};
use family::{Family, causal, encoder, encoder_decoder};
use serde_json::Value;
use source::Source;
use towers::Tower;

use crate::keys::{Keys, invalid};
use crate::limits::within;
use crate::{Error, LM_HEAD, ModelSpec};

const FAMILIES: &[Family] = &[
    causal("llama", llama::llama).with_gguf(),
    causal("mistral", llama::mistral).with_gguf(),
    causal("mixtral", mixtral::mixtral).with_gguf(),
    causal("phi3", phi3::phi3).with_gguf(),
    causal("qwen2", qwen::qwen2).with_gguf(),
    causal("qwen3", qwen::qwen3).with_gguf(),
    causal("qwen3_moe", qwen::qwen3_moe).with_gguf(),
    causal("qwen3_next", qwen3_5::next).with_gguf(),
    causal("qwen3_5", qwen3_5::dense).with_tower(towers::qwen3_5).with_gguf(),
    causal("qwen3_5_text", qwen3_5::dense).with_gguf(),
    causal("qwen3_5_moe", qwen3_5::sparse).with_tower(towers::qwen3_5).with_gguf(),
    causal("qwen3_5_moe_text", qwen3_5::sparse).with_gguf(),
    causal("glm4_moe", glm::glm4_moe).with_gguf(),
    causal("glm4_moe_lite", glm::glm4_moe_lite).with_gguf(),
    causal("glm_moe_dsa", glm::glm_moe_dsa).with_gguf(),
    causal("deepseek_v3", deepseek::v3).with_gguf(),
    causal("deepseek_v32", deepseek::v3_2).with_gguf(),
    causal("deepseek_v4", deepseek_v4::v4).with_gguf(),
    causal("kimi_k2", deepseek::v3).with_gguf(),
    causal("kimi_k25", deepseek::v3).nested().with_gguf(),
    causal("minimax_m2", mixtral::minimax_m2).with_gguf(),
    causal("gpt_oss", gpt_oss::gpt_oss).with_gguf(),
    causal("granitemoe", granite::granitemoe),
    causal("smollm3", smollm3::smollm3),
    causal("gemma3", gemma3::gemma3).nested(),
    causal("gemma3_text", gemma3::gemma3),
    causal("gemma4", gemma4::gemma4).nested().with_gguf(),
    causal("gemma4_text", gemma4::gemma4).with_gguf(),
    causal("gemma4_unified", gemma4::unified).nested().with_gguf(),
    causal("gemma4_unified_text", gemma4::unified).with_gguf(),
    causal("idefics3", llama::idefics3).with_tower(towers::idefics3),
    encoder("bert", bert::bert),
    encoder("roberta", bert::roberta),
    encoder("xlm-roberta", bert::roberta),
    encoder_decoder("t5", t5::t5),
    encoder_decoder("bart", bart::bart),
    encoder_decoder("m2m_100", bart::m2m_100),
];

fn family(config: &Value) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| config["model_type"] == family.model_type)
}

fn tower(config: &Value) -> Option<Tower> {
    family(config)?.tower.filter(|_| config["vision_config"].is_object())
}

/// Whether the config is of a model whose vision tower Baton can run.
pub fn has_vision_tower(config: &str) -> bool {
    serde_json::from_str(config).ok().as_ref().and_then(tower).is_some()
}

/// Whether the config is of a model that Baton also reads from GGUF.
pub fn has_gguf(config: &Value) -> bool {
    family(config).is_some_and(|family| family.has_gguf)
}

impl ModelSpec {
    /// From the text of a `config.json`. An option that changes the arithmetic is honoured or refused by name.
    pub fn parse(text: &str) -> Result<Self, Error> {
        static INSTEAD: LazyLock<String> = LazyLock::new(|| {
            let names: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            format!("Baton runs models of the types {}", names.join(", "))
        });
        let json: Value = serde_json::from_str(text).map_err(invalid)?;
        let instead = INSTEAD.as_str();
        let Some(family) = family(&json) else {
            return Err(Error::Unsupported { what: format!("model_type {}", json["model_type"]), instead });
        };
        if let Some(class) = json["architectures"][0].as_str().filter(|class| !family.runs(class)) {
            return Err(Error::Unsupported { what: format!("{class:?}"), instead });
        }
        let outer = Keys(&json);
        let text = Keys(if family.is_nested { &json["text_config"] } else { &json });
        [&outer, &text].into_iter().try_for_each(refuse_other_arithmetic)?;
        let mut spec = (family.build)(Source::new(Keys(outer.0), Keys(text.0))?)?;
        spec.check()?;
        match json.get(config::HEAD_KEY) {
            Some(head) if assistant::is_config(head) => spec.mtp.assistant = Some(assistant::head(&spec, head)?.into()),
            Some(head) => spec.mtp = eagle3::head(&spec, head)?,
            None => {}
        }
        spec.read_quantization(&outer, &text)?;
        if let Some((tower, processor)) = tower(&json).zip(json.get(towers::KEY)) {
            let mut vision = tower(&mut spec, &outer, &Keys(processor))?;
            within("image_token_id", vision.token.0 as usize, 0..=spec.vocab - 1)?;
            vision.tower.storage.quantizer = spec.storage.quantizer.clone();
            spec.vision = Some(vision.into());
        }
        Ok(spec)
    }

    /// The model that a stage is given. A stored LM head counts, as in transformers, even if the config says "tied".
    pub fn assigned(assignment: &Assignment) -> Result<Self, Error> {
        let mut spec = Self::parse(&assignment.config)?;
        spec.head.tied &= !spec.has_decoder() || !assignment.weights.tensors.iter().any(|entry| entry.name == LM_HEAD);
        Ok(spec)
    }
}

fn refuse_other_arithmetic(keys: &Keys) -> Result<(), Error> {
    keys.only("rope_interleaved", false, "only the half-split rotation is")?;
    keys.only("attn_output_gate", true, "only gated attention is, where a model has the option")?;
    keys.only("output_gate_type", "swish", "only swish is")?;
    keys.only("mtp_use_dedicated_embeddings", false, "only an MTP head that shares the trunk's is")?;
    keys.only("is_causal", true, "only causal attention is")?;
    // Text is still causal where only the tokens of an image see one another.
    if keys.0["use_bidirectional_attention"] != "vision" {
        keys.only("use_bidirectional_attention", false, "only causal attention is")?;
    }
    ["attn_logit_softcapping", "dual_chunk_attention_config", "llama_4_scaling"]
        .into_iter()
        .try_for_each(|name| keys.only(name, (), "use a model without it"))
}

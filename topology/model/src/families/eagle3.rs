//! An EAGLE-3 head's config, in the layout of `speculators` or in the original one. It takes the MTP head's place.

use serde_json::Value;

use super::source::Source;
use super::{llama, qwen};
use crate::keys::{Keys, invalid};
use crate::limits::{require, within};
use crate::spec::{Eagle, MtpPlace};
use crate::{Error, Mixer, ModelSpec, Mtp};

const TAPS: &str = "eagle_aux_hidden_state_layer_ids";
const MOST_TAPS: usize = 8;

pub(super) fn is_config(json: &Value) -> bool {
    let is_named = json["architectures"][0].as_str().is_some_and(|class| class.contains("Eagle3"));
    let is_original = is_named || json.get("draft_vocab_size").is_some();
    json.get("speculators_model_type").map_or(is_original, |kind| kind == "eagle3")
}

pub(super) fn head(model: &ModelSpec, config: &Value) -> Result<Mtp, Error> {
    let keys = Keys(config);
    let mut layer = config.get("transformer_layer_config").unwrap_or(config).clone();
    // A head's config is often its model's with a few keys changed, whatever its layer is.
    if layer["use_sliding_window"] == false {
        layer["sliding_window"] = Value::Null;
    }
    let is_llama = layer["architectures"][0] == "LlamaForCausalLMEagle3";
    let layer = &layer;
    let family = match layer["model_type"].as_str() {
        kind if is_llama || kind == Some("llama") => llama::llama,
        Some("qwen3") | None => qwen::qwen3,
        Some(other) => {
            return Err(Error::Unsupported { what: format!("a head of type {other}"), instead: "llama and qwen3 are" });
        }
    };
    let mut own = family(Source::new(Keys(layer), Keys(layer))?)?;
    own.check()?;
    let mut layer = own.layers.remove(0);
    require(own.layers.is_empty(), "an EAGLE-3 head must have one layer")?;
    require(own.hidden == model.residual_width(), "the head's hidden_size is not the model's; use one made for it")?;
    if let Mixer::Attention(attention) = &mut layer.mixer.body {
        require(attention.window.is_none(), "an EAGLE-3 head must have no sliding window")?;
        attention.joined_inputs = 2;
    }

    let count = model.layers.len();
    // SGLang's heads name the layers whose outputs they read, and vLLM's those whose inputs.
    let outputs = Keys(&config["eagle_config"]).get::<Vec<usize>>(TAPS)?;
    let inputs = outputs.map(|outputs| outputs.iter().map(|layer| layer.saturating_add(1)).collect());
    let mut taps: Vec<_> = keys.get(TAPS)?.or(inputs).unwrap_or(vec![2, count / 2, count.saturating_sub(3)]);
    taps.sort_unstable();
    within(&format!("the length of {TAPS}"), taps.len(), 1..=MOST_TAPS)?;
    if taps[taps.len() - 1] > count {
        return Err(invalid(format!("{TAPS} has a layer that the model lacks; use a head made for it")));
    }
    let draft_vocab = keys.or("draft_vocab_size", model.vocab)?;
    within("draft_vocab_size", draft_vocab, 1..=model.vocab)?;
    let eagle = Eagle {
        taps,
        draft_vocab,
        norm: own.head.norm.unwrap_or(own.mtp.layer.mixer.norm),
        norms_together: keys.or("norm_before_fc", false)?,
        norms_apart: keys.or("fc_norm", false)?,
        norms_residual: keys.or("norm_before_residual", false)?,
        norms_output: keys.or("norm_output", false)?,
    };
    Ok(Mtp { claimed: false, layer, place: MtpPlace::Apart, eagle: Some(eagle), assistant: None })
}

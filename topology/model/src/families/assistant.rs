//! The config of a Gemma 4 assistant, which takes the MTP head's place.

use serde_json::Value;

use super::gemma4::{self, last_with_own_keys};
use super::source::Source;
use crate::keys::{Keys, invalid};
use crate::limits::require;
use crate::rope::Axes;
use crate::{Assistant, Error, Linear, Mixer, ModelSpec, Weight};

const USUAL_WIDTHS: [(&str, usize); 2] = [("gemma4_assistant", 1536), ("gemma4_unified_assistant", 3840)];

fn usual_width(config: &Value) -> Option<usize> {
    USUAL_WIDTHS.iter().find(|(model_type, _)| config["model_type"] == *model_type).map(|(_, width)| *width)
}

pub(super) fn is_config(config: &Value) -> bool {
    usual_width(config).is_some()
}

pub(super) fn head(trunk: &ModelSpec, config: &Value) -> Result<Assistant, Error> {
    let [outer, text] = [config, &config["text_config"]].map(Keys);
    let mut model = gemma4::without_sharing(&Source::new(Keys(outer.0), Keys(text.0))?.with(gemma4::GEMMA4), 0, 512)?;
    let backbone = outer.or("backbone_hidden_size", usual_width(config).unwrap_or_default())?;
    require(backbone == trunk.hidden, "backbone_hidden_size is not the model's hidden_size; use its own assistant")?;
    require(model.hidden <= backbone, "an assistant must be no wider than its model")?;
    require(model.vocab == trunk.vocab, "the assistant's vocab_size is not the model's; use its own assistant")?;
    require(model.layer_tables().is_none() && !model.has_experts(), "an assistant must have only plain layers")?;
    for layer in &mut model.layers {
        let Mixer::Attention(own) = &mut layer.mixer.body else { continue };
        let Some((index, theirs)) = last_with_own_keys(&trunk.layers, own).filter(|(_, it)| it.norms_values) else {
            return Err(invalid("the assistant's heads don't fit the model's keys; use its own assistant"));
        };
        own.keys_from = Some(index);
        own.kv_heads = theirs.kv_heads;
        own.window = theirs.window;
        // A query is turned by the position after the last key, which it is given as a coordinate.
        own.rope.iter_mut().for_each(|rope| rope.axes = Axes::Interleaved([0; 2]));
    }
    model.head.soft_cap = None;
    model.check()?;
    model.read_quantization(&outer, &text)?;
    let prefix = if model.storage.is_gguf { "nextn." } else { "" };
    let linear = |name: &str, shape: [usize; 2]| Linear {
        weight: Weight { name: format!("{prefix}{name}_projection.weight"), shape: shape.into() },
        bias: None,
    };
    let projections = [linear("pre", [model.hidden, 2 * backbone]), linear("post", [backbone, model.hidden])];
    Ok(Assistant { model, projections })
}

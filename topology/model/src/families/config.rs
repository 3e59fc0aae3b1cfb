//! The configs that stages are given, which have what the coordinator's options add to the model's own.

use super::{assistant, eagle3, towers};
use crate::keys::invalid;
use crate::rope::CONTEXT_KEY;
use crate::{Error, ModelSpec};

/// The key under which a model's config has that of its head.
pub(super) const HEAD_KEY: &str = "baton_head";

/// The config of a model that is served with a shorter `context` than it has. It differs only where that gives LongRoPE
/// other factors, which hold for every position, so that no answer depends on how far its sequence has got.
pub fn config_for_context(config: String, context: usize) -> Result<String, Error> {
    let whole = ModelSpec::parse(&config)?;
    let shortened = with_key(&config, CONTEXT_KEY, context.into())?;
    Ok(if ModelSpec::parse(&shortened)? == whole { config } else { shortened })
}

/// Whether this is the text of an EAGLE-3 head's config, or of a Gemma 4 assistant's.
pub fn is_head_config(config: &str) -> bool {
    serde_json::from_str(config).is_ok_and(|json| eagle3::is_config(&json) || assistant::is_config(&json))
}

/// The config of a model that drafts with such a `head`. Every stage must know which layers it reads.
pub fn config_with_head(config: &str, head: &str) -> Result<String, Error> {
    let joined = with_key(config, HEAD_KEY, serde_json::from_str(head).map_err(invalid)?)?;
    ModelSpec::parse(&joined).map(|_| joined)
}

/// The config of such a model when it takes images, given the text of its `preprocessor_config.json`.
pub fn config_with_vision(config: &str, processor: &str) -> Result<String, Error> {
    let processor =
        serde_json::from_str(processor).map_err(|error| invalid(format!("preprocessor_config.json: {error}")))?;
    with_key(config, towers::KEY, processor)
}

/// The config of a model that comes with no LM head, and whose samples nobody will read.
pub fn config_with_tied_head(config: &str) -> Result<String, Error> {
    with_key(config, "tie_word_embeddings", true.into())
}

fn with_key(config: &str, key: &str, value: serde_json::Value) -> Result<String, Error> {
    let mut keys: serde_json::Map<_, _> = serde_json::from_str(config).map_err(invalid)?;
    keys.insert(key.into(), value);
    Ok(serde_json::Value::Object(keys).to_string())
}

//! A Gemma 4 assistant in a GGUF file, which is usually named `mtp-*.gguf` and lies beside its model.

use serde_json::json;

use super::header::{GgufHeader, Metadata, Value};
use super::view::{View, number};
use super::{config, mtp};
use crate::Error;

const ARCHITECTURE: &str = "gemma4-assistant";
const MODELS: &str = "gemma4";

fn backbone_width(metadata: &Metadata) -> Option<f64> {
    metadata.number(&format!("{ARCHITECTURE}.embedding_length_out"))
}

/// The name of the one for `model`. Every size of Gemma 4 has a width of its own.
pub(super) fn find(
    model: &str,
    neighbours: &[String],
    metadata: &Metadata,
    header: impl Fn(&str) -> Result<GgufHeader, Error>,
) -> Option<String> {
    let width = metadata.number(&format!("{MODELS}.embedding_length"))?;
    let found = mtp::candidates(model, neighbours, header).find(|(_, it)| backbone_width(&it.metadata) == Some(width));
    found.map(|(name, _)| name.clone())
}

/// The text of the `config.json` that a file with this header amounts to, if it is an assistant. `read` gives
/// the bytes of a tensor.
pub(crate) fn config(
    name: &str,
    GgufHeader { metadata, tensors, .. }: GgufHeader,
    read: impl Fn(&str) -> Result<Vec<u8>, Error>,
) -> Result<Option<String>, Error> {
    let Some(width) = backbone_width(&metadata) else { return Ok(None) };
    // Its keys are a model's, but for calling every layer a head.
    let keys = metadata.0.into_iter().filter(|(key, _)| !key.ends_with(".nextn_predict_layers"));
    let mut metadata = Metadata(keys.map(|(key, value)| (key.replacen(ARCHITECTURE, MODELS, 1), value)).collect());
    metadata.0.insert("general.architecture".into(), Value::Text(MODELS.into()));
    let read_floats = &|entry: &baton_wire::TensorEntry| Ok(super::floats(&read(&entry.name)?));
    let text = config::config(&View::new(name, &metadata, &tensors, read_floats))?;
    let key = baton_model::GGUF_KEY;
    let config = json!({"model_type": "gemma4_assistant", "backbone_hidden_size": number(width), key: text[key], "text_config": text});
    Ok(Some(config.to_string()))
}

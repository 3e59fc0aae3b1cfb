//! Llama and Mistral.

use super::{Source, USUAL, Usual};
use crate::{Error, LayerKind, ModelConfig, Rope};

pub fn llama(source: &Source) -> Result<ModelConfig, Error> {
    let bias = source.text.or("attention_bias", false)?;
    let decoder = source.decoder(Usual { max_positions: 2048, ..USUAL })?;
    // GGUF has Mistral under this name. Elsewhere transformers would pass over a window that other servers apply.
    if !decoder.storage.is_gguf {
        source.text.only("sliding_window", (), "it is in mistral")?;
    }
    let window = source.text.get("sliding_window")?;
    Ok(ModelConfig {
        kinds: source.kinds(false, |_| LayerKind::Attention { window }, window)?,
        // GGUF's converter reorders the rows of queries and keys.
        rope: Rope { adjacent: decoder.storage.is_gguf, ..decoder.rope },
        qkv_bias: bias,
        output_bias: bias,
        mlp_bias: source.text.or("mlp_bias", false)?,
        ..decoder
    })
}

pub fn mistral(source: &Source) -> Result<ModelConfig, Error> {
    let window = source.text.nullable("sliding_window", 4096)?;
    Ok(ModelConfig {
        kinds: source.kinds(false, |_| LayerKind::Attention { window }, window)?,
        ..source.decoder(Usual { kv_heads: Some(8), max_positions: 131_072, ..USUAL })?
    })
}

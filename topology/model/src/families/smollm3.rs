//! SmolLM3: Llama, with no RoPE in every few layers.

use super::source::{DEFAULTS, Defaults, Source};
use crate::keys::invalid;
use crate::{Attention, Error, Layer, Mixer, Mlp, ModelSpec};

pub fn smollm3(source: Source) -> Result<ModelSpec, Error> {
    let source = source.with(Defaults { kv_heads: Some(4), rope_theta: 2e6, tied: true, ..DEFAULTS });
    let keys = &source.text;
    let norm = source.norm()?;
    let attention = source.attention()?.with_biases(keys.or("attention_bias", false)?);
    let mlp = Mlp { bias: keys.or("mlp_bias", false)?, ..source.mlp()? };

    // Despite its name, the list has a 1 for each layer that has RoPE.
    let interval = keys.or("no_rope_layer_interval", 4)?;
    let usual = (1..=source.layers).map(|number| u8::from(!number.is_multiple_of(interval))).collect();
    let flags: Vec<u8> = keys.or("no_rope_layers", usual)?;
    if flags.len() < source.layers {
        return Err(invalid("no_rope_layers must have an entry for each layer"));
    }
    let has_rope = |layer| layer == source.layers || flags[layer] != 0;
    let in_use = keys.or("use_sliding_window", false)?;
    let windows = source.windows(keys.get("sliding_window")?.filter(|_| in_use), |layer| !has_rope(layer))?;

    source.model(|layer| {
        let rope = attention.rope.clone().filter(|_| has_rope(layer));
        let attention = Attention { rope, window: windows[layer], ..attention };
        Layer::pre_normed(norm, Mixer::Attention(attention), mlp.into())
    })
}

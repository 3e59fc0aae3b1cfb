//! GLM-4.5 and 4.6: ordinary attention, with DeepSeek's experts and MTP head.

use super::{Source, USUAL, Usual, deepseek};
use crate::{Error, ModelConfig};

pub fn glm4_moe(source: &Source) -> Result<ModelConfig, Error> {
    let usual =
        Usual { kv_heads: Some(8), max_positions: 131_072, norm_epsilon: 1e-5, rotary_share: Some(0.5), ..USUAL };
    let routing = deepseek::Routing { dense_layers: 1, groups: 1, chosen_groups: 1, scale: 1.0 };
    Ok(ModelConfig {
        qkv_bias: source.text.or("attention_bias", false)?,
        qk_norm: source.text.or("use_qk_norm", false)?,
        ..deepseek::sparse(source, usual, routing)?
    })
}

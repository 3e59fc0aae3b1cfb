//! GLM-4.5 and 4.6: ordinary attention, with DeepSeek's experts and MTP head.

use super::deepseek::{RoutingDefaults, sparse};
use super::source::{DEFAULTS, Defaults, Source};
use crate::{Attention, Error, Mixer, ModelSpec};

const GLM: Defaults =
    Defaults { kv_heads: Some(8), max_positions: 131_072, norm_epsilon: 1e-5, rotary_share: Some(0.5), ..DEFAULTS };

pub fn glm4_moe(source: Source) -> Result<ModelSpec, Error> {
    let source = source.with(GLM);
    let mut attention = Attention { qkv_bias: source.text.or("attention_bias", false)?, ..source.attention()? };
    if source.text.or("use_qk_norm", false)? {
        attention = attention.with_qk_norms(source.norm()?);
    }
    let routing = RoutingDefaults { dense_layers: 1, groups: 1, chosen_groups: 1, scale: 1.0 };
    sparse(&source, Mixer::Attention(attention), routing)
}

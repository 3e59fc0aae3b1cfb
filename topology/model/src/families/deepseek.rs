//! DeepSeek-V3 and R1: latent attention, and experts chosen by group.

use super::source::{DEFAULTS, Defaults, Source};
use crate::{Error, FeedForward, LatentAttention, Layer, Mixer, ModelSpec, Norm, Rope, Routing};

/// What a family takes for keys that are missing.
pub struct RoutingDefaults {
    pub dense_layers: usize,
    pub groups: usize,
    pub chosen_groups: usize,
    pub scale: f32,
}

/// A model with that mixer, DeepSeek's experts, and an MTP head that is stored as one more layer.
pub fn sparse(source: &Source, mixer: Mixer, defaults: RoutingDefaults) -> Result<ModelSpec, Error> {
    let keys = &source.text;
    keys.only("scoring_func", "sigmoid", "only sigmoid is")?;
    keys.only("topk_method", "noaux_tc", "only noaux_tc is")?;
    keys.only("moe_layer_freq", 1, "only experts in every later layer are")?;
    let experts = source.experts("moe_intermediate_size", 8)?;
    let mut experts = experts.with_shared(experts.width.saturating_mul(keys.or("n_shared_experts", 1)?));
    experts.routing = Routing {
        sigmoid: true,
        groups: keys.or("n_group", defaults.groups)?,
        chosen_groups: keys.or("topk_group", defaults.chosen_groups)?,
        normalize: keys.or("norm_topk_prob", true)?,
        scale: keys.or("routed_scaling_factor", defaults.scale)?,
        ..experts.routing
    };
    let norm = source.norm()?;
    let mlp = source.mlp()?;
    let dense_layers = keys.or("first_k_dense_replace", defaults.dense_layers)?.min(source.layers);
    let mut spec = source.model(|layer| {
        let feed_forward: FeedForward = if layer < dense_layers { mlp.into() } else { experts.into() };
        Layer::pre_normed(norm, mixer.clone(), feed_forward)
    })?;
    spec.mtp.claimed = keys.or("num_nextn_predict_layers|num_mtp_layers", 1usize)? > 0;
    spec.storage.mtp_follows_layers = true;
    spec.storage.aliases = &[("mlp.shared_expert", "mlp.shared_experts")];
    Ok(spec)
}

pub fn v3(source: Source) -> Result<ModelSpec, Error> {
    let source = source.with(Defaults { max_positions: 4096, ..DEFAULTS });
    let keys = &source.text;
    keys.only("attention_bias", false, "latent attention has no biases")?;
    // The inner norms don't follow the config.
    let norm = |name, width| Norm { name, width, epsilon: 1e-6, offset: 0.0 };
    let rope = Rope::parse(keys, keys.or("qk_rope_head_dim", 64)?, DEFAULTS.rope_theta, None)?;
    let nope_dim: usize = keys.or("qk_nope_head_dim", 128)?;
    let attention = LatentAttention {
        heads: keys.need("num_attention_heads")?,
        query_norm: keys.nullable("q_lora_rank", 1536)?.map(|rank| norm("self_attn.q_a_layernorm", rank)),
        latent_norm: norm("self_attn.kv_a_layernorm", keys.or("kv_lora_rank", 512)?),
        nope_dim,
        value_dim: keys.or("v_head_dim", 128)?,
        scale: (rope.amplitude_of_all().powi(2) / (nope_dim.saturating_add(rope.dim) as f64).sqrt()) as f32,
        rope: Rope { adjacent: keys.or("rope_interleave", true)?, ..rope },
    };
    let routing = RoutingDefaults { dense_layers: 3, groups: 8, chosen_groups: 4, scale: 2.5 };
    sparse(&source, Mixer::Latent(attention), routing)
}

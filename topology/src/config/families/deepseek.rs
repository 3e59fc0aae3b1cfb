//! DeepSeek-V3 and R1: latent attention, and experts chosen by group.

use super::{Source, USUAL, Usual};
use crate::{Error, ExpertConfig, LatentConfig, ModelConfig, Rope};

/// What a family takes for keys that are missing.
pub struct Routing {
    pub dense_layers: usize,
    pub groups: usize,
    pub chosen_groups: usize,
    pub scale: f32,
}

/// With its experts, and an MTP head that is stored as one more layer.
pub fn sparse(source: &Source, usual: Usual, routing: Routing) -> Result<ModelConfig, Error> {
    let keys = &source.text;
    keys.only("scoring_func", "sigmoid", "only sigmoid is")?;
    keys.only("topk_method", "noaux_tc", "only noaux_tc is")?;
    keys.only("moe_layer_freq", 1, "only experts in every later layer are")?;
    let dense_layers = keys.or("first_k_dense_replace", routing.dense_layers)?;
    let experts = source.experts(|layer| layer >= dense_layers)?;
    let experts = ExpertConfig {
        shared_width: experts.width.saturating_mul(keys.or("n_shared_experts", 1)?),
        sigmoid: true,
        groups: keys.or("n_group", routing.groups)?,
        chosen_groups: keys.or("topk_group", routing.chosen_groups)?,
        normalize: keys.or("norm_topk_prob", true)?,
        scale: keys.or("routed_scaling_factor", routing.scale)?,
        ..experts
    };
    let claims_mtp = keys.or("num_nextn_predict_layers|num_mtp_layers", 1usize)? > 0;
    Ok(ModelConfig { experts: Some(experts), claims_mtp, mtp_follows_layers: true, ..source.decoder(usual)? })
}

pub fn v3(source: &Source) -> Result<ModelConfig, Error> {
    let keys = &source.text;
    keys.only("attention_bias", false, "latent attention has no biases")?;
    let latent = LatentConfig {
        query_rank: keys.nullable("q_lora_rank", 1536)?,
        rank: keys.or("kv_lora_rank", 512)?,
        still_dim: keys.or("qk_nope_head_dim", 128)?,
        value_dim: keys.or("v_head_dim", 128)?,
    };
    let rope = Rope::parse(keys, keys.or("qk_rope_head_dim", 64)?, None)?;
    let head_dim = latent.still_dim.saturating_add(rope.dim);
    let routing = Routing { dense_layers: 3, groups: 8, chosen_groups: 4, scale: 2.5 };
    Ok(ModelConfig {
        kv_heads: 1,
        head_dim,
        latent: Some(latent),
        score_scale: (rope.amplitude_of_all().powi(2) / (head_dim as f64).sqrt()) as f32,
        rope: Rope { adjacent: keys.or("rope_interleave", true)?, ..rope },
        ..sparse(source, Usual { max_positions: 4096, ..USUAL }, routing)?
    })
}

//! Where a checkpoint keeps each tensor.
//!
//! The layers ask for tensors by transformers' names, and for the MTP head by Qwen's. This gives the stored names.

use crate::spec::MtpPlace;
use crate::{Forms, Mixer, ModelSpec, Weight};

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const LM_HEAD: &str = "lm_head.weight";
/// An encoder-decoder's checkpoint may have these beside the embedding, or in its place.
pub const EMBEDDING_COPIES: [&str; 2] = ["model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"];
/// BART's, which may be missing.
pub const LOGITS_BIAS: &str = "model.final_logits_bias";

/// What transformers takes before the names of a language model's tensors. It depends on the class that saved them.
const PREFIXES: [&str; 9] = [
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.text_model.",
    "model.model.",
    "model.",
    "bert.",
    "roberta.",
    "",
];

/// A tensor's name as a causal language model would have saved it.
pub fn canonical_name(stored: &str) -> String {
    let canonical = |rest: &str| match rest.split('.').next()? {
        "embed_tokens_per_layer" | "per_layer_model_projection" | "per_layer_projection_norm" => {
            Some(format!("model.{rest}"))
        }
        "layers" | "embed_tokens" | "norm" | "hc_head_fn" | "hc_head_base" | "hc_head_scale" => {
            Some(format!("model.{rest}"))
        }
        "shared" => Some(rest.replacen("shared", "model.embed_tokens", 1)),
        "embeddings" if rest.starts_with("embeddings.word_embeddings.") => {
            Some(rest.replacen("embeddings.word_embeddings", "model.embed_tokens", 1))
        }
        // The first checkpoints of BERT have TensorFlow's names in their norms.
        "embeddings" | "encoder" => {
            Some(format!("model.{rest}").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"))
        }
        "decoder" | "pooler" | "classifier" | "final_logits_bias" | "visual" | "vision_model" | "connector" => {
            Some(format!("model.{rest}"))
        }
        "lm_head" | "mtp" => Some(rest.into()),
        // DeepSeek-V4 is published with shorter names, some of which transformers saves in a third way.
        "embed" => Some(rest.replacen("embed", "model.embed_tokens", 1)),
        "hc_head" => Some(rest.replacen("hc_head.hc_", "model.hc_head_", 1)),
        "head" => Some(format!("lm_{rest}")),
        _ => None,
    };
    PREFIXES.iter().find_map(|prefix| canonical(stored.strip_prefix(prefix)?)).unwrap_or(stored.into())
}

/// The MTP head's own tensors, by [`MtpPlace`] and then in GGUF.
const HEAD: [[&str; 4]; 4] = [
    ["fc", "eh_proj", "eh_proj", "nextn.eh_proj"],
    ["pre_fc_norm_embedding", "enorm", "enorm", "nextn.enorm"],
    ["pre_fc_norm_hidden", "hnorm", "hnorm", "nextn.hnorm"],
    ["norm", "shared_head.norm", "norm", "nextn.shared_head_norm"],
];

/// A layer's modules in GGUF, with `|` between alternatives. The last few exist only there.
const GGUF: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm|post_attention_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("self_attn.wkv", "attn_kv"),
    ("self_attn.wo_a", "attn_output_a"),
    ("self_attn.wo_b", "attn_output_b"),
    ("self_attn.compressor.wkv", "attn_compressor_kv"),
    ("self_attn.compressor.wgate", "attn_compressor_gate"),
    ("self_attn.compressor.ape", "attn_compressor_ape.weight"),
    ("self_attn.compressor.norm", "attn_compressor_norm"),
    ("self_attn.indexer.wq_b", "indexer.attn_q_b"),
    ("self_attn.indexer.weights_proj", "indexer.proj"),
    ("self_attn.indexer.wk", "indexer.attn_k"),
    ("self_attn.indexer.k_norm", "indexer.k_norm"),
    ("self_attn.indexer.compressor.wkv", "indexer_compressor_kv"),
    ("self_attn.indexer.compressor.wgate", "indexer_compressor_gate"),
    ("self_attn.indexer.compressor.ape", "indexer_compressor_ape.weight"),
    ("self_attn.indexer.compressor.norm", "indexer_compressor_norm"),
    ("hc_attn_fn", "hc_attn_fn.weight"),
    ("hc_attn_base", "hc_attn_base.weight"),
    ("hc_attn_scale", "hc_attn_scale.weight"),
    ("hc_ffn_fn", "hc_ffn_fn.weight"),
    ("hc_ffn_base", "hc_ffn_base.weight"),
    ("hc_ffn_scale", "hc_ffn_scale.weight"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.out_proj", "ssm_out"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.gate.tid2eid", "ffn_gate_tid2eid.weight"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    ("mlp.experts.up_proj", "ffn_up_exps.weight"),
    ("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
    ("mlp.experts.gate_proj_bias", "ffn_gate_exps.bias"),
    ("mlp.experts.up_proj_bias", "ffn_up_exps.bias"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.k_b_proj", "attn_k_b"),
    ("self_attn.v_b_proj", "attn_v_b"),
    ("linear_attn.in_proj_qkvz", "attn_qkv_gate|ssm_in"),
    ("linear_attn.in_proj_ba", "ssm_beta_alpha|ssm_ba"),
];

/// What follows `module` in `name`, if that is the module or a part of it.
fn within<'a>(name: &'a str, module: &str) -> Option<&'a str> {
    name.strip_prefix(module).filter(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The same for a `module` that may have [`Weight::EACH`], and the number that stands there.
fn within_each<'a>(name: &'a str, module: &str) -> Option<(&'a str, &'a str)> {
    let Some((before, after)) = module.split_once(Weight::EACH) else { return Some(("", within(name, module)?)) };
    let rest = name.strip_prefix(before)?;
    let (number, rest) = rest.split_at(rest.find('.')?);
    Some((number, within(rest, after)?))
}

/// Those of per-layer embeddings that lie outside the layers.
const GGUF_TABLES: [(&str, &str); 3] = [
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
];

/// GGUF's name for one of those, or for a tensor of the final norm or of the hyper-connection before it.
fn in_gguf_head(name: &str) -> String {
    if let Some(name) =
        GGUF_TABLES.iter().find_map(|(module, stored)| Some(format!("{stored}{}", within(name, module)?)))
    {
        return name;
    }
    name.strip_prefix("hc_head_").map_or(format!("output_{name}"), |end| format!("output_hc_{end}.weight"))
}

impl ModelSpec {
    /// The stored names of the embedding and the LM head, which are the same if they are tied.
    pub fn table_names(&self) -> [String; 2] {
        let [embedding, head]: [String; 2] = match self.storage.is_gguf {
            true => ["token_embd.weight".into(), "output.weight".into()],
            false => [EMBEDDING.into(), LM_HEAD.into()],
        };
        [embedding.clone(), if self.head.tied { embedding } else { head }]
    }

    /// The tensors outside the layers.
    pub fn outer_tensors(&self) -> Vec<Forms> {
        let tables =
            self.table_names().into_iter().take(if self.head.tied { 1 } else { 2 }).map(|name| self.table(name));
        tables.map(Weight::required).chain(self.layer_table_tensors()).chain(self.head_tensors()).collect()
    }

    /// Those between the last layer and the LM head.
    pub fn head_tensors(&self) -> Vec<Forms> {
        self.head.tensors(&self.head_scope())
    }

    /// The embedding or the LM head.
    pub fn table(&self, name: String) -> Weight {
        Weight { name, shape: vec![self.vocab, self.hidden] }
    }

    /// What the stored names of a layer's tensors begin with. The one after the last is the MTP head.
    pub fn layer_prefix(&self, layer: usize) -> String {
        if let Some(encoder) = self.encoder.as_ref().filter(|_| layer < self.layers.len()) {
            return format!(
                "model.{}.{}.",
                encoder.modules[usize::from(layer >= encoder.layers)],
                layer.checked_sub(encoder.layers).unwrap_or(layer)
            );
        }
        match self.mtp.place {
            _ if self.storage.is_gguf => format!("blk.{layer}."),
            MtpPlace::Apart if layer == self.layers.len() => "mtp.".into(),
            MtpPlace::Numbered if layer == self.layers.len() => "mtp.0.".into(),
            _ => format!("model.layers.{layer}."),
        }
    }

    /// The names that a tensor may be stored under, the usual one first.
    pub fn stored_names(&self, name: &str) -> Vec<String> {
        let is_gguf = self.storage.is_gguf;
        let head = self.layer_prefix(self.layers.len());
        let (prefix, rest) = match (name.strip_prefix("mtp.layers.0."), name.strip_prefix("mtp.")) {
            (Some(rest), _) => (if head == "mtp." { "mtp.layers.0.".into() } else { head }, rest),
            (_, Some(rest)) => {
                let spelling = if is_gguf { 3 } else { self.mtp.place as usize };
                let stored = |names: &[&str; 4]| Some(format!("{}{}", names[spelling], within(rest, names[0])?));
                let other = || if is_gguf { in_gguf_head(rest) } else { rest.into() };
                return vec![head + &HEAD.iter().find_map(stored).unwrap_or_else(other)];
            }
            _ => {
                let Some(in_trunk) = name.strip_prefix("model.") else { return vec![name.into()] };
                let layer = in_trunk.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
                match layer.and_then(|(layer, rest)| Some((layer.parse().ok()?, rest))) {
                    Some((layer, rest)) => (self.layer_prefix(layer), rest),
                    None => return vec![if is_gguf { in_gguf_head(in_trunk) } else { name.into() }],
                }
            }
        };
        let mut aliases =
            if is_gguf { [self.storage.gguf_aliases, GGUF] } else { [self.storage.aliases, &[]] }.into_iter().flatten();
        match aliases.find_map(|(module, stored)| Some((stored, within_each(rest, module)?))) {
            Some((stored, (number, end))) => stored
                .split('|')
                .map(|stored| format!("{prefix}{}{end}", stored.replace(Weight::EACH, number)))
                .collect(),
            None => vec![prefix + rest],
        }
    }

    /// For an MTP head that has a file of its own, which is laid out the same whatever the model's files are.
    pub fn for_head_file(&self) -> Self {
        let mut spec = self.clone();
        spec.storage.is_gguf = false;
        spec.mtp.place = MtpPlace::Apart;
        spec.storage.aliases = &[];
        if spec.mtp.eagle.is_some() {
            // It has an LM head of its own, which was trained to give the logits as they are.
            spec.head.logit_scale = 1.0;
            spec.head.soft_cap = None;
        }
        if let Mixer::Attention(attention) = &mut spec.mtp.layer.mixer.body {
            attention.rope.iter_mut().for_each(|rope| rope.adjacent = false);
        }
        spec
    }
}

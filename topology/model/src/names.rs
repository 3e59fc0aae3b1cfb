//! Where a checkpoint keeps each tensor.
//!
//! The layers ask for tensors by transformers' names, and for the MTP head by Qwen's. This gives the stored names.

use crate::{Forms, Mixer, ModelSpec, Weight};

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const LM_HEAD: &str = "lm_head.weight";

/// What transformers takes before the names of a language model's tensors. It depends on the class that saved them.
const PREFIXES: [&str; 6] =
    ["model.language_model.", "language_model.model.", "language_model.", "model.model.", "model.", ""];

/// A tensor's name as a causal language model would have saved it.
pub fn canonical_name(stored: &str) -> String {
    let canonical = |rest: &str| match rest.split('.').next()? {
        "layers" | "embed_tokens" | "norm" => Some(format!("model.{rest}")),
        "lm_head" | "mtp" => Some(rest.into()),
        _ => None,
    };
    PREFIXES.iter().find_map(|prefix| canonical(stored.strip_prefix(prefix)?)).unwrap_or(stored.into())
}

/// The MTP head's own tensors: Qwen's name, DeepSeek's, and GGUF's.
const HEAD: [[&str; 3]; 4] = [
    ["fc", "eh_proj", "nextn.eh_proj"],
    ["pre_fc_norm_embedding", "enorm", "nextn.enorm"],
    ["pre_fc_norm_hidden", "hnorm", "nextn.hnorm"],
    ["norm", "shared_head.norm", "nextn.shared_head_norm"],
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
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    ("mlp.experts.up_proj", "ffn_up_exps.weight"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.k_b_proj", "attn_k_b"),
    ("self_attn.v_b_proj", "attn_v_b"),
    ("linear_attn.in_proj_qkvz", "attn_qkv_gate"),
    ("linear_attn.in_proj_ba", "ssm_beta_alpha"),
];

/// What follows `module` in `name`, if that is the module or a part of it.
fn within<'a>(name: &'a str, module: &str) -> Option<&'a str> {
    name.strip_prefix(module).filter(|rest| rest.is_empty() || rest.starts_with('.'))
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
        tables.chain([self.head.norm.weight(&self.head_scope())]).map(Weight::required).collect()
    }

    /// The embedding or the LM head.
    pub fn table(&self, name: String) -> Weight {
        Weight { name, shape: vec![self.vocab, self.hidden] }
    }

    /// What the stored names of a layer's tensors begin with. The one after the last is the MTP head.
    pub fn layer_prefix(&self, layer: usize) -> String {
        match self.storage.is_gguf {
            true => format!("blk.{layer}."),
            false if layer == self.layers.len() && !self.storage.mtp_follows_layers => "mtp.".into(),
            false => format!("model.layers.{layer}."),
        }
    }

    /// The names that a tensor may be stored under, the usual one first.
    pub fn stored_names(&self, name: &str) -> Vec<String> {
        let is_gguf = self.storage.is_gguf;
        let head = self.layer_prefix(self.layers.len());
        let (prefix, rest) = match (name.strip_prefix("mtp.layers.0."), name.strip_prefix("mtp.")) {
            (Some(rest), _) => (if head == "mtp." { "mtp.layers.0.".into() } else { head }, rest),
            (_, Some(rest)) => {
                let spelling = if is_gguf { 2 } else { usize::from(self.storage.mtp_follows_layers) };
                let stored = |names: &[&str; 3]| Some(format!("{head}{}{}", names[spelling], within(rest, names[0])?));
                return vec![HEAD.iter().find_map(stored).unwrap_or(name.into())];
            }
            _ => {
                let in_trunk = name.strip_prefix("model").unwrap_or_default();
                let layer = in_trunk.strip_prefix(".layers.").and_then(|rest| rest.split_once('.'));
                match layer.and_then(|(layer, rest)| Some((layer.parse().ok()?, rest))) {
                    Some((layer, rest)) => (self.layer_prefix(layer), rest),
                    None if is_gguf && in_trunk == ".norm.weight" => return vec!["output_norm.weight".into()],
                    None => return vec![name.into()],
                }
            }
        };
        let aliases = if is_gguf { GGUF } else { self.storage.aliases };
        match aliases.iter().find_map(|(module, stored)| Some((stored, within(rest, module)?))) {
            Some((stored, end)) => stored.split('|').map(|stored| format!("{prefix}{stored}{end}")).collect(),
            None => vec![prefix + rest],
        }
    }

    /// For an MTP head that has a file of its own, which is laid out the same whatever the model's files are.
    pub fn for_head_file(&self) -> Self {
        let mut spec = self.clone();
        spec.storage.is_gguf = false;
        spec.storage.mtp_follows_layers = false;
        spec.storage.aliases = &[];
        if let Mixer::Attention(attention) = &mut spec.mtp.layer.mixer.body {
            attention.rope.iter_mut().for_each(|rope| rope.adjacent = false);
        }
        spec
    }
}

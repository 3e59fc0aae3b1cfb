//! What families have in common: the usual keys of a config, read into the parts of a model.

use crate::keys::{Keys, invalid};
use crate::limits::{MAX_LAYERS, within};
use crate::spec::MtpPlace;
use crate::{
    Activation, Attention, Choice, Embedding, Error, Experts, Head, Layer, Mixer, Mlp, ModelSpec, Mtp, Norm, Output,
    Rope, Routing, Scoring, Storage,
};

/// A config, and the language model's part of it. They differ if it has a vision tower.
pub struct Source<'a> {
    outer: Keys<'a>,
    pub text: Keys<'a>,
    pub layers: usize,
    pub hidden: usize,
    defaults: Defaults,
}

/// What a family takes for keys that are missing, and how it reads the usual ones.
#[derive(Clone, Copy)]
pub struct Defaults {
    /// Else these two must be given.
    pub vocab: Option<usize>,
    pub heads: Option<usize>,
    /// Else as many as there are heads.
    pub kv_heads: Option<usize>,
    /// Else the hidden size over the heads.
    pub head_dim: Option<usize>,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    pub norm_offset: f32,
    pub rope_theta: f64,
    /// The share of a head that turns. `None` is all of it, with no choice.
    pub rotary_share: Option<f64>,
    /// Its key, and the value.
    pub activation: [&'static str; 2],
    pub tied: bool,
    /// It honours `final_logit_softcapping`.
    pub caps_logits: bool,
}

pub const DEFAULTS: Defaults = Defaults {
    vocab: None,
    heads: None,
    kv_heads: None,
    head_dim: None,
    max_positions: 32_768,
    norm_epsilon: 1e-6,
    norm_offset: 0.0,
    rope_theta: 10_000.0,
    rotary_share: None,
    activation: ["hidden_act", "silu"],
    tied: false,
    caps_logits: false,
};

/// An entry of `layer_types`.
#[derive(Clone, Copy, PartialEq)]
pub enum LayerType {
    Full,
    Sliding,
    Linear,
}

impl<'a> Source<'a> {
    pub fn new(outer: Keys<'a>, text: Keys<'a>) -> Result<Self, Error> {
        let layers = text.need("num_hidden_layers|num_layers|encoder_layers|depth")?;
        within("num_hidden_layers", layers, 1..=MAX_LAYERS)?;
        Ok(Self { hidden: text.need("hidden_size|d_model")?, outer, text, layers, defaults: DEFAULTS })
    }

    pub fn with(self, defaults: Defaults) -> Self {
        Self { defaults, ..self }
    }

    fn size(&self, key: &str, default: Option<usize>) -> Result<usize, Error> {
        default.map_or_else(|| self.text.need(key), |default| self.text.or(key, default))
    }

    /// As wide as the residual stream.
    pub fn norm(&self) -> Result<Norm, Error> {
        let epsilon = self.text.or("rms_norm_eps", self.defaults.norm_epsilon)?;
        Ok(Norm { name: "norm", width: self.hidden, epsilon, offset: self.defaults.norm_offset, is_centered: false })
    }

    /// Full attention with RoPE, and none of the options.
    pub fn attention(&self) -> Result<Attention, Error> {
        self.attention_with_rope_of(&self.text)
    }

    pub fn attention_with_rope_of(&self, rope: &Keys) -> Result<Attention, Error> {
        let heads = self.size("num_attention_heads", self.defaults.heads)?;
        let head_dim = self.text.or("head_dim", self.defaults.head_dim.unwrap_or(self.hidden / heads.max(1)))?;
        let kv_heads = self.text.nullable("num_key_value_heads", self.defaults.kv_heads.unwrap_or(heads))?;
        Ok(Attention {
            kv_heads: kv_heads.unwrap_or(heads),
            rope: Some(Rope::parse(rope, head_dim, self.defaults.rope_theta, self.defaults.rotary_share)?),
            ..Attention::plain(heads, head_dim)
        })
    }

    fn activation(&self) -> Result<Activation, Error> {
        let [key, default] = self.defaults.activation;
        match self.text.or(key, default.to_owned())?.as_str() {
            "silu" => Ok(Activation::Silu),
            "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
            name => {
                Err(Error::Unsupported { what: format!("{key} = {name:?}"), instead: "silu and gelu_pytorch_tanh are" })
            }
        }
    }

    pub fn mlp(&self) -> Result<Mlp, Error> {
        let width = self.text.need("intermediate_size|moe_intermediate_size")?;
        Ok(Mlp { name: "mlp", width, activation: self.activation()?, is_gated: true, bias: false, is_fused: false })
    }

    /// Chosen by softmax, with none of the options. `chosen` is for a config that doesn't say how many.
    pub fn experts(&self, width_key: &str, chosen: usize) -> Result<Experts, Error> {
        let count = self.text.need("num_experts|n_routed_experts|num_local_experts")?;
        let chosen = self.text.or("num_experts_per_tok", chosen)?;
        Ok(Experts {
            count,
            held: count,
            width: self.text.need(width_key)?,
            activation: self.activation()?,
            bias: false,
            is_interleaved: false,
            routing: Routing {
                chosen,
                scoring: Scoring::Softmax,
                choice: Choice::Best,
                groups: 1,
                chosen_groups: 1,
                normalize: true,
                scale: 1.0,
                expert_scales: false,
            },
            shared: None,
            shared_gate: false,
            branches: None,
        })
    }

    /// As `layer_types` lists them, or else of the family's `special` type where `usual` says so. They end with the MTP
    /// head's, which has full attention.
    pub fn layer_types(&self, special: LayerType, usual: impl Fn(usize) -> bool) -> Result<Vec<LayerType>, Error> {
        let parse = |name: &String| match (name.as_str(), special) {
            ("full_attention", _) => Ok(LayerType::Full),
            ("sliding_attention", LayerType::Sliding) | ("linear_attention", LayerType::Linear) => Ok(special),
            _ => Err(Error::Unsupported {
                what: format!("layer type {name:?}"),
                instead: "this model_type has no such layer",
            }),
        };
        let mut types: Vec<_> = match self.text.get::<Vec<String>>("layer_types")? {
            Some(names) if names.len() != self.layers => Err(invalid("layer_types must have an entry for each layer")),
            Some(names) => names.iter().map(parse).collect(),
            None => Ok((0..self.layers).map(|layer| if usual(layer) { special } else { LayerType::Full }).collect()),
        }?;
        types.push(LayerType::Full);
        Ok(types)
    }

    /// The same for a family whose layers may have that `window`.
    pub fn windows(&self, window: Option<usize>, usual: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>, Error> {
        let types = self.layer_types(LayerType::Sliding, |layer| window.is_some() && usual(layer))?;
        if window.is_none() && types.contains(&LayerType::Sliding) {
            return Err(invalid("sliding_attention needs a sliding_window in use"));
        }
        Ok(types.into_iter().map(|kind| window.filter(|_| kind == LayerType::Sliding)).collect())
    }

    /// For each layer, whether the list under `key` has the second of two `names`. `usual` is for a config without it.
    pub fn flags(&self, key: &str, names: [&str; 2], usual: impl Fn(usize) -> bool) -> Result<Vec<bool>, Error> {
        let Some(listed) = self.text.get::<Vec<String>>(key)? else { return Ok((0..self.layers).map(usual).collect()) };
        let flag = |name: &String| names.contains(&name.as_str()).then(|| name == names[1]);
        let flags = listed.get(..self.layers).and_then(|listed| listed.iter().map(flag).collect());
        flags.ok_or_else(|| invalid(format!("{key} must have {} or {} for each layer", names[0], names[1])))
    }

    pub fn is_gguf(&self) -> bool {
        self.outer.0.get(crate::GGUF_KEY).is_some()
    }

    /// The model with these layers. `layer` is also asked for the one after the last, which is the MTP head's.
    pub fn model(&self, layer: impl Fn(usize) -> Layer) -> Result<ModelSpec, Error> {
        let mut layers: Vec<_> = (0..self.layers).map(&layer).collect();
        let mtp =
            Mtp { claimed: false, layer: layer(self.layers), place: MtpPlace::Apart, eagle: None, assistant: None };
        let stretched = mtp.layer.mixer.body.rope().map_or(0, Rope::stretched_positions);
        let max_positions = self.text.or("max_position_embeddings", self.defaults.max_positions)?.max(stretched);
        for layer in &mut layers {
            // A window that holds the whole context never slides.
            if let Mixer::Attention(attention) = &mut layer.mixer.body {
                attention.window.take_if(|window| *window >= max_positions);
            }
        }
        let tied = self.outer.get("tie_word_embeddings")?.max(self.text.get("tie_word_embeddings")?);
        if !self.defaults.caps_logits {
            self.text.only("final_logit_softcapping", (), "use a model without it")?;
        }
        let soft_cap = self.text.get("final_logit_softcapping")?;
        Ok(ModelSpec {
            vocab: self.size("vocab_size", self.defaults.vocab)?,
            hidden: self.hidden,
            max_positions,
            embedding_scale: 1.0,
            embedding: Embedding::default(),
            layers,
            encoder: None,
            vision: None,
            head: Head {
                output: Output::Logits,
                hyper: None,
                norm: Some(self.norm()?),
                tied: tied.unwrap_or(self.defaults.tied),
                logit_scale: 1.0,
                soft_cap,
            },
            mtp,
            storage: Storage::parse(&self.outer, &self.text, self.layers)?,
        })
    }

    /// The model whose layers have that attention, each with its window, and that MLP.
    pub fn dense_model(&self, attention: Attention, windows: &[Option<usize>], mlp: Mlp) -> Result<ModelSpec, Error> {
        let norm = self.norm()?;
        self.model(|layer| Layer::pre_normed(norm, attention.with_window(windows[layer]), mlp.into()))
    }
}

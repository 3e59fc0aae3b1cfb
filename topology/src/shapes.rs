//! The tensors that a config calls for, so that they can be counted, and checked before any is fetched.

use crate::{LayerKind, ModelConfig};

/// A name as [`ModelConfig::stored_names`] takes it, and a shape.
pub(crate) type Shaped = (String, Vec<usize>);

/// The ways in which some weights may be stored.
pub(crate) type Forms = Vec<Vec<Shaped>>;

/// In a name, it stands for the number of each expert.
pub(crate) const EACH: &str = "{}";

struct List {
    prefix: String,
    all: Vec<Forms>,
}

impl List {
    fn any_of(&mut self, forms: &[&[(&str, &[usize])]]) {
        let shaped = |(name, shape): &(&str, &[usize])| (format!("{}.{name}", self.prefix), shape.to_vec());
        self.all.push(forms.iter().map(|form| form.iter().map(shaped).collect()).collect());
    }

    fn add(&mut self, name: &str, shape: &[usize]) {
        self.any_of(&[&[(name, shape)]]);
    }

    fn weight(&mut self, name: &str, shape: &[usize]) {
        self.add(&format!("{name}.weight"), shape);
    }

    fn linear(&mut self, name: &str, shape: [usize; 2], bias: bool) {
        self.weight(name, &shape);
        if bias {
            self.add(&format!("{name}.bias"), &shape[..1]);
        }
    }

    fn ffn(&mut self, name: &str, width: usize, config: &ModelConfig) {
        for (kind, shape) in
            [("gate", [width, config.hidden]), ("up", [width, config.hidden]), ("down", [config.hidden, width])]
        {
            self.linear(&format!("{name}.{kind}_proj"), shape, config.mlp_bias);
        }
    }
}

impl ModelConfig {
    /// What the names of a layer's tensors begin with. The one after the last is the MTP head's.
    pub fn layer_name(&self, layer: usize) -> String {
        if layer == self.layers() { "mtp.layers.0".into() } else { format!("model.layers.{layer}") }
    }

    /// The tensors outside the layers.
    pub(crate) fn outer_shapes(&self) -> Vec<Forms> {
        let tables = self.table_names().into_iter().take(if self.tied { 1 } else { 2 });
        let norm = ("model.norm.weight".into(), vec![self.hidden]);
        tables
            .map(|name| (name, vec![self.vocab, self.hidden]))
            .chain([norm])
            .map(|tensor| vec![vec![tensor]])
            .collect()
    }

    pub(crate) fn layer_shapes(&self, layer: usize) -> Vec<Forms> {
        let (mut list, hidden) = (List { prefix: self.layer_name(layer), all: Vec::new() }, self.hidden);
        self.add_mixer(&mut list, layer);
        ["input_layernorm", "post_attention_layernorm"].iter().for_each(|name| list.weight(name, &[hidden]));
        self.add_ffn(&mut list, layer);
        if layer == self.layers() {
            list.prefix = "mtp".into();
            list.weight("fc", &[hidden, 2 * hidden]);
            ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
                .iter()
                .for_each(|name| list.weight(name, &[hidden]));
        }
        list.all
    }

    fn add_mixer(&self, list: &mut List, layer: usize) {
        let &Self { hidden, heads, kv_heads, head_dim, .. } = self;
        match (self.kinds.get(layer), self.delta, self.latent) {
            (Some(LayerKind::Recurrent), Some(delta), _) => {
                let (heads, values) = (delta.value_heads, delta.value_heads * delta.value_dim);
                let channels = 2 * delta.key_heads * delta.key_dim + values;
                for (kinds, first, second) in
                    [(["qkv", "z", "qkvz"], channels, values), (["b", "a", "ba"], heads, heads)]
                {
                    let [one, other, joined] = &kinds.map(|kind| format!("linear_attn.in_proj_{kind}.weight"));
                    list.any_of(&[
                        &[(one, &[first, hidden]), (other, &[second, hidden])],
                        &[(joined, &[first + second, hidden])],
                    ]);
                }
                list.weight("linear_attn.out_proj", &[hidden, values]);
                list.weight("linear_attn.conv1d", &[channels, 1, delta.taps]);
                list.weight("linear_attn.norm", &[delta.value_dim]);
                ["linear_attn.A_log", "linear_attn.dt_bias"].iter().for_each(|name| list.add(name, &[heads]));
            }
            (_, _, Some(latent)) => {
                let (rank, still, value) = (latent.rank, latent.still_dim, latent.value_dim);
                if let Some(rank) = latent.query_rank {
                    list.weight("self_attn.q_a_proj", &[rank, hidden]);
                    list.weight("self_attn.q_a_layernorm", &[rank]);
                    list.weight("self_attn.q_b_proj", &[heads * head_dim, rank]);
                } else {
                    list.weight("self_attn.q_proj", &[heads * head_dim, hidden]);
                }
                list.weight("self_attn.kv_a_proj_with_mqa", &[rank + self.rope.dim, hidden]);
                list.weight("self_attn.kv_a_layernorm", &[rank]);
                list.any_of(&[
                    &[("self_attn.kv_b_proj.weight", &[heads * (still + value), rank])],
                    &[
                        ("self_attn.k_b_proj.weight", &[heads, rank, still]),
                        ("self_attn.v_b_proj.weight", &[heads, value, rank]),
                    ],
                ]);
                list.weight("self_attn.o_proj", &[hidden, heads * value]);
            }
            _ => {
                let [q, kv] = [heads * (1 + usize::from(self.attention_gate)), kv_heads].map(|heads| heads * head_dim);
                for end in ["weight"].into_iter().chain(self.qkv_bias.then_some("bias")) {
                    let names = ["q", "k", "v", "qkv"].map(|kind| format!("self_attn.{kind}_proj.{end}"));
                    let shapes =
                        [q, kv, kv, q + 2 * kv].map(|rows| if end == "bias" { vec![rows] } else { vec![rows, hidden] });
                    let tensors: Vec<_> =
                        names.iter().zip(&shapes).map(|(name, shape)| (&name[..], &shape[..])).collect();
                    list.any_of(&[&tensors[..3], &tensors[3..]]);
                }
                list.linear("self_attn.o_proj", [hidden, heads * head_dim], self.output_bias);
                if self.qk_norm {
                    ["self_attn.q_norm", "self_attn.k_norm"].iter().for_each(|name| list.weight(name, &[head_dim]));
                }
            }
        }
    }

    fn add_ffn(&self, list: &mut List, layer: usize) {
        let Some(experts) = self.experts_of(layer) else { return list.ffn("mlp", self.intermediate, self) };
        let (held, width, hidden) = (experts.held, experts.width, self.hidden);
        list.weight("mlp.gate", &[experts.count, hidden]);
        if experts.sigmoid {
            list.add("mlp.gate.e_score_correction_bias", &[experts.count]);
        }
        let [gate, up, down] = &["gate", "up", "down"].map(|kind| format!("mlp.experts.{EACH}.{kind}_proj.weight"));
        list.any_of(&[
            &[("mlp.experts.gate_up_proj", &[held, 2 * width, hidden])],
            &[("mlp.experts.gate_proj", &[held, width, hidden]), ("mlp.experts.up_proj", &[held, width, hidden])],
            &[(gate, &[width, hidden]), (up, &[width, hidden])],
        ]);
        list.any_of(&[&[("mlp.experts.down_proj", &[held, hidden, width])], &[(down, &[hidden, width])]]);
        if experts.shared_width > 0 {
            list.ffn("mlp.shared_expert", experts.shared_width, self);
        }
        if experts.shared_gate {
            list.weight("mlp.shared_expert_gate", &[1, hidden]);
        }
    }
}

//! The half of a layer that looks at earlier tokens: attention, or a recurrence.

use baton_kernels::{Attention, Backend, DeltaShape, Heads, Norm, Recurrence, Write};
use baton_topology::{DeltaConfig, ModelConfig};

use crate::Error;
use crate::layer::Workspace;
use crate::weights::{Linear, Loader, Part};

pub struct Mixer<B: Backend> {
    input: B::Matrix,
    output: B::Matrix,
    core: Core<B>,
}

enum Core<B: Backend> {
    Attention(Attention<B>),
    Recurrence(Recurrence<B>),
}

/// The rows that enter and leave each kind of core.
pub struct MixerRows<B: Backend> {
    attention: [B::Rows; 2],
    recurrence: [B::Rows; 2],
}

impl<B: Backend> MixerRows<B> {
    pub fn new(backend: &mut B, config: &ModelConfig, capacity: usize) -> Result<Self, Error> {
        let heads = config.heads * (1 + usize::from(config.attention_gate)) + 2 * config.kv_heads;
        let [inputs, outputs] = config.delta.map(shape).map_or([0, 0], |shape| [shape.inputs(), shape.outputs()]);
        let mut rows = |width| backend.rows(capacity, width);
        Ok(Self {
            attention: [rows(heads * config.head_dim)?, rows(config.heads * config.head_dim)?],
            recurrence: [rows(inputs)?, rows(outputs)?],
        })
    }
}

fn shape(DeltaConfig { key_heads, value_heads, key_dim, value_dim, taps }: DeltaConfig) -> DeltaShape {
    DeltaShape { key_heads, value_heads, key_dim, value_dim, taps }
}

impl<B: Backend> Mixer<B> {
    /// `window` and `first_key` are as in [`Attention`].
    pub fn attention(
        loader: &mut Loader<B>,
        prefix: &str,
        window: Option<usize>,
        first_key: usize,
    ) -> Result<Self, Error> {
        let &ModelConfig { hidden, heads, kv_heads, head_dim, qkv_bias, output_bias, attention_gate: gated, .. } =
            loader.config;
        let part = |name: &str, outputs: usize| Part::new(format!("{prefix}.self_attn.{name}_proj"), outputs);
        let mut parts =
            vec![part("q", heads * head_dim), part("k", kv_heads * head_dim), part("v", kv_heads * head_dim)];
        if gated {
            // The checkpoint follows each head's queries with its gates.
            parts[0] = part("q", 2 * heads * head_dim).alternate(head_dim, 0);
            parts.push(part("q", 2 * heads * head_dim).alternate(head_dim, 1));
        }
        let input = loader.linear(Linear { parts: &parts, inputs: hidden, bias: qkv_bias, gated: false })?;
        let output = loader.linear(Linear {
            parts: &[part("o", hidden)],
            inputs: heads * head_dim,
            bias: output_bias,
            gated: false,
        })?;
        let has_norms = loader.config.qk_norm;
        let mut norm = |name: &str| loader.norm(&format!("{prefix}.self_attn.{name}_norm"), head_dim);
        let norms = if has_norms { Some([norm("q")?, norm("k")?]) } else { None };
        let cache = loader.backend.kv_cache(loader.kv_pages, Heads { query: heads, kv: kv_heads, dim: head_dim })?;
        Ok(Self { input, output, core: Core::Attention(Attention { cache, norms, window, first_key, gated }) })
    }

    pub fn recurrence(loader: &mut Loader<B>, prefix: &str, config: DeltaConfig) -> Result<Self, Error> {
        let (shape, hidden) = (shape(config), loader.config.hidden);
        let (channels, heads) = (shape.channels(), shape.value_heads);
        let name = |name: &str| format!("{prefix}.linear_attn.{name}");
        let parts = [("qkv", channels), ("b", heads), ("a", heads), ("z", shape.outputs())];
        let parts = parts.map(|(kind, outputs)| Part::new(name(&format!("in_proj_{kind}")), outputs));
        let input = loader.linear(Linear { parts: &parts, inputs: hidden, bias: false, gated: false })?;
        let output = loader.linear(Linear {
            parts: &[Part::new(name("out_proj"), hidden)],
            inputs: shape.outputs(),
            bias: false,
            gated: false,
        })?;

        let by_channel = loader.floats(&name("conv1d.weight"), &[channels, 1, shape.taps])?;
        let by_tap = (0..shape.taps).flat_map(|tap| by_channel[tap..].iter().step_by(shape.taps).copied()).collect();
        let rates = loader.floats(&name("A_log"), &[heads])?.into_iter().map(libm::expf).collect();
        let biases = loader.floats(&name("dt_bias"), &[heads])?;
        let norm = loader.floats(&name("norm.weight"), &[shape.value_dim])?;
        let backend = &mut *loader.backend;
        let recurrence = Recurrence {
            states: backend.states(loader.state_slots, shape)?,
            convolution: backend.vector(by_tap)?,
            decay_rates: backend.vector(rates)?,
            decay_biases: backend.vector(biases)?,
            norm: Norm { weight: backend.vector(norm)?, epsilon: loader.config.norm_epsilon },
        };
        Ok(Self { input, output, core: Core::Recurrence(recurrence) })
    }

    /// Adds its result for `rows.normed` to the residual stream.
    pub fn forward(&mut self, backend: &mut B, rows: &mut Workspace<B>) {
        let [entering, leaving] = match self.core {
            Core::Attention(_) => &mut rows.mixer.attention,
            Core::Recurrence(_) => &mut rows.mixer.recurrence,
        };
        backend.project(&rows.normed, &self.input, Write::Replace, entering);
        match &mut self.core {
            Core::Attention(attention) => backend.attend(entering, attention, &rows.batch, leaving),
            Core::Recurrence(recurrence) => backend.recur(entering, recurrence, &rows.batch, leaving),
        }
        backend.project(leaving, &self.output, Write::Add, &mut rows.residual);
    }
}

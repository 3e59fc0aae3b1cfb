//! The half of a layer that looks at earlier tokens: attention, or a recurrence.

use std::ops::Range;

use baton_kernels::{Attention, Backend, DeltaShape, Heads, Norm, Recurrence, Write};
use baton_topology::{DeltaConfig, ModelConfig};

use crate::Error;
use crate::stopwatch::Stopwatch;
use crate::weights::{Loader, Part, columns};

pub struct Mixer<B: Backend> {
    input: B::Matrix,
    pub output: B::Matrix,
    core: Core<B>,
}

enum Core<B: Backend> {
    Attention(Attention<B>, Heads),
    Recurrence(Recurrence<B>, DeltaShape),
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
        let (name, share) = (|name: &str| format!("{prefix}.self_attn.{name}_proj"), loader.share.clone());
        let (queries, keys) = (columns(&share.heads, head_dim), columns(&share.kv_heads, head_dim));
        // With gates, the checkpoint follows each head's queries with that head's gates.
        let kinds = 1 + usize::from(gated);
        let of_q = |kind: usize| {
            let rows = queries.clone().map(|column| (column / head_dim * kinds + kind) * head_dim + column % head_dim);
            Part::new(name("q"), kinds * heads * head_dim, rows)
        };
        let [k, v] = ["k", "v"].map(|kind| Part::new(name(kind), kv_heads * head_dim, keys.clone()));
        let parts: Vec<_> = [of_q(0), k, v].into_iter().chain(gated.then(|| of_q(1))).collect();
        let input = loader.linear(&parts, hidden, qkv_bias, false)?;
        let output = loader.output(&name("o"), heads * head_dim, queries, output_bias)?;
        let has_norms = loader.config.qk_norm;
        let mut norm = |name: &str| loader.norm(&format!("{prefix}.self_attn.{name}_norm"), head_dim);
        let norms = if has_norms { Some([norm("q")?, norm("k")?]) } else { None };
        let heads = Heads { query: share.heads.len(), kv: share.kv_heads.len(), dim: head_dim };
        let cache = loader.backend.kv_cache(0, heads)?;
        Ok(Self { input, output, core: Core::Attention(Attention { cache, norms, window, first_key, gated }, heads) })
    }

    pub fn recurrence(loader: &mut Loader<B>, prefix: &str, config: DeltaConfig) -> Result<Self, Error> {
        let (whole, share) = (shape(config), loader.share.clone());
        let (heads, values) = (&share.value_heads, columns(&share.value_heads, whole.value_dim));
        let (keys, all_keys) = (columns(&share.key_heads, whole.key_dim), whole.key_heads * whole.key_dim);
        let after = |start: usize, range: &Range<usize>| start + range.start..start + range.end;
        let channels = keys.clone().chain(after(all_keys, &keys)).chain(after(2 * all_keys, &values));
        let name = |name: &str| format!("{prefix}.linear_attn.{name}");
        let parts = [
            Part::new(name("in_proj_qkv"), whole.channels(), channels.clone()),
            Part::new(name("in_proj_b"), whole.value_heads, heads.clone()),
            Part::new(name("in_proj_a"), whole.value_heads, heads.clone()),
            Part::new(name("in_proj_z"), whole.outputs(), values.clone()),
        ];
        let input = loader.linear(&parts, loader.config.hidden, false, false)?;
        let output = loader.output(&name("out_proj"), whole.outputs(), values, false)?;

        let by_channel = &loader.floats(&name("conv1d.weight"), &[whole.channels(), 1, whole.taps])?;
        let of_tap = |tap| channels.clone().map(move |channel| by_channel[channel * whole.taps + tap]);
        let by_tap = (0..whole.taps).flat_map(of_tap).collect();
        let mut by_head =
            |kind| loader.floats(&name(kind), &[whole.value_heads]).map(|all| all[heads.clone()].to_vec());
        let (rates, biases) = (by_head("A_log")?.into_iter().map(libm::expf).collect(), by_head("dt_bias")?);
        let norm = loader.floats(&name("norm.weight"), &[whole.value_dim])?;
        let shape = DeltaShape { key_heads: share.key_heads.len(), value_heads: heads.len(), ..whole };
        let backend = &mut *loader.backend;
        let recurrence = Recurrence {
            states: backend.states(0, shape)?,
            convolution: backend.vector(by_tap)?,
            decay_rates: backend.vector(rates)?,
            decay_biases: backend.vector(biases)?,
            norm: Norm { weight: backend.vector(norm)?, epsilon: loader.config.norm_epsilon },
        };
        Ok(Self { input, output, core: Core::Recurrence(recurrence, shape) })
    }

    /// Replaces its KV pages or its state slots, of which it has none at first.
    pub fn resize(&mut self, backend: &mut B, pages: usize, slots: usize) -> Result<(), Error> {
        match &mut self.core {
            Core::Attention(attention, heads) => attention.cache = backend.kv_cache(pages, *heads)?,
            Core::Recurrence(recurrence, shape) => recurrence.states = backend.states(slots, *shape)?,
        }
        Ok(())
    }

    /// Returns what `output` takes.
    pub fn mix<'a>(
        &mut self,
        backend: &mut B,
        normed: &B::Rows,
        batch: &B::Batch,
        rows: &'a mut MixerRows<B>,
        stopwatch: &mut Stopwatch,
    ) -> &'a B::Rows {
        let [entering, leaving] = match self.core {
            Core::Attention(..) => &mut rows.attention,
            Core::Recurrence(..) => &mut rows.recurrence,
        };
        backend.project(normed, &self.input, Write::Replace, entering);
        stopwatch.lap(backend, "mixer_input");
        match &mut self.core {
            Core::Attention(attention, _) => backend.attend(entering, attention, batch, leaving),
            Core::Recurrence(recurrence, _) => backend.recur(entering, recurrence, batch, leaving),
        }
        stopwatch.lap(backend, if matches!(self.core, Core::Attention(..)) { "attention" } else { "recurrence" });
        leaving
    }
}

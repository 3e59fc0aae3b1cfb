//! The half of a layer that looks at earlier tokens: attention, or a recurrence.

mod load;

use baton_kernels::{Attention, Backend, DeltaShape, Heads, Recurrence, Write};
use baton_topology::{DeltaConfig, ModelConfig};
pub use load::{attention, rotary_column};

use crate::Error;
use crate::model::latent::{Latent, LatentRows};
use crate::model::stopwatch::Stopwatch;

pub struct Mixer<B: Backend> {
    pub output: B::Matrix,
    core: Core<B>,
}

/// With the matrix that gives its inputs.
enum Core<B: Backend> {
    Attention(B::Matrix, Attention<B>, Heads),
    Recurrence(B::Matrix, Recurrence<B>, DeltaShape),
    Latent(Box<Latent<B>>),
}

/// The rows that enter and leave each kind of core.
pub struct MixerRows<B: Backend> {
    attention: [B::Rows; 2],
    recurrence: [B::Rows; 2],
    latent: Option<LatentRows<B>>,
}

impl<B: Backend> MixerRows<B> {
    pub fn new(backend: &mut B, config: &ModelConfig, capacity: usize) -> Result<Self, Error> {
        let latent = config.latent.map(|latent| LatentRows::new(backend, config, latent, capacity)).transpose()?;
        let heads = Heads::new(config.heads, config.kv_heads, if latent.is_some() { 0 } else { config.head_dim });
        let [inputs, outputs] = config.delta.map(shape).map_or([0, 0], |shape| [shape.inputs(), shape.outputs()]);
        let attended = backend.transient_rows(capacity, heads.outputs())?;
        let mut rows = |width| backend.rows(capacity, width);
        Ok(Self {
            attention: [rows(heads.inputs(config.attention_gate))?, attended],
            recurrence: [rows(inputs)?, rows(outputs)?],
            latent,
        })
    }
}

fn shape(DeltaConfig { key_heads, value_heads, key_dim, value_dim, taps }: DeltaConfig) -> DeltaShape {
    DeltaShape { key_heads, value_heads, key_dim, value_dim, taps }
}

impl<B: Backend> Mixer<B> {
    /// Replaces its KV pages or its state slots, of which it has none at first.
    pub fn resize(&mut self, backend: &mut B, pages: usize, slots: usize) -> Result<(), Error> {
        match &mut self.core {
            Core::Attention(_, attention, heads) => attention.cache = backend.kv_cache(pages, *heads)?,
            Core::Latent(latent) => latent.attention.cache = backend.kv_cache(pages, latent.heads)?,
            Core::Recurrence(_, recurrence, shape) => recurrence.states = backend.states(slots, *shape)?,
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
        match &mut self.core {
            Core::Attention(input, attention, _) => {
                let [entering, leaving] = &mut rows.attention;
                backend.project(normed, input, Write::Replace, entering);
                stopwatch.record(backend, "mixer_input");
                backend.attend(entering, attention, batch, leaving);
                stopwatch.record(backend, "attention");
                leaving
            }
            Core::Recurrence(input, recurrence, _) => {
                let [entering, leaving] = &mut rows.recurrence;
                backend.project(normed, input, Write::Replace, entering);
                stopwatch.record(backend, "mixer_input");
                backend.recur(entering, recurrence, batch, leaving);
                stopwatch.record(backend, "recurrence");
                leaving
            }
            Core::Latent(latent) => {
                let rows = rows.latent.as_mut().expect("a model with latent attention has rows for it");
                latent.mix(backend, normed, batch, rows, stopwatch)
            }
        }
    }
}

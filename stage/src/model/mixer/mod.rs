//! The half of a layer that looks at earlier tokens: attention, or a recurrence.

mod attention;
mod delta;
mod latent;

use baton_kernels::{Attention, Backend, DeltaShape, Heads, Recurrence, Write};
use baton_model::{self as spec, Rope, Scope};
use baton_wire::Assignment;
use latent::{Latent, LatentRows};

use super::layouts::Layouts;
use super::loader::Loader;
use super::stopwatch::Stopwatch;
use crate::Error;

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

/// How much each kind of cache holds.
#[derive(Clone, Copy, Default)]
pub struct CacheSizes {
    pub pages: usize,
    pub window_pages: usize,
    pub state_slots: usize,
}

impl CacheSizes {
    pub fn assigned(assignment: &Assignment) -> Self {
        Self {
            pages: assignment.kv_pages as usize,
            window_pages: assignment.window_pages as usize,
            state_slots: assignment.state_slots as usize,
        }
    }
}

/// The working space of all the layers with one kind of mixer.
pub struct MixerRows<B: Backend> {
    batch: B::Batch,
    slides: bool,
    entering: B::Rows,
    leaving: B::Rows,
    latent: Option<LatentRows<B>>,
}

impl<B: Backend> MixerRows<B> {
    pub fn new(backend: &mut B, mixer: &spec::Mixer, capacity: usize) -> Result<Self, Error> {
        let (inputs, leaving, latent) = match mixer {
            spec::Mixer::Attention(spec) => {
                let heads = Heads::new(spec.heads, spec.kv_heads, spec.head_dim);
                (heads.inputs(spec.gated), backend.transient_rows(capacity, heads.outputs())?, None)
            }
            spec::Mixer::Latent(spec) => {
                let values = backend.rows(capacity, spec.heads * spec.value_dim)?;
                (latent::heads(spec.heads, spec).inputs(false), values, Some(LatentRows::new(backend, spec, capacity)?))
            }
            spec::Mixer::GatedDelta(spec) => {
                let shape = delta::shape(spec);
                (shape.inputs(), backend.rows(capacity, shape.outputs())?, None)
            }
        };
        Ok(Self {
            batch: backend.batch(mixer.rope().map(Rope::frequencies).unwrap_or_default())?,
            slides: mixer.cache().window().is_some(),
            entering: backend.rows(capacity, inputs)?,
            leaving,
            latent,
        })
    }

    pub fn arrange(&mut self, backend: &mut B, layouts: &Layouts) {
        backend.arrange(if self.slides { &layouts.window } else { &layouts.full }, &mut self.batch);
    }
}

impl<B: Backend> Mixer<B> {
    /// `first_key` is as in [`Attention`].
    pub fn load(loader: &mut Loader<B>, scope: &Scope, mixer: &spec::Mixer, first_key: usize) -> Result<Self, Error> {
        Ok(match mixer {
            spec::Mixer::Attention(spec) => {
                let [input, output] = attention::load_matrices(loader, scope, spec)?;
                let (attention, heads) = attention::load_core(loader, scope, spec)?;
                Self { output, core: Core::Attention(input, Attention { first_key, ..attention }, heads) }
            }
            spec::Mixer::Latent(spec) => Self {
                output: latent::load_output(loader, scope, spec)?,
                core: Core::Latent(Latent::load(loader, scope, spec, first_key)?.into()),
            },
            spec::Mixer::GatedDelta(spec) => {
                let [input, output] = delta::load_matrices(loader, scope, spec)?;
                let (recurrence, shape) = delta::load_core(loader, scope, spec)?;
                Self { output, core: Core::Recurrence(input, recurrence, shape) }
            }
        })
    }

    /// Replaces its KV pages or its state slots, of which it has none at first.
    pub fn resize(&mut self, backend: &mut B, sizes: CacheSizes) -> Result<(), Error> {
        match &mut self.core {
            Core::Attention(_, attention, heads) => {
                let pages = if attention.window.is_some() { sizes.window_pages } else { sizes.pages };
                attention.cache = backend.kv_cache(pages, *heads)?;
            }
            Core::Latent(latent) => latent.attention.cache = backend.kv_cache(sizes.pages, latent.heads)?,
            Core::Recurrence(_, recurrence, shape) => recurrence.states = backend.states(sizes.state_slots, *shape)?,
        }
        Ok(())
    }

    /// Returns what `output` takes.
    pub fn mix<'a>(
        &mut self,
        backend: &mut B,
        normed: &B::Rows,
        rows: &'a mut MixerRows<B>,
        stopwatch: &mut Stopwatch,
    ) -> &'a B::Rows {
        let MixerRows { batch, entering, leaving, latent, .. } = rows;
        match &mut self.core {
            Core::Attention(input, attention, _) => {
                backend.project(normed, input, Write::Replace, entering);
                stopwatch.record(backend, "mixer_input");
                backend.attend(entering, attention, batch, leaving);
                stopwatch.record(backend, "attention");
            }
            Core::Recurrence(input, recurrence, _) => {
                backend.project(normed, input, Write::Replace, entering);
                stopwatch.record(backend, "mixer_input");
                backend.recur(entering, recurrence, batch, leaving);
                stopwatch.record(backend, "recurrence");
            }
            Core::Latent(core) => {
                let rows = latent.as_mut().expect("latent attention has rows of its own");
                core.project(backend, normed, rows, entering);
                stopwatch.record(backend, "mixer_input");
                core.attend(backend, entering, batch, rows, leaving);
                stopwatch.record(backend, "attention");
            }
        }
        leaving
    }
}

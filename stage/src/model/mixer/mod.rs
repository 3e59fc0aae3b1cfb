//! The half of a layer that looks at earlier tokens: attention, or a recurrence.

mod attention;
mod compressed;
mod cross;
mod delta;
mod indexed;
mod latent;
mod shared;
mod sizes;
mod sparse;

use attention::Grouped;
use baton_kernels::{Attention, Backend, DeltaShape, Paged, Recurrence, Write};
use baton_model::{self as spec, Rope, Scope};
use baton_wire::BlockKind;
use compressed::{Compressed, CompressedRows};
pub use cross::{CrossAttention, CrossRows};
use latent::{Latent, LatentRows};
use shared::SharedKv;
use sizes::page_kind;
pub use sizes::{CacheSizes, LayerCaches};

use super::layouts::{Layouts, scratch_pages};
use super::loader::Loader;
use super::projection::{AdapterRows, Projection};
use super::stopwatch::Stopwatch;
use crate::Error;

pub struct Mixer<B: Backend> {
    pub output: Projection<B>,
    core: Core<B>,
    /// Of its caches, once it has any.
    pub sizes: Option<CacheSizes>,
}

enum Core<B: Backend> {
    Attention(Box<Grouped<B>>),
    Shared(Box<SharedKv<B>>),
    /// With the matrix that gives its inputs.
    Recurrence(B::Matrix, Recurrence<B>, DeltaShape),
    Latent(Box<Latent<B>>),
    Compressed(Box<Compressed<B>>),
}

/// What a mixer may take from earlier layers.
pub struct Earlier<'a, B: Backend> {
    /// The keys that the latest indexer chose.
    pub selection: &'a mut B::Rows,
    /// That of the layer whose cache it [shares](Mixer::holder).
    pub attention: Option<&'a mut Attention<B>>,
}

/// The working space of all the layers with one kind of mixer.
pub struct MixerRows<B: Backend> {
    batch: B::Batch,
    slides: bool,
    entering: B::Rows,
    leaving: B::Rows,
    own: CoreRows<B>,
}

enum CoreRows<B: Backend> {
    /// With the pages that an encoder's layers share.
    Attention([B::Rows; 2], Option<B::KvCache>),
    Recurrence,
    Latent(LatentRows<B>),
    Compressed(CompressedRows<B>),
}

impl<B: Backend> MixerRows<B> {
    pub fn new(backend: &mut B, mixer: &spec::Mixer, capacity: usize) -> Result<Self, Error> {
        let (inputs, leaving, own) = match mixer {
            spec::Mixer::Attention(spec) => {
                let heads = attention::heads(spec);
                let scratch =
                    (!spec.is_causal).then(|| backend.kv_cache(scratch_pages(capacity), heads)).transpose()?;
                let own = CoreRows::Attention([backend.rows(capacity, 2)?, backend.rows(capacity, 2)?], scratch);
                let inputs = if spec.keys_from.is_some() { heads.outputs() } else { heads.inputs(spec.gated) };
                (inputs, backend.transient_rows(capacity, heads.outputs())?, own)
            }
            spec::Mixer::Latent(spec) => {
                let own = CoreRows::Latent(LatentRows::new(backend, spec, capacity)?);
                (latent::entering_width(spec), backend.rows(capacity, spec.heads * spec.value_dim)?, own)
            }
            spec::Mixer::Compressed(spec) => {
                let own = CoreRows::Compressed(CompressedRows::new(backend, spec, capacity)?);
                (spec.heads * spec.head_dim(), backend.rows(capacity, spec.groups * spec.group_rank)?, own)
            }
            spec::Mixer::GatedDelta(spec) => {
                let shape = delta::shape(spec);
                (shape.inputs(), backend.rows(capacity, shape.outputs())?, CoreRows::Recurrence)
            }
        };
        let mut batch = backend.batch(mixer.rope().map(Rope::frequencies).unwrap_or_default())?;
        mixer.rope().and_then(Rope::axes).into_iter().try_for_each(|axes| backend.set_axes(&mut batch, axes))?;
        Ok(Self {
            batch,
            slides: matches!(mixer, spec::Mixer::Attention(spec) if spec.window.is_some()),
            entering: backend.rows(capacity, inputs)?,
            leaving,
            own,
        })
    }

    pub fn arrange(&mut self, backend: &mut B, layouts: &Layouts) {
        backend.arrange(if self.slides { &layouts.window } else { &layouts.full }, &mut self.batch);
        if let CoreRows::Compressed(rows) = &mut self.own {
            rows.arrange(backend, layouts);
        }
    }
}

impl<B: Backend> Mixer<B> {
    /// Positions before `first_key` hold no key.
    pub fn load(loader: &mut Loader<B>, scope: &Scope, mixer: &spec::Mixer, first_key: usize) -> Result<Self, Error> {
        Ok(match mixer {
            spec::Mixer::Attention(spec @ spec::Attention { keys_from: Some(holder), .. }) => {
                let (core, output) = SharedKv::load(loader, scope, spec, *holder)?;
                Self { output, sizes: None, core: Core::Shared(core.into()) }
            }
            spec::Mixer::Attention(spec) => {
                let (core, output) = Grouped::load(loader, scope, spec, first_key)?;
                Self { output, sizes: None, core: Core::Attention(core.into()) }
            }
            spec::Mixer::Latent(spec) => Self {
                sizes: None,
                output: Projection::fixed(latent::load_output(loader, scope, spec)?),
                core: Core::Latent(Latent::load(loader, scope, spec, first_key)?.into()),
            },
            spec::Mixer::Compressed(spec) => Self {
                sizes: None,
                output: Projection::fixed(compressed::load_output(loader, scope, spec)?),
                core: Core::Compressed(Compressed::load(loader, scope, spec, first_key)?.into()),
            },
            spec::Mixer::GatedDelta(spec) => {
                let [input, output] = delta::load_matrices(loader, scope, spec)?;
                let (recurrence, shape) = delta::load_core(loader, scope, spec)?;
                Self {
                    output: Projection::fixed(output),
                    sizes: None,
                    core: Core::Recurrence(input, recurrence, shape),
                }
            }
        })
    }

    /// Replaces its KV pages or its state slots, unless they have these sizes.
    pub fn resize(&mut self, backend: &mut B, sizes: CacheSizes) -> Result<(), Error> {
        if self.sizes == Some(sizes) {
            return Ok(());
        } else if self.sizes.take().is_some() {
            // There may be no room for both.
            self.allocate(backend, sizes.emptied())?;
        }
        self.allocate(backend, sizes)?;
        self.sizes = Some(sizes);
        Ok(())
    }

    /// Those that adapters may change.
    pub fn projections(&mut self) -> impl Iterator<Item = &mut Projection<B>> {
        let input = match &mut self.core {
            Core::Attention(core) => Some(&mut core.input),
            Core::Shared(core) => Some(&mut core.queries),
            _ => None,
        };
        input.into_iter().chain([&mut self.output])
    }

    /// The layer whose cache it reads, if it has none of its own, and how many heads read it.
    pub fn holder(&self) -> Option<(usize, usize)> {
        if let Core::Shared(core) = &self.core { Some((core.holder, core.heads)) } else { None }
    }

    /// For cross-attention or a later layer, which shares its cache.
    pub fn attention(&mut self) -> &mut Attention<B> {
        let Core::Attention(core) = &mut self.core else { unreachable!("only attention shares its cache") };
        &mut core.attention
    }

    pub fn caches(&mut self) -> LayerCaches<'_, B> {
        match &mut self.core {
            Core::Attention(core) if !core.is_causal => Vec::new(),
            Core::Attention(core) => {
                vec![(page_kind(core.attention.window.is_some()), Paged::Kv(&mut core.attention.cache))]
            }
            Core::Shared(_) => Vec::new(),
            Core::Latent(core) => core.caches(),
            Core::Compressed(core) => core.caches().map(sparse::Cache::paged).collect(),
            Core::Recurrence(_, recurrence, _) => vec![(BlockKind::State, Paged::States(&mut recurrence.states))],
        }
    }

    fn allocate(&mut self, backend: &mut B, sizes: CacheSizes) -> Result<(), Error> {
        match &mut self.core {
            Core::Attention(core) => core.resize(backend, sizes)?,
            Core::Shared(_) => {}
            Core::Latent(core) => core.resize(backend, sizes)?,
            Core::Compressed(core) => core.caches().try_for_each(|cache| cache.resize(backend, sizes))?,
            Core::Recurrence(_, recurrence, shape) => recurrence.states = backend.states(sizes.state_slots, *shape)?,
        }
        Ok(())
    }

    /// Leaves its caches as [`mix`](Self::mix) would. Dense attention then need not attend.
    pub fn fill_cache(
        &mut self,
        backend: &mut B,
        normed: &B::Rows,
        rows: &mut MixerRows<B>,
        selection: &mut B::Rows,
        adapters: &mut AdapterRows<B>,
        stopwatch: &mut Stopwatch,
    ) {
        match (&mut self.core, &mut rows.own) {
            (Core::Attention(core), CoreRows::Attention(spare, None)) => {
                core.project(backend, normed, spare, adapters, &mut rows.entering);
                backend.store_keys(&mut rows.entering, &mut core.attention, &rows.batch);
            }
            (Core::Latent(core), CoreRows::Latent(own)) if core.is_dense() => {
                core.store(backend, normed, &rows.batch, own, &mut rows.entering);
            }
            _ => _ = self.mix(backend, normed, rows, Earlier { selection, attention: None }, adapters, stopwatch),
        }
    }

    /// Returns what `output` takes.
    pub fn mix<'a>(
        &mut self,
        backend: &mut B,
        normed: &B::Rows,
        rows: &'a mut MixerRows<B>,
        Earlier { selection, attention }: Earlier<B>,
        adapters: &mut AdapterRows<B>,
        stopwatch: &mut Stopwatch,
    ) -> &'a B::Rows {
        let MixerRows { batch, entering, leaving, own, .. } = rows;
        match (&mut self.core, own) {
            (Core::Attention(core), CoreRows::Attention(spare, scratch)) => {
                core.project(backend, normed, spare, adapters, entering);
                stopwatch.record(backend, "mixer_input");
                scratch.iter_mut().for_each(|pages| std::mem::swap(pages, &mut core.attention.cache));
                backend.attend(entering, &mut core.attention, batch, leaving);
                scratch.iter_mut().for_each(|pages| std::mem::swap(pages, &mut core.attention.cache));
                stopwatch.record(backend, "attention");
            }
            (Core::Shared(core), CoreRows::Attention(..)) => {
                let holder = attention.expect("a stage has the layers whose caches it shares");
                core.attend(backend, normed, (holder, batch), adapters, [entering, leaving]);
                stopwatch.record(backend, "attention");
            }
            (Core::Recurrence(input, recurrence, _), CoreRows::Recurrence) => {
                backend.project(normed, input, Write::Replace, entering);
                stopwatch.record(backend, "mixer_input");
                backend.recur(entering, recurrence, batch, leaving);
                stopwatch.record(backend, "recurrence");
            }
            (Core::Latent(core), CoreRows::Latent(rows)) => {
                core.mix(backend, normed, batch, rows, [selection, entering, leaving], stopwatch);
            }
            (Core::Compressed(core), CoreRows::Compressed(rows)) => {
                core.mix(backend, normed, batch, rows, [entering, leaving], stopwatch);
            }
            (
                Core::Attention(_) | Core::Shared(_) | Core::Recurrence(..) | Core::Latent(_) | Core::Compressed(_),
                _,
            ) => {
                unreachable!("a mixer has rows of its own kind")
            }
        }
        leaving
    }
}

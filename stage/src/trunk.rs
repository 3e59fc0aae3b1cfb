//! A stage's run of layers, on one device or divided among several.
//!
//! Every shard holds the whole residual stream and its share of each layer. The first also does all that lies outside
//! the layers; the others only follow it, each on a thread of its own.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use baton_kernels::{Backend, Limits, SpanLayout};
use baton_topology::{Checkpoint, LayerKind, ModelConfig, ModelFiles, Share};
use baton_wire::Assignment;

use crate::Error;
use crate::layer::{Layer, Workspace};
use crate::mixer::Mixer;
use crate::weights::Loader;

pub struct Trunk<B: Backend> {
    pub rows: Workspace<B>,
    layers: Vec<Layer<B>>,
    is_sharded: bool,
}

impl<B: Backend> Trunk<B> {
    pub fn load(loader: &mut Loader<B>) -> Result<Self, Error> {
        let (config, Assignment { layers, max_step_tokens, .. }) = (loader.config, loader.assignment);
        let layer = |index: usize| {
            let prefix = format!("{}.layers.{index}", config.prefix);
            let mixer = match (config.kinds[index], config.delta) {
                (LayerKind::Attention { window }, _) => Mixer::attention(loader, &prefix, window, 0)?,
                (LayerKind::Recurrent, Some(delta)) => Mixer::recurrence(loader, &prefix, delta)?,
                (LayerKind::Recurrent, None) => unreachable!("a config with recurrent layers has their shape"),
            };
            Layer::load(loader, &prefix, mixer)
        };
        let layers = (layers.start as usize..layers.end as usize).map(layer).collect::<Result<_, _>>()?;
        Ok(Self {
            rows: Workspace::new(loader, *max_step_tokens as usize)?,
            layers,
            is_sharded: loader.share.shards > 1,
        })
    }

    /// Takes the first shard's residual stream through the layers.
    pub fn forward(&mut self, backend: &mut B, spans: &[SpanLayout]) -> Result<(), Error> {
        if self.is_sharded {
            backend.submit()?;
            backend.broadcast(&mut self.rows.residual, spans.iter().map(|span| span.positions.len()).sum());
        }
        backend.arrange(spans, &mut self.rows.batch);
        for layer in &mut self.layers {
            layer.forward(backend, &mut self.rows);
        }
        if self.is_sharded {
            backend.submit()?;
        }
        Ok(())
    }
}

type Spans = Arc<[SpanLayout]>;

/// The shards after the first. Dropping it waits until they have given up their memory.
pub struct Followers {
    orders: Vec<Sender<Spans>>,
    threads: Vec<JoinHandle<()>>,
    loaded: Receiver<Result<(), Error>>,
}

impl Followers {
    /// They begin to load at once.
    pub fn start<B: Backend>(backends: Vec<B>, config: &ModelConfig, assignment: &Assignment, limits: Limits) -> Self {
        let (ranks, (report, loaded)): (Range<usize>, _) = (1..backends.len() + 1, channel());
        let start = |(rank, mut backend): (usize, B)| {
            let (order, orders) = channel::<Spans>();
            let (config, assignment, report, shards) = (config.clone(), assignment.clone(), report.clone(), ranks.end);
            let thread = std::thread::spawn(move || {
                let mut load = || {
                    let files = ModelFiles::at(assignment.model.clone())?;
                    let (share, mut checkpoint) = (Share::new(&config, rank, shards)?, Checkpoint::open(&files)?);
                    let lookup = &mut |name: &str, shape: &[usize]| checkpoint.tensor(name, shape);
                    let loader =
                        &mut Loader { backend: &mut backend, config: &config, assignment: &assignment, share, lookup };
                    let (trunk, nothing) = (Trunk::load(loader)?, backend.rows(0, 1)?);
                    backend.reserve(limits)?;
                    Ok((trunk, nothing))
                };
                let (mut trunk, nothing) = match load() {
                    Ok(loaded) => loaded,
                    Err(error) => return drop(report.send(Err(error))),
                };
                _ = { report }.send(Ok(()));
                // It waits for each step, since only it can see its device fail, and the others would wait for ever.
                let outcome = orders.iter().try_for_each(|spans| -> Result<(), Error> {
                    trunk.forward(&mut backend, &spans)?;
                    Ok(backend.download(&nothing).map(drop)?)
                });
                drop(backend);
                _ = outcome.inspect_err(|error| tracing::warn!("shard {rank} stopped: {error}"));
            });
            (order, thread)
        };
        let (orders, threads) = ranks.clone().zip(backends).map(start).unzip();
        Self { orders, threads, loaded }
    }

    pub fn await_loaded(&self) -> Result<(), Error> {
        self.threads.iter().try_for_each(|_| self.loaded.recv().unwrap_or(Err(Error::ComputeStopped)))
    }

    /// Has each of them run its trunk. If one has gone, the first shard's back end will say so.
    pub fn forward(&self, spans: &Spans) {
        self.orders.iter().for_each(|follower| _ = follower.send(spans.clone()));
    }
}

impl Drop for Followers {
    fn drop(&mut self) {
        self.orders.clear();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

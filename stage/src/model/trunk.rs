//! Running a stage's layers, on one device or divided among several.
//!
//! Every shard holds the whole residual stream and its share of each layer. The first also does all that lies outside
//! the layers; the others only follow it, each on a thread of its own.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use baton_kernels::{Backend, Limits, SpanLayout};
use baton_topology::{ModelConfig, Share};
use baton_wire::Assignment;

use crate::Error;
use crate::model::layer::Workspace;
use crate::model::shards::Shard;

/// A shard, with what it needs for one plan.
pub struct Trunk<B: Backend> {
    pub shard: Shard<B>,
    pub rows: Workspace<B>,
    pub is_sharded: bool,
}

impl<B: Backend> Trunk<B> {
    pub fn new(
        mut shard: Shard<B>,
        config: &ModelConfig,
        share: &Share,
        assignment: &Assignment,
    ) -> Result<Self, Error> {
        let (pages, slots) = (assignment.kv_pages as usize, assignment.state_slots as usize);
        shard.layers.values_mut().try_for_each(|layer| layer.mixer.resize(&mut shard.backend, pages, slots))?;
        let rows = Workspace::new(&mut shard.backend, config, share, assignment.max_step_tokens as usize)?;
        Ok(Self { shard, rows, is_sharded: share.shards > 1 })
    }

    /// Gives up all but the weights.
    pub fn into_shard(self) -> Result<Shard<B>, Error> {
        let mut shard = self.shard;
        shard.backend.submit()?;
        shard.layers.values_mut().try_for_each(|layer| layer.mixer.resize(&mut shard.backend, 0, 0))?;
        Ok(shard)
    }

    /// Takes the first shard's residual stream through the layers, and calls `tick` after each.
    pub fn forward(&mut self, spans: &[SpanLayout], tick: impl Fn()) -> Result<(), Error> {
        let backend = &mut self.shard.backend;
        if self.is_sharded {
            backend.submit()?;
            backend.broadcast(&mut self.rows.residual, spans.iter().map(|span| span.positions.len()).sum());
        }
        backend.arrange(spans, &mut self.rows.batch);
        for (&index, layer) in &mut self.shard.layers {
            self.rows.stopwatch.layer = Some(index as u32);
            layer.forward(backend, &mut self.rows);
            tick();
        }
        self.rows.stopwatch.layer = None;
        if self.is_sharded {
            backend.submit()?;
        }
        Ok(())
    }
}

type Spans = Arc<[SpanLayout]>;

/// The shards after the first. Dropping it waits until they have given up their memory.
pub struct Followers<B: Backend> {
    orders: Vec<Sender<Spans>>,
    threads: Vec<JoinHandle<Option<Shard<B>>>>,
}

impl<B: Backend> Followers<B> {
    pub fn start(
        shards: Vec<Shard<B>>,
        config: &ModelConfig,
        assignment: &Assignment,
        limits: Limits,
    ) -> Result<Self, Error> {
        let (mut followers, count) = (Self { orders: Vec::new(), threads: Vec::new() }, shards.len() + 1);
        for (rank, shard) in (1..).zip(shards) {
            let mut trunk = Trunk::new(shard, config, &Share::new(config, rank, count)?, assignment)?;
            let (nothing, (order, orders)) = (trunk.shard.backend.rows(0, 1)?, channel());
            trunk.shard.backend.reserve(Limits { transfer: 0, picks: 0, ..limits })?;
            followers.orders.push(order);
            followers.threads.push(std::thread::spawn(move || {
                follow(trunk, &nothing, orders)
                    .inspect_err(|error| tracing::warn!("shard {rank} stopped: {error}"))
                    .ok()
            }));
        }
        Ok(followers)
    }

    /// Has each of them run its trunk. If one has gone, the first shard's back end will say so.
    pub fn forward(&self, spans: &Spans) {
        self.orders.iter().for_each(|follower| _ = follower.send(spans.clone()));
    }

    /// The shards, unless one has failed.
    pub fn stop(&mut self) -> Option<Vec<Shard<B>>> {
        self.orders.clear();
        let stopped: Vec<_> = self.threads.drain(..).map(|thread| thread.join().ok().flatten()).collect();
        stopped.into_iter().collect()
    }
}

impl<B: Backend> Drop for Followers<B> {
    fn drop(&mut self) {
        self.stop();
    }
}

fn follow<B: Backend>(mut trunk: Trunk<B>, nothing: &B::Rows, orders: Receiver<Spans>) -> Result<Shard<B>, Error> {
    for spans in orders {
        trunk.forward(&spans, || {})?;
        // Only this thread can see its device fail, and the others would wait for it for ever.
        trunk.shard.backend.download(nothing)?;
    }
    trunk.into_shard()
}

//! The shards after the first, each of which follows it on a thread of its own.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use baton_kernels::{Backend, Limits};
use baton_model::ModelSpec;
use baton_topology::MtpHead;
use baton_wire::Assignment;

use crate::Error;
use crate::blocks::{Copying, ShardBytes};
use crate::model::layouts::{Layouts, StepLayouts};
use crate::model::shards::{AdapterChanges, Shard};
use crate::model::trunk::Trunk;

enum Order {
    Forward(Arc<StepLayouts>),
    Assist(Arc<Layouts>),
    Adapt(Arc<AdapterChanges>, Sender<Result<(), Error>>),
    Copy(Arc<Copying>, Sender<Result<ShardBytes, Error>>),
}

/// Dropping it waits until they have given up their memory.
pub struct Followers<B: Backend> {
    orders: Vec<Sender<Order>>,
    threads: Vec<JoinHandle<Option<Shard<B>>>>,
}

impl<B: Backend> Followers<B> {
    pub fn start(
        shards: Vec<Shard<B>>,
        spec: &ModelSpec,
        assignment: &Assignment,
        head: Option<&MtpHead>,
        limits: Limits,
    ) -> Result<Self, Error> {
        let mut followers = Self { orders: Vec::new(), threads: Vec::new() };
        let count = shards.len() + 1;
        for (rank, shard) in (1..).zip(shards) {
            let mut trunk = Trunk::new(shard, spec, spec.rank(rank, count)?, assignment, head)?;
            let nothing = trunk.shard.backend.rows(0, 1)?;
            let (order, orders) = channel();
            let transfer = if assignment.host_experts.is_empty() { 0 } else { limits.transfer };
            trunk.shard.backend.reserve(Limits { transfer, picks: 0, ..limits })?;
            followers.orders.push(order);
            followers.threads.push(std::thread::spawn(move || {
                follow(trunk, rank, &nothing, orders)
                    .inspect_err(|error| tracing::warn!("shard {rank} stopped: {error}"))
                    .ok()
            }));
        }
        Ok(followers)
    }

    /// Has each of them run its trunk. If one has gone, the first shard's back end will say so.
    pub fn forward(&self, layouts: &Arc<StepLayouts>) {
        self.orders.iter().for_each(|follower| _ = follower.send(Order::Forward(layouts.clone())));
    }

    /// The same for the assistant's layers.
    pub fn assist(&self, layouts: &Arc<Layouts>) {
        self.orders.iter().for_each(|follower| _ = follower.send(Order::Assist(layouts.clone())));
    }

    pub fn change_adapters(&self, changes: &Arc<AdapterChanges>) -> impl Iterator<Item = Result<(), Error>> + use<B> {
        self.ask(&|reply| Order::Adapt(changes.clone(), reply))
    }

    pub fn copy(&self, copying: &Arc<Copying>) -> impl Iterator<Item = Result<ShardBytes, Error>> + use<B> {
        self.ask(&|reply| Order::Copy(copying.clone(), reply))
    }

    /// Each carries the order out once it has finished the steps that it was given.
    fn ask<T>(
        &self,
        order: &dyn Fn(Sender<Result<T, Error>>) -> Order,
    ) -> impl Iterator<Item = Result<T, Error>> + use<B, T> {
        let ask = |follower: &Sender<Order>| {
            let (reply, outcome) = channel();
            _ = follower.send(order(reply));
            outcome
        };
        let outcomes: Vec<_> = self.orders.iter().map(ask).collect();
        outcomes.into_iter().map(|outcome| outcome.recv().unwrap_or(Err(Error::ComputeStopped)))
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

fn follow<B: Backend>(
    mut trunk: Trunk<B>,
    rank: usize,
    nothing: &B::Rows,
    orders: Receiver<Order>,
) -> Result<Shard<B>, Error> {
    for order in orders {
        match order {
            Order::Forward(layouts) => {
                trunk.forward(&layouts, || {})?;
                // Only this thread can see its device fail, and the others would wait for it for ever.
                trunk.shard.backend.download(nothing)?;
            }
            Order::Assist(layouts) => {
                trunk.assist(&layouts)?;
                trunk.shard.backend.download(nothing)?;
            }
            Order::Adapt(changes, reply) => _ = reply.send(trunk.shard.change_adapters(&changes)),
            Order::Copy(copying, reply) => _ = reply.send(trunk.shard.copy(rank, &copying)),
        }
    }
    trunk.into_shard()
}

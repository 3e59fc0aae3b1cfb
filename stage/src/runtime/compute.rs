//! The thread that runs one model on a stage's devices. It takes one job at a time, and keeps the weights between them.
//!
//! The network runs on tokio meanwhile, so a stage receives the next step and sends the last one while it computes.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Instant;

use baton_kernels::Backend;
use baton_topology::{TensorFile, Weights};
use baton_wire::{Assignment, DeviceInfo, Inheritance, Stamp, Stamped, Step};
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::blocks::{BlockStore, Caches, Seals};
use crate::{Error, Executor, HostCpu, Ledger, Output, Shards, Watchdog};

/// Jobs that were given up wait their turn too, and then end at once.
const QUEUE_JOBS: usize = 16;

pub type CacheTask = Box<dyn FnOnce(&mut dyn Caches) + Send>;

#[expect(clippy::large_enum_variant, reason = "nearly all are steps")]
pub enum ComputeInput {
    /// With when it arrived.
    Step(Result<(Stamped<Step>, Instant), Error>),
    CacheTask(CacheTask),
}

/// What a step came with, which waits here while the executor has the step.
pub struct Ticket {
    pub stamps: Vec<Stamp>,
    pub arrival: Instant,
    /// Of each span, void or not.
    pub rows: Vec<u32>,
}

/// What a job needs if it is to serve, and not only to load. It ends when either channel closes.
pub struct Work {
    pub mtp_head: Option<TensorFile>,
    pub inheritance: Inheritance,
    pub ledger: Ledger,
    pub steps: mpsc::Receiver<ComputeInput>,
    pub outputs: mpsc::Sender<Result<(Output, Ticket), Error>>,
}

struct ComputeJob {
    assignment: Assignment,
    weights: Weights,
    /// Closing it gives the job up.
    loaded: oneshot::Sender<Result<(), Error>>,
    work: Option<Work>,
}

/// What a stage computes on.
pub struct Device<B> {
    pub info: DeviceInfo,
    /// What its shards run experts on, if the plan keeps any in host memory.
    pub host: HostCpu,
    /// Gives a back end for each shard. Called on the thread that will compute: at first, and again after a failed
    /// load.
    pub open: Box<dyn Fn() -> Result<Vec<B>, baton_kernels::Error> + Send + Sync>,
}

/// The models of a CPU stage take it in turn for each step, since two pools of spinning threads would stall each other.
/// This mutex is fair.
pub type CoresLock = Arc<Mutex<()>>;

enum ComputeTask {
    Load(Box<ComputeJob>),
    /// It is dropped once the memory is free.
    Unload(oneshot::Sender<()>),
}

pub struct Compute(SyncSender<ComputeTask>);

impl Compute {
    pub fn start<B: Backend>(
        device: Arc<Device<B>>,
        watchdog: Watchdog,
        block_store: BlockStore,
        turn: CoresLock,
    ) -> Self {
        let (tasks, queue) = sync_channel(QUEUE_JOBS);
        let work = move || {
            let mut shards = None;
            for task in queue {
                shards = match task {
                    ComputeTask::Load(job) if job.loaded.is_closed() => continue,
                    ComputeTask::Load(job) => {
                        // A panic costs the weights and the job, whose channels then close, but not the stage.
                        let run = AssertUnwindSafe(|| job.run(shards.take(), &device, &watchdog, &block_store, &turn));
                        catch_unwind(run).ok().flatten()
                    }
                    ComputeTask::Unload(_done) => {
                        drop(shards);
                        None
                    }
                };
                watchdog.rest();
            }
        };
        // If it can't be started its queue closes, and every job then says so.
        if let Err(error) = std::thread::Builder::new().stack_size(baton_wire::GRAMMAR_STACK_BYTES).spawn(work) {
            tracing::error!("cannot start the compute thread: {error}");
        }
        Self(tasks)
    }

    /// Frees the weights once the job in hand has ended. The result waits for that, if it is awaited.
    pub fn unload(&self) -> impl Future<Output = ()> + use<> {
        let (done, freed) = oneshot::channel();
        _ = self.0.try_send(ComputeTask::Unload(done));
        async { _ = freed.await }
    }

    /// Returns once the layers are loaded and any `work` can begin. Dropping the future gives the job up.
    pub async fn load(&self, assignment: Assignment, weights: Weights, work: Option<Work>) -> Result<(), Error> {
        let (loaded, outcome) = oneshot::channel();
        let job = ComputeJob { assignment, weights, loaded, work };
        self.0.try_send(ComputeTask::Load(job.into())).map_err(|_| Error::ComputeStopped)?;
        outcome.await.unwrap_or(Err(Error::ComputeStopped))
    }
}

impl ComputeJob {
    /// Returns the shards if they are still sound.
    fn run<B: Backend>(
        self,
        shards: Option<Shards<B>>,
        device: &Device<B>,
        watchdog: &Watchdog,
        block_store: &BlockStore,
        turn: &CoresLock,
    ) -> Option<Shards<B>> {
        let Self { assignment, weights, loaded, work } = self;
        let begun = AtomicUsize::new(0);
        let tensors = assignment.weights.tensors.len() * device.info.shards as usize;
        let go_on = || {
            watchdog.loading(begun.fetch_add(1, Ordering::Relaxed) as f32 / tensors.max(1) as f32);
            !loaded.is_closed()
        };
        watchdog.loading(0.0);
        let mut shards =
            match shards.map_or_else(|| (device.open)().map(|all| Shards::new(all).with_host(device.host)), Ok) {
                Ok(shards) => shards,
                Err(error) => return tell(loaded, Err(error.into())),
            };
        let nothing = Inheritance::default();
        let inheritance = work.as_ref().map_or(&nothing, |work| &work.inheritance);
        if let Err(error) = shards.carry_over(&assignment, inheritance, block_store, || watchdog.loading(0.0)) {
            return tell(loaded, Err(error));
        }
        let (count, Work { mtp_head, ledger, mut steps, outputs, .. }) =
            match (shards.load(&assignment, &weights, &go_on), work) {
                (Ok(count), Some(work)) => (count, work),
                (Ok(_) | Err(Error::Superseded), _) => return tell(loaded, Ok(shards)),
                (Err(error), _) => return tell(loaded, Err(error)),
            };
        let mut executor =
            tell(loaded, Executor::new(shards, &assignment, &weights, mtp_head, ledger, watchdog.clone()))?;
        tracing::info!("serving layers {:?}, after loading {count} of them", assignment.layers);
        match serve(&mut executor, &mut steps, &outputs, &block_store.seals, watchdog, turn) {
            Ok(()) => watchdog.upkeep(|| executor.unload()),
            Err(error) => {
                watchdog.waiting(|| _ = outputs.blocking_send(Err(error)));
                watchdog.upkeep(|| drop(executor));
                None
            }
        }
    }
}

fn tell<T>(loaded: oneshot::Sender<Result<(), Error>>, outcome: Result<T, Error>) -> Option<T> {
    let mut value = None;
    _ = loaded.send(outcome.map(|made| value = Some(made)));
    value
}

/// What arrives while the device is still at work on the last.
fn before_done<B: Backend>(executor: &Executor<B>, steps: &mut mpsc::Receiver<ComputeInput>) -> Option<ComputeInput> {
    while steps.is_empty() && !executor.can_finish() {
        std::thread::yield_now();
    }
    steps.try_recv().ok()
}

fn serve<B: Backend>(
    executor: &mut Executor<B>,
    steps: &mut mpsc::Receiver<ComputeInput>,
    outputs: &mpsc::Sender<Result<(Output, Ticket), Error>>,
    seals: &Seals,
    watchdog: &Watchdog,
    turn: &CoresLock,
) -> Result<(), Error> {
    // `waiting` has arrived, but must follow the end of the step before it.
    let mut tickets = VecDeque::new();
    let mut waiting = None;
    loop {
        let mut our_turn = None;
        executor.advance()?;
        while executor.has_room() && !outputs.is_closed() {
            if waiting.is_none() {
                let input = match executor.is_idle() {
                    true => watchdog.waiting(|| steps.blocking_recv()),
                    false => before_done(executor, steps),
                };
                waiting = match input {
                    Some(ComputeInput::Step(step)) => Some(step?),
                    Some(ComputeInput::CacheTask(cache_task)) => {
                        watchdog.upkeep(|| cache_task(executor));
                        continue;
                    }
                    None => None,
                };
            }
            let admitted = waiting.take_if(|(step, _)| executor.admits(&step.message));
            let Some((Stamped { message: step, stamps }, arrival)) = admitted else { break };
            let rows = step.spans.iter().map(|span| span.rows() as u32).collect();
            tickets.push_back(Ticket { stamps, arrival, rows });
            if !B::QUEUES_WORK {
                our_turn = Some(watchdog.waiting(|| turn.blocking_lock()));
            }
            seals.enter(&step);
            executor.start(step, arrival)?;
        }
        let Some(ticket) = tickets.pop_front() else { return Ok(()) };
        let output = executor.finish()?;
        drop(our_turn);
        if watchdog.waiting(|| outputs.blocking_send(Ok((output, ticket))).is_err()) {
            return Ok(());
        }
    }
}

//! The threads that run grammars, so that no step has to wait for a slow one.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Work of each kind has threads of its own, and holds up no other kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Compiling a grammar, and replaying an answer through it.
    Setup,
    Quick,
    Slow,
}

const THREADS: [Lane; 4] = [Lane::Setup, Lane::Quick, Lane::Quick, Lane::Slow];

/// A task gives way to shorter ones, until it has waited this many times as long as it is expected to take.
const MAX_WAIT_FACTOR: u32 = 256;

/// It says which lane it belongs in now, and is moved there if that has changed.
pub trait Task: Send {
    fn lane(&self) -> Lane;
    fn expected(&self) -> Duration;
    fn run(self: Box<Self>);
}

#[derive(Default)]
struct Queue {
    tasks: BTreeMap<(Lane, Instant, u64), Box<dyn Task>>,
    added: u64,
    is_closed: bool,
}

#[derive(Default)]
struct WorkerState {
    queue: Mutex<Queue>,
    /// One for each lane.
    arrivals: [Condvar; 3],
}

/// The threads end when it is dropped.
pub struct Workers(Arc<WorkerState>);

impl Workers {
    pub fn start() -> std::io::Result<Self> {
        let workers = Self(Arc::default());
        let start = Instant::now();
        for lane in THREADS {
            let shared = workers.0.clone();
            let thread = std::thread::Builder::new().name("grammar".into()).stack_size(baton_wire::GRAMMAR_STACK_BYTES);
            thread.spawn(move || shared.work(lane, start))?;
        }
        Ok(workers)
    }

    pub fn add(&self, task: Box<dyn Task>) {
        self.0.add(task);
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.queue().is_closed = true;
        self.0.arrivals.iter().for_each(Condvar::notify_all);
    }
}

impl WorkerState {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, task: Box<dyn Task>) {
        let lane = task.lane();
        let due = Instant::now() + MAX_WAIT_FACTOR * task.expected();
        let mut queue = self.queue();
        queue.added += 1;
        let key = (lane, due, queue.added);
        queue.tasks.insert(key, task);
        self.arrivals[lane as usize].notify_one();
    }

    fn next(&self, lane: Lane, start: Instant) -> Option<Box<dyn Task>> {
        let mut queue = self.queue();
        while !queue.is_closed {
            match queue.tasks.range((lane, start, 0)..).next().filter(|(key, _)| key.0 == lane) {
                Some((&key, _)) => return queue.tasks.remove(&key),
                None => queue = self.arrivals[lane as usize].wait(queue).unwrap_or_else(PoisonError::into_inner),
            }
        }
        None
    }

    fn work(&self, lane: Lane, start: Instant) {
        while let Some(task) = self.next(lane, start) {
            if task.lane() == lane {
                // Whoever awaits the task learns of a panic when its channel closes.
                _ = catch_unwind(AssertUnwindSafe(|| task.run()));
            } else {
                self.add(task);
            }
        }
    }
}

//! A fork-join thread pool for jobs that last microseconds.
//!
//! Between the jobs of a step its workers spin. Soon after the last one they sleep, so an idle stage leaves its cores to
//! others.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long a worker stays awake without a job.
const SPIN_TIMEOUT: Duration = Duration::from_micros(150);

struct PoolJob<'a> {
    tasks: usize,
    work: &'a (dyn Fn(usize) + Sync),
}

/// On a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

#[derive(Default)]
struct Shared {
    /// The open job, or null.
    job: AtomicPtr<PoolJob<'static>>,
    jobs_posted: Counter,
    /// Workers that may be looking at `job`.
    inside: Counter,
    /// The next task of each thread's share.
    cursors: Vec<Counter>,
    panicked: AtomicBool,
    closed: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// The thread that calls [`run`](Self::run) counts as one of `threads`.
    pub fn new(threads: usize) -> Self {
        let cursors = (0..threads.max(1)).map(|_| Counter::default()).collect();
        let shared = Arc::new(Shared { cursors, ..Shared::default() });
        let spawn = |index| {
            let shared = shared.clone();
            thread::spawn(move || shared.serve(index))
        };
        Self { workers: (1..threads).map(spawn).collect(), shared }
    }

    pub fn threads(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Calls `work` once with each of `0..tasks`. Each thread starts on a consecutive share, which keeps its reads
    /// sequential, and then helps with the others', so a thread that is late or descheduled holds nobody up.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(work);
        }
        let shared = &*self.shared;
        for (index, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(shared.share(tasks, index).start, Relaxed);
        }
        let job = PoolJob { tasks, work: &work };
        shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.wake();
        shared.help(&job, 0);
        shared.job.store(null_mut(), SeqCst);
        spin_until(|| shared.inside.0.load(SeqCst) == 0);
        assert!(!shared.panicked.swap(false, SeqCst), "a kernel panicked");
    }

    /// Calls `work` with the index and contents of each `size`-long chunk of `items`.
    pub fn for_chunks<T: Send>(&mut self, items: &mut [T], size: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let length = items.len();
        let items = Disjoint::new(items);
        self.run(length.div_ceil(size), |index| {
            // SAFETY: each index comes once, and the chunks of different indices don't overlap.
            work(index, unsafe { items.slice(index * size..length.min((index + 1) * size)) });
        });
    }

    fn wake(&self) {
        self.shared.jobs_posted.0.fetch_add(1, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.wake();
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

impl Shared {
    fn share(&self, tasks: usize, index: usize) -> Range<usize> {
        tasks * index / self.cursors.len()..tasks * (index + 1) / self.cursors.len()
    }

    /// Never unwinds, since the job must outlive every thread that works on it.
    fn help(&self, job: &PoolJob<'_>, own: usize) {
        let work = AssertUnwindSafe(|| {
            for index in (own..self.cursors.len()).chain(0..own) {
                let cursor = &self.cursors[index].0;
                let end = self.share(job.tasks, index).end;
                while cursor.load(Relaxed) < end {
                    let task = cursor.fetch_add(1, Relaxed);
                    if task < end {
                        (job.work)(task);
                    }
                }
            }
        });
        if catch_unwind(work).is_err() {
            self.panicked.store(true, SeqCst);
        }
    }

    fn serve(&self, index: usize) {
        let mut seen = 0;
        while !self.closed.load(SeqCst) {
            let idle_since = Instant::now();
            let posted = || self.jobs_posted.0.load(SeqCst);
            spin_until(|| posted() != seen || idle_since.elapsed() > SPIN_TIMEOUT);
            while posted() == seen {
                thread::park();
            }
            seen = posted();
            self.inside.0.fetch_add(1, SeqCst);
            // SAFETY: `run` nulls the pointer and then waits for `inside` to reach zero before the job goes away.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                self.help(job, index);
            }
            self.inside.0.fetch_sub(1, SeqCst);
        }
    }
}

/// Spins briefly, then offers the core between looks, in case the awaited thread needs it.
fn spin_until(done: impl Fn() -> bool) {
    let mut looks = 0u32;
    while !done() {
        looks = looks.saturating_add(1);
        if looks < 128 { std::hint::spin_loop() } else { thread::yield_now() }
    }
}

/// A slice that the tasks of a job write to, each in its own places.
pub struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `slice` requires that no element is reached by two threads at once, so sharing this only sends elements.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), length: items.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No two slices that are alive at once may overlap.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range lies inside the borrowed slice, and the caller keeps it exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_workers_spin_or_sleep() {
        let mut pool = Pool::new(3);
        for tasks in 0..300 {
            let mut counts = vec![0; tasks];
            pool.for_chunks(&mut counts, 1, |index, count| count[0] += index + 1);
            assert_eq!(counts, (1..=tasks).collect::<Vec<_>>());
            if tasks % 50 == 0 {
                thread::sleep(SPIN_TIMEOUT * 4);
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let mut pool = Pool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, |task| assert_ne!(task, 6)))).is_err());
        let mut items = [0; 8];
        pool.for_chunks(&mut items, 3, |index, chunk| chunk.fill(index));
        assert_eq!(items, [0, 0, 0, 1, 1, 1, 2, 2]);
    }
}

//! The signs of life that heartbeats carry, by which a slow step is told from a hung one.
//!
//! From the start of a job to its end the compute thread is watched, except while it is [`waiting`](Watchdog::waiting).

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use baton_kernels::GraphCounts;
use baton_wire::Heartbeat;

/// For one tensor, which may be large and on a slow disk, and for a layer that has never been timed.
const LOAD_ALLOWANCE: Duration = Duration::from_secs(300);
const FIRST_STEP_ALLOWANCE: Duration = Duration::from_secs(60);

/// Longer than the hub's own timeouts and retries.
const FETCH_ALLOWANCE: Duration = Duration::from_secs(450);

/// For copying some of the cache, changing adapters, setting requests up, or freeing memory.
const UPKEEP_ALLOWANCE: Duration = Duration::from_secs(30);

/// A layer may take this many times as long as the slowest so far.
const SLACK: u32 = 10;

#[derive(Default)]
struct Signs {
    /// When the compute thread last got somewhere, if it is at work.
    since: Option<Instant>,
    /// None while it loads.
    steps_done: Option<u64>,
    /// The longest time between ticks, scaled up whenever a step has more rows than any before.
    longest: Duration,
    most_rows: usize,
    graphs: GraphCounts,
    /// The bytes left of a fetch that is under way, and when it last got somewhere.
    fetch: Option<(u64, Instant)>,
    /// The most that were ever left of it.
    fetch_bytes: u64,
    /// The share of the tensors that a load has come to.
    loaded: f32,
    upkeep_since: Option<Instant>,
}

/// Clones share their signs: the compute thread gives them, and the network's reads them.
#[derive(Clone, Default)]
pub struct Watchdog(Arc<Mutex<Signs>>);

impl Watchdog {
    pub(crate) fn loading(&self, share: f32) {
        let mut signs = self.signs();
        signs.since = Some(Instant::now());
        signs.steps_done = None;
        signs.loaded = share.min(1.0);
    }

    pub(crate) fn stepping(&self, rows: usize) {
        let mut signs = self.signs();
        if signs.steps_done.is_none() {
            signs.steps_done = Some(0);
            signs.longest = Duration::ZERO;
            signs.most_rows = 1;
        }
        signs.longest = signs.longest.mul_f64((rows as f64 / signs.most_rows as f64).max(1.0));
        signs.most_rows = signs.most_rows.max(rows);
        signs.since = Some(Instant::now());
    }

    /// A layer or a tensor is done, or a wait for the device begins.
    pub(crate) fn tick(&self) {
        let mut signs = self.signs();
        let now = Instant::now();
        let taken = signs.since.replace(now).map_or(Duration::ZERO, |since| now - since);
        signs.longest = signs.longest.max(taken);
    }

    pub(crate) fn step_done(&self, graphs: GraphCounts) {
        self.tick();
        let mut signs = self.signs();
        signs.steps_done = signs.steps_done.map(|steps| steps + 1);
        signs.graphs = graphs;
    }

    pub(crate) fn rest(&self) {
        let mut signs = self.signs();
        signs.since = None;
        signs.upkeep_since = None;
    }

    /// For a wait on something other than the device, which may take any time.
    pub(crate) fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        let was_at_work = self.signs().since.take().is_some();
        let result = wait();
        self.signs().since = was_at_work.then(Instant::now);
        result
    }

    /// For work that has nothing to do with the length of a layer.
    pub(crate) fn upkeep<T>(&self, work: impl FnOnce() -> T) -> T {
        self.signs().upkeep_since = Some(Instant::now());
        let result = self.waiting(work);
        self.signs().upkeep_since = None;
        result
    }

    pub(crate) fn fetching(&self, bytes_left: Option<u64>) {
        let mut signs = self.signs();
        signs.fetch = bytes_left.map(|bytes| (bytes, Instant::now()));
        signs.fetch_bytes = bytes_left.map_or(0, |bytes| bytes.max(signs.fetch_bytes));
    }

    pub fn heartbeat(&self) -> Heartbeat {
        let Signs { since, steps_done, longest, graphs, fetch, fetch_bytes, loaded, upkeep_since, .. } = *self.signs();
        let allowance = match steps_done {
            None => LOAD_ALLOWANCE,
            Some(0) => FIRST_STEP_ALLOWANCE.max(SLACK * longest),
            Some(_) => SLACK * longest,
        };
        let overdue = since.map_or(Duration::ZERO, |since| since.elapsed().saturating_sub(allowance));
        let overdue = fetch.map_or(overdue, |(_, since)| overdue.max(since.elapsed().saturating_sub(FETCH_ALLOWANCE)));
        let overdue =
            upkeep_since.map_or(overdue, |since| overdue.max(since.elapsed().saturating_sub(UPKEEP_ALLOWANCE)));
        Heartbeat {
            graph_captures: graphs.captures,
            graph_reuses: graphs.reuses,
            overdue_millis: overdue.as_millis().try_into().unwrap_or(u32::MAX),
            bytes_to_fetch: fetch.map_or(0, |(bytes, _)| bytes),
            progress: match fetch {
                Some((left, _)) => (fetch_bytes > 0).then(|| 1.0 - left as f32 / fetch_bytes as f32),
                None => (since.is_some() && steps_done.is_none()).then_some(loaded),
            },
            ..Heartbeat::default()
        }
    }

    fn signs(&self) -> MutexGuard<'_, Signs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(watchdog: &Watchdog, seconds: u64) -> u32 {
        let mut signs = watchdog.signs();
        signs.since = signs.since.map(|since| since - Duration::from_secs(seconds));
        drop(signs);
        watchdog.heartbeat().overdue_millis / 1000
    }

    #[test]
    fn progress_follows_the_fetch_and_then_the_load() {
        let watchdog = Watchdog::default();
        [0, 400, 100].into_iter().for_each(|left| watchdog.fetching(Some(left)));
        assert_eq!(watchdog.heartbeat().progress, Some(0.75));
        watchdog.fetching(None);
        watchdog.loading(0.5);
        assert_eq!(watchdog.heartbeat().progress, Some(0.5));
        watchdog.rest();
        assert_eq!(watchdog.heartbeat().progress, None);
    }

    #[test]
    fn a_queued_step_stays_watched_when_the_one_before_ends_and_after_a_wait() {
        let watchdog = Watchdog::default();
        watchdog.stepping(1);
        watchdog.stepping(1);
        watchdog.step_done(GraphCounts::default());
        assert!(after(&watchdog, 1000) > 0);
        assert_eq!(watchdog.upkeep(|| after(&watchdog, 0)), 0);
        watchdog.waiting(|| {});
        assert!(after(&watchdog, 1000) > 0);
    }

    #[test]
    fn a_step_may_take_any_time_while_its_layers_keep_ending() {
        let watchdog = Watchdog::default();
        watchdog.stepping(64);
        assert_eq!(after(&watchdog, 2), 0);
        watchdog.step_done(GraphCounts::default());
        assert_eq!(watchdog.waiting(|| after(&watchdog, 100)), 0);

        // Layers that took 2 s with 64 rows may take 40 with 128.
        watchdog.stepping(128);
        for _ in 0..50 {
            assert_eq!(after(&watchdog, 3), 0);
            watchdog.tick();
        }
        assert_eq!(after(&watchdog, 39), 0);
        assert!(after(&watchdog, 11) > 0);
    }
}

//! What the scheduler counts for the metrics. No decision depends on it.

use super::JobId;
use super::speculation::DraftSource;

#[derive(Default)]
pub struct Tally {
    /// Jobs that began to run, for the first time or again.
    pub admitted: Vec<JobId>,
    /// Drafts that were settled, and whether they held.
    pub drafts: Vec<(Origin, bool)>,
    /// The same for their alternatives, if the window was verified.
    pub alternatives: Vec<(DraftSource, bool)>,
    /// Samples that the terminal stage put off.
    pub deferrals: u64,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.admitted.extend(other.admitted);
        self.drafts.extend(other.drafts);
        self.alternatives.extend(other.alternatives);
        self.deferrals += other.deferrals;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub source: DraftSource,
    /// Among the drafts of its window, from 0.
    pub position: usize,
}

//! What the MTP head's drafts cost, and when to try it while they don't pay.

use super::blend;

/// It then still drafts one token in this many steps, to see whether that has changed.
const PROBE_INTERVAL: usize = 16;

/// A probe of more windows than this costs more and shows more, so it is as much rarer.
const PROBE_WINDOWS: usize = 4;

#[derive(Default)]
pub struct HeadCosts {
    /// Moving averages of the seconds for one draft in each window, for steps of 1, 2, up to 4, up to 8... windows.
    seconds: [Option<f64>; 10],
    steps_to_probe: usize,
}

impl HeadCosts {
    fn class(&self, windows: usize) -> usize {
        (windows.next_power_of_two().ilog2() as usize).min(self.seconds.len() - 1)
    }

    /// A size that has not been timed counts as cheap as a smaller one, so that it is tried.
    pub fn seconds(&self, windows: usize) -> f64 {
        self.seconds[..=self.class(windows)].iter().rev().find_map(|seconds| *seconds).unwrap_or(0.0)
    }

    pub fn observe(&mut self, windows: usize, seconds: f64) {
        blend(self.seconds[self.class(windows)].get_or_insert(seconds), seconds);
    }

    pub fn wants_probe(&self) -> bool {
        self.steps_to_probe == 0
    }

    pub fn count_step(&mut self, windows: usize, drafts: bool) {
        let interval = PROBE_INTERVAL * windows.div_ceil(PROBE_WINDOWS).max(1);
        self.steps_to_probe = if drafts { interval } else { self.steps_to_probe.min(interval) }.saturating_sub(1);
    }
}

//! Noticing a stage that stays slower than it measured at start.
//!
//! Predictions leave out much that is common to all the stages of a pipeline, such as attention. So each stage's ratio
//! of real to predicted time is judged against those of the others. A stage that is known to be slow is also judged
//! against its own past, since its next neighbours may be slow too.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use baton_wire::{Outcome, SpanKind, Step, Verdict};

use super::placement::{PREDICTED_ROWS, Placement};

/// A change counts once it has shown in so many windows in a row. Each has at least so many steps.
const WINDOWS: u32 = 4;
const LEAST_STEPS: u32 = 4;

/// Steps that are quicker than this take their time for waking and handing on, not for layers.
const LEAST_STEP_SECONDS: f64 = 1e-3;

/// Less than this is no slowdown, and a known one is revised only by as much.
const NOTICEABLE: f64 = 1.5;

#[derive(Clone, Copy)]
pub struct Slowdown {
    /// How many times as long its steps take as its measured speed predicts.
    pub factor: f64,
    /// The ratio of real to predicted time that it would have had without that.
    usual: f64,
    /// When it last ran.
    pub seen: Instant,
}

pub struct Pace {
    /// Of the steps in flight: their rows, and whether most of those are prefill.
    flights: VecDeque<(usize, bool)>,
    window_start: Instant,
    steps: u32,
    /// Each stage's real and predicted seconds in this window.
    sums: Vec<[f64; 2]>,
    /// Each stage's ratio of the two in the last windows, and whether its steps were long enough to tell.
    windows: VecDeque<Vec<(f64, bool)>>,
}

impl Pace {
    pub fn new(now: Instant, stages: usize) -> Self {
        Self {
            flights: VecDeque::new(),
            window_start: now,
            steps: 0,
            sums: vec![[0.0; 2]; stages],
            windows: VecDeque::new(),
        }
    }

    pub fn on_step(&mut self, step: &Step) {
        let rows = |is_prefill: bool| {
            let spans = step.spans.iter().filter(|span| (span.kind != SpanKind::Window) == is_prefill);
            spans.map(|span| span.rows()).sum::<usize>()
        };
        // An encoder, a vision tower and the loading of adapters burden some stages and not others.
        let is_uneven = !step.adapter_pieces.is_empty()
            || step.spans.iter().any(|span| span.inputs.source.is_some() || span.inputs.picture.is_some());
        self.flights.push_back((if is_uneven { 0 } else { rows(true) + rows(false) }, rows(true) > rows(false)));
    }

    /// Returns whether it completed a window. `span` is how long all the windows last together.
    pub fn on_verdict(&mut self, now: Instant, span: Duration, placement: &Placement, verdict: &Verdict) -> bool {
        let Some((rows @ 1.., is_prefill)) = self.flights.pop_front() else { return false };
        let stages = self.sums.len();
        if verdict.times.len() != stages || verdict.outcomes.contains(&Outcome::Void) {
            return false;
        }
        if self.steps == 0 {
            self.window_start = now;
        }
        let below = PREDICTED_ROWS[1..PREDICTED_ROWS.len() - 1].iter().filter(|&&knot| knot < rows).count();
        let part = (rows - PREDICTED_ROWS[below]) as f64 / (PREDICTED_ROWS[below + 1] - PREDICTED_ROWS[below]) as f64;
        let [low, high] = [below, below + 1].map(|knot| &placement.step_seconds[usize::from(is_prefill)][knot]);
        for (stage, [real, predicted]) in self.sums.iter_mut().enumerate() {
            let drafting = if stage + 1 == stages { verdict.draft_micros } else { 0 };
            *real += f64::from(verdict.times[stage].compute_micros.saturating_sub(drafting).max(1)) / 1e6;
            *predicted += low[stage] + part * (high[stage] - low[stage]);
        }
        self.steps += 1;
        let is_complete = self.steps >= LEAST_STEPS && now >= self.window_start + span / WINDOWS;
        if is_complete {
            self.close_window();
        }
        is_complete
    }

    fn close_window(&mut self) {
        let least_seconds = LEAST_STEP_SECONDS * f64::from(self.steps);
        self.windows
            .push_back(self.sums.iter().map(|[real, predicted]| (real / predicted, *real >= least_seconds)).collect());
        if self.windows.len() > WINDOWS as usize {
            self.windows.pop_front();
        }
        self.sums.fill([0.0; 2]);
        self.steps = 0;
    }

    /// A stage's slowdown, given those that are `known` of all. That stands unless all the last windows contradict it.
    pub fn slowdown(&self, now: Instant, stage: usize, known: &[Option<Slowdown>]) -> Option<Slowdown> {
        let own = known[stage].map(|known| Slowdown { seen: now, ..known });
        if self.windows.len() < WINDOWS as usize {
            return own;
        }
        let mut least = Slowdown { factor: f64::MAX, usual: 0.0, seen: now };
        let mut most = 0.0f64;
        for window in &self.windows {
            let (ratio, is_telling) = window[stage];
            let sound = window.iter().zip(known).filter(|(_, known)| known.is_none());
            let mut ratios: Vec<_> = sound.map(|((ratio, _), _)| *ratio).collect();
            ratios.sort_by(f64::total_cmp);
            let median = ratios.get(ratios.len().saturating_sub(1) / 2).copied();
            let usuals = median.into_iter().chain(own.map(|own| own.usual));
            let usual = usuals.clone().fold(0.0, f64::max);
            let factor = if is_telling && median.is_some() { ratio / usual } else { 1.0 };
            least = if factor < least.factor { Slowdown { factor, usual, seen: now } } else { least };
            most = most.max(ratio / usuals.fold(f64::MAX, f64::min));
        }
        match own {
            _ if least.factor >= NOTICEABLE * own.map_or(1.0, |own| own.factor) => Some(least),
            _ if most < NOTICEABLE.sqrt() => None,
            Some(own) if most <= own.factor / NOTICEABLE => Some(Slowdown { factor: most, ..own }),
            _ => own,
        }
    }
}

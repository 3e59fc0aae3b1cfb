//! How fast a plan would be.
//!
//! A stage's step takes as long as reading its weights or multiplying by them, whichever is more. Attention, the links'
//! bandwidth, the exchange among shards and speculation are left out.

use std::ops::Range;

use super::{PipelinePlan, Planner};

/// What handing a step on costs, besides the link's delay.
const HOP_SECONDS: f64 = 150e-6;

/// Plans are compared by their time for this many streams, each with such a prompt and answer.
const REFERENCE_STREAMS: usize = 32;
const REFERENCE_PROMPT: usize = 512;
const REFERENCE_ANSWER: usize = 256;

const CHUNKS: [usize; 6] = [16, 32, 64, 128, 256, 512];

/// Tokens per second.
#[derive(Clone, Copy, Debug)]
pub struct Prediction {
    pub one_stream: f64,
    /// Of them all together.
    pub streams: f64,
    /// Of one prompt of 512 tokens.
    pub prefill: f64,
}

impl Planner {
    /// Of a step on one host.
    pub(super) fn seconds(&self, host: usize, layers: &Range<usize>, heads: bool, rows: usize) -> f64 {
        let speed = self.hosts[host].speed;
        let [bytes, weights] = self.footprints[host].step_work(layers, heads, rows);
        (bytes / speed.bytes_per_second).max(2.0 * rows as f64 * weights / speed.flops[usize::from(self.in_integers)])
    }

    /// A step's round trip, and how often steps can follow one another. Prefill seldom needs the `heads`.
    fn step_seconds(&self, plan: &PipelinePlan, rows: usize, heads: bool) -> (f64, f64) {
        let order: Vec<_> = plan.stages.iter().map(|(host, _)| *host).collect();
        let stages = plan.stages.iter().map(|(host, layers)| self.seconds(*host, layers, heads, rows));
        let links = self.links.round(&order) + HOP_SECONDS * (order.len() + 1) as f64;
        (stages.clone().sum::<f64>() + links, stages.fold(0.0, f64::max))
    }

    /// In which each stream gains a token, with the streams spread over the best number of steps.
    fn cycle_seconds(&self, plan: &PipelinePlan, streams: usize) -> f64 {
        let cycle = |rows: usize| {
            let (round_trip, period) = self.step_seconds(plan, rows, true);
            round_trip.max(streams.div_ceil(rows) as f64 * period)
        };
        let mut sizes: Vec<_> = (1..=streams).map(|groups| streams.div_ceil(groups)).collect();
        sizes.dedup();
        sizes.into_iter().map(cycle).fold(f64::INFINITY, f64::min)
    }

    fn prefill_seconds(&self, plan: &PipelinePlan, tokens: usize) -> f64 {
        let seconds = |chunk: usize| {
            let (round_trip, period) = self.step_seconds(plan, chunk, false);
            round_trip + (tokens.div_ceil(chunk) - 1) as f64 * period
        };
        CHUNKS.map(seconds).into_iter().fold(f64::INFINITY, f64::min)
    }

    pub(super) fn reference_seconds(&self, plan: &PipelinePlan) -> f64 {
        let prompts = self.prefill_seconds(plan, REFERENCE_STREAMS * REFERENCE_PROMPT);
        prompts + REFERENCE_ANSWER as f64 * self.cycle_seconds(plan, REFERENCE_STREAMS)
    }

    pub fn predict(&self, plan: &PipelinePlan, streams: usize) -> Prediction {
        Prediction {
            one_stream: 1.0 / self.cycle_seconds(plan, 1),
            streams: streams as f64 / self.cycle_seconds(plan, streams),
            prefill: REFERENCE_PROMPT as f64 / self.prefill_seconds(plan, REFERENCE_PROMPT),
        }
    }
}

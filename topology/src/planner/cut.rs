//! The split of the layers over hosts in a given order.

use std::ops::Range;

use super::{PipelinePlan, Planner, Terms, USABLE_MEMORY};

/// The size of step that a split is balanced for.
pub const ROWS: usize = 8;

impl Planner {
    fn can_have(&self, host: usize, layers: &Range<usize>, terms: Terms) -> bool {
        let footprint = &self.footprints[host];
        let host = &self.hosts[host];
        footprint.least_bytes(layers, terms.room) <= host.usable_bytes()
            && host.cpu.is_none_or(|cpu| footprint.host_bytes(layers) as f64 <= cpu.memory_bytes as f64 * USABLE_MEMORY)
            && terms.kinds.is_none_or(|kinds| kinds[layers.clone()].iter().all(|kind| *kind == host.kind))
    }

    /// The seconds of a step on this host with these layers, unless it can't have them.
    pub(super) fn stage_cost(&self, host: usize, layers: &Range<usize>, terms: Terms) -> Option<f64> {
        self.can_have(host, layers, terms).then(|| self.seconds(host, layers, true, ROWS))
    }

    /// Whether there is any split over these hosts.
    pub(super) fn can_cut(&self, order: &[usize], terms: Terms) -> bool {
        if !(1..=self.last_start + 1).contains(&order.len()) || self.links.round(order).is_infinite() {
            return false;
        }
        if let Some(split) = terms.split {
            return split.len() == order.len()
                && order.iter().zip(split).all(|(&host, layers)| self.can_have(host, layers, terms));
        }
        // The layers that the stages so far can end before. The latest start asks least of the next stage.
        let mut starts = vec![0];
        for &host in order {
            starts.retain(|&start| start <= self.last_start);
            let (Some(&first), Some(&last)) = (starts.first(), starts.last()) else { return false };
            let can_end = |end: &usize| {
                let start = starts[starts.partition_point(|start| start < end) - 1];
                self.can_have(host, &(start..*end), terms)
            };
            // Past the last start, the stage only grows.
            starts = (first + 1..=last).filter(can_end).chain((last + 1..=self.layers).take_while(can_end)).collect();
        }
        starts.last() == Some(&self.layers)
    }

    /// Makes the slowest stage as fast as it can be, then all of them together, and then as even as can be.
    pub(super) fn cut(&self, order: &[usize], terms: Terms) -> Option<PipelinePlan> {
        if !self.can_cut(order, terms) {
            return None;
        }
        let split = match terms.split {
            Some(split) => split.to_vec(),
            None => {
                let slowest = self.least(order, terms, f64::INFINITY, f64::max)?.0 * (1.0 + 1e-9);
                self.least(order, terms, slowest, |total, seconds| total + seconds * (1.0 + 1e-3 * seconds / slowest))?
                    .1
            }
        };
        Some(PipelinePlan { stages: order.iter().copied().zip(split).collect(), host_experts: self.host_experts })
    }

    /// The split whose stages' times, none over `limit`, `fold` to the least.
    fn least(
        &self,
        order: &[usize],
        terms: Terms,
        limit: f64,
        fold: impl Fn(f64, f64) -> f64,
    ) -> Option<(f64, Vec<Range<usize>>)> {
        // For each stage and the layer that it ends before: the best so far, and where the stage then starts.
        let mut table = vec![vec![(f64::INFINITY, 0); self.layers + 1]; order.len() + 1];
        table[0][0].0 = 0.0;
        for (stage, &host) in order.iter().enumerate() {
            let last_end = self.layers - (order.len() - 1 - stage);
            for end in if stage + 1 == order.len() { last_end } else { stage + 1 }..=last_end {
                // A longer run of layers never fits or costs less.
                for start in (stage..end.min(self.last_start + 1)).rev() {
                    let record = table[stage + 1][end].0;
                    let Some(seconds) =
                        self.stage_cost(host, &(start..end), terms).filter(|&seconds| seconds <= limit.min(record))
                    else {
                        break;
                    };
                    let total = fold(table[stage][start].0, seconds);
                    if total < record {
                        table[stage + 1][end] = (total, start);
                    }
                }
            }
        }
        let total = table[order.len()][self.layers].0;
        let mut end = self.layers;
        let mut split = Vec::new();
        for row in table[1..].iter().rev() {
            let (_, start) = row[end];
            split.push(start..end);
            end = start;
        }
        split.reverse();
        total.is_finite().then_some((total, split))
    }
}

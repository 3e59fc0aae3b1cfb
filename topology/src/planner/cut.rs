//! The split of the layers over hosts in a given order.

use std::ops::Range;

use super::{PipelinePlan, Planner, Terms, USABLE_MEMORY};

/// The size of step that a split is balanced for.
pub const ROWS: usize = 8;

impl Planner {
    /// The seconds of a step on this host with these layers, unless it can't have them.
    pub(super) fn stage_cost(&self, host: usize, layers: &Range<usize>, terms: Terms) -> Option<f64> {
        let fits = self.footprints[host].least_bytes(layers, terms.room) as f64
            <= self.hosts[host].memory_bytes as f64 * USABLE_MEMORY;
        let suits =
            terms.kinds.is_none_or(|kinds| kinds[layers.clone()].iter().all(|kind| *kind == self.hosts[host].kind));
        (fits && suits).then(|| self.seconds(host, layers, true, ROWS))
    }

    /// Makes the slowest stage as fast as it can be, then all of them together, and then as even as can be.
    pub(super) fn cut(&self, order: &[usize], terms: Terms) -> Option<PipelinePlan> {
        if !(1..=self.layers).contains(&order.len()) || self.links.round(order).is_infinite() {
            return None;
        }
        let split = match terms.split {
            Some(split) => {
                let fits =
                    order.iter().zip(split).all(|(&host, layers)| self.stage_cost(host, layers, terms).is_some());
                (split.len() == order.len() && fits).then(|| split.to_vec())?
            }
            None => {
                let slowest = self.least(order, terms, f64::INFINITY, f64::max)?.0 * (1.0 + 1e-9);
                self.least(order, terms, slowest, |total, seconds| total + seconds * (1.0 + 1e-3 * seconds / slowest))?
                    .1
            }
        };
        Some(PipelinePlan { stages: order.iter().copied().zip(split).collect() })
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
                for start in (stage..end).rev() {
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

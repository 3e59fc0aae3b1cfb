//! Which hosts serve a model, in what order, and with which layers.
//!
//! For hosts in a given order, `cut` finds the best split exactly, and `predict` says how fast it would be. This module
//! searches over the orders: all of them for a few hosts, and by local improvement for more.

mod cut;
mod predict;
#[cfg(test)]
mod tests;

use std::ops::Range;

use baton_wire::{Quantization, Speed};
pub use predict::Prediction;

use crate::Error;
use baton_model::{Drafting, Footprint, ModelSpec, Room};

/// The share of a host's memory that weights, KV pages and states may take. The rest is for activations and the process.
pub const USABLE_MEMORY: f64 = 0.9;

/// Up to this many hosts, every order of every subset is tried.
const MOST_FOR_ALL_ORDERS: usize = 5;
const IMPROVEMENT_ROUNDS: usize = 4;

/// How much slower a plan may be, if it saves loading every layer again.
const RELOAD_PENALTY: f64 = 0.05;

#[derive(Clone, Debug)]
pub struct Host {
    /// Of each of its shards.
    pub memory_bytes: u64,
    pub speed: Speed,
    pub shards: usize,
    /// Hosts of one kind give the same bits.
    pub kind: String,
    /// The layers that it has loaded already.
    pub held: Range<usize>,
}

/// One-way delays in seconds. Infinity is no link at all.
#[derive(Clone, Debug)]
pub struct Links {
    pub to_coordinator: Vec<f64>,
    /// By sender, then receiver.
    pub between: Vec<Vec<f64>>,
}

impl Links {
    /// The coordinator shares the first host.
    pub fn uniform(hosts: usize, seconds: f64) -> Self {
        let to_coordinator = (0..hosts).map(|host| if host == 0 { 0.0 } else { seconds }).collect();
        Self { to_coordinator, between: vec![vec![seconds; hosts]; hosts] }
    }

    /// The delay of a step's whole way round.
    fn round(&self, order: &[usize]) -> f64 {
        let ends = self.to_coordinator[order[0]] + self.to_coordinator[order[order.len() - 1]];
        ends + order.windows(2).map(|pair| self.between[pair[0]][pair[1]]).sum::<f64>()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// Every host, as listed.
    Given,
    /// Any hosts in any order, but this many if that is possible.
    Free { min_stages: usize },
}

/// What a plan must do.
#[derive(Clone, Copy, Debug)]
pub struct Terms<'a> {
    pub order: Order,
    pub room: Room,
    /// The kind of host that each layer must be on.
    pub kinds: Option<&'a [String]>,
    /// Each stage's layers.
    pub split: Option<&'a [Range<usize>]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PipelinePlan {
    /// Each stage's host, by its index, and its layers.
    pub stages: Vec<(usize, Range<usize>)>,
}

/// The layers of stages that have so many each. There must be `stages` of them, if that is known.
pub fn split(counts: &[usize], layers: usize, stages: Option<usize>) -> Result<Vec<Range<usize>>, Error> {
    let mut ranges = Vec::new();
    let mut end = 0;
    for count in counts {
        ranges.push(end..end + count);
        end += count;
    }
    let fits =
        ranges.last().is_some_and(|last| last.end == layers) && stages.is_none_or(|stages| stages == counts.len());
    if fits && !counts.contains(&0) { Ok(ranges) } else { Err(Error::Split { layers }) }
}

pub struct Planner {
    hosts: Vec<Host>,
    links: Links,
    /// Of each host's first shard.
    footprints: Vec<Footprint>,
    layers: usize,
    /// The weights are quantised.
    in_integers: bool,
}

/// A plan, and what to make as small as possible: how many stages it is short, and then its time.
type Scored = ((usize, f64), PipelinePlan);

impl Planner {
    pub fn new(
        spec: &ModelSpec,
        quantization: Quantization,
        drafting: Drafting,
        hosts: Vec<Host>,
        links: Links,
    ) -> Result<Self, Error> {
        let footprint = |host: &Host| Footprint::new(spec, quantization, drafting, host.shards);
        let footprints = hosts.iter().map(footprint).collect::<Result<_, _>>()?;
        let is_coded = spec.storage.is_gguf && spec.storage.widths.layers[0][0] < 2.0;
        Ok(Self {
            hosts,
            links,
            footprints,
            layers: spec.layers.len(),
            in_integers: is_coded || quantization == Quantization::Q8_0,
        })
    }

    pub fn footprint(&self, host: usize) -> &Footprint {
        &self.footprints[host]
    }

    /// The plan that is predicted to be fastest, if any fits.
    pub fn plan(&self, terms: Terms) -> Option<PipelinePlan> {
        let all: Vec<_> = (0..self.hosts.len()).collect();
        let mut best = None;
        match terms.order {
            Order::Given => _ = self.consider(&all, terms, &mut best),
            Order::Free { .. } if all.len() <= MOST_FOR_ALL_ORDERS => self.try_all(&mut Vec::new(), terms, &mut best),
            Order::Free { .. } => self.search(all, terms, &mut best),
        }
        best.map(|(_, plan)| plan)
    }

    /// The least memory that, added to every host, would let a plan fit. `None` if memory is not what is wrong.
    pub fn missing_bytes(&mut self, terms: Terms) -> Option<u64> {
        const STEP: u64 = 1 << 20;
        let hosts = self.hosts.clone();
        let mut fits_with = |steps: u64| {
            self.hosts
                .iter_mut()
                .zip(&hosts)
                .for_each(|(host, was)| host.memory_bytes = was.memory_bytes.saturating_add(steps * STEP));
            self.plan(terms).is_some()
        };
        let (mut low, mut high) = (0, 1 << 30);
        let possible = fits_with(high);
        while possible && low < high {
            let middle = low.midpoint(high);
            if fits_with(middle) { high = middle } else { low = middle + 1 }
        }
        self.hosts = hosts;
        possible.then_some(high * STEP)
    }

    /// Whether this order beats the best so far, which it then becomes.
    fn consider(&self, order: &[usize], terms: Terms, best: &mut Option<Scored>) -> bool {
        let Some(plan) = self.cut(order, terms) else { return false };
        let kept = |(host, layers): &(usize, Range<usize>)| {
            layers.clone().filter(|layer| self.hosts[*host].held.contains(layer)).count()
        };
        let moved = 1.0 - plan.stages.iter().map(kept).sum::<usize>() as f64 / self.layers as f64;
        let wanted = if let Order::Free { min_stages } = terms.order { min_stages } else { 0 };
        let score =
            (wanted.saturating_sub(order.len()), self.reference_seconds(&plan) * (1.0 + RELOAD_PENALTY * moved));
        // The margin keeps rounding from deciding between equals.
        let is_better = best.as_ref().is_none_or(|(record, _)| (score.0, score.1 * (1.0 + 1e-9)) < *record);
        if is_better {
            *best = Some((score, plan));
        }
        is_better
    }

    fn try_all(&self, order: &mut Vec<usize>, terms: Terms, best: &mut Option<Scored>) {
        self.consider(order, terms, best);
        for host in 0..self.hosts.len() {
            if !order.contains(&host) {
                order.push(host);
                self.try_all(order, terms, best);
                order.pop();
            }
        }
    }

    /// Starts from the fastest, largest and nearest hosts, then drops, adds and moves single ones.
    fn search(&self, all: Vec<usize>, terms: Terms, best: &mut Option<Scored>) {
        let nearness = |host: usize| -self.links.between[host].iter().map(|seconds| seconds.min(1.0)).sum::<f64>();
        let speed = |host: usize| -self.seconds(host, &(0..self.layers), false, cut::ROWS);
        let size = |host: usize| self.hosts[host].memory_bytes as f64 * self.hosts[host].shards as f64;
        let mut tried = std::collections::HashSet::new();
        let mut consider =
            |order: Vec<usize>, best: &mut _| tried.insert(order.clone()) && self.consider(&order, terms, best);
        for merit in [&speed as &dyn Fn(usize) -> f64, &size, &nearness] {
            let mut ranked = all.clone();
            ranked.sort_by(|&a, &b| merit(b).total_cmp(&merit(a)));
            for count in 1..=all.len().min(self.layers) {
                let chosen: Vec<_> = all.iter().copied().filter(|host| ranked[..count].contains(host)).collect();
                consider(chosen.clone(), best);
                consider(self.shortened(chosen), best);
            }
        }
        for _ in 0..IMPROVEMENT_ROUNDS {
            let Some((_, plan)) = best else { return };
            let order: Vec<_> = plan.stages.iter().map(|(host, _)| *host).collect();
            let mut improved = false;
            for &host in &all {
                let others: Vec<_> = order.iter().copied().filter(|&other| other != host).collect();
                let (first, last) = ([&[host], &others[..]].concat(), [&others[..], &[host]].concat());
                for changed in [self.shortened(last.clone()), first, last, others] {
                    improved |= consider(changed, best);
                }
            }
            if !improved {
                return;
            }
        }
    }

    /// The same hosts, with runs of them reversed for as long as that shortens the way round.
    fn shortened(&self, mut order: Vec<usize>) -> Vec<usize> {
        // A link that is missing counts as very long, so that an order with fewer of them is still better.
        let link = |from: Option<usize>, to: Option<usize>| {
            let seconds = match (from, to) {
                (Some(from), Some(to)) => self.links.between[from][to].max(self.links.between[to][from]),
                (host, other) => host.or(other).map_or(0.0, |host| self.links.to_coordinator[host]),
            };
            seconds.min(1e3)
        };
        loop {
            let mut improved = false;
            for (first, last) in (0..order.len()).flat_map(|last| (0..last).map(move |first| (first, last))) {
                let [before, a, b, after] =
                    [first.wrapping_sub(1), first, last, last + 1].map(|index| order.get(index).copied());
                if link(before, b) + link(a, after) < link(before, a) + link(b, after) - 1e-6 {
                    order[first..=last].reverse();
                    improved = true;
                }
            }
            if !improved {
                return order;
            }
        }
    }
}

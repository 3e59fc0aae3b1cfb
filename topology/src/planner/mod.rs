//! Which hosts serve a model, in what order, and with which layers.
//!
//! For hosts in a given order, `cut` finds the best split exactly, and `predict` says how fast it would be. This module
//! searches over the orders: all of them for a few hosts, and by local improvement for more. `host_experts`
//! decides which routed experts leave the GPUs, and `capacity` how many sequences a plan holds.

mod capacity;
mod cut;
mod formats;
mod host_experts;
mod mixtures;
mod predict;
#[cfg(test)]
mod tests;

use std::ops::{Range, RangeInclusive};

use baton_model::{Drafting, Footprint, LoadOptions, ModelSpec, Room};
use baton_wire::{Quantization, Speed};
pub use formats::Format;
pub use host_experts::HostExperts;

use crate::Error;

/// The share of a host's memory that weights, KV pages and states may take. The rest is for activations and the process.
pub const USABLE_MEMORY: f64 = 0.9;

/// Bytes a second in each direction: of PCIe 4.0 with 16 lanes, and of 10-gigabit Ethernet.
pub const PCIE_BANDWIDTH: f64 = 32e9;
pub const USUAL_LINK_BANDWIDTH: f64 = 1.25e9;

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
    /// Bytes a second that a shard can receive from the others.
    pub shard_bandwidth: f64,
    /// If it is a GPU that can leave routed experts to its host.
    pub cpu: Option<HostCpu>,
    /// Hosts of one kind give the same bits.
    pub kind: String,
    /// The layers that it has loaded already.
    pub held: Range<usize>,
}

/// The memory and processor behind a host's GPUs.
#[derive(Clone, Copy, Debug)]
pub struct HostCpu {
    pub memory_bytes: u64,
    pub speed: Speed,
}

impl Host {
    /// One device, which holds nothing yet.
    pub fn new(memory_bytes: u64, speed: Speed) -> Self {
        Self {
            memory_bytes,
            speed,
            shards: 1,
            shard_bandwidth: PCIE_BANDWIDTH,
            cpu: None,
            kind: String::new(),
            held: 0..0,
        }
    }

    /// What weights, KV pages and states may take on each shard.
    pub fn usable_bytes(&self) -> u64 {
        (self.memory_bytes as f64 * USABLE_MEMORY) as u64
    }
}

/// One-way delays in seconds. Infinity is no link at all.
#[derive(Clone, Debug)]
pub struct Links {
    pub to_coordinator: Vec<f64>,
    /// By sender, then receiver.
    pub between: Vec<Vec<f64>>,
    /// Of each link between two stages, in bytes a second.
    pub bandwidth: f64,
}

impl Links {
    /// The coordinator shares the first host.
    pub fn uniform(hosts: usize, seconds: f64) -> Self {
        let to_coordinator = (0..hosts).map(|host| if host == 0 { 0.0 } else { seconds }).collect();
        Self { to_coordinator, between: vec![vec![seconds; hosts]; hosts], bandwidth: USUAL_LINK_BANDWIDTH }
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
    pub host_experts: HostExperts,
}

impl Terms<'_> {
    /// With any cut, and all experts on their devices.
    pub const fn new(order: Order, room: Room) -> Self {
        Self { order, room, kinds: None, split: None, host_experts: HostExperts::NONE }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PipelinePlan {
    /// Each stage's host, by its index, and its layers.
    pub stages: Vec<(usize, Range<usize>)>,
    /// How many layers have their routed experts in host memory if they are on a GPU. It alone decides which.
    pub host_experts: usize,
}

/// The layers of stages that have so many each. There must be `stages` of them, if that is known.
pub fn split(counts: &[usize], spec: &ModelSpec, stages: Option<usize>) -> Result<Vec<Range<usize>>, Error> {
    let layers = spec.layers.len();
    let mut ranges = Vec::new();
    let mut end = 0;
    for count in counts {
        ranges.push(end..end + count);
        end += count;
    }
    let fits =
        ranges.last().is_some_and(|last| last.end == layers) && stages.is_none_or(|stages| stages == counts.len());
    if !fits || counts.contains(&0) {
        return Err(Error::Split { layers });
    }
    match ranges.iter().any(|range| range.start > spec.last_start()) {
        true => Err(Error::SharedCache { layers: layers - spec.last_start() }),
        false => Ok(ranges),
    }
}

/// The least in `range` that `suffices`, given that all greater ones do too.
pub fn least(range: RangeInclusive<u64>, mut suffices: impl FnMut(u64) -> bool) -> Option<u64> {
    let (mut low, mut high) = range.into_inner();
    if low > high || !suffices(high) {
        return None;
    }
    while low < high {
        let middle = low.midpoint(high);
        if suffices(middle) { high = middle } else { low = middle + 1 }
    }
    Some(high)
}

#[derive(Clone)]
pub struct Planner {
    hosts: Vec<Host>,
    links: Links,
    /// Of each host's first shard.
    footprints: Vec<Footprint>,
    layers: usize,
    /// As in [`ModelSpec::last_start`].
    last_start: usize,
    /// The layers with routed experts, in the order in which those move to host memory, and how many have.
    expert_layers: Vec<usize>,
    host_experts: usize,
    /// Of one token's residual stream.
    row_bytes: f64,
    /// The weights are quantised.
    in_integers: bool,
}

/// A plan, and what to make as small as possible: how many stages it is short, and then its time.
type Scored = ((usize, f64), PipelinePlan);

impl Planner {
    pub fn new(spec: &ModelSpec, options: LoadOptions, hosts: Vec<Host>, links: Links) -> Result<Self, Error> {
        let mut footprints = Vec::<Footprint>::new();
        for (index, host) in hosts.iter().enumerate() {
            footprints.push(match hosts[..index].iter().position(|other| other.shards == host.shards) {
                Some(alike) => footprints[alike].clone(),
                None => Footprint::new(spec, options, host.shards)?,
            });
        }
        // Of the narrower formats, only FP8 is multiplied as floats.
        let is_coded = spec.storage.widths.layers[0][0] < if spec.storage.is_gguf { 2.0 } else { 1.0 };
        Ok(Self {
            hosts,
            links,
            footprints,
            layers: spec.layers.len(),
            last_start: spec.last_start(),
            expert_layers: host_experts::in_order(spec, options.drafting != Drafting::None),
            host_experts: 0,
            row_bytes: (size_of::<f32>() * spec.link_width()) as f64,
            in_integers: is_coded || options.quantization == Quantization::Q8_0,
        })
    }

    /// For some of its hosts, which it then numbers in that order.
    pub fn among(&self, hosts: &[usize]) -> Self {
        let pick = |figures: &[f64]| hosts.iter().map(|&host| figures[host]).collect();
        let links = Links {
            to_coordinator: pick(&self.links.to_coordinator),
            between: hosts.iter().map(|&from| pick(&self.links.between[from])).collect(),
            bandwidth: self.links.bandwidth,
        };
        Self {
            hosts: hosts.iter().map(|&host| self.hosts[host].clone()).collect(),
            footprints: hosts.iter().map(|&host| self.footprints[host].clone()).collect(),
            expert_layers: self.expert_layers.clone(),
            links,
            ..*self
        }
    }

    /// All its hosts, in an order that keeps near ones together.
    pub fn chain(&self) -> Vec<usize> {
        self.shortened((0..self.hosts.len()).collect())
    }

    /// That of each of a plan's stages.
    pub fn footprints(&self, plan: &PipelinePlan) -> Vec<Footprint> {
        plan.stages.iter().map(|(host, _)| self.footprint_with(*host, plan.host_experts)).collect()
    }

    /// The plan that is predicted to be fastest, if any fits.
    pub fn plan(&self, terms: Terms) -> Option<PipelinePlan> {
        self.with_host_experts(terms.host_experts, |planner| planner.any_plan(terms))?.best_plan(terms)
    }

    /// Whether [`plan`](Self::plan) would find one. It is quicker.
    pub fn fits(&self, terms: Terms) -> bool {
        self.with_host_experts(terms.host_experts, |planner| planner.any_plan(terms)).is_some()
    }

    /// The least memory that, added to every device, would let a plan fit. `None` if that is not what is wrong.
    pub fn missing_bytes(&self, terms: Terms) -> Option<u64> {
        const STEP: u64 = 1 << 20;
        let mut larger = self.clone();
        let fits_with = |steps: u64| {
            for (host, was) in larger.hosts.iter_mut().zip(&self.hosts) {
                host.memory_bytes = was.memory_bytes.saturating_add(steps * STEP);
            }
            larger.fits(terms)
        };
        least(0..=1 << 30, fits_with).map(|steps| steps * STEP)
    }

    /// With the experts where they are now, here and in the next.
    fn any_plan(&self, terms: Terms) -> bool {
        self.orders(terms.order).iter().any(|order| self.can_cut(order, terms))
    }

    fn best_plan(&self, terms: Terms) -> Option<PipelinePlan> {
        let mut best = None;
        if matches!(terms.order, Order::Free { .. }) && self.hosts.len() > MOST_FOR_ALL_ORDERS {
            self.search(terms, &mut best);
        } else {
            self.orders(terms.order).iter().for_each(|order| _ = self.consider(order, terms, &mut best));
        }
        best.map(|(_, plan)| plan)
    }

    /// Those to try, or for many hosts to start from.
    fn orders(&self, order: Order) -> Vec<Vec<usize>> {
        match order {
            Order::Given => vec![(0..self.hosts.len()).collect()],
            Order::Free { .. } if self.hosts.len() <= MOST_FOR_ALL_ORDERS => self.orders_from(Vec::new()),
            Order::Free { .. } => self.promising_orders(),
        }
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

    /// `start`, and every order that begins with it.
    fn orders_from(&self, start: Vec<usize>) -> Vec<Vec<usize>> {
        let others = (0..self.hosts.len()).filter(|host| !start.contains(host));
        let longer: Vec<_> = others.flat_map(|host| self.orders_from([&start[..], &[host]].concat())).collect();
        [vec![start], longer].concat()
    }

    /// Any number of the fastest hosts, of the largest, or of the nearest.
    fn promising_orders(&self) -> Vec<Vec<usize>> {
        let nearness = |host: usize| -self.links.between[host].iter().map(|seconds| seconds.min(1.0)).sum::<f64>();
        let speed = |host: usize| -self.seconds(host, &(0..self.layers), false, cut::ROWS);
        let size = |host: usize| self.hosts[host].memory_bytes as f64 * self.hosts[host].shards as f64;
        let mut orders = Vec::new();
        for merit in [&speed as &dyn Fn(usize) -> f64, &size, &nearness] {
            let merits: Vec<_> = (0..self.hosts.len()).map(merit).collect();
            let mut ranked: Vec<_> = (0..self.hosts.len()).collect();
            ranked.sort_by(|&a, &b| merits[b].total_cmp(&merits[a]));
            for count in 1..=ranked.len().min(self.last_start + 1) {
                let mut chosen = ranked[..count].to_vec();
                chosen.sort_unstable();
                if !orders.contains(&chosen) {
                    let shortened = Some(self.shortened(chosen.clone())).filter(|shortened| *shortened != chosen);
                    orders.extend([chosen].into_iter().chain(shortened));
                }
            }
        }
        orders
    }

    /// Starts from the promising orders, then drops, adds and moves single hosts.
    fn search(&self, terms: Terms, best: &mut Option<Scored>) {
        let mut tried = std::collections::HashSet::new();
        let mut consider =
            |order: Vec<usize>, best: &mut _| tried.insert(order.clone()) && self.consider(&order, terms, best);
        self.promising_orders().into_iter().for_each(|order| _ = consider(order, best));
        for _ in 0..IMPROVEMENT_ROUNDS {
            let Some((_, plan)) = best else { return };
            let order: Vec<_> = plan.stages.iter().map(|(host, _)| *host).collect();
            let mut improved = false;
            for host in 0..self.hosts.len() {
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

//! A simulated stage process: whom it obeys, what it serves, and how it fails.

use baton_coordinator::Source;
use baton_coordinator::supervisor::{Share, StageOrder};
use baton_wire::{
    DeviceInfo, Fault, Feed, FromStage, Generation, Heartbeat, Inheritance, StageInfo, StageTime, ToStage, Traffic,
    Verdict,
};

use super::{Fleet, Happening, Process, SECOND, Session};
use crate::copies::Transfer;
use crate::model::{POISON, Packet, Stage};

/// How long a local stage, or one that a request has crashed, takes to be started again.
const RESTART: u64 = SECOND / 3;

const BLOCKS_IN_A_TICK: usize = 8;

pub struct Host {
    pub memory_bytes: u64,
    pub kind: &'static str,
    pub machine: Option<baton_wire::Machine>,
    /// One way, to anywhere.
    pub delay: u64,
    /// Of a step, for each layer.
    pub layer_micros: u64,
    /// To load its layers, beyond the least.
    pub load_micros: u64,
    pub incarnation: u64,
    pub is_up: bool,
    pub is_hung: bool,
    pub is_draining: bool,
    /// It fails to load.
    pub is_faulty: bool,
    /// No coordinator can reach it.
    pub is_isolated: bool,
    /// With that coordinator's term.
    pub claim: Option<(Session, u64)>,
    /// Its layers and caches, which outlast a plan.
    model: Stage,
    pub inheritance: Inheritance,
    serving: Option<Serving>,
    free_at: u64,
}

struct Serving {
    plan: u64,
    layers: u64,
    next: Option<usize>,
    /// The process of the next stage that it is linked to.
    next_incarnation: u64,
    /// Each with the process that it goes to, and whether the coordinator awaits its end.
    feeds: Vec<(Feed, Transfer, u64, bool)>,
}

/// Two stages share each machine.
pub fn address(index: usize) -> String {
    format!("machine-{}:{index}", index / 2)
}

pub fn index_of(address: &str) -> usize {
    address.split_once(':').unwrap().1.parse().unwrap()
}

impl Host {
    pub fn new(memory_bytes: u64) -> Self {
        Self {
            memory_bytes,
            kind: "cpu",
            machine: None,
            delay: 500,
            layer_micros: 2_000,
            load_micros: 0,
            incarnation: 0,
            is_up: true,
            is_hung: false,
            is_draining: false,
            is_faulty: false,
            is_isolated: false,
            claim: None,
            model: Stage::default(),
            inheritance: Inheritance::default(),
            serving: None,
            free_at: 0,
        }
    }

    pub fn info(&self) -> StageInfo {
        let device = DeviceInfo {
            name: self.kind.into(),
            kind: self.kind.into(),
            shards: 1,
            memory_bytes: self.memory_bytes,
            is_gpu: false,
            speed: Some(baton_wire::Speed { bytes_per_second: 5e7, flops: [1e9; 2] }),
            host: None,
            machine: self.machine.clone(),
        };
        StageInfo { pid: 1, incarnation: self.incarnation, release: String::new(), device, metrics: None }
    }

    /// `hosts` are all of them.
    pub fn heartbeat(&self, hosts: &[Self]) -> Heartbeat {
        let link = |micros: u64| Traffic { least_round_trip_micros: micros as u32, ..Traffic::default() };
        let next = self.serving.as_ref().and_then(|serving| serving.next);
        Heartbeat {
            coordinator_link: Some(link(2 * self.delay)),
            next_link: next.map(|next| link(self.delay + hosts[next].delay)),
            draining: self.is_draining,
            overdue_millis: 10_000 * u32::from(self.is_hung),
            ..Heartbeat::default()
        }
    }

    pub fn holds_nothing(&self) -> bool {
        self.serving.is_none() || self.model.ledger.counts() == Default::default()
    }

    pub fn is_moving(&self) -> bool {
        let mut feeds = self.serving.iter().flat_map(|serving| &serving.feeds);
        feeds.any(|(feed, _, _, is_awaited)| feed.moves_for.is_some() && *is_awaited)
    }

    pub fn release(&mut self) {
        self.claim = None;
        self.serving = None;
    }
}

impl Fleet<'_> {
    pub(super) fn start_stage(&mut self, index: usize) {
        if !self.hosts[index].is_up {
            let host = &self.hosts[index];
            let Host { kind, delay, layer_micros, load_micros, is_isolated, .. } = *host;
            let fresh = Host::new(host.memory_bytes);
            self.hosts[index] =
                Host { kind, delay, layer_micros, load_micros, is_isolated, incarnation: self.number(), ..fresh };
            self.send_rosters();
        }
    }

    pub(super) fn stop_stage(&mut self, index: usize) {
        self.hosts[index].is_up = false;
        self.hosts[index].model = Stage::default();
        self.hosts[index].release();
        if self.setup.source == Source::Local {
            self.plan(RESTART, Happening::RestartStage(index));
        }
    }

    fn can_reach(&self, from: usize, to: usize) -> bool {
        self.hosts[to].is_up && !self.cuts.contains(&[from.min(to), from.max(to)])
    }

    fn report(&mut self, index: usize, after: u64, report: FromStage) {
        if let Some((session, _)) = self.hosts[index].claim {
            self.plan(after + self.hosts[index].delay, Happening::Report(session, report));
        }
    }

    pub(super) fn tend_stage(&mut self, index: usize) {
        let host = &self.hosts[index];
        if host.is_up && host.is_draining && host.claim.is_none() {
            return self.end_drain(index);
        }
        self.feed(index);
        let Some(Serving { plan, next: Some(next), next_incarnation, .. }) = self.hosts[index].serving else { return };
        if !self.can_reach(index, next) || self.hosts[next].incarnation != next_incarnation {
            self.hosts[index].serving = None;
            let fault = Fault::NextStage("cannot reach the next stage".into());
            self.report(index, 2 * SECOND, FromStage::Failed(Generation { incarnation: 0, plan }, fault));
        }
    }

    fn feed(&mut self, index: usize) {
        let is_hung = self.hosts[index].is_hung;
        let Some(serving) = self.hosts[index].serving.as_mut().filter(|_| !is_hung) else { return };
        let mut feeds = std::mem::take(&mut serving.feeds);
        for (feed, transfer, incarnation, is_awaited) in &mut feeds {
            let can_reach = self.can_reach(index, transfer.to);
            let target = &self.hosts[transfer.to];
            let host_cache = target.model.block_store.host_cache.clone();
            if std::mem::replace(incarnation, target.incarnation) != target.incarnation {
                *transfer =
                    self.hosts[index].model.transfer(transfer.to, feed.layers.clone(), feed.moves_for.is_some());
            }
            self.hosts[index].model.send(transfer, &host_cache, if can_reach { BLOCKS_IN_A_TICK } else { 0 });
            if let Some(plan) = feed.moves_for.filter(|_| *is_awaited && (transfer.is_done() || !can_reach)) {
                *is_awaited = false;
                self.count("moves");
                self.report(index, 0, FromStage::Moved { plan, address: feed.address.clone(), is_whole: can_reach });
            }
        }
        self.hosts[index].serving.as_mut().unwrap().feeds = feeds;
    }

    fn restore(&mut self, index: usize, donors: &[String]) {
        let Some(plan) = self.hosts[index].serving.as_ref().map(|serving| serving.plan) else { return };
        let donors = donors.iter().map(|donor| index_of(donor)).filter(|&donor| self.can_reach(index, donor));
        let host_caches: Vec<_> =
            donors.chain([index]).map(|host| self.hosts[host].model.block_store.host_cache.clone()).collect();
        let host = &mut self.hosts[index];
        let missing = host.model.restore(&host.inheritance.blocks, &host_caches, usize::MAX, || false).unwrap();
        let after = 20 * host.delay;
        self.report(index, after, FromStage::Restored(Generation { incarnation: 0, plan }, missing));
    }

    fn end_drain(&mut self, index: usize) {
        self.count("drained stages");
        self.stop_stage(index);
    }

    pub(super) fn obey(&mut self, index: usize, session: Session, order: StageOrder) {
        let host = &mut self.hosts[index];
        if host.claim.is_none_or(|(its, _)| its != session) {
            return;
        }
        let generation = |plan| Generation { incarnation: 0, plan };
        match order {
            StageOrder::Assign(Share { plan, .. }) | StageOrder::Prepare(Share { plan, .. }) if host.is_faulty => {
                self.report(index, 0, FromStage::Failed(generation(plan), Fault::Own("its disk is full".into())));
            }
            StageOrder::Assign(Share { plan, placement, stage }) => {
                assert!(
                    placement.reserved[stage].device <= host.memory_bytes + 1,
                    "a plan takes more than a stage has"
                );
                let next = placement.stages.get(stage + 1).map(|(address, _)| index_of(address));
                let layers = &placement.stages[stage].1;
                let settings = self.setup.sizing.settings(placement.capacity);
                host.model.assign(&settings, layers.start as u32..layers.end as u32, &host.inheritance);
                self.hosts[index].serving = Some(Serving {
                    plan,
                    layers: placement.stages[stage].1.len() as u64,
                    next,
                    next_incarnation: next.map_or(0, |next| self.hosts[next].incarnation),
                    feeds: Vec::new(),
                });
                let Host { delay, load_micros, .. } = self.hosts[index];
                self.report(index, 40 * delay + load_micros, FromStage::Loaded(generation(plan)));
            }
            StageOrder::Prepare(share) => {
                self.report(index, 100 * self.hosts[index].delay, FromStage::Prepared(generation(share.plan)));
            }
            StageOrder::Send(ToStage::Inherit(inheritance)) => host.inheritance = inheritance,
            StageOrder::Send(ToStage::Restore { donors, .. }) => self.restore(index, &donors),
            StageOrder::Send(ToStage::Mirror(mirroring)) => {
                assert!(mirroring.budget <= host.memory_bytes / 4);
                host.model.block_store.host_cache.obey(&mirroring, &host.inheritance.blocks);
                let Some(Serving { feeds, .. }) = &mut host.serving else { return };
                feeds.retain(|(feed, ..)| mirroring.feeds.contains(feed));
                for feed in mirroring.feeds {
                    if feeds.iter().all(|(running, ..)| *running != feed) {
                        let transfer =
                            host.model.transfer(index_of(&feed.address), feed.layers.clone(), feed.moves_for.is_some());
                        feeds.push((feed, transfer, u64::MAX, true));
                    }
                }
            }
            StageOrder::Send(ToStage::Stop | ToStage::Unload) => host.serving = None,
            StageOrder::Send(ToStage::Cancel(sequence, epoch)) => host.model.ledger.cancel(sequence, epoch),
            StageOrder::Send(ToStage::Measure(address)) => {
                let other = index_of(&address);
                let round_trip = self.hosts[index].delay + self.hosts[other].delay;
                let micros = self.can_reach(index, other).then_some(round_trip as u32);
                self.report(index, micros.map_or(3 * SECOND, u64::from), FromStage::Measured { address, micros });
            }
            StageOrder::Send(ToStage::Dismiss) => {
                assert!(host.is_draining && host.serving.is_none(), "a stage was dismissed in mid-service");
                self.end_drain(index);
            }
            _ => {}
        }
    }

    pub(super) fn compute(&mut self, index: usize, process: Process, plan: u64, mut packet: Packet) {
        let next = self.hosts[index].serving.as_ref().and_then(|serving| serving.next);
        let is_linked = next.is_some_and(|next| self.can_reach(index, next));
        let host = &mut self.hosts[index];
        let is_obeyed = host.claim.is_some_and(|(session, _)| session.process == process);
        let Some(serving) = host.serving.as_mut().filter(|serving| is_obeyed && serving.plan == plan && !host.is_hung)
        else {
            return;
        };
        if packet.step.spans.iter().any(|span| span.tokens.contains(&POISON)) {
            self.count("crashes by a request");
            self.stop_stage(index);
            return self.plan(RESTART, Happening::RestartStage(index));
        }
        host.model.run(&mut packet);
        let rows: usize = packet.step.spans.iter().map(|span| span.rows()).sum();
        let compute = serving.layers * host.layer_micros * rows.div_ceil(16) as u64;
        host.free_at = host.free_at.max(self.now) + compute;
        let held = host.free_at - self.now;
        packet.step.times.push(StageTime { compute_micros: compute as u32, held_micros: held as u32 });
        let delay = held + host.delay;
        match serving.next {
            Some(next) if is_linked && serving.next_incarnation != u64::MAX => {
                self.plan(delay, Happening::Step(next, process, plan, packet))
            }
            // The link is broken for good, even if the path mends before the stage gives up on it.
            Some(_) => serving.next_incarnation = u64::MAX,
            None => {
                let Packet { step, hashes } = packet;
                let judge = |(span, hashes): (_, &Vec<u64>)| host.model.judge(span, hashes, || true);
                let outcomes = step.spans.iter().zip(&hashes).map(judge).collect();
                let verdict = Verdict { step: step.id, outcomes, times: step.times, ..Verdict::default() };
                self.plan(delay, Happening::Verdict(process, plan, verdict));
            }
        }
    }
}

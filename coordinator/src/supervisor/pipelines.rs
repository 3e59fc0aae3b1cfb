//! Starting and ending the pipeline of a replica.

use std::sync::Arc;
use std::time::Duration;

use baton_topology::planner::HostExperts;
use baton_wire::{Block, Inheritance, ToStage};

use super::cause::Cause;
use super::orders::{Share, StageOrder};
use super::pace::Pace;
use super::placement::Placement;
use super::replica::{Phase, Replica};
use super::{Output, Supervisor};
use crate::monitor::Severity;
use crate::scheduler::Succession;

/// After so many pipelines that never served, the next begins empty, in case the restoring was what ended them.
const MOST_RESTORATIONS: u32 = 3;

/// Of pages that no sequence holds, what any one stage inherits. Streams would have to wait for more.
const MOST_CACHED_BYTES: f64 = (2u64 << 30) as f64;

/// Restoring may take as long as a replay would, and at least this, for the sake of the prompts that are only cached.
const LEAST_RESTORATION_TIME: Duration = Duration::from_secs(2);

impl Supervisor {
    /// Each pipeline goes to that one of the `replicas` which had most of its stages, while there are any.
    pub(super) fn heirs<'a>(&self, replicas: &[usize], layout: impl Iterator<Item = &'a Arc<Placement>>) -> Vec<usize> {
        let mut heirs = Vec::new();
        for placement in layout {
            let shared = |&index: &usize| {
                let last = self.replicas[index].placement.iter();
                last.flat_map(|last| last.addresses()).filter(|address| placement.has(address)).count()
            };
            let heir = replicas.iter().copied().filter(|index| !heirs.contains(index)).rev().max_by_key(shared);
            heirs.extend(heir);
        }
        heirs
    }

    /// Returns those of the `down` replicas that got none. `has_moved` is as in an [`Inheritance`].
    pub(super) fn start_all(
        &mut self,
        mut down: Vec<usize>,
        plans: Vec<(u64, Arc<Placement>)>,
        has_moved: bool,
    ) -> Vec<usize> {
        let heirs = self.heirs(&down, plans.iter().map(|(_, placement)| placement));
        down.retain(|index| !heirs.contains(index));
        for (number, (plan, placement)) in plans.into_iter().enumerate() {
            let index = heirs.get(number).copied().unwrap_or_else(|| self.add_replica());
            self.start_pipeline(index, plan, placement, has_moved);
        }
        down
    }

    pub(super) fn add_replica(&mut self) -> usize {
        let unwanted = self.replicas.iter().position(|replica| replica.phase == Phase::Unwanted);
        let index = unwanted.unwrap_or_else(|| {
            self.replicas.push(Replica::new(self.now, self.sizing.settings(Default::default())));
            self.replicas.len() - 1
        });
        self.replicas[index].phase = Phase::Down;
        self.replicas[index].stopped = None;
        index
    }

    fn start_pipeline(&mut self, index: usize, plan: u64, placement: Arc<Placement>, has_moved: bool) {
        let replica = &mut self.replicas[index];
        replica.attempts += 1;
        if replica.attempts > MOST_RESTORATIONS {
            replica.scheduler.forget_all();
        }
        let mut expected = Vec::new();
        if std::mem::take(&mut replica.is_taken_over) {
            expected = self.jobs.started_in_queue();
            replica.replay_time = placement.prefill_time(expected.iter().map(|job| job.known_tokens()).sum());
        }
        let largest = placement.cache_bytes.iter().copied().max().unwrap_or(0);
        let succession = Succession {
            lineage: placement.fingerprint.0,
            cached_share: (MOST_CACHED_BYTES / largest.max(1) as f64).min(1.0),
            expected,
        };
        let inheritance =
            Inheritance { has_moved, ..replica.scheduler.resume(self.sizing.settings(placement.capacity), succession) };
        replica.inherited = inheritance.blocks.len();
        replica.lost.clear();
        let mut connections = Vec::new();
        for (stage, address) in placement.addresses().enumerate() {
            self.hosts.send(address, ToStage::Inherit(inheritance.clone()));
            self.hosts.order(address, StageOrder::Assign(Share { plan, placement: placement.clone(), stage }));
            let Some(host) = self.hosts.get_mut(address) else { continue };
            host.hold(&placement, stage);
            connections.push(host.connection);
        }
        self.outputs.push(Output::Open { replica: index, plan, placement: placement.clone(), connections });
        self.describe(index, plan, &placement);
        let replica = &mut self.replicas[index];
        replica.phase = Phase::Loading(placement.addresses().map(String::from).collect());
        replica.plan = plan;
        replica.opened = self.now;
        replica.pace = Pace::new(self.now, placement.stages.len());
        replica.placement = Some(placement.clone());
        replica.throughput = placement.throughput;
        self.needs_weighing = true;
        self.jobs.extend_probation(self.now);
        self.service.placement = Some(placement);
    }

    pub(super) fn on_loaded(&mut self, address: &str, plan: u64) {
        let Some(index) = self.replicas.iter().position(|replica| replica.plan == plan) else { return };
        let donors = self.donors(index);
        let replica = &mut self.replicas[index];
        let (Phase::Loading(awaited), Some(placement)) = (&mut replica.phase, &replica.placement) else { return };
        awaited.retain(|awaited| awaited != address);
        if awaited.is_empty() && replica.inherited == 0 {
            replica.phase = Phase::Probing;
            replica.is_stirred = true;
        } else if awaited.is_empty() {
            replica.phase = Phase::Restoring(placement.addresses().map(String::from).collect());
            let limit_millis =
                replica.replay_time.max(LEAST_RESTORATION_TIME).as_millis().try_into().unwrap_or(u32::MAX);
            for address in placement.addresses() {
                let donors = donors.iter().filter(|donor| *donor != address).cloned().collect();
                self.hosts.send(address, ToStage::Restore { donors, limit_millis });
            }
        }
    }

    pub(super) fn on_restored(&mut self, address: &str, plan: u64, missing: &[Block]) {
        let Some(index) = self.replicas.iter().position(|replica| replica.plan == plan) else { return };
        let replica = &mut self.replicas[index];
        let Phase::Restoring(awaited) = &mut replica.phase else { return };
        awaited.retain(|awaited| awaited != address);
        replica.lost.extend(missing);
        if awaited.is_empty() {
            // Not before, since another attempt may find what this one lacks.
            let lost = Vec::from_iter(std::mem::take(&mut replica.lost));
            replica.scheduler.forget(&lost);
            replica.phase = Phase::Probing;
            replica.is_stirred = true;
            let inherited = replica.inherited;
            let restored = inherited.saturating_sub(lost.len());
            self.outputs.push(Output::Restored { restored, lost: lost.len() });
            self.log_for(index, Severity::Info, format!("kept {restored} of {inherited} blocks of the KV cache"));
        }
    }

    fn describe(&mut self, index: usize, plan: u64, placement: &Placement) {
        let differs = self.service.placement.as_ref().is_some_and(|last| last.fingerprint != placement.fingerprint);
        if differs && self.service.has_begun {
            let warning = "layers or their experts have moved to another kind of device, or the coordinator has another \
                           release or quantisation, so answers may differ by rounding";
            self.log(Severity::Warning, warning.into());
            self.service.answers_changed_in = Some(plan);
        }
        let shares = placement.stages.iter();
        let shares: Vec<_> =
            shares.map(|(at, layers)| format!("layers {}-{} on {at}", layers.start, layers.end - 1)).collect();
        self.log_for(index, Severity::Info, format!("plan {plan}: {}", shares.join(", ")));
        let hosted: Vec<_> = placement.hosted.iter().flat_map(|hosted| &hosted.layers).collect();
        if !hosted.is_empty() {
            let is_asked_for = self.sizing.options.host_experts != HostExperts::Fewest;
            let (severity, reason) =
                if is_asked_for { (Severity::Info, "as asked") } else { (Severity::Warning, "for lack of GPU memory") };
            let text = format!("{reason}, the hosts' CPUs keep and run the routed experts of layers {hosted:?}");
            self.log_for(index, severity, text);
        }
    }

    /// The stages keep their layers and caches, and the jobs go back to be placed again.
    pub(super) fn end_pipeline(&mut self, index: usize, cause: Cause) {
        let Some(placement) = self.replicas[index].running().cloned() else { return };
        self.change.take_if(|change| change.depends_on(index));
        self.needs_review = true;
        self.log_for(index, cause.severity(), cause.to_string());
        placement.addresses().for_each(|address| self.hosts.send(address, ToStage::Stop));
        self.outputs.push(Output::Close { replica: index, cause: cause.clone() });
        let replica = &mut self.replicas[index];
        if !replica.is_starting() {
            replica.stopped = Some(self.now);
        }
        replica.phase = Phase::Down;
        replica.cause = cause;
        self.evacuate(index);
        self.tend_service();
    }
}

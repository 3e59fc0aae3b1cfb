//! The changes of plan that the supervisor chooses: for stages that have come or slowed down, and for an admin.
//!
//! Weighing every layout can take seconds with many stages, so that is a [`PlanSearch`], which runs elsewhere.

use std::time::{Duration, Instant};

use baton_wire::Verdict;
use serde::{Deserialize, Serialize};

use super::hosts::Host;
use super::layout::{Layout, LayoutScore, Precedent};
use super::pace::Slowdown;
use super::placement::Placement;
use super::planning::{Neighbours, PlanError, Survey};
use super::replica::Phase;
use super::{Output, Supervisor};
use crate::cluster::{Source, StageStatus, State};
use crate::monitor::Severity;

/// Each change that the supervisor chooses doubles the wait before the next, up to so many times. After a quiet spell
/// of twice the longest wait, that starts over.
const MOST_DOUBLINGS: u32 = 6;

/// A slow stage that is in no pipeline can't show that it has recovered, so after so many delays it is taken to have.
const SLOWDOWN_MEMORY: u32 = 60;

pub struct Rebalancer {
    /// Something may have changed since the last search began.
    needs_placement: bool,
    is_deliberating: bool,
    last_change: Instant,
    recent_changes: u32,
}

/// All that is needed to find the best layout, and to compare it with the present one.
pub struct PlanSearch {
    surveys: Vec<Survey>,
    present: Layout,
    keep_answers: bool,
    basis: Basis,
}

/// A proposal holds only while these do.
#[derive(Clone, PartialEq)]
struct Basis {
    plans: Vec<u64>,
    neighbours: Neighbours,
    /// Of each candidate, its address and its process.
    processes: Vec<(String, u64)>,
}

pub struct Proposal {
    layout: Layout,
    merit: LayoutScore,
    present_merit: LayoutScore,
    basis: Basis,
}

/// A proposal as an admin is shown it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Replan {
    /// Those of a replica that would change are `loading`.
    pub stages: Vec<StageStatus>,
    pub present: Vec<StageStatus>,
    /// Its predicted throughput, as a multiple of the present plan's.
    pub gain: f64,
    pub changes_answers: bool,
}

impl Rebalancer {
    pub fn new(now: Instant) -> Self {
        Self { needs_placement: false, is_deliberating: false, last_change: now, recent_changes: 0 }
    }

    pub fn note_change(&mut self) {
        self.needs_placement = true;
    }
}

impl PlanSearch {
    pub fn run(self) -> Result<Proposal, PlanError> {
        let previous = self.present.first().map(|placement| &**placement);
        let precedent = Precedent { replicas: &self.present, previous, like: None };
        let (survey, layout) = precedent.plan(self.keep_answers, &self.surveys, Survey::best_layout)?;
        Ok(Proposal {
            merit: survey.merit(&layout),
            present_merit: survey.merit(&self.present),
            layout,
            basis: self.basis,
        })
    }
}

impl Supervisor {
    pub(super) fn observe_pace(&mut self, index: usize, placement: &Placement, verdict: &Verdict) {
        let replica = &mut self.replicas[index];
        // Probes run on cold memory.
        let Some(delay) = self.sizing.options.rebalance_delay.filter(|_| replica.phase != Phase::Probing) else {
            return;
        };
        if !replica.pace.on_verdict(self.now, delay, placement, verdict) {
            return;
        }
        let slowdowns: Vec<_> = placement.addresses().map(|address| self.hosts.get(address)?.slowdown).collect();
        for (stage, address) in placement.addresses().enumerate() {
            let Some(host) = self.hosts.get_mut(address) else { continue };
            let known = host.slowdown();
            host.slowdown = self.replicas[index].pace.slowdown(self.now, stage, &slowdowns);
            let factor = host.slowdown();
            if factor != known {
                self.rebalancer.note_change();
                self.needs_weighing = true;
                let severity = if factor > known { Severity::Warning } else { Severity::Info };
                self.log(
                    severity,
                    format!("stage {address} takes {factor:.1} times as long as its measured speed predicts"),
                );
            }
        }
    }

    pub(super) fn consider_rebalancing(&mut self) {
        let Some(delay) = self.sizing.options.rebalance_delay else { return };
        let rebalancer = &mut self.rebalancer;
        rebalancer.needs_placement |= self.hosts.mark_steady(self.now, delay);
        for host in self.hosts.all.iter_mut().filter(|host| host.slowdown.is_some()) {
            let is_spare = !self.replicas.iter().any(|replica| replica.runs_on(host.address()));
            let is_stale = |slowdown: &mut Slowdown| is_spare && self.now >= slowdown.seen + delay * SLOWDOWN_MEMORY;
            rebalancer.needs_placement |= host.slowdown.take_if(is_stale).is_some();
        }
        if self.now >= rebalancer.last_change + delay * (2 << MOST_DOUBLINGS) {
            rebalancer.recent_changes = 0;
        }
        let wait =
            if rebalancer.recent_changes == 0 { Duration::ZERO } else { delay * (1 << rebalancer.recent_changes) };
        if !rebalancer.needs_placement || rebalancer.is_deliberating || self.now < rebalancer.last_change + wait {
            return;
        }
        let is_in_flux = self.replicas.iter().any(|replica| replica.is_starting() || replica.phase == Phase::Closing);
        if is_in_flux || self.change.is_some() || self.role.is_settling() {
            return;
        }
        self.rebalancer.needs_placement = false;
        // A stage that flaps is left out, and so is one that only just came.
        if let Ok(search) = self.deliberate_over(true, |host| host.is_steady) {
            self.rebalancer.is_deliberating = true;
            self.outputs.push(Output::Deliberate(search.into()));
        }
    }

    /// What came of an [`Output::Deliberate`]. It is taken if it is clearly better and changes no answer.
    pub fn on_proposal(&mut self, proposal: Result<Proposal, PlanError>) {
        self.rebalancer.is_deliberating = false;
        let Ok(proposal) = proposal else { return };
        let Some(replan) = self.assess(&proposal).filter(|_| self.change.is_none()) else {
            return self.rebalancer.note_change();
        };
        if let Some(gain) = proposal.merit.clear_gain(&proposal.present_merit).filter(|_| !replan.changes_answers) {
            self.rebalancer.last_change = self.now;
            self.rebalancer.recent_changes = (self.rebalancer.recent_changes + 1).min(MOST_DOUBLINGS);
            self.log(Severity::Info, format!("the stages allow a better plan, with {gain}"));
            self.adopt(proposal);
        }
    }

    /// For an admin, over all the stages there are. The error is why nothing can be planned now.
    pub fn plan_search(&self, keep_answers: bool) -> Result<PlanSearch, String> {
        self.deliberate_over(keep_answers, |_| true)
    }

    fn deliberate_over(&self, keep_answers: bool, is_wanted: impl Fn(&Host) -> bool) -> Result<PlanSearch, String> {
        if !self.role.is_in_charge() || self.service.outage.is_some() {
            return Err(self.trouble());
        }
        let present: Layout = self.replicas.iter().filter_map(|replica| replica.running().cloned()).collect();
        let is_planned = |host: &Host| present.iter().any(|placement| placement.has(host.address()));
        let usable = self.hosts.all.iter().filter(|host| host.is_usable() && (is_planned(host) || is_wanted(host)));
        let usable: Vec<_> = usable.collect();
        if usable.is_empty() || (self.source == Source::Local && usable.len() < self.hosts.all.len()) {
            return Err("a stage is leaving or being started again".into());
        }
        let surveys = self.surveys(&usable).map_err(|error| error.to_string())?;
        Ok(PlanSearch { surveys, present, keep_answers, basis: self.basis(usable.into_iter()) })
    }

    fn basis<'a>(&self, candidates: impl Iterator<Item = &'a Host>) -> Basis {
        let process = |host: &Host| Some((host.address().into(), host.info.as_ref()?.incarnation));
        Basis {
            plans: self.replicas.iter().filter(|it| it.running().is_some()).map(|replica| replica.plan).collect(),
            neighbours: self.neighbours.clone(),
            processes: candidates.filter(|host| host.is_usable()).filter_map(process).collect(),
        }
    }

    /// What it would do, unless things have changed since it was worked out.
    pub fn assess(&self, proposal: &Proposal) -> Option<Replan> {
        let candidates = proposal.basis.processes.iter().filter_map(|(address, _)| self.hosts.get(address));
        if self.basis(candidates) != proposal.basis {
            return None;
        }
        let present = || self.replicas.iter().filter_map(|replica| replica.running());
        let mut stages = Vec::new();
        for (index, placement) in proposal.layout.iter().enumerate() {
            let task =
                if present().any(|running| running.is_like(placement)) { State::Serving } else { State::Loading };
            stages.extend(self.stage_statuses(index, placement, |_| task));
        }
        let shown = |(index, placement): (usize, &std::sync::Arc<Placement>)| {
            self.stage_statuses(index, placement, |_| State::Serving)
        };
        Some(Replan {
            stages,
            present: present().enumerate().flat_map(shown).collect(),
            gain: proposal.merit.throughput / proposal.present_merit.throughput,
            changes_answers: present().zip(&proposal.layout).any(|(old, new)| old.fingerprint != new.fingerprint),
        })
    }

    /// Begins to change to one that [`assess`](Self::assess) has just accepted. Replicas that it leaves as they are go on.
    pub fn adopt(&mut self, Proposal { mut layout, .. }: Proposal) {
        let mut replaced = Vec::new();
        for (index, replica) in self.replicas.iter().enumerate().filter(|(_, it)| it.phase != Phase::Unwanted) {
            match replica.running().and_then(|running| layout.iter().position(|new| running.is_like(new))) {
                Some(same) => drop(layout.remove(same)),
                None => replaced.push(index),
            }
        }
        if !layout.is_empty() || replaced.iter().any(|&index| self.replicas[index].running().is_some()) {
            self.prepare(replaced, layout, true);
        }
    }
}

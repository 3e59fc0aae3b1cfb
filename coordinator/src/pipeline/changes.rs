//! How the supervisor changes the pipeline: at once after a loss, and with preparation when it has the choice.

use std::time::{Duration, Instant};

use baton_wire::{Generation, PAGE_TOKENS, ToStage};
use metrics::{counter, gauge};

use super::contact::Order;
use super::line::{Line, Pending};
use super::placement::{Demand, Obstacle, Placement, place};
use super::{StageStatus, State, Supervisor};
use crate::Error;
use crate::monitor::{Level, Route};

/// A stage that fails by itself is given twice as long to do so again as it last took, within these bounds.
const SHORTEST_PROBATION: Duration = Duration::from_secs(10);
const LONGEST_PROBATION: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// A stage died, hung or faulted, for which a request could be to blame.
    Crash,
    /// Any other failure.
    Unblamed,
    Planned,
}

impl Supervisor {
    /// Makes whatever change the stages' state calls for.
    pub(super) fn review(&mut self) -> Result<(), Error> {
        if self.is_shut_out || self.cluster.roster.borrow().term.is_err() {
            return Ok(());
        }
        let is_draining = |address: &str| self.hosts.get(address).is_some_and(|host| host.heartbeat.draining);
        let leaver =
            |placement: &Placement| placement.addresses().find(|address| is_draining(address)).map(String::from);
        self.successor.take_if(|successor| leaver(&successor.placement).is_some());
        let leaver = self.line.as_ref().and_then(|line| leaver(&line.plan.placement));
        self.jobs.is_closing = false;
        if let Some(leaver) = leaver.filter(|_| self.successor.is_none()) {
            match self.place(true) {
                Ok(placement) if self.jobs.is_idle() || self.suits_jobs(&placement) => self.prepare(placement),
                // With nowhere as good to go, the requests in hand finish here.
                _ if !self.jobs.is_idle() => self.jobs.is_closing = true,
                _ => self.end_line(End::Planned, format!("stage {leaver} has left")),
            }
        }
        if let Some(successor) = self.successor.take_if(|successor| successor.awaited.is_empty()) {
            self.end_line(End::Planned, "the plan is being changed".into());
            self.start_line(successor.placement);
        }
        self.is_settling = self.line.is_none() && self.placement.is_some() && self.hosts.is_unsettled();
        if self.line.is_none() && !self.is_settling {
            match self.place(true) {
                Ok(placement) => self.start_line(placement),
                Err(Obstacle::TooSmall(reason)) if self.is_fatal_now() && self.placement.is_none() => {
                    return Err(Error::Options(reason));
                }
                // After a loss, that loss is still the reason.
                Err(Obstacle::Connecting) if self.placement.is_some() => {}
                Err(obstacle @ Obstacle::Connecting) => self.trouble = obstacle.to_string(),
                Err(obstacle) => self.note_trouble(obstacle.to_string(), End::Unblamed),
            }
        }
        self.tend_spares();
        Ok(())
    }

    /// Whether the requests in hand would get the same answers there, to the end.
    fn suits_jobs(&self, placement: &Placement) -> bool {
        let is_alike = self.placement.as_ref().is_none_or(|current| current.kinds == placement.kinds);
        is_alike && self.jobs.scheduler.longest_job() <= placement.capacity.max_model_len
    }

    pub(super) fn replan(&mut self, keep_answers: bool) -> Result<Vec<StageStatus>, String> {
        if self.outage.is_some() {
            return Err(self.trouble.clone());
        }
        let placement = self.place(keep_answers).map_err(|obstacle| obstacle.to_string())?;
        let is_new = self.placement.as_ref().is_none_or(|current| current.stages != placement.stages);
        let task = if is_new { State::Loading } else { State::Serving };
        let shown = placement
            .stages
            .iter()
            .map(|(address, layers)| StageStatus::new(address, self.hosts.get(address), layers, task))
            .collect();
        if is_new {
            self.prepare(placement);
        }
        Ok(shown)
    }

    fn place(&self, keep_answers: bool) -> Result<Placement, Obstacle> {
        let generation = Generation { incarnation: self.hosts.dialer.incarnation, plan: self.plans_made + 1 };
        let (model, source, previous) = (&*self.model, self.cluster.source, self.placement.as_ref());
        place(&self.hosts, Demand { model, source, generation, previous, keep_answers })
    }

    /// The line goes on serving while its stages fetch what they will need, and newcomers load it too.
    fn prepare(&mut self, placement: Placement) {
        self.plans_made = placement.generation.plan;
        for (index, (address, layers)) in placement.stages.iter().enumerate() {
            let Some(host) = self.hosts.get_mut(address) else { continue };
            host.send(ToStage::Prepare(self.model.assignment(&placement, index, self.cluster.stage_timeout)));
            if self.line.as_ref().is_none_or(|line| !line.plan.placement.has(address)) {
                (host.held, host.has_prefetched) = (layers.clone(), false);
            }
        }
        self.successor = Some(Pending::new(placement));
    }

    fn start_line(&mut self, placement: Placement) {
        let contacts = placement.addresses().map(|address| self.hosts.get(address)?.contact.as_ref());
        let Some(line) = contacts.collect::<Option<Vec<_>>>().and_then(|all| Line::open(placement.clone(), &all))
        else {
            return;
        };
        self.plans_made = placement.generation.plan;
        for (index, (address, layers)) in placement.stages.iter().enumerate() {
            let Some(host) = self.hosts.get_mut(address) else { continue };
            if let Some(head) = self.model.head_file.as_ref().filter(|_| index + 1 == placement.stages.len()) {
                host.order(Order::Head(head.clone()));
            }
            host.send(ToStage::Assign(self.model.assignment(&placement, index, self.cluster.stage_timeout)));
            (host.held, host.has_prefetched) = (layers.clone(), false);
        }
        if self.has_served && self.placement.as_ref().is_some_and(|previous| previous.kinds != placement.kinds) {
            let warning = "layers have moved to another kind of device, so answers may differ from before by rounding";
            self.record.event(Level::Warning, warning.into());
            self.answers_changed_in = Some(self.plans_made);
        }
        let shares: Vec<_> = (placement.stages.iter())
            .map(|(address, layers)| format!("layers {}-{} on {address}", layers.start, layers.end - 1))
            .collect();
        self.record.event(Level::Info, format!("plan {}: {}", self.plans_made, shares.join(", ")));
        self.record.begin(Route {
            addresses: placement.addresses().map(String::from).collect(),
            bytes: placement.bytes.clone(),
        });
        gauge!("baton_kv_cache_tokens").set((placement.capacity.kv_pages * PAGE_TOKENS) as f64);
        self.jobs.scheduler.resume(self.model.settings(placement.capacity));
        (self.line, self.placement) = (Some(line), Some(placement));
    }

    /// The stages keep their layers, and the scheduler its jobs.
    pub(super) fn end_line(&mut self, end: End, reason: String) {
        (self.successor, self.jobs.is_closing, self.needs_review) = (None, false, true);
        self.note_trouble(reason, if self.line.is_some() { end } else { End::Planned });
        let Some(line) = self.line.take() else { return };
        self.hosts.of(&line.plan.placement).for_each(|host| host.send(ToStage::Stop));
        self.jobs.scheduler.interrupt(end == End::Crash);
        if end == End::Crash {
            self.probation = (2 * line.opened.elapsed()).clamp(SHORTEST_PROBATION, LONGEST_PROBATION);
        }
        self.outage.get_or_insert_with(Instant::now);
        counter!("baton_failovers_total").increment(u64::from(end != End::Planned));
    }

    fn note_trouble(&mut self, reason: String, end: End) {
        match end {
            End::Crash => self.record.event(Level::Error, reason.clone()),
            _ if reason == self.trouble => {}
            End::Unblamed => self.record.event(Level::Warning, reason.clone()),
            End::Planned => self.record.event(Level::Info, reason.clone()),
        }
        self.trouble = reason;
    }

    /// Those that are leaving may go, and the others fetch ahead.
    fn tend_spares(&mut self) {
        let plans = [self.line.as_ref().map(|line| &line.plan), self.successor.as_ref()];
        let spares = self
            .hosts
            .all
            .iter_mut()
            .filter(|host| !plans.iter().flatten().any(|plan| plan.placement.has(host.address())));
        for host in spares {
            if host.heartbeat.draining {
                host.send(ToStage::Dismiss);
            } else if self.outage.is_none() && host.is_usable() && !std::mem::replace(&mut host.has_prefetched, true) {
                host.send(ToStage::Prefetch(self.model.manifest(&(0..self.model.config.layers()))));
            }
        }
    }
}

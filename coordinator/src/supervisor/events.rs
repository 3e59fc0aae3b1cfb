//! What the supervisor does about verdicts and the stages' reports.

use std::sync::Arc;
use std::time::Duration;

use baton_wire::{Fault, FromStage, Heartbeat, StageInfo, Verdict};

use super::Supervisor;
use super::cause::Cause;
use super::hosts::Host;
use super::orders::StageEvent;
use super::planning::Neighbours;
use super::replica::{Phase, Replica};
use crate::Error;
use crate::cluster::{ConnectionId, Problem, Source};
use crate::monitor::Severity;

/// When replicas start together after an outage, jobs wait this long for the rest, so as not to crowd the first.
const GATHERING: Duration = Duration::from_millis(500);

impl Supervisor {
    /// The verdict of the oldest step in flight in a replica, and that step's round trip. Or why there is none.
    pub fn on_verdict(&mut self, index: usize, verdict: Result<(Verdict, Duration), String>) -> Result<(), Error> {
        let Some(placement) = self.replicas[index].running().cloned() else { return Ok(()) };
        let taken = verdict.and_then(|(verdict, round_trip)| {
            self.observe_pace(index, &placement, &verdict);
            self.replicas[index].scheduler.on_verdict(verdict, round_trip).map_err(|error| error.to_string())
        });
        let replica = &mut self.replicas[index];
        replica.is_stirred = true;
        if let (Err(reason), Some(terminal)) = (taken, placement.addresses().last()) {
            return self.on_fault(terminal, reason, true);
        } else if replica.phase != Phase::Probing || !replica.scheduler.is_ready() {
            return Ok(());
        }
        replica.phase = Phase::Serving;
        replica.attempts = 0;
        let stopped = replica.stopped.take();
        let pause = self.now - stopped.or(self.service.outage).unwrap_or(replica.opened);
        self.hosts.all.iter_mut().filter(|host| placement.has(host.address())).for_each(Host::has_served);
        let again = if stopped.is_some() { " again" } else { "" };
        self.log_for(index, Severity::Info, format!("serving{again} after {:.1} s", pause.as_secs_f64()));
        if self.serving().count() == 1 {
            self.jobs.gather_until = self.now + GATHERING;
        }
        self.jobs.stir();
        self.needs_review = true;
        self.tend_service();
        Ok(())
    }

    /// The model is first ready once all its replicas are, and after that while any is.
    pub(super) fn tend_service(&mut self) {
        if !self.role.is_in_charge() {
            return;
        }
        if !self.replicas.iter().any(Replica::is_flowing) {
            self.service.outage.get_or_insert(self.now);
        } else if self.service.has_begun || !self.replicas.iter().any(|replica| replica.is_starting()) {
            self.service.has_begun = true;
            self.service.outage = None;
            self.role.end_handover();
        }
    }

    pub fn on_neighbours(&mut self, neighbours: Neighbours) {
        if self.neighbours != neighbours {
            self.neighbours = neighbours;
            self.needs_review = true;
        }
    }

    pub fn on_stage_event(&mut self, connection: ConnectionId, event: StageEvent) -> Result<(), Error> {
        let Some(index) = self.hosts.all.iter().position(|host| host.connection == connection) else { return Ok(()) };
        match event {
            StageEvent::Message(FromStage::Heartbeat(heartbeat)) => self.on_heartbeat(index, heartbeat),
            StageEvent::Message(report) => self.on_report(&self.hosts.all[index].member.address.clone(), report)?,
            StageEvent::Joined { info, round_trip } => self.on_join(index, *info, round_trip)?,
            StageEvent::Absent(problem @ (Problem::Refused(_) | Problem::Alias(_))) if self.is_fatal_now() => {
                return Err(Error::Stage {
                    address: self.hosts.all[index].address().into(),
                    reason: problem.to_string(),
                });
            }
            StageEvent::Absent(Problem::Alias(old)) => self.on_alias(index, old),
            StageEvent::Absent(problem) => self.on_absence(index, problem),
        }
        Ok(())
    }

    fn on_join(&mut self, index: usize, info: StageInfo, round_trip: Duration) -> Result<(), Error> {
        let host = &mut self.hosts.all[index];
        let address = host.address().to_owned();
        let share = self.sizing.spec.rank(0, info.device.shards.max(1) as usize);
        let text = format!("stage {address} joined with {}", info.device.name);
        let is_same_process = host.info.as_ref().is_some_and(|known| known.incarnation == info.incarnation);
        // What looked like a crash was then none. A spare's coming and going says nothing about any job.
        let was_only_away = std::mem::take(&mut host.was_missed) && is_same_process;
        host.join(self.now, info, round_trip);
        host.is_unfit = share.is_err();
        self.log(Severity::Info, text);
        if was_only_away {
            self.acquit_all();
        }
        if self.source == Source::Discovered {
            self.hosts.measure_from(&address);
        }
        self.needs_review = true;
        share.map(drop).or_else(|error| self.on_fault(&address, error.to_string(), false))
    }

    /// If its `old` address is no longer listed, the stage has moved. It is let go of there, and the next dial gets it.
    fn on_alias(&mut self, index: usize, old: Arc<str>) {
        match self.hosts.all.iter().position(|host| host.address() == &*old && !host.is_listed) {
            Some(left) => {
                let moved = format!("it is now reached at {}", self.hosts.all[index].address());
                self.on_absence(left, Problem::Unreachable(moved));
            }
            None => self.on_absence(index, Problem::Alias(old)),
        }
    }

    fn on_absence(&mut self, index: usize, problem: Problem) {
        let host = &mut self.hosts.all[index];
        let address = host.address().to_owned();
        let was_there = host.round_trip.take().is_some();
        if host.problem.replace(problem.clone()).as_ref() == Some(&problem) && !was_there {
            return;
        }
        let was_draining = std::mem::take(&mut host.heartbeat.draining);
        let mut down_or_running = self.replicas.iter().flat_map(|replica| &replica.placement);
        host.was_missed |= was_there && down_or_running.any(|placement| placement.has(&address));
        self.hosts.forget_links(&address);
        if was_there && !was_draining {
            self.hosts.note_failure(self.now, &address);
        }
        if was_there && !self.replicas.iter().any(|replica| replica.runs_on(&address)) {
            // Another stage's loss may have ended its plan a moment before.
            let (severity, text) = match (was_draining, self.was_planned(&address)) {
                (true, _) => (Severity::Info, format!("stage {address} has drained and gone")),
                (_, true) => (Severity::Error, format!("stage {address} was lost: {problem}")),
                _ => (Severity::Info, format!("stage {address}, which is not in the plan, has gone: {problem}")),
            };
            self.log(severity, text);
        }
        self.lose(&address, Cause::Lost { address: address.clone(), problem });
    }

    /// Whether it was in the last plan of a replica that is down.
    pub(super) fn was_planned(&self, address: &str) -> bool {
        let down = self.replicas.iter().filter(|replica| replica.phase == Phase::Down);
        down.flat_map(|replica| &replica.placement).any(|placement| placement.has(address))
    }

    fn on_heartbeat(&mut self, index: usize, heartbeat: Heartbeat) {
        let host = &mut self.hosts.all[index];
        let before = (host.is_hung, host.heartbeat.draining);
        let has_begun_to_hang = host.hear(self.now, heartbeat, self.timeouts.stage);
        self.needs_review |= before != (host.is_hung, host.heartbeat.draining);
        let address = host.address().to_owned();
        // Until a pipeline serves, a heartbeat may be about the link of the one before.
        let mut serving = self.replicas.iter().filter(|replica| replica.is_flowing()).filter_map(Replica::running);
        let next = serving.find_map(|placement| placement.after(&address));
        self.needs_weighing |= self.hosts.revise_round_trips(index, next);
        if has_begun_to_hang {
            self.hosts.note_failure(self.now, &address);
            self.lose(&address, Cause::Lost { address: address.clone(), problem: Problem::Hung });
        }
    }

    fn on_report(&mut self, address: &str, report: FromStage) -> Result<(), Error> {
        match report {
            FromStage::Measured { address: to, micros } => {
                self.needs_review |= self.hosts.measured(self.now, address, to, micros);
            }
            FromStage::Loaded(generation) => self.on_loaded(address, generation.plan),
            FromStage::Restored(generation, missing) => self.on_restored(address, generation.plan, &missing),
            FromStage::Moved { plan, address: to, is_whole } => {
                self.needs_review |=
                    self.change.as_mut().is_some_and(|change| change.moved(plan, address, &to, is_whole));
            }
            FromStage::Prepared(generation) => {
                self.needs_review |=
                    self.change.as_mut().is_some_and(|change| change.prepared(generation.plan, address));
            }
            FromStage::Failed(generation, fault) => return self.on_failure(address, generation.plan, fault),
            FromStage::Welcome(_) | FromStage::Busy | FromStage::Heartbeat(_) => {}
        }
        Ok(())
    }

    fn on_failure(&mut self, address: &str, plan: u64, fault: Fault) -> Result<(), Error> {
        let mut replicas = self.replicas.iter().enumerate().filter(|(_, replica)| replica.plan == plan);
        let running = replicas.find_map(|(index, replica)| Some((index, replica.running()?)));
        let next = running.and_then(|(_, placement)| placement.after(address));
        // A prefetch belongs to no plan.
        let is_preparing = plan == 0 || self.change.as_ref().is_some_and(|change| change.has_plan(plan));
        match (fault, running.map(|(index, _)| index), next.map(String::from)) {
            (Fault::NextStage(reason), Some(index), Some(next)) => {
                let cause = Cause::CutOff { address: address.into(), reason };
                self.hosts.break_link(self.now, address, next, cause.to_string());
                self.end_pipeline(index, cause);
                Ok(())
            }
            (Fault::Own(reason) | Fault::NextStage(reason), index, _) if index.is_some() || is_preparing => {
                self.on_fault(address, reason, index.is_some())
            }
            _ => Ok(()),
        }
    }

    /// A fault that is not `in_pipeline` leaves what is being served alone.
    fn on_fault(&mut self, address: &str, reason: String, in_pipeline: bool) -> Result<(), Error> {
        if self.is_fatal_now() {
            return Err(Error::Stage { address: address.into(), reason });
        }
        self.hosts.get_mut(address).into_iter().for_each(|host| host.back_off(self.now, reason.clone()));
        self.hosts.note_failure(self.now, address);
        let cause = Cause::Fault { address: address.into(), reason };
        if in_pipeline {
            self.lose(address, cause);
        } else {
            self.log(Severity::Warning, cause.to_string());
            self.change.take_if(|change| change.uses(address));
            self.needs_review = true;
        }
        Ok(())
    }

    /// Ends whatever counted on this stage.
    pub(super) fn lose(&mut self, address: &str, cause: Cause) {
        self.needs_review = true;
        self.change.take_if(|change| change.uses(address));
        if let Some(index) = self.replicas.iter().position(|replica| replica.runs_on(address)) {
            self.end_pipeline(index, cause);
        }
    }
}

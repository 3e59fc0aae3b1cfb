//! One of a model's pipelines, through all the plans that it has, with its own scheduler.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_wire::Block;

use super::cause::Cause;
use super::pace::Pace;
use super::placement::Placement;
use super::planning::PlanError;
use crate::scheduler::{Scheduler, Settings};

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// The model needs fewer replicas than it once had.
    Unwanted,
    Down,
    /// These stages have not yet loaded their layers.
    Loading(Vec<String>),
    /// These have not yet said which of the inherited blocks they have.
    Restoring(Vec<String>),
    /// The first steps are measuring the pipeline.
    Probing,
    Serving,
    /// A stage is leaving, and there is nowhere else for the jobs in hand. It takes no more.
    Closing,
}

pub struct Replica {
    pub phase: Phase,
    /// Of its newest pipeline, which may have ended, or have been that of another coordinator.
    pub placement: Option<Arc<Placement>>,
    /// That pipeline's number among all the model's, or zero.
    pub plan: u64,
    pub opened: Instant,
    /// Why it is down, or last was.
    pub cause: Cause,
    /// Its last pipeline was another coordinator's.
    pub is_taken_over: bool,
    /// When it last stopped serving, if it has served.
    pub stopped: Option<Instant>,
    pub scheduler: Scheduler,
    /// Something has happened that may let its scheduler send a step.
    pub is_stirred: bool,
    pub pace: Pace,
    /// As the planner last predicted it, for the router.
    pub throughput: f64,
    /// The jobs that it has been given.
    pub routed: u64,
    /// Its pipelines since it last served.
    pub attempts: u32,
    /// How many blocks its newest pipeline is to inherit, and those that some stage lacks.
    pub inherited: usize,
    pub lost: BTreeSet<Block>,
    /// How long its sequences would have taken to compute again, when it last went down.
    pub replay_time: Duration,
    /// Of its cache, what its mirrors had room for when it last served.
    pub mirror_share: Option<f64>,
}

impl Replica {
    pub fn new(now: Instant, settings: Settings) -> Self {
        Self {
            phase: Phase::Down,
            placement: None,
            plan: 0,
            opened: now,
            cause: PlanError::Connecting.into(),
            is_taken_over: false,
            stopped: None,
            scheduler: Scheduler::new(settings),
            is_stirred: false,
            pace: Pace::new(now, 0),
            throughput: 1.0,
            routed: 0,
            attempts: 0,
            inherited: 0,
            lost: BTreeSet::new(),
            replay_time: Duration::ZERO,
            mirror_share: None,
        }
    }

    /// Its placement, while it has a pipeline.
    pub fn running(&self) -> Option<&Arc<Placement>> {
        self.placement.as_ref().filter(|_| !matches!(self.phase, Phase::Unwanted | Phase::Down))
    }

    pub fn runs_on(&self, address: &str) -> bool {
        self.running().is_some_and(|placement| placement.has(address))
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.phase, Phase::Loading(_) | Phase::Restoring(_) | Phase::Probing)
    }

    pub fn is_flowing(&self) -> bool {
        matches!(self.phase, Phase::Serving | Phase::Closing)
    }

    pub fn takes_steps(&self) -> bool {
        matches!(self.phase, Phase::Probing | Phase::Serving | Phase::Closing)
    }

    /// The most tokens of one of its sequences.
    pub fn context(&self) -> usize {
        self.placement.as_ref().map_or(0, |placement| placement.capacity.max_model_len)
    }

    pub fn job_count(&self) -> usize {
        let load = self.scheduler.load();
        load.running + load.waiting
    }
}

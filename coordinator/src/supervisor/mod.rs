//! The supervisor of one model: a state machine with no socket and no clock, like the scheduler.
//!
//! It keeps the model's replicas formed, and its jobs placed in one of them or with the coordinator in charge. Its
//! driver tells it the time and what has happened, calls [`advance`](Supervisor::advance), and carries out what results.
//!
//! | File | Its part |
//! | --- | --- |
//! | `events`, `standby` | What it does about stages, and about other coordinators |
//! | `hosts`, `links`, `machines`, `pace` | What it knows of the stages: their state, links, memory and speed |
//! | `repair`, `changes`, `rebalance` | New plans: after a loss, for a stage that leaves, and by choice |
//! | `pipelines`, `mirrors` | Starting and ending a replica's pipeline, and the copies of its cache that outlast it |
//! | `layout`, `planning`, `sizing` | Dividing stages among replicas, planning each, and sizing its caches |
//! | `jobs`, `dispatch`, `router` | Where each job is, and where it goes |

mod cause;
mod changes;
mod dispatch;
mod events;
mod hosts;
mod jobs;
mod layout;
mod links;
mod machines;
mod mirrors;
mod orders;
mod pace;
mod page_counts;
mod pipelines;
mod placement;
mod planning;
mod rebalance;
mod repair;
mod replica;
mod router;
mod sizing;
mod standby;
mod status;

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_wire::{Step, ToStage};
pub use cause::Cause;
use changes::Change;
pub(crate) use hosts::Hosts;
use jobs::Jobs;
pub use jobs::{Ticket, Update};
pub use layout::Layout;
pub use orders::{Share, StageEvent, StageOrder};
pub use placement::Placement;
pub(crate) use planning::{Budget, Survey};
pub use planning::{GPU_WORKING_BYTES, Holding, Neighbours, PlanError};
use rebalance::Rebalancer;
pub use rebalance::{PlanSearch, Proposal, Replan};
use replica::{Phase, Replica};
pub(crate) use sizing::step_limit;
pub use sizing::{DEFAULT_STEP_TOKENS, Sizing};
use standby::Leadership;
pub use standby::{Announcement, PeerId};

pub use crate::cluster::ConnectionId;
use crate::cluster::Source;
use crate::monitor::Severity;
use crate::scheduler::{Job, JobId, Scheduler, Tally};
use crate::{Error, Replicas};

/// What the driver is to do, beside the stages' orders.
pub enum Output {
    /// Open the channels of steps and verdicts for a replica, on the connections of its stages.
    Open {
        replica: usize,
        plan: u64,
        placement: Arc<Placement>,
        connections: Vec<ConnectionId>,
    },
    Close {
        replica: usize,
        cause: Cause,
    },
    Step {
        replica: usize,
        step: Step,
    },
    /// For a job's client.
    Update(JobId, Update),
    /// Pass the jobs of one request to another coordinator.
    Forward(PeerId, Vec<(Ticket, Job)>),
    Recall(PeerId, Ticket),
    /// Have this worked out away from the steps, and bring back what it proposes.
    Deliberate(Box<PlanSearch>),
    /// A job has its first token since it was interrupted, this long after its last.
    Recovered(Duration),
    /// Of the blocks that a new pipeline was to inherit.
    Restored {
        restored: usize,
        lost: usize,
    },
    Log(Severity, String),
}

#[derive(Clone, Copy)]
pub struct Timeouts {
    /// A stage that is silent or stuck for this long is lost.
    pub stage: Duration,
    /// How long requests wait while no plan fits.
    pub recovery: Duration,
}

pub struct Supervisor {
    sizing: Arc<Sizing>,
    source: Source,
    timeouts: Timeouts,
    now: Instant,
    role: Leadership,
    hosts: Hosts,
    neighbours: Neighbours,
    /// A replica keeps its index for good.
    replicas: Vec<Replica>,
    /// One that is being prepared while the replicas that it replaces still serve.
    change: Option<Change>,
    rebalancer: Rebalancer,
    jobs: Jobs,
    service: Availability,
    plans_made: u64,
    /// Something has changed that may call for another plan.
    needs_review: bool,
    /// What the replicas' predicted throughput rests on has changed.
    needs_weighing: bool,
    outputs: Vec<Output>,
}

/// How the model has served, through this coordinator or another.
struct Availability {
    has_begun: bool,
    /// Since when no tokens have flowed.
    outage: Option<Instant>,
    /// The newest of any replica. All that run have its fingerprint.
    placement: Option<Arc<Placement>>,
    answers_changed_in: Option<u64>,
}

impl Supervisor {
    /// It does nothing until it has a roster.
    pub fn new(now: Instant, sizing: Arc<Sizing>, source: Source, timeouts: Timeouts) -> Self {
        let count = sizing.options.least_replicas();
        Self {
            replicas: (0..count).map(|_| Replica::new(now, sizing.settings(Default::default()))).collect(),
            sizing,
            source,
            timeouts,
            now,
            role: Leadership::default(),
            hosts: Hosts::default(),
            neighbours: Neighbours::default(),
            change: None,
            rebalancer: Rebalancer::new(now),
            jobs: Jobs::new(now),
            service: Availability { has_begun: false, outage: Some(now), placement: None, answers_changed_in: None },
            plans_made: 0,
            needs_review: false,
            needs_weighing: false,
            outputs: Vec::new(),
        }
    }

    /// For all that it is told next.
    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    /// To be called about ten times a second.
    pub fn on_tick(&mut self) {
        (0..self.replicas.len()).for_each(|replica| self.scheduler(replica).on_tick());
        let is_closed = |replica: &Replica| replica.phase == Phase::Closing && replica.job_count() == 0;
        self.needs_review |=
            self.hosts.tick(self.now) || self.role.is_settling() || self.replicas.iter().any(is_closed);
        self.tend_service();
        self.consider_rebalancing();
        self.weigh_replicas();
        self.tend_jobs();
    }

    /// Whether the next [`advance`](Self::advance) may change a plan.
    pub fn needs_review(&self) -> bool {
        self.needs_review
    }

    /// Acts on all that it has been told. It fails only if stages that were named can't serve the model in the first place.
    pub fn advance(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.needs_review) {
            self.review()?;
        }
        loop {
            self.place_jobs();
            (0..self.replicas.len()).for_each(|index| self.run(index));
            if !self.jobs.needs_placement() {
                return Ok(());
            }
        }
    }

    /// To be carried out before the outputs.
    pub fn take_orders(&mut self) -> Vec<(ConnectionId, StageOrder)> {
        std::mem::take(&mut self.hosts.orders)
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    pub(crate) fn take_tally(&mut self) -> Tally {
        std::mem::take(&mut self.jobs.tally)
    }

    pub fn is_in_charge(&self) -> bool {
        self.role.is_in_charge()
    }

    /// That it has ever had at once.
    pub fn replica_count(&self) -> usize {
        self.replicas.len()
    }

    /// For its draft model, and to see what is in flight.
    pub(crate) fn scheduler(&mut self, replica: usize) -> &mut Scheduler {
        self.replicas[replica].is_stirred = true;
        &mut self.replicas[replica].scheduler
    }

    pub(crate) fn take_draft_step(&mut self, replica: usize) -> Option<Step> {
        self.replicas[replica].scheduler.take_draft_step()
    }

    /// Steps leave before clients hear anything, since the stages are waiting for them.
    fn run(&mut self, index: usize) {
        let replica = &mut self.replicas[index];
        if !std::mem::take(&mut replica.is_stirred) {
            return;
        }
        if let Some(placement) = replica.placement.as_ref().filter(|_| replica.takes_steps()) {
            replica.scheduler.hold_suspects(self.jobs.holds_suspects(self.now));
            for (sequence, epoch) in replica.scheduler.take_cancels() {
                placement.addresses().for_each(|address| self.hosts.send(address, ToStage::Cancel(sequence, epoch)));
            }
            while let Some(step) = replica.scheduler.next_step() {
                if replica.phase != Phase::Probing && self.sizing.options.rebalance_delay.is_some() {
                    replica.pace.on_step(&step);
                }
                self.outputs.push(Output::Step { replica: index, step });
            }
        }
        self.collect_events(index);
    }

    fn serving(&self) -> impl Iterator<Item = (usize, &Replica)> + Clone {
        self.replicas.iter().enumerate().filter(|(_, replica)| replica.phase == Phase::Serving)
    }

    /// Someone who named the stages is waiting to hear whether they work. Later, it is better to carry on.
    fn is_fatal_now(&self) -> bool {
        !self.service.has_begun && self.source != Source::Discovered
    }

    fn log(&mut self, severity: Severity, text: String) {
        self.outputs.push(Output::Log(severity, text));
    }

    /// It names the replica only where there may be several.
    fn log_for(&mut self, replica: usize, severity: Severity, text: String) {
        let is_alone = self.sizing.options.replicas == Replicas::Fixed(1);
        self.log(severity, if is_alone { text } else { format!("replica {replica}: {text}") });
    }
}

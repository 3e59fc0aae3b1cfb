//! The task that drives one model's supervisor: it has the sockets and the clock, and makes no decision of its own,
//! except about the draft model's stage.

mod clients;
mod connections;
mod draft_stage;
mod forwarding;
mod pipeline;
mod queries;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_wire::{FromStage, ModelId};
pub use clients::ReplyChannel;
use clients::{Clients, Recipient};
use connections::Connections;
use draft_stage::DraftStage;
use futures_util::future::select_all;
use pipeline::{Arrival, Pipeline};
pub use queries::Asker;
use queries::{Deliberated, Queries};
use tokio::sync::{mpsc, watch};

use crate::Error;
use crate::cluster::{Cluster, Status};
use crate::model::Model;
use crate::monitor::{Record, StageLayout, count};
use crate::peers::{Delivery, ModelMessage, Peers, Query};
use crate::scheduler::Job;
use crate::supervisor::{Announcement, Holding, Neighbours, Output, PeerId, StageEvent, Supervisor, Timeouts};

/// How often deadlines are looked at, and whether the clients of jobs without events have gone.
const TICK: Duration = Duration::from_millis(100);

const QUEUE_VERDICTS: usize = 1024;

/// What each model has of the stages' memory.
pub type MemoryShares = watch::Sender<BTreeMap<ModelId, Holding>>;

/// What the drivers of all the models share. They run on one thread, so no two plan at once.
#[derive(Clone)]
pub struct Surroundings {
    pub cluster: Cluster,
    pub peers: Arc<Peers>,
    pub ledger: MemoryShares,
}

pub enum Command {
    Submit(Vec<(Job, ReplyChannel)>),
    Ask(Query, Asker),
}

pub struct Driver {
    model: Arc<Model>,
    surroundings: Surroundings,
    /// Of each stage's memory, what other models should leave to this one.
    share: f64,
    holdings: watch::Receiver<BTreeMap<ModelId, Holding>>,
    supervisor: Supervisor,
    status: watch::Sender<Status>,
    record: Record,
    commands: mpsc::Receiver<Command>,
    clients: Clients,
    connections: Connections,
    /// By replica. Their verdicts all come through one queue.
    pipelines: BTreeMap<usize, Pipeline>,
    verdicts: (mpsc::Sender<Arrival>, mpsc::Receiver<Arrival>),
    /// The draft model's one stage, and its use by each replica.
    draft_cluster: Option<Cluster>,
    draft_stages: Vec<DraftStage>,
    deliveries: mpsc::Receiver<Delivery>,
    /// Of the peers that say that they are in charge, with their terms.
    announcements: BTreeMap<PeerId, (u64, Announcement)>,
    queries: Queries,
}

impl Driver {
    /// `draft_cluster` has the one stage of its draft model, if it has one.
    pub fn new(
        name: &str,
        model: Arc<Model>,
        share: f64,
        draft_cluster: Option<Cluster>,
        mut surroundings: Surroundings,
        commands: mpsc::Receiver<Command>,
    ) -> Self {
        surroundings.cluster.roster.mark_changed();
        let cluster = &surroundings.cluster;
        let timeouts = Timeouts { stage: cluster.stage_timeout, recovery: cluster.recovery_timeout };
        let supervisor = Supervisor::new(Instant::now(), model.sizing().into(), cluster.source, timeouts);
        let holdings = surroundings.ledger.subscribe();
        surroundings.ledger.send_modify(|all| _ = all.insert(model.id, supervisor.holding(share)));
        Self {
            share,
            holdings,
            status: watch::Sender::new(supervisor.status()),
            supervisor,
            record: Record::new(name),
            commands,
            clients: Clients::new(name),
            connections: Connections::new(model.clone(), model.id, cluster.clone()),
            pipelines: BTreeMap::new(),
            verdicts: mpsc::channel(QUEUE_VERDICTS),
            draft_cluster,
            draft_stages: Vec::new(),
            deliveries: surroundings.peers.subscribe(model.id),
            announcements: BTreeMap::new(),
            queries: Queries::default(),
            model,
            surroundings,
        }
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    pub fn record(&self) -> Record {
        self.record.clone()
    }

    /// Returns only if stages that were named can't serve the model, or the draft model, in the first place.
    pub async fn run(mut self) -> Error {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            if let Err(error) = self.turn(&mut ticks).await {
                return error;
            }
        }
    }

    async fn turn(&mut self, ticks: &mut tokio::time::Interval) -> Result<(), Error> {
        let draft_stages = &mut self.draft_stages;
        let has_drafts = !draft_stages.is_empty();
        let draft_report = async {
            let (report, replica, _) = select_all(draft_stages.iter_mut().map(|stage| Box::pin(stage.report()))).await;
            (replica, report)
        };
        let input = tokio::select! {
            Some(arrival) = self.verdicts.1.recv() => Input::Verdict(arrival),
            (replica, report) = draft_report, if has_drafts => Input::Draft(replica, report),
            Some((id, event)) = self.connections.next() => Input::Stage(id, event),
            Some(command) = self.commands.recv() => Input::Command(command),
            Some(delivery) = self.deliveries.recv() => Input::Peer(delivery),
            Some(Ok(deliberated)) = self.queries.deliberations.join_next() => Input::Deliberated(deliberated),
            Ok(()) = self.surroundings.cluster.roster.changed() => Input::Roster,
            _ = ticks.tick() => Input::Tick,
        };
        let now = Instant::now();
        let is_tick = matches!(input, Input::Tick);
        self.supervisor.set_time(now);
        self.read_ledger();
        self.take_in(input, now)?;
        while let Ok(command) = self.commands.try_recv() {
            self.on_command(command);
        }
        let is_eventful = is_tick || self.supervisor.needs_review();
        self.supervisor.advance()?;
        self.carry_out(now);
        if is_eventful {
            self.publish();
        }
        Ok(())
    }

    fn take_in(&mut self, input: Input, now: Instant) -> Result<(), Error> {
        match input {
            Input::Verdict(arrival) => self.on_verdict(arrival, now)?,
            Input::Draft(replica, report) => {
                self.draft_stages[replica].on_report(report, self.supervisor.scheduler(replica))?
            }
            Input::Stage(id, event) => {
                if let StageEvent::Message(FromStage::Heartbeat(heartbeat)) = &event {
                    self.record.late(self.connections.address(id), Duration::from_micros(heartbeat.late_micros.into()));
                }
                self.supervisor.on_stage_event(id, event)?;
            }
            Input::Command(command) => self.on_command(command),
            Input::Peer((peer, message)) => self.on_peer(peer, message),
            Input::Deliberated(deliberated) => self.on_deliberated(deliberated),
            Input::Roster => self.on_roster(),
            Input::Tick => {
                self.tend_draft_stages(now)?;
                self.clients.remove_overdue(now).into_iter().for_each(|id| self.supervisor.abort(id));
                self.supervisor.on_tick();
            }
        }
        Ok(())
    }

    fn on_command(&mut self, command: Command) {
        match command {
            Command::Submit(jobs) => {
                let local = |(job, reply): (Job, _)| {
                    (
                        Recipient::Local {
                            reply,
                            prompt_tokens: if job.is_under_way() { 0 } else { job.prompt_tokens() },
                        },
                        job,
                    )
                };
                self.submit(jobs.into_iter().map(local), false);
            }
            Command::Ask(query, asker) => self.on_query(query, asker),
        }
    }

    fn submit(&mut self, jobs: impl Iterator<Item = (Recipient, Job)>, is_guest: bool) {
        let (recipients, jobs): (Vec<_>, Vec<_>) = jobs.unzip();
        let is_under_way = jobs.iter().any(Job::is_under_way);
        let ids = self.supervisor.submit(jobs, is_guest);
        ids.into_iter().zip(recipients).for_each(|(id, recipient)| self.clients.add(id, recipient, is_under_way));
    }

    fn on_verdict(&mut self, arrival: Arrival, now: Instant) -> Result<(), Error> {
        let found = self.pipelines.iter_mut().find(|(_, pipeline)| pipeline.plan == arrival.plan);
        let Some((&replica, pipeline)) = found else { return Ok(()) };
        let verdict = pipeline.settle(arrival).map_err(|error| error.to_string()).map(|(verdict, trace)| {
            let scheduler = self.supervisor.scheduler(replica);
            scheduler.oldest_flight().for_each(|id| self.clients.trace(id, &trace, &verdict.timings));
            let round_trip = trace.round_trip;
            // Probes run on cold memory, and say nothing of the load.
            if scheduler.is_ready() && trace.rows > 0 {
                self.record.step(replica, now, trace);
            }
            (verdict, round_trip)
        });
        self.supervisor.on_verdict(replica, verdict)
    }

    fn tend_draft_stages(&mut self, now: Instant) -> Result<(), Error> {
        let Some((draft, cluster)) = self.model.draft.as_ref().zip(self.draft_cluster.as_ref()) else { return Ok(()) };
        let most = self.model.options.drafted_replicas();
        while self.draft_stages.len() < self.supervisor.replica_count().min(most) {
            let (replica, vocab) = (self.draft_stages.len(), self.model.spec.vocab);
            self.draft_stages.push(DraftStage::new(
                draft.clone(),
                replica,
                most,
                vocab,
                cluster.clone(),
                self.record.clone(),
            ));
        }
        let mut stages = self.draft_stages.iter_mut().enumerate();
        stages.try_for_each(|(replica, stage)| stage.on_tick(now, self.supervisor.scheduler(replica)))
    }

    fn carry_out(&mut self, now: Instant) {
        self.supervisor.take_orders().into_iter().for_each(|(id, order)| self.connections.carry_out(id, order));
        let mut updates = Vec::new();
        for output in self.supervisor.take_outputs() {
            match output {
                Output::Open { replica, plan, placement, connections } => {
                    let addresses = placement.addresses().map(String::from).collect();
                    self.record.begin(replica, StageLayout { addresses });
                    let generation = self.connections.generation(plan);
                    let controls = self.connections.controls(&connections).unwrap_or_default();
                    self.pipelines
                        .extend(Pipeline::open(generation, &controls, self.verdicts.0.clone()).map(|it| (replica, it)));
                }
                Output::Close { replica, cause } => {
                    self.pipelines.remove(&replica);
                    count::plan_ended(cause.is_failure());
                }
                Output::Step { replica, step } => {
                    count::commands(&step.commands);
                    if let Some(pipeline) = self.pipelines.get_mut(&replica) {
                        pipeline.send(step);
                    }
                }
                Output::Update(id, update) => updates.push((id, update)),
                Output::Forward(peer, jobs) => self.forward(peer, jobs),
                Output::Recall(peer, ticket) => {
                    self.surroundings.peers.send(peer, self.model.id, ModelMessage::Recall(ticket))
                }
                Output::Deliberate(search) => self.queries.plan_search(*search, None),
                Output::Recovered(pause) => count::recovery(pause),
                Output::Restored { restored, lost } => count::restoration(restored, lost),
                Output::Log(severity, text) => self.record.event(severity, text),
            }
        }
        for (replica, stage) in self.draft_stages.iter_mut().enumerate() {
            stage.send_step(|| self.supervisor.take_draft_step(replica));
        }

        let tally = self.supervisor.take_tally();
        let is_in_charge = self.supervisor.is_in_charge();
        let mut record = self.record.write();
        tally.admitted.into_iter().for_each(|id| self.clients.admitted(id, now, &mut record));
        for (id, update) in updates {
            if !self.clients.deliver(id, update, now, Some(&mut *record).filter(|_| is_in_charge)) {
                self.supervisor.abort(id);
            }
        }
        tally.drafts.into_iter().for_each(|(origin, accepted)| record.draft(now, origin, accepted));
        tally.alternatives.into_iter().for_each(|(source, accepted)| count::alternative(source.name(), accepted));
        count::deferrals(tally.deferrals);
        let (occupancy, preemptions) = self.supervisor.occupancy();
        record.occupied(occupancy, preemptions);
        drop(record);
        for (peer, reports) in self.clients.take_reports() {
            self.surroundings.peers.send(peer, self.model.id, ModelMessage::Reports(reports));
        }
    }

    fn read_ledger(&mut self) {
        if self.holdings.has_changed().unwrap_or(false) {
            let all = self.holdings.borrow_and_update();
            let others = all.iter().filter(|(model, _)| **model != self.model.id).map(|(_, holding)| holding.clone());
            self.record.set_shared(all.len() > 1);
            self.supervisor.on_neighbours(Neighbours(others.collect()));
        }
    }

    fn publish(&mut self) {
        let holding = self.supervisor.holding(self.share);
        self.surroundings.ledger.send_if_modified(|all| all.insert(self.model.id, holding.clone()) != Some(holding));
        let mut status = self.supervisor.status();
        self.connections.add_health(status.stages.iter_mut().chain(&mut status.spares));
        status.draft_model = self.draft_stages.first().and_then(DraftStage::status);
        if !status.is_in_charge && self.surroundings.peers.leader_lacks(self.model.id) {
            self.supervisor.on_lacking_leader();
            status.has_served = true;
            status.not_ready = Some("the coordinator in charge doesn't have this model".into());
        }
        self.announce(&status);
        self.status.send_replace(status);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.surroundings.ledger.send_modify(|all| _ = all.remove(&self.model.id));
        self.surroundings.peers.tell_all(self.model.id, ModelMessage::Announce(None));
    }
}

enum Input {
    Verdict(Arrival),
    Draft(usize, draft_stage::DraftEvent),
    Stage(crate::cluster::ConnectionId, StageEvent),
    Command(Command),
    Peer(Delivery),
    Deliberated(Deliberated),
    Roster,
    Tick,
}

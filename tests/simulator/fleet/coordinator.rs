//! A simulated coordinator process: a real supervisor, and all that a driver does for it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_coordinator::scheduler::{Event, Failure, Job, JobId};
use baton_coordinator::supervisor::{
    Announcement, ConnectionId, Output, PeerId, Placement, StageEvent, StageOrder, Supervisor, Ticket, Timeouts, Update,
};
use baton_coordinator::{Problem, Source};
use baton_topology::membership::{Member, Roster, Standby};
use baton_wire::{FromStage, Verdict};

use super::stage::{address, index_of};
use super::{Fleet, Happening, LEASE, PEER_DELAY, PeerMessage, Process, SECOND, STAGE_TIMEOUT, Session};
use crate::checker::Checker;
use crate::model::Packet;

struct Dial {
    stage: usize,
    /// While it takes itself to be connected, with when it last heard from the stage.
    session: Option<(Session, u64)>,
}

struct Pipeline {
    plan: u64,
    placement: Arc<Placement>,
    departures: VecDeque<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Client {
    Own(usize),
    Guest(u64, Ticket),
}

pub struct Coordinator {
    pub process: Process,
    pub supervisor: Supervisor,
    term: Option<u64>,
    dials: BTreeMap<ConnectionId, Dial>,
    pipelines: BTreeMap<usize, Pipeline>,
    clients: BTreeMap<JobId, Client>,
    /// By the link's number.
    links: BTreeMap<u64, Process>,
    announcements: BTreeMap<u64, (u64, Arc<Announcement>)>,
    /// It has had SIGTERM.
    pub is_draining: bool,
    /// The others for which it has resigned since.
    offered: Vec<Process>,
}

impl Coordinator {
    fn own_clients(&self) -> impl Iterator<Item = (JobId, usize)> {
        self.clients
            .iter()
            .filter_map(|(id, client)| if let Client::Own(index) = client { Some((*id, *index)) } else { None })
    }

    fn follow_leader(&mut self) {
        let leader = self.announcements.iter().max_by_key(|(link, (term, _))| (*term, std::cmp::Reverse(**link)));
        self.supervisor.on_announcement(leader.map(|(link, (_, announcement))| (PeerId(*link), &**announcement)));
    }

    fn end_link(&mut self, link: u64) {
        self.links.remove(&link);
        self.announcements.remove(&link);
        let guests = self.clients.extract_if(.., |_, client| matches!(client, Client::Guest(its, _) if *its == link));
        guests.for_each(|(id, _)| self.supervisor.abort(id));
        self.follow_leader();
    }
}

impl Fleet<'_> {
    pub(super) fn coordinator(&self, process: Process) -> Option<&Coordinator> {
        self.coordinators[process.0].as_ref().filter(|coordinator| coordinator.process == process)
    }

    fn instant(&self) -> Instant {
        self.epoch + Duration::from_micros(self.now)
    }

    pub(super) fn start_coordinator(&mut self, index: usize) {
        if self.coordinators[index].is_some() {
            return;
        }
        let process = (index, self.number());
        let timeouts = Timeouts { stage: Duration::from_micros(STAGE_TIMEOUT), recovery: self.setup.recovery_timeout };
        self.coordinators[index] = Some(Coordinator {
            process,
            supervisor: Supervisor::new(self.instant(), self.setup.sizing.clone(), self.setup.source, timeouts),
            term: None,
            dials: BTreeMap::new(),
            pipelines: BTreeMap::new(),
            clients: BTreeMap::new(),
            links: BTreeMap::new(),
            announcements: BTreeMap::new(),
            is_draining: false,
            offered: Vec::new(),
        });
        self.lock.push(process);
        self.send_roster(process);
    }

    /// Its own clients go with it.
    pub(super) fn stop_coordinator(&mut self, index: usize, is_killed: bool) {
        let Some(coordinator) = self.coordinators[index].take() else { return };
        coordinator.own_clients().for_each(|(_, client)| self.checkers[client].has_ended = true);
        if is_killed && self.lock.first() == Some(&coordinator.process) {
            self.lease_end = Some(self.now + LEASE);
        } else {
            self.lock.retain(|process| *process != coordinator.process);
        }
        let claimed =
            self.hosts.iter_mut().filter(|it| it.claim.is_some_and(|(its, _)| its.process == coordinator.process));
        claimed.filter(|_| !is_killed).for_each(|host| host.release());
    }

    pub(super) fn tend_lock(&mut self) {
        if self.lease_end.take_if(|end| *end <= self.now).is_some() {
            self.lock.remove(0);
        }
        let term = self.number();
        if let Some(&holder) = self.lock.first()
            && let Some(coordinator) =
                self.coordinators[holder.0].as_mut().filter(|it| it.process == holder && it.term.is_none())
        {
            coordinator.term = Some(term);
            self.send_roster(holder);
        }
    }

    /// The holder of the lock goes to the back of the queue, and finds that out after `delay`.
    pub(super) fn pass_lock(&mut self, delay: u64) {
        if self.lease_end.is_none() && self.lock.len() > 1 {
            self.count("handovers");
            let holder = self.lock.remove(0);
            self.plan(delay, Happening::Demote(holder));
        }
    }

    pub(super) fn demote(&mut self, process: Process) {
        let Some(coordinator) = self.coordinators[process.0].as_mut().filter(|it| it.process == process) else {
            return;
        };
        coordinator.term = None;
        self.lock.push(process);
        self.send_roster(process);
        self.tell_peers(process, || PeerMessage::Announce(None));
        self.drive_with(process, Coordinator::follow_leader);
    }

    pub(super) fn send_rosters(&mut self) {
        let processes: Vec<_> = self.coordinators.iter().flatten().map(|coordinator| coordinator.process).collect();
        processes.into_iter().for_each(|process| self.send_roster(process));
    }

    fn send_roster(&mut self, process: Process) {
        let source = self.setup.source;
        let listed = self.hosts.iter().enumerate().filter(|(_, host)| host.is_up || source != Source::Discovered);
        let instance = |incarnation| if source == Source::Local { incarnation } else { 0 };
        let members = listed
            .map(|(index, host)| Member { address: address(index), instance: instance(host.incarnation) })
            .collect();
        self.drive_with(process, |it| {
            it.supervisor.on_roster(&Roster { members, term: it.term.ok_or(Standby::Outdone) })
        });
    }

    pub(super) fn tick(&mut self, index: usize) {
        let Some(coordinator) = &self.coordinators[index] else { return };
        let process = coordinator.process;
        if coordinator.is_draining && coordinator.clients.is_empty() {
            self.count("drained coordinators");
            return self.stop_coordinator(index, false);
        }
        let resigns = coordinator.is_draining && self.lock.first() == Some(&process);
        let staying = self.coordinators.iter().flatten().filter(|other| resigns && !other.is_draining);
        let is_new =
            |other: &Process| coordinator.links.values().any(|it| it == other) && !coordinator.offered.contains(other);
        let successors: Vec<_> = staying.map(|other| other.process).filter(is_new).collect();
        let dials: Vec<_> = coordinator.dials.keys().copied().collect();
        if !successors.is_empty() {
            self.coordinators[index].as_mut().unwrap().offered.extend(successors);
            self.pass_lock(0);
        }
        dials.into_iter().for_each(|connection| self.tend_dial(process, connection));
        self.tend_links(process);
        self.drive(process, Supervisor::on_tick);
        let Some(coordinator) = self.coordinator(process).filter(|it| !it.links.is_empty()) else { return };
        if let Some(term) = coordinator.term {
            let announcement = Arc::new(coordinator.supervisor.announcement(coordinator.supervisor.status()).unwrap());
            self.tell_peers(process, || PeerMessage::Announce(Some((term, announcement.clone()))));
        }
    }

    fn tend_dial(&mut self, process: Process, connection: ConnectionId) {
        let number = self.number();
        let Some(coordinator) = self.coordinators[process.0].as_mut() else { return };
        let Some(dial) = coordinator.dials.get_mut(&connection) else { return };
        let host = &mut self.hosts[dial.stage];
        let term = coordinator.term.unwrap_or(0);
        let event = match &mut dial.session {
            Some((session, heard)) if host.claim.is_some_and(|(its, _)| its == *session) => {
                *heard = self.now;
                StageEvent::Message(FromStage::Heartbeat(self.hosts[dial.stage].heartbeat(&self.hosts)))
            }
            Some((_, heard)) if self.now < *heard + STAGE_TIMEOUT => return,
            None if host.is_up && !host.is_isolated => match host.claim {
                Some((holder, its)) if holder.process != process && its >= term => StageEvent::Absent(Problem::Busy),
                _ => {
                    let session = Session { process, connection, number };
                    host.release();
                    host.claim = Some((session, term));
                    dial.session = Some((session, self.now));
                    StageEvent::Joined { info: host.info().into(), round_trip: Duration::from_micros(2 * host.delay) }
                }
            },
            session => {
                *session = None;
                StageEvent::Absent(Problem::Unreachable("silent".into()))
            }
        };
        self.drive_or_end(process, |supervisor| supervisor.on_stage_event(connection, event));
    }

    /// A standby links to the one in charge, and each finds out when the other has gone.
    fn tend_links(&mut self, process: Process) {
        let Some(coordinator) = self.coordinator(process) else { return };
        let is_linked = |link, peer| self.coordinator(peer).is_some_and(|other| other.links.contains_key(&link));
        let ended: Vec<_> =
            coordinator.links.iter().filter(|(link, peer)| !is_linked(**link, **peer)).map(|(link, _)| *link).collect();
        let is_stranger = |other: &&Coordinator| {
            other.process != process && coordinator.links.values().all(|it| *it != other.process)
        };
        let leader = self
            .coordinators
            .iter()
            .flatten()
            .filter(is_stranger)
            .find(|other| other.term.is_some())
            .map(|it| it.process);
        ended.into_iter().for_each(|link| self.drive_with(process, |it| it.end_link(link)));
        if let Some(leader) = leader {
            let link = self.number();
            for (end, other) in [(process, leader), (leader, process)] {
                self.coordinators[end.0].iter_mut().for_each(|it| _ = it.links.insert(link, other));
            }
        }
    }

    pub(super) fn break_links(&mut self, index: usize) {
        let Some(coordinator) = &self.coordinators[index] else { return };
        let process = coordinator.process;
        let links: Vec<_> = coordinator.links.keys().copied().collect();
        links.into_iter().for_each(|link| self.drive_with(process, |it| it.end_link(link)));
    }

    fn tell_peers(&mut self, process: Process, message: impl Fn() -> PeerMessage) {
        let links: Vec<_> = self.coordinator(process).iter().flat_map(|it| it.links.keys().copied()).collect();
        links.into_iter().for_each(|link| self.tell(process, link, message()));
    }

    fn tell(&mut self, from: Process, link: u64, message: PeerMessage) {
        if let Some(&to) = self.coordinator(from).and_then(|coordinator| coordinator.links.get(&link)) {
            self.plan(PEER_DELAY, Happening::Peer(to, from, link, message.into()));
        }
    }

    pub(super) fn on_peer(&mut self, to: Process, from: Process, link: u64, message: PeerMessage) {
        if self.coordinator(to).is_none_or(|coordinator| coordinator.links.get(&link) != Some(&from)) {
            return;
        }
        self.drive_with(to, |it| match message {
            PeerMessage::Announce(announcement) => {
                it.announcements.remove(&link);
                it.announcements.extend(announcement.map(|announcement| (link, announcement)));
                it.follow_leader();
            }
            PeerMessage::Submit(jobs) => {
                let (tickets, jobs): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
                let ids = it.supervisor.submit(jobs, true);
                it.clients.extend(ids.into_iter().zip(tickets.into_iter().map(|ticket| Client::Guest(link, ticket))));
            }
            PeerMessage::Recall(ticket) => {
                let guests = it.clients.extract_if(.., |_, client| *client == Client::Guest(link, ticket));
                guests.for_each(|(id, _)| it.supervisor.abort(id));
            }
            PeerMessage::Update(ticket, update) => it.supervisor.on_peer_update(ticket, update),
        });
    }

    pub(super) fn on_report(&mut self, session: Session, report: FromStage) {
        let dial = self.coordinator(session.process).and_then(|coordinator| coordinator.dials.get(&session.connection));
        if dial.is_some_and(|dial| dial.session.is_some_and(|(its, _)| its == session)) {
            self.drive_or_end(session.process, |it| it.on_stage_event(session.connection, StageEvent::Message(report)));
        }
    }

    pub(super) fn on_verdict(&mut self, process: Process, plan: u64, verdict: Verdict) {
        let Some(coordinator) = self.coordinators[process.0].as_mut().filter(|it| it.process == process) else {
            return;
        };
        let Some((&replica, pipeline)) = coordinator.pipelines.iter_mut().find(|(_, it)| it.plan == plan) else {
            return;
        };
        let round_trip = Duration::from_micros(self.now - pipeline.departures.pop_front().unwrap());
        self.drive_or_end(process, |supervisor| supervisor.on_verdict(replica, Ok((verdict, round_trip))));
    }

    /// As the engine does, unless that coordinator turns requests away. They are the choices of one request.
    pub(super) fn submit(&mut self, index: usize, jobs: Vec<Job>) {
        let Some(coordinator) = self.coordinators[index].as_ref().filter(|it| !it.is_draining) else { return };
        let process = coordinator.process;
        let status = coordinator.supervisor.status();
        if status.is_refusing {
            let may_refuse = !status.has_served || self.setup.recovery_timeout.as_secs() < 60;
            return assert!(may_refuse, "a request was turned away: {:?}", status.not_ready);
        }
        let first = self.checkers.len();
        self.checkers.extend(jobs.iter().cloned().map(Checker::new));
        self.drive_with(process, |it| {
            it.clients.extend(it.supervisor.submit(jobs, false).into_iter().zip((first..).map(Client::Own)))
        });
    }

    /// One of a coordinator's clients leaves.
    pub(super) fn abort(&mut self, index: usize) {
        let Some(coordinator) = &self.coordinators[index] else { return };
        let Some((id, client)) = coordinator.own_clients().next() else { return };
        self.checkers[client].has_ended = true;
        self.drive_with(coordinator.process, |it| {
            it.clients.remove(&id);
            it.supervisor.abort(id);
        });
    }

    pub(super) fn drive(&mut self, process: Process, tell: impl FnOnce(&mut Supervisor)) {
        self.drive_with(process, |coordinator| tell(&mut coordinator.supervisor));
    }

    fn drive_with(&mut self, process: Process, tell: impl FnOnce(&mut Coordinator)) {
        self.turn(process, |coordinator| {
            tell(coordinator);
            Ok(())
        });
    }

    fn drive_or_end(
        &mut self,
        process: Process,
        tell: impl FnOnce(&mut Supervisor) -> Result<(), baton_coordinator::Error>,
    ) {
        self.turn(process, |coordinator| tell(&mut coordinator.supervisor));
    }

    fn turn(&mut self, process: Process, tell: impl FnOnce(&mut Coordinator) -> Result<(), baton_coordinator::Error>) {
        let now = self.instant();
        let Some(coordinator) = self.coordinators[process.0].as_mut().filter(|it| it.process == process) else {
            return;
        };
        let start = Instant::now();
        coordinator.supervisor.set_time(now);
        let outcome = tell(coordinator).and_then(|()| coordinator.supervisor.advance());
        let orders = coordinator.supervisor.take_orders();
        let outputs = coordinator.supervisor.take_outputs();
        self.work += start.elapsed();
        if outcome.is_err() {
            assert!(!coordinator.supervisor.status().has_served, "a coordinator that had served ended: {outcome:?}");
            return self.stop_coordinator(process.0, false);
        }
        orders.into_iter().for_each(|(connection, order)| self.pass_on(process, connection, order));
        outputs.into_iter().for_each(|output| self.carry_out(process, output));
    }

    fn pass_on(&mut self, process: Process, connection: ConnectionId, order: StageOrder) {
        let dials = &mut self.coordinators[process.0].as_mut().unwrap().dials;
        match order {
            StageOrder::Dial(address) => {
                _ = dials.insert(connection, Dial { stage: index_of(&address), session: None })
            }
            StageOrder::HangUp => {
                let Dial { stage, session } = dials.remove(&connection).unwrap();
                if session.is_some() && self.hosts[stage].claim.map(|(its, _)| its) == session.map(|(its, _)| its) {
                    self.hosts[stage].release();
                }
            }
            order => {
                if let Dial { stage, session: Some((session, _)) } = dials[&connection] {
                    self.plan(self.hosts[stage].delay, Happening::Order(stage, session, order));
                }
            }
        }
    }

    fn carry_out(&mut self, process: Process, output: Output) {
        let coordinator = self.coordinators[process.0].as_mut().unwrap();
        match output {
            Output::Open { replica, plan, placement, .. } => {
                for other in coordinator.pipelines.values() {
                    assert!(
                        !placement.addresses().any(|address| other.placement.has(address)),
                        "a stage is in two replicas"
                    );
                    assert_eq!(placement.fingerprint, other.placement.fingerprint, "two replicas give other answers");
                }
                let old =
                    coordinator.pipelines.insert(replica, Pipeline { plan, placement, departures: VecDeque::new() });
                assert!(old.is_none(), "a pipeline was opened over another");
                self.plans += 1;
            }
            Output::Close { replica, cause } => {
                coordinator.pipelines.remove(&replica).unwrap();
                self.count(if cause.is_failure() { "failovers" } else { "planned changes" });
            }
            Output::Step { replica, step } => {
                let pipeline = coordinator.pipelines.get_mut(&replica).unwrap();
                pipeline.departures.push_back(self.now);
                let first = index_of(&pipeline.placement.stages[0].0);
                let happening = Happening::Step(first, process, pipeline.plan, Packet { step, hashes: Vec::new() });
                self.steps += 1;
                self.plan(self.hosts[first].delay, happening);
            }
            Output::Update(id, update) => {
                let client = if update.is_last() {
                    coordinator.clients.remove(&id)
                } else {
                    coordinator.clients.get(&id).copied()
                };
                match client.expect("an update for a job that has ended") {
                    Client::Guest(link, ticket) => self.tell(process, link, PeerMessage::Update(ticket, update)),
                    Client::Own(index) => self.check(index, update),
                }
            }
            Output::Forward(peer, jobs) => {
                let is_under_way = jobs.iter().any(|(_, job)| job.known_tokens() > job.prompt.len());
                self.count(if is_under_way {
                    "answers resumed under another coordinator"
                } else {
                    "requests passed on"
                });
                self.tell(process, peer.0, PeerMessage::Submit(jobs));
            }
            Output::Recall(peer, ticket) => self.tell(process, peer.0, PeerMessage::Recall(ticket)),
            Output::Deliberate(search) => self.plan(SECOND / 5, Happening::Proposal(process, search.run().into())),
            Output::Recovered(_) => {}
            Output::Restored { restored, lost } => {
                *self.tally.entry("blocks restored").or_default() += restored as u64;
                *self.tally.entry("blocks lost").or_default() += lost as u64;
            }
            Output::Log(_, text) => println!("{:9.3} {process:?} {text}", self.now as f64 / 1e6),
        }
    }

    fn check(&mut self, index: usize, update: Update) {
        match update {
            Update::Event(event) => {
                self.checkers[index].see(&event, if self.setup.is_roomy { usize::MAX } else { 0 });
                match event {
                    Event::Finished(_) => self.count("answers"),
                    Event::Failed(Failure::Crashes) => self.count("requests that were blamed"),
                    _ => {}
                }
            }
            Update::Refused(refusal) => {
                assert!(self.setup.recovery_timeout.as_secs() < 60, "a request failed: {refusal}");
                self.checkers[index].has_ended = true;
            }
            Update::Returned => panic!("a coordinator's own job was returned"),
        }
    }
}

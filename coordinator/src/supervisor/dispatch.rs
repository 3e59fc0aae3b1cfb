//! Giving queued jobs to a replica, or to the coordinator in charge.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::jobs::{JobLocation, Ticket, Tracked, Update};
use super::planning::{Budget, Survey};
use super::replica::{Phase, Replica};
use super::router::{self, Offer};
use super::{Output, Supervisor};
use crate::scheduler::{Job, JobId};

impl Supervisor {
    /// Predicts the replicas' throughput again, from what is now known of their stages and links.
    pub(super) fn weigh_replicas(&mut self) {
        if self.serving().count() < 2 || !std::mem::take(&mut self.needs_weighing) {
            return;
        }
        let usable: Vec<_> = self.hosts.all.iter().filter(|host| host.is_usable()).collect();
        let survey =
            Survey::new(&self.sizing, self.source, &self.hosts, &usable, &self.neighbours, Budget::AllThatIsFree);
        let Ok(survey) = survey else { return };
        for replica in &mut self.replicas {
            let predicted = replica.running().and_then(|placement| survey.throughput(placement));
            replica.throughput = predicted.unwrap_or(replica.throughput);
        }
    }

    /// While one replica has no queue, the youngest jobs in the others' queues move if they would now be sent elsewhere.
    pub(super) fn even_out_queues(&mut self) {
        for index in 0..self.replicas.len() {
            while let Some(id) = self.replicas[index].scheduler.last_waiting()
                && self.replicas[index].phase == Phase::Serving
                && let Some(tracked) = self.jobs.all.get(&id)
                && self.serving().any(|(_, replica)| replica.scheduler.last_waiting().is_none())
                && let Some(better) = self.choose(&tracked.job, Some(index)).filter(|&better| better != index)
            {
                self.withdraw(index, id);
                self.give(id, better);
            }
        }
    }

    pub(super) fn place_jobs(&mut self) {
        if !std::mem::take(&mut self.jobs.is_stirred) || self.jobs.queued.is_empty() {
            return;
        } else if !self.role.is_in_charge() {
            return self.forward_jobs();
        } else if self.now < self.jobs.gather_until && self.replicas.iter().any(Replica::is_starting) {
            return;
        }
        // The choices of one prompt stay together, so that they compute it once.
        let mut last: Option<(Arc<[_]>, usize, usize)> = None;
        for id in self.jobs.queued.clone() {
            let Tracked { job, home, .. } = &self.jobs.all[&id];
            if let Some((index, until)) = *home {
                let replica = &self.replicas[index];
                let is_due = replica.is_starting() || (replica.phase == Phase::Down && self.role.is_settling());
                if is_due && self.now < until {
                    continue;
                } else if replica.phase == Phase::Serving && replica.context() > job.known_tokens() {
                    self.give(id, index);
                    continue;
                }
            }
            let sibling = last
                .as_ref()
                .filter(|(prompt, known, _)| Arc::ptr_eq(prompt, &job.prompt) && *known >= job.known_tokens());
            let Some(index) = sibling.map(|(.., index)| *index).or_else(|| self.choose(job, None)) else { continue };
            last = Some((job.prompt.clone(), job.known_tokens(), index));
            self.give(id, index);
        }
    }

    fn give(&mut self, id: JobId, index: usize) {
        self.jobs.put(id, JobLocation::Replica(index));
        let job = self.jobs.all[&id].job.clone();
        self.replicas[index].routed += 1;
        self.scheduler(index).submit(id, job);
    }

    /// Whether it is down, but for less time than requests wait.
    pub(super) fn may_return(&self, replica: &Replica) -> bool {
        replica.phase == Phase::Down && replica.stopped.is_some_and(|at| self.now < at + self.timeouts.recovery)
    }

    pub(super) fn longest_context(&self) -> usize {
        let counted = self.replicas.iter().filter(|replica| replica.running().is_some() || self.may_return(replica));
        counted.map(Replica::context).max().unwrap_or(0)
    }

    /// Among the replicas that have room for it to go on. If none ever will, one that fails it. It may be `waiting_in` one.
    fn choose(&self, job: &Job, waiting_in: Option<usize>) -> Option<usize> {
        let needed = (job.known_tokens() + 1).min(job.most_tokens()).min(self.longest_context());
        let roomy = self.serving().filter(|(_, replica)| replica.context() >= needed);
        if roomy.clone().count() < 2 {
            return roomy.map(|(index, _)| index).next();
        }
        let offer = |(index, replica): (usize, &Replica)| {
            let cached_tokens = replica.scheduler.cached_tokens(job);
            let is_counted = usize::from(waiting_in == Some(index));
            Offer {
                replica: index,
                cached_tokens,
                prefill_backlog: replica
                    .scheduler
                    .prefill_backlog()
                    .saturating_sub(is_counted * (job.known_tokens() - cached_tokens)),
                jobs: replica.job_count() - is_counted,
                throughput: replica.throughput,
                routed: if is_counted == 1 { 0 } else { replica.routed },
            }
        };
        router::choose(&roomy.map(offer).collect::<Vec<_>>(), job.known_tokens())
    }

    /// Guests go back to their own coordinator, which knows best who is in charge.
    fn forward_jobs(&mut self) {
        let mut requests = BTreeMap::<_, Vec<_>>::new();
        for id in self.jobs.queued.clone() {
            let Tracked { job, is_guest, .. } = &self.jobs.all[&id];
            if *is_guest {
                self.tell(id, Update::Returned);
            } else if let Some(peer) = self.role.leader() {
                let ticket = Ticket(self.jobs.issued + 1);
                requests.entry((peer, job.request)).or_default().push((ticket, job.clone()));
                self.jobs.issued += 1;
                self.jobs.put(id, JobLocation::Peer(peer, ticket));
            }
        }
        self.outputs.extend(requests.into_iter().map(|((peer, _), jobs)| Output::Forward(peer, jobs)));
    }
}

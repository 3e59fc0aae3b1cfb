//! The requests in hand, and the way back to each one's client.

use std::collections::HashMap;
use std::time::Instant;

use metrics::{counter, gauge};
use tokio::sync::mpsc;

use crate::Refusal;
use crate::scheduler::{Event, Job, JobId, Scheduler};

pub struct Reply {
    /// Where a job's events go, or the reason why there will be no more. Closing it ends the job.
    pub events: mpsc::Sender<Result<Event, Refusal>>,
    pub deadline: Option<Instant>,
}

pub struct Jobs {
    pub scheduler: Scheduler,
    /// While the pipeline is finishing what it has, new jobs wait outside the scheduler.
    pub is_closing: bool,
    outside: Vec<(JobId, Job)>,
    replies: HashMap<JobId, Reply>,
    taken: u64,
    preemptions: u64,
}

impl Jobs {
    pub fn new(scheduler: Scheduler) -> Self {
        Self { scheduler, is_closing: false, outside: Vec::new(), replies: HashMap::new(), taken: 0, preemptions: 0 }
    }

    pub fn take(&mut self, jobs: Vec<(Job, Reply)>) {
        for (job, reply) in jobs {
            self.taken += 1;
            self.replies.insert(JobId(self.taken), reply);
            self.outside.push((JobId(self.taken), job));
        }
    }

    /// Ends the jobs whose clients have gone, and gives the scheduler the new ones.
    pub fn refresh(&mut self) {
        self.end(|reply| reply.events.is_closed(), || Refusal::TimedOut);
        if !self.is_closing {
            self.outside.drain(..).for_each(|(id, job)| self.scheduler.submit(id, job));
        }
    }

    /// Whether the scheduler has nothing left.
    pub fn is_idle(&self) -> bool {
        self.replies.len() == self.outside.len()
    }

    pub fn end(&mut self, is_due: impl Fn(&Reply) -> bool, refusal: impl Fn() -> Refusal) {
        for (id, reply) in self.replies.extract_if(|_, reply| is_due(reply)) {
            _ = reply.events.try_send(Err(refusal()));
            self.scheduler.abort(id);
        }
        self.outside.retain(|(id, _)| self.replies.contains_key(id));
    }

    /// A reply channel has room for a job's every event, so a slow reader holds up nobody.
    pub fn deliver(&mut self, kv_pages: usize) {
        for (id, event) in self.scheduler.take_events() {
            let is_last = matches!(event, Event::Finished(_) | Event::Failed(_));
            if let Some(reply) = self.replies.get(&id) {
                _ = reply.events.try_send(Ok(event));
            }
            if is_last {
                self.replies.remove(&id);
            }
        }
        let load = self.scheduler.load();
        gauge!("baton_num_requests_running").set(load.running as f64);
        gauge!("baton_num_requests_waiting").set((load.waiting + self.outside.len()) as f64);
        gauge!("baton_kv_cache_usage_perc").set(load.pages_used as f64 / kv_pages.max(1) as f64);
        counter!("baton_num_preemptions_total")
            .increment(load.preemptions - std::mem::replace(&mut self.preemptions, load.preemptions));
    }
}

//! The requests in hand, and the way back to each one's client.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use baton_wire::Verdict;
use tokio::sync::mpsc::{self, error::TrySendError};

use crate::monitor::trace::Trace;
use crate::monitor::{Occupancy, Record, StepTrace};
use crate::refusal::Refusal;
use crate::scheduler::{BadVerdict, Event, Job, JobId, RequestId, Scheduler};

pub struct ReplyChannel {
    /// Where a job's events go, or the reason why there will be no more. Closing it ends the job, at its
    /// next event or the next tick.
    pub events: mpsc::Sender<Result<Event, Refusal>>,
    pub deadline: Option<Instant>,
    /// Each step that the job is in is added to it, before that step's events.
    pub trace: Option<Arc<Mutex<Trace>>>,
}

struct Client {
    reply: ReplyChannel,
    taken: Instant,
    has_run: bool,
    last_token: Option<Instant>,
}

pub struct Jobs {
    pub scheduler: Scheduler,
    /// While the pipeline is finishing what it has, new jobs wait outside the scheduler.
    pub is_closing: bool,
    outside: Vec<(JobId, Job)>,
    replies: HashMap<JobId, Client>,
    taken: u64,
    record: Record,
    /// Steps that have come back, and are yet to be recorded.
    traces: Vec<Arc<StepTrace>>,
}

impl Jobs {
    pub fn new(scheduler: Scheduler, record: Record) -> Self {
        let outside = Default::default();
        let replies = Default::default();
        let traces = Default::default();
        Self { scheduler, is_closing: false, outside, replies, taken: 0, record, traces }
    }

    /// They are the choices of one request.
    pub fn take(&mut self, jobs: Vec<(Job, ReplyChannel)>) {
        let request = RequestId(self.taken);
        for (job, reply) in jobs {
            self.taken += 1;
            self.replies
                .insert(JobId(self.taken), Client { reply, taken: Instant::now(), has_run: false, last_token: None });
            self.outside.push((JobId(self.taken), Job { request, ..job }));
        }
    }

    /// Gives the scheduler the new jobs.
    pub fn refresh(&mut self) {
        if !self.is_closing {
            self.outside.drain(..).for_each(|(id, job)| self.scheduler.submit(id, job));
        }
    }

    /// Whether the scheduler has nothing left.
    pub fn is_idle(&self) -> bool {
        self.replies.len() == self.outside.len()
    }

    pub fn end(&mut self, is_due: impl Fn(&ReplyChannel) -> bool, refusal: impl Fn() -> Refusal) {
        for (id, Client { reply, .. }) in self.replies.extract_if(|_, client| is_due(&client.reply)) {
            _ = reply.events.try_send(Err(refusal()));
            self.scheduler.abort(id);
        }
        self.outside.retain(|(id, _)| self.replies.contains_key(id));
    }

    pub fn on_verdict(&mut self, verdict: Verdict, trace: StepTrace) -> Result<(), BadVerdict> {
        let round_trip = trace.round_trip;
        let trace = Arc::new(trace);
        for wanted in self.scheduler.oldest_flight().filter_map(|id| self.replies.get(&id)?.reply.trace.as_ref()) {
            wanted.lock().unwrap_or_else(PoisonError::into_inner).add(&trace, &verdict.timings);
        }
        // Probes run on cold memory, and say nothing of the load.
        self.traces.extend((self.scheduler.is_ready() && trace.rows > 0).then_some(trace));
        self.scheduler.on_verdict(verdict, round_trip)
    }

    /// A reply channel has room for a job's every event, so a slow reader holds up nobody.
    pub fn deliver(&mut self) {
        let now = Instant::now();
        let tally = self.scheduler.take_tally();
        let mut record = self.record.write();
        for id in tally.admitted {
            if let Some(client) = self.replies.get_mut(&id).filter(|client| !client.has_run) {
                client.has_run = true;
                record.queued(now - client.taken);
            }
        }
        for (id, event) in self.scheduler.take_events() {
            let mut is_last = matches!(event, Event::Finished(_) | Event::Failed(_));
            if let Some(client) = self.replies.get_mut(&id) {
                if matches!(event, Event::Token { .. }) {
                    record.token(now, client.taken, client.last_token.replace(now));
                }
                if let Err(TrySendError::Closed(_)) = client.reply.events.try_send(Ok(event)) {
                    self.scheduler.abort(id);
                    is_last = true;
                }
            }
            if is_last {
                self.replies.remove(&id);
            }
        }
        self.traces.drain(..).for_each(|trace| record.step(now, trace));
        tally.drafts.into_iter().for_each(|(origin, accepted)| record.draft(now, origin, accepted));
        metrics::counter!("baton_deferred_samples_total").increment(tally.deferrals);
        let load = self.scheduler.load();
        let waiting = load.waiting + self.outside.len();
        record.occupancy = Occupancy { running: load.running, waiting, kv_usage: load.kv_usage };
        record.preemptions = load.preemptions;
    }
}

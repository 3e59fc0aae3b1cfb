//! The task that keeps a pipeline formed, and drives the scheduler over it.

mod links;
mod model;

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_wire::Generation;
use links::Links;
use metrics::{counter, gauge};
pub use model::Model;
use serde::Serialize;
use tokio::sync::{mpsc, watch};

use crate::scheduler::{Event, Job, JobId, Scheduler};
use crate::{Cluster, Error};

const RETRY_DELAY: Duration = Duration::from_millis(500);

/// The pipeline as the coordinator last saw it.
#[derive(Clone, Debug)]
pub struct Status {
    /// Counts the attempts to form the pipeline.
    pub generation: u64,
    /// Why requests can't be served, if they can't.
    pub not_ready: Option<String>,
    pub max_model_len: usize,
    pub stages: Vec<StageStatus>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct StageStatus {
    pub address: String,
    pub pid: Option<u32>,
    pub device: Option<String>,
    /// The first, and one past the last.
    pub layers: [usize; 2],
    /// As of the stage's last heartbeat.
    pub sequences: u32,
    pub checkpoints: u32,
}

/// Where a job's events go, or the reason why there will be no more. Closing it ends the job.
pub type Reply = mpsc::Sender<Result<Event, String>>;

pub struct Supervisor {
    model: Arc<Model>,
    cluster: Cluster,
    status: watch::Sender<Status>,
    submissions: mpsc::Receiver<Vec<(Job, Reply)>>,
    replies: HashMap<JobId, Reply>,
    jobs_taken: u64,
    has_served: bool,
}

impl Supervisor {
    pub(crate) fn new(model: Arc<Model>, cluster: Cluster, submissions: mpsc::Receiver<Vec<(Job, Reply)>>) -> Self {
        let stage = |(address, layers): (&String, &std::ops::Range<usize>)| StageStatus {
            address: address.clone(),
            layers: [layers.start, layers.end],
            ..StageStatus::default()
        };
        let status = watch::Sender::new(Status {
            generation: 0,
            not_ready: Some("connecting to the stages".into()),
            max_model_len: model.context(),
            stages: cluster.stages.iter().zip(&model.split).map(stage).collect(),
        });
        Self { model, cluster, status, submissions, replies: HashMap::new(), jobs_taken: 0, has_served: false }
    }

    pub(crate) fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// Returns only if the pipeline can't be formed in the first place. Once it has served, a failure ends the
    /// requests in hand, and the pipeline is formed again as soon as its stages are back.
    pub async fn run(mut self) -> Error {
        let (incarnation, mut last_reason) = (rand::random(), None);
        loop {
            self.status.send_modify(|status| status.generation += 1);
            let generation = Generation { incarnation, plan: self.status.borrow().generation };
            let Err(error) = self.serve(generation).await;
            if !self.has_served && !matches!(error, Error::Lost { .. }) {
                return error;
            }
            let reason = error.to_string();
            let was_ready = self.status.borrow().not_ready.is_none();
            if last_reason.replace(reason.clone()).as_ref() != Some(&reason) || was_ready {
                tracing::error!("{reason}");
            }
            self.status.send_modify(|status| status.not_ready = Some(reason.clone()));
            while let Ok(jobs) = self.submissions.try_recv() {
                jobs.into_iter().for_each(|(_, reply)| _ = reply.try_send(Err(reason.clone())));
            }
            self.replies.drain().for_each(|(_, reply)| _ = reply.try_send(Err(reason.clone())));
            record(Default::default(), 1);
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    async fn serve(&mut self, generation: Generation) -> Result<Infallible, Error> {
        let mut links = Links::form(&self.model, &self.cluster, generation, &self.status).await?;
        let mut scheduler = Scheduler::new(self.model.settings(links.capacity));
        gauge!("baton_kv_cache_tokens").set((links.capacity.kv_pages * baton_wire::PAGE_TOKENS) as f64);
        let (mut departures, mut ready, mut preemptions) = (VecDeque::new(), false, 0);
        loop {
            // Steps leave before clients hear anything, since the stages are waiting for them.
            scheduler.take_cancels().into_iter().for_each(|(sequence, epoch)| links.cancel(sequence, epoch));
            while let Some(step) = scheduler.next_step() {
                departures.push_back(Instant::now());
                links.send(step);
            }
            self.deliver(&mut scheduler);
            let load = scheduler.load();
            record(load, links.capacity.kv_pages);
            counter!("baton_num_preemptions_total")
                .increment(load.preemptions - std::mem::replace(&mut preemptions, load.preemptions));
            if !ready && scheduler.is_ready() {
                (ready, self.has_served) = (true, true);
                self.status.send_modify(|status| status.not_ready = None);
            }

            tokio::select! {
                verdict = links.verdict() => {
                    let round_trip = departures.pop_front().map_or(Duration::ZERO, |departure| departure.elapsed());
                    scheduler.on_verdict(verdict?, round_trip)?;
                }
                Some(jobs) = self.submissions.recv() => self.take(jobs, &mut scheduler),
            }
            while let Ok(jobs) = self.submissions.try_recv() {
                self.take(jobs, &mut scheduler);
            }
            self.replies.extract_if(|_, reply| reply.is_closed()).for_each(|(id, _)| scheduler.abort(id));
        }
    }

    fn take(&mut self, jobs: Vec<(Job, Reply)>, scheduler: &mut Scheduler) {
        for (job, reply) in jobs {
            self.jobs_taken += 1;
            self.replies.insert(JobId(self.jobs_taken), reply);
            scheduler.submit(JobId(self.jobs_taken), job);
        }
    }

    /// A reply channel has room for a job's every event, so a slow reader holds up nobody.
    fn deliver(&mut self, scheduler: &mut Scheduler) {
        for (id, event) in scheduler.take_events() {
            let is_last = matches!(event, Event::Finished(_) | Event::NotFinite);
            if let Some(reply) = self.replies.get(&id) {
                _ = reply.try_send(Ok(event));
            }
            if is_last {
                self.replies.remove(&id);
            }
        }
    }
}

fn record(load: crate::scheduler::Load, kv_pages: usize) {
    gauge!("baton_num_requests_running").set(load.running as f64);
    gauge!("baton_num_requests_waiting").set(load.waiting as f64);
    gauge!("baton_kv_cache_usage_perc").set(load.pages_used as f64 / kv_pages as f64);
}

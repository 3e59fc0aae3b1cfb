//! A stage's dealings with one coordinator: it carries out orders, and reports.

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use baton_topology::{Need, TensorFile};
use baton_wire::{Assignment, Fault, FromStage, Generation, Heartbeat, Link, Receiver, Sender, ToStage};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::Error;
use crate::runtime::fetch::fetch;
use crate::runtime::relay;
use crate::runtime::shared::Shared;

const HEARTBEAT: Duration = Duration::from_millis(200);
const QUEUE_REPORTS: usize = 64;

/// Dropping it gives up all that the coordinator asked for, but keeps the weights.
struct Session {
    stage: Arc<Shared>,
    coordinator: Link,
    reports: mpsc::Sender<FromStage>,
    /// A failure to keep it is reported with the assignment that it is for.
    head: Option<std::io::Result<File>>,
    /// The generation being served, and the one task that does so.
    serving: Option<(Generation, JoinSet<()>)>,
    /// Getting ready for a later one.
    preparing: JoinSet<()>,
    measuring: JoinSet<()>,
}

/// Returns why it ended.
pub async fn obey(
    stage: Arc<Shared>,
    coordinator: Link,
    replies: Sender<FromStage>,
    mut orders: Receiver<ToStage>,
) -> Error {
    let (reports, queued) = mpsc::channel(QUEUE_REPORTS);
    let preparing = JoinSet::new();
    let measuring = JoinSet::new();
    let mut session =
        Session { stage: stage.clone(), coordinator, reports, head: None, serving: None, preparing, measuring };
    let listen = async {
        loop {
            session.carry_out(orders.receive().await?);
        }
    };
    let Err(error): Result<Infallible, Error> = tokio::select! {
        ended = listen => ended,
        ended = report(&stage, replies, queued) => ended,
    };
    error
}

async fn report(
    stage: &Shared,
    mut replies: Sender<FromStage>,
    mut queued: mpsc::Receiver<FromStage>,
) -> Result<Infallible, Error> {
    replies.send(&FromStage::Welcome(stage.info.clone())).await?;
    let mut beats = tokio::time::interval(HEARTBEAT);
    beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let message = tokio::select! {
            Some(message) = queued.recv() => message,
            due = beats.tick() => {
                let late_micros = due.elapsed().as_micros().try_into().unwrap_or(u32::MAX);
                FromStage::Heartbeat(Heartbeat { late_micros, ..stage.heartbeat() })
            }
        };
        replies.send(&message).await?;
    }
}

impl Session {
    fn carry_out(&mut self, order: ToStage) {
        let stage = self.stage.clone();
        let coordinator = self.coordinator.clone();
        let reports = self.reports.clone();
        match order {
            ToStage::HeadBytes(bytes) => {
                let file = self.head.take().unwrap_or_else(tempfile::tempfile);
                self.head = Some(file.and_then(|mut file| file.write_all(&bytes).map(|()| file)));
            }
            ToStage::Assign(assignment) => self.assign(assignment),
            ToStage::Prepare(assignment) => {
                let generation = assignment.generation;
                let is_free = self.serving.is_none();
                self.preparing = task(&self.stage, reports, generation, async move {
                    let weights = fetch(stage.clone(), coordinator, assignment.weights.clone(), Need::All).await?;
                    if is_free {
                        stage.compute.load(assignment, weights, None).await?;
                    }
                    Ok(FromStage::Prepared(generation))
                });
            }
            ToStage::Prefetch(manifest) => {
                self.preparing = task(&self.stage, reports, Generation::default(), async move {
                    fetch(stage, coordinator, manifest, Need::WhatFits).await?;
                    Ok(FromStage::Prepared(Generation::default()))
                });
            }
            ToStage::Stop => self.stop(),
            ToStage::Cancel(sequence, epoch) => {
                stage.inbox.borrow().iter().for_each(|inbox| inbox.ledger.cancel(sequence, epoch))
            }
            ToStage::Measure(address) => {
                while self.measuring.try_join_next().is_some() {}
                self.measuring.spawn(async move {
                    let time = async { Link::dial(&address, &stage.key).await?.round_trip().await }.await;
                    _ = reports
                        .send(FromStage::Measured { address, micros: time.ok().map(|time| time.as_micros() as u32) })
                        .await;
                });
            }
            ToStage::Dismiss => _ = stage.dismissed.send_replace(true),
        }
    }

    fn assign(&mut self, assignment: Assignment) {
        self.preparing.abort_all();
        let stage = self.stage.clone();
        let coordinator = self.coordinator.clone();
        let reports = self.reports.clone();
        let generation = assignment.generation;
        let head = self.head.take();
        let receiver = relay::open_inbox(&stage, &assignment);
        let serve = async move {
            let head = head.transpose().map_err(Error::HeadFile)?;
            let head = head.map(|file| TensorFile::new(file, "the MTP head".into())).transpose()?;
            let Err(error) = relay::serve(stage, coordinator, assignment, head, receiver, reports).await;
            Err(error)
        };
        self.serving = Some((generation, task(&self.stage, self.reports.clone(), generation, serve)));
    }

    /// Another coordinator may have taken over the inbox already.
    fn stop(&mut self) {
        if let Some((generation, _)) = self.serving.take() {
            self.stage.inbox.send_if_modified(|inbox| inbox.take_if(|inbox| inbox.generation == generation).is_some());
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Runs `work` for as long as the result is kept, and reports how it ends.
fn task(
    stage: &Shared,
    reports: mpsc::Sender<FromStage>,
    generation: Generation,
    work: impl Future<Output = Result<FromStage, Error>> + Send + 'static,
) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    let broken = stage.broken.clone();
    tasks.spawn(async move {
        let report = work.await.unwrap_or_else(|error| {
            tracing::info!("{error}");
            if let Error::Device(baton_kernels::Error::Failed(reason)) = &error {
                broken.send_replace(Some(reason.clone()));
            }
            let fault = if matches!(error, Error::NextStage { .. }) { Fault::NextStage } else { Fault::Own };
            FromStage::Failed(generation, fault(error.to_string()))
        });
        _ = reports.send(report).await;
    });
    tasks
}

//! One generation's connections: reaching the stages, giving them their layers, and listening to them.

use std::time::Duration;

use baton_wire::{
    Epoch, FromStage, Generation, Link, Purpose, Receiver, Sender, SequenceId, StageCounts, StageInfo, Step, ToStage,
    Verdict,
};
use tokio::io::AsyncReadExt;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::model::{Capacity, Model};
use super::{RETRY_DELAY, Status};
use crate::scheduler::MAX_STEPS_IN_FLIGHT;
use crate::{Cluster, Error};

const HEAD_PIECE_BYTES: u64 = 1 << 20;
const CANCEL_QUEUE: usize = 256;
const WELCOME_TIMEOUT: Duration = Duration::from_secs(5);

/// What the tasks behind the links have to tell.
enum News {
    Loaded,
    Verdict(Verdict),
    Failed(Error),
}

/// A stage that has agreed to serve this generation.
struct Claimed {
    link: Link,
    info: StageInfo,
    orders: Sender<ToStage>,
    reports: Receiver<FromStage>,
}

/// Dropping it closes every link, which ends the generation on the stages.
pub struct Links {
    pub capacity: Capacity,
    links: Vec<Link>,
    steps: mpsc::Sender<Step>,
    cancels: Vec<mpsc::Sender<ToStage>>,
    news: mpsc::Receiver<News>,
    _tasks: JoinSet<()>,
}

impl Links {
    /// Returns once every stage has loaded its layers. It waits, and says so, for stages that aren't up.
    pub async fn form(
        model: &Model,
        cluster: &Cluster,
        generation: Generation,
        status: &watch::Sender<Status>,
    ) -> Result<Self, Error> {
        let mut stages = Vec::new();
        for address in &cluster.stages {
            stages.push(claim_when_up(address, cluster, generation, status).await?);
        }
        let infos: Vec<_> =
            cluster.stages.iter().map(String::as_str).zip(stages.iter().map(|stage| &stage.info)).collect();
        let capacity = model.capacity(&infos)?;
        status.send_modify(|status| {
            status.not_ready = Some("the stages are loading their layers".into());
            status.max_model_len = capacity.max_model_len;
            for (shown, stage) in status.stages.iter_mut().zip(&stages) {
                (shown.pid, shown.device) = (Some(stage.info.pid), Some(stage.info.device.name.clone()));
            }
        });

        let (tell, news) = mpsc::channel(MAX_STEPS_IN_FLIGHT);
        let (steps, queued_steps) = mpsc::channel(MAX_STEPS_IN_FLIGHT);
        let (mut tasks, mut cancels, last) = (JoinSet::new(), Vec::new(), stages.len() - 1);
        let links: Vec<_> = stages.iter().map(|stage| stage.link.clone()).collect();
        let reporter = |index: usize| Reporter { address: cluster.stages[index].clone(), tell: tell.clone() };
        tasks.spawn(reporter(0).run(send_steps(links[0].clone(), generation, queued_steps)));
        tasks.spawn(reporter(last).run(receive_verdicts(links[last].clone(), generation, tell.clone())));
        for (index, Claimed { orders, reports, .. }) in stages.into_iter().enumerate() {
            let head = model.options.mtp_head.clone().filter(|_| index == last);
            let assignment = ToStage::Assign(model.assignment(index, capacity, cluster.stages.get(index + 1).cloned()));
            let (cancel, queued_cancels) = mpsc::channel(CANCEL_QUEUE);
            cancels.push(cancel);
            tasks.spawn(reporter(index).run(send_orders(orders, head, assignment, queued_cancels)));
            tasks.spawn(reporter(index).run(listen(
                reports,
                index,
                cluster.stage_timeout,
                status.clone(),
                tell.clone(),
            )));
        }

        let mut formed = Self { capacity, links, steps, cancels, news, _tasks: tasks };
        for _ in 0..=last {
            if let Some(News::Failed(error)) = formed.news.recv().await {
                return Err(error);
            }
        }
        Ok(formed)
    }

    /// The queue has room for every step that can be in flight. If its task has ended, `verdict` says why.
    pub fn send(&self, step: Step) {
        _ = self.steps.try_send(step);
    }

    pub fn cancel(&self, sequence: SequenceId, epoch: Epoch) {
        self.cancels.iter().for_each(|stage| _ = stage.try_send(ToStage::Cancel(sequence, epoch)));
    }

    /// The next verdict, or the failure that ends the generation. Cancel-safe.
    pub async fn verdict(&mut self) -> Result<Verdict, Error> {
        match self.news.recv().await {
            Some(News::Verdict(verdict)) => Ok(verdict),
            Some(News::Failed(error)) => Err(error),
            Some(News::Loaded) | None => Err(crate::scheduler::BadVerdict.into()),
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        self.links.iter().for_each(Link::close);
    }
}

async fn claim_when_up(
    address: &str,
    cluster: &Cluster,
    generation: Generation,
    status: &watch::Sender<Status>,
) -> Result<Claimed, Error> {
    loop {
        let reason = match claim(address, cluster, generation).await {
            Ok(Some(claimed)) => return Ok(claimed),
            Ok(None) => "it is serving another coordinator, or is listed twice".into(),
            Err(error @ (baton_wire::Error::WrongKey | baton_wire::Error::WrongVersion { .. })) => {
                return Err(Error::Stage { address: address.into(), reason: error.to_string() });
            }
            Err(error) => format!("{error}; start `baton stage --listen` there and open that UDP port"),
        };
        let waiting = Some(format!("waiting for stage {address}: {reason}"));
        if status.borrow().not_ready != waiting {
            tracing::warn!("{}", waiting.as_deref().unwrap_or_default());
            status.send_modify(|status| status.not_ready = waiting);
        }
        sleep(RETRY_DELAY).await;
    }
}

/// `None` if the stage is busy.
async fn claim(address: &str, cluster: &Cluster, generation: Generation) -> Result<Option<Claimed>, baton_wire::Error> {
    let link = Link::dial(address, &cluster.key).await?;
    let (orders, mut reports) = link.open(Purpose::Control(generation)).await?;
    let silent = |_| baton_wire::Error::Unreachable("it doesn't answer".into());
    Ok(match timeout(WELCOME_TIMEOUT, reports.receive()).await.map_err(silent)?? {
        FromStage::Welcome(info) => Some(Claimed { link, info, orders, reports }),
        _ => None,
    })
}

/// Why one of a stage's tasks ended.
enum Fault {
    /// Its link broke or fell silent.
    Lost(String),
    /// It said what is wrong.
    Reported(String),
    /// Sending failed. The stage's reports, or their absence, will tell why.
    Unheard,
}

struct Reporter {
    address: String,
    tell: mpsc::Sender<News>,
}

impl Reporter {
    async fn run(self, task: impl Future<Output = Result<(), Fault>>) {
        let Self { address, tell } = self;
        let error = match task.await {
            Err(Fault::Lost(reason)) => Error::Lost { address, reason },
            Err(Fault::Reported(reason)) => Error::Stage { address, reason },
            Ok(()) | Err(Fault::Unheard) => return,
        };
        _ = tell.send(News::Failed(error)).await;
    }
}

impl From<baton_wire::Error> for Fault {
    fn from(error: baton_wire::Error) -> Self {
        if matches!(error, baton_wire::Error::Closed(_)) { Self::Unheard } else { Self::Lost(error.to_string()) }
    }
}

async fn send_steps(link: Link, generation: Generation, mut queue: mpsc::Receiver<Step>) -> Result<(), Fault> {
    let (mut steps, _unused) = link.open::<Step, ()>(Purpose::Steps(generation)).await?;
    while let Some(step) = queue.recv().await {
        steps.send(&step).await?;
    }
    Ok(())
}

async fn receive_verdicts(link: Link, generation: Generation, tell: mpsc::Sender<News>) -> Result<(), Fault> {
    let (_unused, mut verdicts) = link.open::<(), Verdict>(Purpose::Verdicts(generation)).await?;
    while tell.send(News::Verdict(verdicts.receive().await?)).await.is_ok() {}
    Ok(())
}

async fn send_orders(
    mut orders: Sender<ToStage>,
    head: Option<std::path::PathBuf>,
    assignment: ToStage,
    mut cancels: mpsc::Receiver<ToStage>,
) -> Result<(), Fault> {
    if let Some(path) = head {
        let unreadable = |error| Fault::Reported(format!("cannot send it {}: {error}", path.display()));
        let mut file = tokio::fs::File::open(&path).await.map_err(unreadable)?;
        let mut piece = Vec::new();
        while (&mut file).take(HEAD_PIECE_BYTES).read_to_end(&mut piece).await.map_err(unreadable)? > 0 {
            orders.send(&ToStage::HeadBytes(std::mem::take(&mut piece))).await?;
        }
    }
    orders.send(&assignment).await?;
    while let Some(cancel) = cancels.recv().await {
        orders.send(&cancel).await?;
    }
    Ok(())
}

async fn listen(
    mut reports: Receiver<FromStage>,
    index: usize,
    patience: Duration,
    status: watch::Sender<Status>,
    tell: mpsc::Sender<News>,
) -> Result<(), Fault> {
    let counter = |name: &'static str| metrics::counter!(name, "stage" => index.to_string());
    let (captures, reuses) = (counter("baton_stage_graph_captures_total"), counter("baton_stage_graph_reuses_total"));
    let mut last = StageCounts::default();
    loop {
        let report = tokio::select! {
            biased;
            report = reports.receive() => report,
            () = time_awake(patience) => return Err(Fault::Lost(format!("silent for {patience:?}"))),
        };
        match report.map_err(|error| Fault::Lost(error.to_string()))? {
            // Nobody waits on the counts, so they change without waking anyone.
            FromStage::Heartbeat(counts) => {
                captures.increment(counts.graph_captures.saturating_sub(last.graph_captures));
                reuses.increment(counts.graph_reuses.saturating_sub(last.graph_reuses));
                last = counts;
                status.send_if_modified(|status| {
                    (status.stages[index].sequences, status.stages[index].checkpoints) =
                        (counts.sequences, counts.checkpoints);
                    false
                });
            }
            FromStage::Loaded => _ = tell.send(News::Loaded).await,
            FromStage::Failed(reason) => return Err(Fault::Reported(reason)),
            FromStage::Welcome(_) | FromStage::Busy => return Err(Fault::Lost("it broke the protocol".into())),
        }
    }
}

/// Sleeps in parts, so that a pause of this process counts as one part and isn't blamed on a stage.
async fn time_awake(duration: Duration) {
    for _ in 0..5 {
        sleep(duration / 5).await;
    }
}

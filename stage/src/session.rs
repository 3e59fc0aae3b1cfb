//! One generation on one stage: take the assignment, load, then pass steps along until something ends.
//!
//! The network runs on tokio and the arithmetic on a thread of its own, so a stage receives the next step and sends
//! the last one while it computes the current one.

use std::convert::Infallible;
use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use baton_kernels::{Backend, GraphCounts};
use baton_topology::TensorFile;
use baton_wire::{
    Assignment, Channel, ClusterKey, FromStage, Generation, Link, Purpose, Receiver, Sender, StageCounts, StageInfo,
    Step, ToStage, Verdict,
};
use tokio::sync::{mpsc, oneshot, watch};

use crate::{Device, Error, Executor, Ledger, Output};

const HEARTBEAT: Duration = Duration::from_millis(200);

/// Steps that may wait on each side of the compute thread. Beyond that, QUIC's flow control holds the sender back.
const QUEUE_STEPS: usize = 8;

type Arrived = Result<(Step, Instant), Error>;

/// Where the server delivers this generation's other channels.
#[derive(Clone)]
pub struct Inbox {
    pub steps: mpsc::Sender<Arrived>,
    pub verdicts: mpsc::Sender<Channel>,
}

pub struct Mail {
    steps: mpsc::Receiver<Arrived>,
    verdicts: mpsc::Receiver<Channel>,
}

pub fn mailbox() -> (Inbox, Mail) {
    let (steps, verdicts) = (mpsc::channel(QUEUE_STEPS), mpsc::channel(1));
    (Inbox { steps: steps.0, verdicts: verdicts.0 }, Mail { steps: steps.1, verdicts: verdicts.1 })
}

pub struct Session<B> {
    pub generation: Generation,
    pub key: ClusterKey,
    pub device: Arc<Mutex<Device<B>>>,
    pub mail: Mail,
}

impl<B: Backend> Session<B> {
    /// Returns why it ended.
    pub async fn run(self, info: StageInfo, replies: &mut Sender<FromStage>, mut orders: Receiver<ToStage>) -> Error {
        let ledger = Ledger::default();
        let (loaded, on_loaded) = oneshot::channel();
        let (graphs, on_graphs) = watch::channel(GraphCounts::default());
        let work = async {
            let (assignment, mtp_head) = receive_assignment(&mut orders).await?;
            tokio::select! {
                ended = self.pass_steps(assignment, mtp_head, ledger.clone(), loaded, graphs) => ended,
                ended = receive_cancels(&mut orders, &ledger) => ended,
            }
        };
        let Err(error) = tokio::select! {
            ended = work => ended,
            ended = report(replies, info, on_loaded, &ledger, on_graphs) => ended,
        };
        error
    }

    async fn pass_steps(
        self,
        assignment: Assignment,
        mtp_head: Option<TensorFile>,
        ledger: Ledger,
        loaded: oneshot::Sender<()>,
        graphs: watch::Sender<GraphCounts>,
    ) -> Result<Infallible, Error> {
        let Self { generation, key, device, mail: Mail { mut steps, mut verdicts } } = self;
        let mut outlet = match &assignment.next {
            Some(address) => {
                let link = Link::dial(address, &key)
                    .await
                    .map_err(|reason| Error::NextStage { address: address.clone(), reason })?;
                Outlet::Steps(link.open::<Step, ()>(Purpose::Steps(generation)).await?.0)
            }
            None => Outlet::Verdicts(verdicts.recv().await.ok_or(Error::ComputeStopped)?.split::<Verdict, ()>().0),
        };

        let (outputs, mut finished) = mpsc::channel::<Result<Output, Error>>(QUEUE_STEPS);
        std::thread::spawn(move || {
            let device = device.lock().unwrap_or_else(PoisonError::into_inner);
            let compute = || -> Result<(), Error> {
                let mut executor = Executor::load((device.open)()?, &assignment, mtp_head, ledger)?;
                tracing::info!("serving layers {:?}", assignment.layers);
                _ = loaded.send(());
                loop {
                    while executor.has_room() {
                        let next = if executor.is_idle() { steps.blocking_recv() } else { steps.try_recv().ok() };
                        let Some((step, arrival)) = next.transpose()? else { break };
                        executor.start(step, arrival)?;
                    }
                    if executor.is_idle() || outputs.blocking_send(Ok(executor.finish()?)).is_err() {
                        return Ok(());
                    }
                    graphs.send_replace(executor.graph_counts());
                }
            };
            if let Err(error) = { compute }() {
                _ = outputs.blocking_send(Err(error));
            }
        });
        loop {
            match (finished.recv().await.ok_or(Error::ComputeStopped)??, &mut outlet) {
                (Output::Forward(step), Outlet::Steps(next)) => next.send(&step).await?,
                (Output::Verdict(verdict), Outlet::Verdicts(coordinator)) => coordinator.send(&verdict).await?,
                _ => return Err(Error::Protocol("only the last layers may lack a next stage")),
            }
        }
    }
}

enum Outlet {
    Steps(Sender<Step>),
    Verdicts(Sender<Verdict>),
}

async fn receive_assignment(orders: &mut Receiver<ToStage>) -> Result<(Assignment, Option<TensorFile>), Error> {
    let mut head = None;
    loop {
        match orders.receive().await? {
            ToStage::HeadBytes(bytes) => {
                let file = head.take().map_or_else(tempfile::tempfile, Ok).map_err(Error::HeadFile)?;
                head.insert(file).write_all(&bytes).map_err(Error::HeadFile)?;
            }
            ToStage::Assign(assignment) => {
                return Ok((assignment, head.map(|file| TensorFile::new(file, "the MTP head".into())).transpose()?));
            }
            ToStage::Cancel(..) => return Err(Error::Protocol("Cancel before an assignment")),
        }
    }
}

async fn receive_cancels(orders: &mut Receiver<ToStage>, ledger: &Ledger) -> Result<Infallible, Error> {
    while let ToStage::Cancel(sequence, epoch) = orders.receive().await? {
        ledger.cancel(sequence, epoch);
    }
    Err(Error::Protocol("a second assignment"))
}

async fn report(
    replies: &mut Sender<FromStage>,
    info: StageInfo,
    mut loaded: oneshot::Receiver<()>,
    ledger: &Ledger,
    graphs: watch::Receiver<GraphCounts>,
) -> Result<Infallible, Error> {
    replies.send(&FromStage::Welcome(info)).await?;
    loop {
        let message = tokio::select! {
            Ok(()) = &mut loaded, if !loaded.is_terminated() => FromStage::Loaded,
            () = tokio::time::sleep(HEARTBEAT) => {
                let GraphCounts { captures, reuses } = *graphs.borrow();
                FromStage::Heartbeat(StageCounts { graph_captures: captures, graph_reuses: reuses, ..ledger.counts() })
            }
        };
        replies.send(&message).await?;
    }
}

//! One generation on one stage: steps in from the stage before, through the compute thread, and out to the next.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_topology::{Need, TensorFile};
use baton_wire::{Assignment, Channel, FromStage, Generation, Link, Purpose, Sender, Step, Verdict};
use tokio::sync::mpsc;

use crate::compute::{Arrived, Work};
use crate::fetch::fetch;
use crate::server::Shared;
use crate::{Error, Ledger, Output};

/// Steps that may wait on each side of the compute thread. Beyond that, QUIC's flow control holds the sender back.
const QUEUE_STEPS: usize = 8;

/// Where the server delivers a generation's channels.
#[derive(Clone)]
pub struct Inbox {
    pub generation: Generation,
    pub ledger: Ledger,
    steps: mpsc::Sender<Arrived>,
    verdicts: mpsc::Sender<Channel>,
}

pub struct Mail {
    ledger: Ledger,
    steps: mpsc::Receiver<Arrived>,
    verdicts: mpsc::Receiver<Channel>,
}

/// It replaces the last generation's, whose channels then close.
pub fn open_inbox(stage: &Shared, generation: Generation) -> Mail {
    let (steps, verdicts, ledger) = (mpsc::channel(QUEUE_STEPS), mpsc::channel(1), Ledger::default());
    stage.inbox.send_replace(Some(Inbox { generation, ledger: ledger.clone(), steps: steps.0, verdicts: verdicts.0 }));
    Mail { ledger, steps: steps.1, verdicts: verdicts.1 }
}

/// Holds a channel of steps or verdicts until its generation's assignment comes, and drops it when another's does.
pub async fn deliver(stage: &Shared, generation: Generation, purpose: Purpose, channel: Channel) {
    let is_due = |its: Generation| its.incarnation == generation.incarnation && its.plan >= generation.plan;
    let mut inboxes = stage.inbox.subscribe();
    let inbox = inboxes
        .wait_for(|inbox| inbox.as_ref().is_some_and(|inbox| is_due(inbox.generation)))
        .await
        .ok()
        .and_then(|inbox| inbox.clone());
    let Some(inbox) = inbox.filter(|inbox| inbox.generation == generation) else { return };
    if let Purpose::Verdicts(_) = purpose {
        return drop(inbox.verdicts.try_send(channel));
    }
    let (_unused, mut steps) = channel.split::<(), Step>();
    let receive = async {
        // A link that closes is for the stage before to report. And a fault here must not look to it like a broken link.
        while let step @ (Ok(_) | Err(baton_wire::Error::Malformed(_) | baton_wire::Error::TooLarge(_))) =
            steps.receive().await
            && inbox.steps.send(step.map(|step| (step, Instant::now())).map_err(Error::from)).await.is_ok()
        {}
        pending().await
    };
    tokio::select! {
        () = receive => {}
        _ = inboxes.changed() => {}
    }
}

enum Outlet {
    Steps(Sender<Step>),
    Verdicts(Sender<Verdict>),
}

pub async fn serve(
    stage: Arc<Shared>,
    coordinator: Link,
    assignment: Assignment,
    mtp_head: Option<TensorFile>,
    mail: Mail,
    reports: mpsc::Sender<FromStage>,
) -> Result<Infallible, Error> {
    let (Mail { ledger, steps, mut verdicts }, (outputs, mut finished)) = (mail, mpsc::channel(QUEUE_STEPS));
    let (generation, address) = (assignment.generation, assignment.next.clone());
    let patience = Duration::from_millis(assignment.patience_millis.into());
    let cut_off = |reason| Error::NextStage { address: address.clone().unwrap_or_default(), reason };
    let (next, mut outlet) = match &address {
        Some(address) => {
            let link = Link::dial(address, &stage.key).await.map_err(cut_off)?;
            let steps = link.open::<Step, ()>(Purpose::Steps(generation)).await.map_err(cut_off)?.0;
            (Some(link), Outlet::Steps(steps))
        }
        None => (None, Outlet::Verdicts(verdicts.recv().await.ok_or(Error::Superseded)?.split::<Verdict, ()>().0)),
    };

    let pass_on = async {
        let weights = fetch(stage.clone(), coordinator, assignment.weights.clone(), Need::All).await?;
        stage.compute.load(assignment, weights, Some(Work { mtp_head, ledger, steps, outputs })).await?;
        _ = reports.send(FromStage::Loaded(generation)).await;
        loop {
            match (finished.recv().await.ok_or(Error::ComputeStopped)??, &mut outlet) {
                (Output::Forward(step), Outlet::Steps(next)) => next.send(&step).await.map_err(cut_off)?,
                (Output::Verdict(verdict), Outlet::Verdicts(coordinator)) => coordinator.send(&verdict).await?,
                _ => return Err(Error::Protocol("only the last layers may lack a next stage")),
            }
        }
    };
    let Some(next) = next else { return pass_on.await };
    tokio::select! {
        ended = pass_on => ended,
        reason = next.failure(patience) => Err(cut_off(reason)),
    }
}

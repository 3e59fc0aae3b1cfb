//! A stage's port: it accepts links, and hands each channel to the generation that it is for.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use baton_kernels::Backend;
use baton_wire::{
    Arrival, Channel, ClusterKey, DeviceInfo, FromStage, Generation, Link, Listener, Purpose, StageInfo, Step, ToStage,
};
use tokio::sync::mpsc;

use crate::Error;
use crate::session::{self, Inbox, Session};

/// A link usually ends because a neighbour failed. Its report says why, so it gets this long to arrive first.
const NEIGHBOUR_FIRST: Duration = Duration::from_millis(300);

/// What a stage computes on.
pub struct Device<B> {
    pub info: DeviceInfo,
    /// Gives a back end for each shard. Called once for each assignment, on the thread that will compute.
    pub open: Box<dyn Fn() -> Result<Vec<B>, baton_kernels::Error> + Send + Sync>,
}

/// The generation being served.
#[derive(Clone)]
struct Claim {
    generation: Generation,
    coordinator: Link,
    inbox: Inbox,
}

struct Server<B> {
    key: ClusterKey,
    info: StageInfo,
    /// Locked by the compute thread for as long as it holds weights, so that two sets are never in memory at once.
    device: Arc<Mutex<Device<B>>>,
    claim: Mutex<Option<Claim>>,
}

/// Serves one coordinator after another.
pub async fn serve<B: Backend>(listener: Listener, key: ClusterKey, device: Device<B>) {
    let info = StageInfo { pid: std::process::id(), device: device.info.clone() };
    let server = Arc::new(Server { key, info, device: Arc::new(Mutex::new(device)), claim: Mutex::new(None) });
    while let Some(arrival) = listener.accept().await {
        tokio::spawn(server.clone().greet(arrival));
    }
}

impl<B: Backend> Server<B> {
    async fn greet(self: Arc<Self>, arrival: Arrival) {
        let peer = arrival.address();
        let link = match arrival.establish().await {
            Ok(link) => link,
            Err(error) => return tracing::warn!("refused {peer}: {error}"),
        };
        while let Ok((purpose, channel)) = link.accept().await {
            tokio::spawn(self.clone().route(link.clone(), purpose, channel));
        }
    }

    /// Channels of any generation but the current one are dropped.
    async fn route(self: Arc<Self>, link: Link, purpose: Purpose, channel: Channel) {
        let inbox =
            |generation| self.claim().clone().filter(|claim| claim.generation == generation).map(|claim| claim.inbox);
        match purpose {
            Purpose::Control(generation) => self.control(link, generation, channel).await,
            Purpose::Steps(generation) => {
                if let Some(inbox) = inbox(generation) {
                    tokio::select! {
                        () = receive_steps(channel, &inbox.steps) => {}
                        () = inbox.steps.closed() => {}
                    }
                }
            }
            Purpose::Verdicts(generation) => _ = inbox(generation).map(|inbox| inbox.verdicts.try_send(channel)),
        }
    }

    async fn control(&self, coordinator: Link, generation: Generation, channel: Channel) {
        let (mut replies, orders) = channel.split::<FromStage, ToStage>();
        let (inbox, mail) = session::mailbox();
        if !self.take(Claim { generation, coordinator, inbox: inbox.clone() }) {
            _ = replies.send(&FromStage::Busy).await;
            return replies.finish().await;
        }
        let session = Session { generation, key: self.key.clone(), device: self.device.clone(), mail };
        let error = session.run(self.info.clone(), &mut replies, orders).await;
        self.claim().take_if(|claim| claim.generation == generation);
        // Wakes the compute thread, which would otherwise hold its weights until the stage before it went away.
        _ = inbox.steps.try_send(Err(Error::ComputeStopped));
        tracing::info!("no longer serving: {error}");
        if matches!(error, Error::Link(_)) {
            tokio::time::sleep(NEIGHBOUR_FIRST).await;
        }
        _ = replies.send(&FromStage::Failed(error.to_string())).await;
        replies.finish().await;
    }

    /// A coordinator's later plan replaces its earlier one. Another coordinator must wait for this one to go.
    fn take(&self, new: Claim) -> bool {
        let mut claim = self.claim();
        if let Some(old) = &*claim {
            if old.generation.incarnation != new.generation.incarnation || old.generation.plan >= new.generation.plan {
                return false;
            }
            old.coordinator.close();
        }
        *claim = Some(new);
        true
    }

    fn claim(&self) -> std::sync::MutexGuard<'_, Option<Claim>> {
        self.claim.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Passes on each step with its time of arrival, and at last the reason why there are no more.
async fn receive_steps(channel: Channel, steps: &mpsc::Sender<Result<(Step, Instant), Error>>) {
    let (_unused, mut receiver) = channel.split::<(), Step>();
    loop {
        let step = receiver.receive().await.map(|step| (step, Instant::now())).map_err(Error::from);
        let ended = step.is_err();
        if steps.send(step).await.is_err() || ended {
            return;
        }
    }
}

//! A stage's port: it accepts links, decides which coordinator to obey, and hands on each channel.

use std::sync::Arc;

use baton_kernels::Backend;
use baton_topology::Store;
use baton_wire::{
    Arrival, Channel, Claimant, ClusterKey, DeviceInfo, FromStage, Link, Listener, Purpose, StageInfo, ToStage,
};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::compute::Compute;
use crate::relay::{self, Inbox};
use crate::{Pulse, session};

/// Long enough for the coordinator to have heard why.
const LAST_REPORT: std::time::Duration = std::time::Duration::from_millis(200);

/// What a stage computes on.
pub struct Device<B> {
    pub info: DeviceInfo,
    /// Gives a back end for each shard. Called on the thread that will compute: at first, and again after a failed load.
    pub open: Box<dyn Fn() -> Result<Vec<B>, baton_kernels::Error> + Send + Sync>,
}

pub(crate) struct Shared {
    pub key: ClusterKey,
    pub info: StageInfo,
    pub store: Store,
    pub compute: Compute,
    pub pulse: Pulse,
    /// Of the generation being served.
    pub inbox: watch::Sender<Option<Inbox>>,
    pub draining: watch::Sender<bool>,
    pub dismissed: watch::Sender<bool>,
    pub broken: watch::Sender<Option<String>>,
    /// The coordinator that it obeys, and a mark of this claim.
    claim: watch::Sender<Option<(Claimant, Link, Arc<()>)>>,
}

pub struct Stage(Arc<Shared>);

impl Stage {
    pub fn new<B: Backend>(key: ClusterKey, device: Device<B>, store: Store) -> Self {
        let (info, pulse) = (StageInfo { pid: std::process::id(), device: device.info.clone() }, Pulse::default());
        let (compute, (inbox, draining, dismissed, broken, claim)) =
            (Compute::start(device, pulse.clone()), Default::default());
        Self(Arc::new(Shared { key, info, store, compute, pulse, inbox, draining, dismissed, broken, claim }))
    }

    /// Serves one coordinator after another.
    pub async fn serve(&self, listener: &Listener) {
        while let Some(arrival) = listener.accept().await {
            tokio::spawn(self.0.clone().greet(arrival));
        }
    }

    /// Returns once a device has failed, with the reason. CUDA can't be used again until the process has ended.
    pub async fn broken(&self) -> String {
        let reason = self.0.broken.subscribe().wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
        tokio::time::sleep(LAST_REPORT).await;
        reason.unwrap_or_default()
    }

    /// Asks the coordinator to do without this stage, and returns once it does.
    pub async fn drain(&self) {
        self.0.draining.send_replace(true);
        let (mut dismissed, mut claim) = (self.0.dismissed.subscribe(), self.0.claim.subscribe());
        tokio::select! {
            _ = dismissed.wait_for(|dismissed| *dismissed) => {}
            _ = claim.wait_for(Option::is_none) => {}
        }
    }
}

impl Shared {
    async fn greet(self: Arc<Self>, arrival: Arrival) {
        let peer = arrival.address();
        let link = match arrival.establish().await {
            Ok(link) => link,
            Err(error) => return tracing::warn!("refused {peer}: {error}"),
        };
        // They end with the link.
        let mut channels = JoinSet::new();
        while let Ok((purpose, channel)) = link.accept().await {
            while channels.try_join_next().is_some() {}
            let stage = self.clone();
            match purpose {
                Purpose::Control(claimant) => drop(tokio::spawn(stage.control(link.clone(), claimant, channel))),
                Purpose::Steps(generation) | Purpose::Verdicts(generation) => {
                    channels.spawn(async move { relay::deliver(&stage, generation, purpose, channel).await });
                }
                Purpose::Echo => drop(channels.spawn(channel.echo())),
                Purpose::Weights => {}
            }
        }
    }

    async fn control(self: Arc<Self>, coordinator: Link, claimant: Claimant, channel: Channel) {
        let ((mut replies, orders), mark) = (channel.split::<FromStage, ToStage>(), Arc::new(()));
        // A coordinator may come back, and a later holder of the lock takes over. Any other must wait for this one to go.
        let is_taken = self.claim.send_if_modified(|claim| {
            let yields = |old: &Claimant| old.incarnation == claimant.incarnation || old.term < claimant.term;
            if claim.as_ref().is_some_and(|(old, ..)| !yields(old)) {
                return false;
            }
            claim.replace((claimant, coordinator.clone(), mark.clone())).inspect(|(_, old, _)| old.close());
            true
        });
        if !is_taken {
            _ = replies.send(&FromStage::Busy).await;
            return replies.finish().await;
        }
        let error = session::obey(self.clone(), coordinator, replies, orders).await;
        self.claim.send_if_modified(|claim| claim.take_if(|(.., its)| Arc::ptr_eq(its, &mark)).is_some());
        tracing::info!("the coordinator has gone: {error}");
    }
}

//! A stage's port: it accepts links, decides which coordinator to obey, and hands on each channel.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_kernels::Backend;
use baton_topology::Store;
use baton_wire::{
    Arrival, Channel, Claimant, ClusterKey, Finding, FromStage, Link, Listener, Purpose, Question, StageInfo, ToStage,
};
use tokio::task::JoinSet;

use crate::Watchdog;
use crate::runtime::compute::{Compute, Device};
use crate::runtime::meter::Meter;
use crate::runtime::relay;
use crate::runtime::session;
use crate::runtime::shared::Shared;

/// Long enough for the coordinator to have heard why.
const LAST_REPORT: Duration = Duration::from_millis(200);

/// A coordinator that is alive acknowledges a heartbeat within this time.
const SIGN_OF_LIFE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Stage(Arc<Shared>);

impl Stage {
    /// `metrics` is where the caller serves [`metrics`](Self::metrics) over HTTP, if it does.
    pub fn new<B: Backend>(key: ClusterKey, device: Device<B>, store: Store, metrics: Option<SocketAddr>) -> Self {
        let info = StageInfo {
            pid: std::process::id(),
            incarnation: RandomState::new().hash_one(()),
            device: device.info.clone(),
            metrics,
        };
        let watchdog = Watchdog::default();
        let meter = Meter::new(info.device.memory_bytes);
        let compute = Compute::start(device, watchdog.clone());
        let inbox = Default::default();
        let draining = Default::default();
        let dismissed = Default::default();
        let broken = Default::default();
        let claim = Default::default();
        Self(Arc::new(Shared { key, info, store, compute, watchdog, meter, inbox, draining, dismissed, broken, claim }))
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        self.0.metrics()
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
        let mut dismissed = self.0.dismissed.subscribe();
        let mut claim = self.0.claim.subscribe();
        tokio::select! {
            _ = dismissed.wait_for(|dismissed| *dismissed) => {}
            _ = claim.wait_for(Option::is_none) => {}
        }
    }
}

impl Shared {
    async fn answer(self: Arc<Self>, channel: Channel) {
        let (mut findings, mut questions) = channel.split::<Finding, Question>();
        let Ok(question) = questions.receive().await else { return };
        let finding = match question {
            Question::Clock | Question::Ballast(_) => Finding::Clock(baton_wire::clock(Instant::now())),
            Question::Metrics => Finding::Metrics(self.metrics()),
            Question::Setup => Finding::Setup {
                info: self.info.clone(),
                socket_buffer_bytes: baton_wire::socket_buffer_bytes().unwrap_or(0),
            },
            Question::Link(address) => {
                Finding::Link(Link::test(&address, &self.key).await.map_err(|error| error.to_string()))
            }
        };
        _ = findings.send(&finding).await;
    }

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
                Purpose::Inspect => drop(channels.spawn(stage.answer(channel))),
                Purpose::Weights => {}
            }
        }
    }

    /// Whether it obeys a coordinator of another model. One that was killed keeps its link for a while, and doesn't count.
    async fn has_live_rival(&self, claimant: Claimant) -> bool {
        let claim = self.claim.borrow().clone();
        let Some((_, link, _)) = claim.filter(|(holder, ..)| holder.model != claimant.model) else { return false };
        let before = link.traffic().received_bytes;
        tokio::time::sleep(SIGN_OF_LIFE).await;
        link.traffic().received_bytes > before
    }

    async fn control(self: Arc<Self>, coordinator: Link, claimant: Claimant, channel: Channel) {
        let (mut replies, orders) = channel.split::<FromStage, ToStage>();
        let mark = Arc::new(());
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
            let is_rival = self.has_live_rival(claimant).await;
            _ = replies.send(&if is_rival { FromStage::OtherModel } else { FromStage::Busy }).await;
            return replies.finish().await;
        }
        let error = session::obey(self.clone(), coordinator, replies, orders).await;
        self.claim.send_if_modified(|claim| claim.take_if(|(.., its)| Arc::ptr_eq(its, &mark)).is_some());
        tracing::info!("the coordinator has gone: {error}");
    }
}

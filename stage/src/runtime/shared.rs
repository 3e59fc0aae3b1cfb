//! What the tasks of a stage's server share.

use std::sync::{Arc, OnceLock};

use baton_topology::Store;
use baton_wire::{Channel, Claimant, ClusterKey, Generation, Heartbeat, Link, StageInfo};
use tokio::sync::{mpsc, watch};

use crate::runtime::compute::{Arrived, Compute};
use crate::runtime::meter::{Holdings, Meter, Peer};
use crate::{Ledger, Watchdog};

pub struct Shared {
    pub key: ClusterKey,
    pub info: StageInfo,
    pub store: Store,
    pub compute: Compute,
    pub watchdog: Watchdog,
    pub meter: Meter,
    /// Of the generation being served.
    pub inbox: watch::Sender<Option<Inbox>>,
    pub draining: watch::Sender<bool>,
    pub dismissed: watch::Sender<bool>,
    pub broken: watch::Sender<Option<String>>,
    /// The coordinator that it obeys, and a mark of this claim.
    pub claim: watch::Sender<Option<(Claimant, Link, Arc<()>)>>,
}

impl Shared {
    pub fn heartbeat(&self) -> Heartbeat {
        let coordinator_link = self.claim.borrow().as_ref().map(|(_, link, _)| link.traffic());
        let inbox = self.inbox.borrow();
        Heartbeat {
            coordinator_link,
            counts: inbox.as_ref().map(|inbox| inbox.ledger.counts()).unwrap_or_default(),
            next_link: inbox.as_ref().and_then(|inbox| inbox.next.get()).map(Link::traffic),
            draining: *self.draining.borrow(),
            ..self.watchdog.heartbeat()
        }
    }

    pub fn metrics(&self) -> String {
        let heartbeat = self.heartbeat();
        self.meter.link(Peer::Next, heartbeat.next_link);
        self.meter.link(Peer::Coordinator, heartbeat.coordinator_link);
        let holdings = self.inbox.borrow().as_ref().map(Inbox::holdings).unwrap_or_default();
        self.meter.render(&heartbeat, &holdings)
    }
}

/// Where the server delivers a generation's channels.
#[derive(Clone)]
pub struct Inbox {
    pub generation: Generation,
    pub ledger: Ledger,
    /// The link to the next stage, once it is made.
    pub next: Arc<OnceLock<Link>>,
    pub layers: u32,
    pub kv_pages: u32,
    pub steps: mpsc::Sender<Arrived>,
    pub verdicts: mpsc::Sender<Channel>,
}

impl Inbox {
    pub fn holdings(&self) -> Holdings {
        let queued_steps = self.steps.max_capacity() - self.steps.capacity();
        Holdings { layers: self.layers, queued_steps, kv_pages: self.kv_pages, kv_pages_used: self.ledger.pages() }
    }
}

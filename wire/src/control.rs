//! The messages that set up and supervise a stage.

use std::net::SocketAddr;

use rkyv::{Archive, Deserialize, Serialize};

use crate::{
    Assignment, Block, Epoch, Generation, Inheritance, Manifest, MirrorCounts, Mirroring, ModelId, SequenceId,
};

/// The first message of every channel: what its opener will use it for.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// [`ToStage`] one way, [`FromStage`] the other, about one model. The stage obeys this coordinator until its last
    /// such channel closes.
    Control(Claimant, ModelId),
    /// Steps from the coordinator or the stage before.
    Steps(Generation),
    /// Verdicts back to the coordinator.
    Verdicts(Generation),
    /// One request from a stage to its coordinator, and the replies.
    Weights,
    /// Each number comes straight back, to time the link.
    Echo,
    /// One [`Question`](crate::Question) to a stage, and its finding.
    Inspect,
    /// Between two coordinators: their state, and the requests that one passes to the other.
    Peer,
    /// [`BlockBatch`](crate::BlockBatch)s for another stage's host cache. Each is answered once it is there.
    Mirror(ModelId),
    /// Lists of [`BlockRequest`](crate::BlockRequest)s to another stage's host cache, and a [`BlockReply`](crate::BlockReply) for each.
    Restore(ModelId),
}

/// A coordinator process.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Claimant {
    pub incarnation: u64,
    /// Higher for each coordinator that takes charge. With zero, it gets only stages that are free.
    pub term: u64,
    /// The first model that it was started with. Coordinators stand by for one another only if they agree in it.
    pub model: ModelId,
    /// Where other coordinators can reach it.
    pub peer_address: Option<SocketAddr>,
}

impl Claimant {
    /// Whether a stage leaves `holder` for this one.
    pub fn outranks(&self, holder: &Self) -> bool {
        self.term > holder.term
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum ToStage {
    /// The next piece of an MTP head file, for the assignment that follows.
    HeadBytes(Vec<u8>),
    /// For the assignment that follows. Without it, the caches begin empty.
    Inherit(Inheritance),
    /// Serve this, instead of whatever came before.
    Assign(Assignment),
    /// Get as ready for this as is possible without disturbing what is being served.
    Prepare(Assignment),
    /// Fetch as many of these as the cache has room for, until the next assignment.
    Prefetch(Manifest),
    /// Once all stages have loaded: get what is still lacking of the inheritance from these stages, within this time.
    Restore { donors: Vec<String>, limit_millis: u32 },
    /// It replaces the last. Its feeds end with the generation.
    Mirror(Mirroring),
    /// Stop serving, and keep the layers and their caches.
    Stop,
    /// Stop serving, and free the layers' memory for other models.
    Unload,
    /// The stage may skip this sequence's queued windows of this epoch and earlier ones.
    Cancel(SequenceId, Epoch),
    /// Time the link to the stage at this address.
    Measure(String),
    /// A stage that is draining is no longer needed.
    Dismiss,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum FromStage {
    Welcome(Box<StageInfo>),
    /// The stage obeys another coordinator.
    Busy,
    Prepared(Generation),
    /// The layers are loaded and the next stage is linked.
    Loaded(Generation),
    /// With the inherited blocks that it doesn't have.
    Restored(Generation, Vec<Block>),
    /// A move to that stage has caught up. Unless it `is_whole`, it has failed or has run out of time instead.
    Moved {
        plan: u64,
        address: String,
        is_whole: bool,
    },
    Failed(Generation, Fault),
    Heartbeat(Heartbeat),
    /// The round trip to an address, or nothing if there was no answer.
    Measured {
        address: String,
        micros: Option<u32>,
    },
}

/// Why a stage has given up on a generation.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum Fault {
    /// It can't reach the next stage, which may itself be well.
    NextStage(String),
    Own(String),
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct StageInfo {
    pub pid: u32,
    /// Random for each process, since in containers they all have one pid.
    pub incarnation: u64,
    /// Its version of Baton.
    pub release: String,
    pub device: DeviceInfo,
    /// Where it serves its metrics over HTTP, if it does.
    pub metrics: Option<SocketAddr>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct DeviceInfo {
    pub name: String,
    /// Devices of one kind give the same bits.
    pub kind: String,
    /// How many devices divide each layer among them.
    pub shards: u32,
    /// What the stage may spend on weights and KV pages, on each of them.
    pub memory_bytes: u64,
    /// A GPU's memory has no other use, so the KV cache may fill it.
    pub is_gpu: bool,
    /// Of each of them. Local stages that are all alike don't measure it.
    pub speed: Option<Speed>,
    /// A GPU stage's host, which can hold routed experts.
    pub host: Option<HostInfo>,
    /// Other stages may be counting on the same memory.
    pub machine: Option<Machine>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Machine {
    pub id: String,
    /// When the stage started, whatever its container allows.
    pub free_bytes: u64,
    /// The stage was given its part of that as a size, so it doesn't give way to others.
    pub is_fixed: bool,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct HostInfo {
    /// What all of the stage's ranks together may spend on experts.
    pub memory_bytes: u64,
    /// Of all the stage's CPU threads. It is measured if the cards' is.
    pub speed: Option<Speed>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Speed {
    /// Of weights, when a step has one row.
    pub bytes_per_second: f64,
    /// When it has many: with weights as they are stored, and in Q8_0.
    pub flops: [f64; 2],
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Heartbeat {
    pub counts: StageCounts,
    pub mirror: MirrorCounts,
    /// CUDA graphs made since the stage started, and launches of them.
    pub graph_captures: u64,
    pub graph_reuses: u64,
    /// How much longer than it could need the compute thread has spent on one layer.
    pub overdue_millis: u32,
    /// Bytes of weights still to be fetched or compared.
    pub bytes_to_fetch: u64,
    /// The share that is done of the fetch, or else of the load, that is under way.
    pub progress: Option<f32>,
    /// How late this heartbeat is, which shows that the process is being kept from running.
    pub late_micros: u32,
    /// Of its links, as it counts them: only a sender knows what was lost.
    pub coordinator_link: Option<Traffic>,
    pub next_link: Option<Traffic>,
    /// The stage has been asked to end, and waits to be dismissed.
    pub draining: bool,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct StageCounts {
    pub sequences: u32,
    /// Verify windows that have been neither retired nor trimmed.
    pub checkpoints: u32,
}

/// A link's figures since it was made, as one end counts them.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Traffic {
    /// Smoothed.
    pub round_trip_micros: u32,
    pub least_round_trip_micros: u32,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub sent_packets: u64,
    pub lost_packets: u64,
}

impl Traffic {
    /// What was added after `earlier`. A count that has fallen belongs to a new link.
    pub fn since(self, earlier: Self) -> Self {
        let earlier = if self.sent_bytes < earlier.sent_bytes { Self::default() } else { earlier };
        Self {
            round_trip_micros: self.round_trip_micros,
            least_round_trip_micros: self.least_round_trip_micros,
            sent_bytes: self.sent_bytes - earlier.sent_bytes,
            received_bytes: self.received_bytes.saturating_sub(earlier.received_bytes),
            sent_packets: self.sent_packets.saturating_sub(earlier.sent_packets),
            lost_packets: self.lost_packets.saturating_sub(earlier.lost_packets),
        }
    }
}

//! The messages that set up and supervise a stage.

use std::ops::Range;

use rkyv::{Archive, Deserialize, Serialize};

use crate::{Epoch, Generation, SequenceId};

/// The first message of every channel: what the dialler will use it for.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// [`ToStage`] one way, [`FromStage`] the other. The stage serves this generation until the channel closes.
    Control(Generation),
    /// Steps from the coordinator or the stage before.
    Steps(Generation),
    /// Verdicts back to the coordinator.
    Verdicts(Generation),
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum ToStage {
    /// The next piece of an MTP head file, for the assignment that follows.
    HeadBytes(Vec<u8>),
    Assign(Assignment),
    /// The stage may skip this sequence's queued windows of this epoch and earlier ones.
    Cancel(SequenceId, Epoch),
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum FromStage {
    Welcome(StageInfo),
    /// Another coordinator is using the stage.
    Busy,
    /// The layers are loaded and the next stage is linked.
    Loaded,
    Heartbeat(StageCounts),
    /// The stage has given up on this generation, for the reason given.
    Failed(String),
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct StageInfo {
    pub pid: u32,
    pub device: DeviceInfo,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct DeviceInfo {
    pub name: String,
    /// How many devices divide each layer among them.
    pub shards: u32,
    /// What the stage may spend on weights and KV pages, on each of them.
    pub memory_bytes: u64,
    /// A GPU's memory has no other use, so the KV cache may fill it.
    pub is_gpu: bool,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct StageCounts {
    pub sequences: u32,
    /// Verify windows that have been neither retired nor trimmed.
    pub checkpoints: u32,
    /// CUDA graphs made in this generation, and launches of them.
    pub graph_captures: u64,
    pub graph_reuses: u64,
}

/// A stage's share of the model.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Assignment {
    pub model: ModelSource,
    /// The text of the coordinator's `config.json`, so that every stage works from the same one.
    pub config: String,
    pub layers: Range<u32>,
    pub quantization: Quantization,
    pub kv_pages: u32,
    /// Zero unless the model has recurrent layers.
    pub state_slots: u32,
    /// Draft with the MTP head that the checkpoint itself holds.
    pub native_mtp: bool,
    /// The most tokens that one step will hold.
    pub max_step_tokens: u32,
    /// The stage to send steps on to. The terminal stage has none.
    pub next: Option<String>,
}

/// Where a stage finds the weights.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum ModelSource {
    /// An absolute path, which must exist on the stage's host.
    Folder(String),
    Hub {
        id: String,
        commit: String,
    },
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quantization {
    /// Weights keep the checkpoint's type.
    #[default]
    None,
    /// Blocks of 32 eight-bit weights with one F16 scale.
    Q8_0,
}

//! Where a model's tensors lie, and how a stage asks the coordinator for them.

use rkyv::{Archive, Deserialize, Serialize};

/// The tensors that a stage is to have, as the coordinator found them.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Manifest {
    pub model: ModelSource,
    /// All of the checkpoint's, so that together they identify it.
    pub files: Vec<WeightFile>,
    pub tensors: Vec<TensorEntry>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum ModelSource {
    /// An absolute path on the coordinator's host.
    Folder(String),
    Hub {
        id: String,
        commit: String,
    },
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct WeightFile {
    pub name: String,
    /// Changes whenever the bytes may have: the hub's hash of the file, or a local file's inode, size and time.
    pub version: String,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct TensorEntry {
    /// With the usual prefix, and as its file has it.
    pub name: String,
    pub stored_name: String,
    /// As safetensors names it.
    pub dtype: String,
    pub shape: Vec<u64>,
    /// An index into the manifest's files, and the tensor's place in that one.
    pub file: u32,
    pub start: u64,
    pub bytes: u64,
}

/// The only message that a stage sends on a weights channel.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum WeightRequest {
    /// A range of one of the manifest's files.
    Bytes { file: u32, start: u64, bytes: u64 },
    /// The SHA-256 of a tensor. It is empty if the coordinator's own disk doesn't have that.
    Digest { tensor: String },
}

/// A request is answered with pieces, and then one of the others.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum WeightReply {
    Piece(Vec<u8>),
    End,
    Failed(String),
}

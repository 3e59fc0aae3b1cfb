//! Baton's messages, and the mutually authenticated QUIC links that carry them.

mod assignment;
mod blocks;
mod control;
mod frame;
mod grammar;
mod ids;
mod inputs;
mod inspect;
mod key;
mod lanes;
mod link;
mod params;
mod step;
mod step_channel;
mod transport;
mod weights;

pub use assignment::{Assignment, CacheDtype, Quantization};
pub use blocks::{
    Block, BlockBatch, BlockCopy, BlockKind, BlockReply, BlockRequest, ContentId, Feed, Inheritance, MirrorCounts,
    Mirroring, Sealed,
};
pub use control::{
    Claimant, DeviceInfo, Fault, FromStage, Heartbeat, HostInfo, Machine, Purpose, Speed, StageCounts, StageInfo,
    ToStage, Traffic,
};
pub use frame::{MAX_FRAME_BYTES, Message, Receiver, Sender};
pub use grammar::{GRAMMAR_STACK_BYTES, MAX_GRAMMAR_BYTES, Vocabulary, grammar_problem};
pub use ids::{AdapterSlot, Epoch, Generation, ModelId, PageId, Position, SequenceId, StateSlot, StepId, Token};
pub use inputs::{AdapterPiece, FloatType, MAX_STEP_SOURCES, Picture, Source, SpanInputs};
pub use inspect::{Finding, LinkTest, Question, Stamp, Stamped, clock};
pub use key::ClusterKey;
pub use link::{Arrival, Channel, Link, Listener};
pub use params::{Dry, Labels, LogitsParams, Penalties, Phase, Pooling, RequestParams, SequenceStart, Thinking};
pub use step::{
    Alternative, Command, Draft, KernelTiming, Outcome, Sampling, Scored, Span, SpanKind, StageTime, StateUse, Step,
    Verdict, WindowPages,
};
pub use step_channel::{AbridgedStep, StepReceiver, StepSender};
pub use transport::socket_buffer_bytes;
pub use weights::{Manifest, ModelSource, TensorEntry, WeightFile, WeightReply, WeightRequest};

/// Peers must agree on this exactly. Any change to a message's layout or meaning raises it, and so does any change
/// to the bits that a stage computes. So releases that share it can serve side by side.
pub const PROTOCOL_VERSION: u32 = 5;

/// Token slots in one KV page.
pub const PAGE_TOKENS: usize = 16;

/// The most drafts that a sequence with recurrent state may have in flight: each one's inputs are logged with the state.
pub const MAX_UNSETTLED_TOKENS: usize = 32;

/// Why a link could not be made or used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the cluster key has {0} characters and needs 32 or more; make one with `baton keygen`")]
    ShortKey(usize),
    #[error("the peer has a different cluster key; give every process the same one")]
    WrongKey,
    #[error(
        "the peer speaks protocol version {theirs} and this process version {ours}; these two releases can't be mixed"
    )]
    WrongVersion { ours: u32, theirs: u32 },
    #[error("cannot listen on {address}: {reason}; choose another address or port")]
    Listen { address: std::net::SocketAddr, reason: std::io::Error },
    #[error("{0}")]
    Unreachable(String),
    #[error("the link closed: {0}")]
    Closed(String),
    #[error("a message of {0} bytes is over the limit of {MAX_FRAME_BYTES}")]
    TooLarge(usize),
    #[error("malformed message: {0}")]
    Malformed(String),
    #[error("cannot set up TLS: {0}")]
    Tls(String),
}

impl Error {
    /// The link's error types hide their cause behind a generic message, so this reports the innermost one.
    fn closed(error: impl std::error::Error) -> Self {
        let mut cause: &dyn std::error::Error = &error;
        while let Some(deeper) = cause.source() {
            cause = deeper;
        }
        Self::Closed(cause.to_string())
    }

    fn tls(error: impl std::fmt::Display) -> Self {
        Self::Tls(error.to_string())
    }
}

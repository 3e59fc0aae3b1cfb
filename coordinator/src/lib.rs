//! The coordinator: everything between a client's request and the steps that go down the pipeline.
//!
//! A request enters by `http` or `grpc`, becomes tokens in `text`, and is checked and queued by the [`Engine`]. The `pipeline`
//! task asks the [`scheduler`] for steps, sends them, and feeds it the verdicts. The tokens that result reach the
//! request's [`Answer`], which turns them back into text.

mod answer;
mod engine;
mod grpc;
pub mod http;
mod lanes;
pub mod monitor;
mod pipeline;
mod prepare;
mod quota;
mod request;
mod sampler;
pub mod scheduler;
mod text;
mod trace;

use std::path::PathBuf;
use std::time::Duration;

pub use answer::{Answer, Ending, Piece, TokenScore, Usage};
use baton_topology::membership::Roster;
use baton_wire::{ClusterKey, Quantization};
pub use engine::Engine;
pub use pipeline::{Model, StageStatus, State, Status, Supervisor};
pub use request::{Caller, Chat, Prompt, Refusal, Request, Shape, ToolChoice};
pub use sampler::Sampler;
pub use text::{ChatOptions, Part, Parts, Tool, ToolFormat};

/// How to run a model.
pub struct Options {
    /// Under another name, the same checkpoint is another model to clients.
    pub served_model_name: Option<String>,
    /// A branch, tag or commit of a model on the hub.
    pub revision: Option<String>,
    pub quantization: Quantization,
    pub speculate: scheduler::Speculate,
    pub draft_tokens: Option<u8>,
    /// Used instead of the checkpoint's own head, if it has one.
    pub mtp_head: Option<PathBuf>,
    pub prefix_cache: bool,
    /// The model's own limit by default, or less if the KV cache is smaller.
    pub max_model_len: Option<usize>,
    pub max_sequences: usize,
    /// By default 512, and on GPUs up to 4,096 as their memory allows.
    pub max_step_tokens: Option<usize>,
    /// By default, what the stages' memory allows, up to the larger of 65,536 and the context length.
    pub kv_cache_tokens: Option<usize>,
    /// How many layers each stage is to have, instead of the planner's cut.
    pub split: Option<Vec<usize>>,
    /// A request that has not ended after this long fails, unless it asks for less.
    pub request_timeout: Option<Duration>,
    pub chat: ChatOptions,
}

/// Where a pipeline's stages come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// Processes that are started again when they end, and so are waited for.
    Local,
    /// All are used, in order. After a loss, those that remain are.
    Listed,
    /// The planner chooses among them.
    Discovered { min_stages: usize },
}

/// Where to run it.
pub struct Cluster {
    pub roster: tokio::sync::watch::Receiver<Roster>,
    pub source: Source,
    pub key: ClusterKey,
    /// A stage that is silent for this long is lost.
    pub stage_timeout: Duration,
    /// How long requests wait while no plan fits.
    pub recovery_timeout: Duration,
}

/// Why a model can't be served.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] baton_topology::Error),
    #[error("{0}")]
    Options(String),
    #[error("stage {address}: {reason}")]
    Stage { address: String, reason: String },
}

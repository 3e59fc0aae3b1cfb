//! Where a model's bytes lie (files, GGUF, the hub and the weight cache), and where it goes (planner and membership).

mod adapter;
mod bpe;
pub mod discovery;
mod dtype;
mod files;
mod gguf;
mod http;
mod hub;
mod layout;
pub mod membership;
mod mtp;
pub mod planner;
mod reading;
mod tensors;
mod tiktoken;
mod weights;

use std::path::{Path, PathBuf};

pub use adapter::Adapter;
pub use bpe::byte_letters;
pub use dtype::Dtype;
pub use files::{ModelFiles, read_text};
pub use http::{http_client, http_client_trusting};
pub use hub::{cache_folder, downloading};
pub use layout::{Described, Element, Layout, Scaling, value_names};
pub use mtp::MtpHead;
pub use reading::Sink;
pub use tensors::{Tensor, TensorFile};
pub use tiktoken::tiktoken_as_json;
pub use weights::{Checkpoint, Need, Store, Supplier, Weights};

/// Each of these reads as one line that says what to do.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a folder, a GGUF file or a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct")]
    NoSuchModel(String),
    #[error(
        "{model} has no {file}; Baton needs config.json, tokenizer.json and every safetensors shard, or every part of a GGUF model. It reads no pytorch_model.bin: convert that, or name the hub's conversion with --revision refs/pr/N"
    )]
    MissingFile { model: String, file: String },
    #[error("{}: {reason}", path.display())]
    Io { path: PathBuf, reason: std::io::Error },
    #[error("{file} cannot be read ({reason}); correct it, or if it was downloaded, delete it and fetch it again")]
    Damaged { file: String, reason: String },
    #[error(transparent)]
    Spec(#[from] baton_model::Error),
    #[error("{what} is not supported; {instead}")]
    Unsupported { what: String, instead: &'static str },
    #[error("{0}; the weights don't belong with the model's config")]
    Mismatch(String),
    #[error("{0}")]
    Hub(String),
    #[error(
        "cannot fetch a part of {0}, since the server sends only whole files; download the model, or check HF_ENDPOINT"
    )]
    NoRanges(String),
    #[error("--revision {0}")]
    Revision(&'static str),
    #[error("{0}")]
    Head(String),
    #[error("cannot fetch the weights: {0}")]
    Fetch(String),
    #[error("{0}")]
    Cache(String),
    /// Weights that are not those which the coordinator started with.
    #[error("{0}")]
    Different(String),
    #[error("cannot split {layers} layers over {stages} stages; use 1 to {most} stages")]
    StageCount { layers: usize, stages: usize, most: usize },
    #[error("--split must give the last stage at least {layers} layers, since their KV caches are shared")]
    SharedCache { layers: usize },
    #[error("--split needs one count of layers for each stage, and they must add up to {layers}")]
    Split { layers: usize },
    #[error("--host-experts asks for more layers with routed experts than the {layers} that this model has")]
    HostExperts { layers: usize },
}

impl Error {
    fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        |reason| Self::Io { path: path.to_owned(), reason }
    }
}

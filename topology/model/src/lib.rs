//! A model as data: an embedding, a list of typed layers and a head.
//!
//! A family turns a `config.json` into a [`ModelSpec`]. Tensor names and shapes, memory, cost, tensor parallelism and the
//! cache's layout all follow from that, and a stage runs it.

mod adapters;
mod embedding;
mod encoder;
mod experts;
mod families;
mod feed_forward;
mod footprint;
mod head;
mod hyper;
mod keys;
mod kv_sharing;
mod layer;
mod layer_embedding;
mod layer_tables;
mod limits;
mod mixer;
mod mlp;
mod mtp;
mod names;
mod parameters;
mod quantization;
mod rank;
mod rope;
mod spec;
mod storage;
mod weights;

pub use adapters::AdapterRoom;
pub use embedding::{Embedding, Positions};
pub use experts::{Branches, Choice, ExpertMatrix, ExpertWeights, Experts, Interleaved, Routing, Scoring};
pub use families::{
    config_for_context, config_with_head, config_with_tied_head, config_with_vision, has_gguf, has_vision_tower,
    is_head_config,
};
pub use feed_forward::FeedForward;
pub use footprint::{Drafting, Footprint, LoadOptions, Room, Work};
pub use head::{Head, Output};
pub use hyper::HyperConnection;
pub use layer::{Block, Layer, NormPlace};
pub use layer_embedding::LayerEmbedding;
pub use layer_tables::LayerTables;
pub use limits::{MAX_EXPERTS, MAX_HEAD_DIM, MAX_INDEX_VALUES, MAX_LATENT_DIM, MAX_LAYERS, MAX_STREAMS};
pub use mixer::{
    Attention, Cache, CompressedAttention, CompressorWeights, GatedDelta, Indexer, LatentAttention, Mixer, Pair,
    RelativeBias,
};
pub use mlp::{Activation, Mlp};
pub use names::{EMBEDDING, EMBEDDING_COPIES, LM_HEAD, LOGITS_BIAS, canonical_name};
pub use parameters::Parameters;
pub use rank::Rank;
pub use rope::Rope;
pub use spec::{Assistant, Encoder, ModelSpec, Mtp, Resizing, Vision};
pub use storage::{GGUF_KEY, Quantizer, Qweight, Storage, Widths};
pub use weights::{Forms, Linear, Norm, Scope, Weight};

/// Each of these reads as one line that says what to do.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("config.json is not valid: {0}")]
    Config(String),
    #[error("{what} is not supported; {instead}")]
    Unsupported { what: String, instead: &'static str },
    #[error("this model's heads and experts can't be divided among {ranks} devices; give a stage any of {fitting:?}")]
    Ranks { ranks: usize, fitting: Vec<usize> },
}

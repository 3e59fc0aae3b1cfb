//! The half of a layer that looks at earlier tokens.

mod attention;
mod cache;
mod compressed;
mod delta;
mod indexer;
mod latent;

pub use attention::{Attention, RelativeBias};
pub use cache::Cache;
pub use compressed::{CompressedAttention, CompressorWeights};
pub use delta::{GatedDelta, Pair};
pub use indexer::Indexer;
pub use latent::LatentAttention;

use crate::{Error, Forms, Rank, Rope, Scope};

#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    Attention(Attention),
    Latent(LatentAttention),
    Compressed(CompressedAttention),
    GatedDelta(GatedDelta),
}

impl Attention {
    pub(crate) fn with_window(&self, window: Option<usize>) -> Mixer {
        Mixer::Attention(Self { window, ..self.clone() })
    }
}

impl Mixer {
    pub fn rope(&self) -> Option<&Rope> {
        match self {
            Self::Attention(attention) => attention.rope.as_ref(),
            Self::Latent(latent) => Some(&latent.rope),
            Self::Compressed(compressed) => Some(&compressed.rope),
            Self::GatedDelta(_) => None,
        }
    }

    /// The layer whose cache it reads, if it has none of its own.
    pub fn keys_from(&self) -> Option<usize> {
        if let Self::Attention(attention) = self { attention.keys_from } else { None }
    }

    /// The first holds its keys and values, or its state. An encoder keeps nothing from one step to the next,
    /// and nor does a layer that shares another's cache.
    pub fn caches(&self) -> Vec<Cache> {
        match self {
            Self::Attention(it) if !it.is_causal || it.keys_from.is_some() => Vec::new(),
            Self::Attention(it) => vec![Cache::keys(it.head_dim, 2 * it.kv_heads, it.window)],
            Self::Latent(latent) => latent.caches(),
            Self::Compressed(compressed) => compressed.caches(),
            Self::GatedDelta(delta) => vec![Cache::Recurrent { values: delta.state_values() }],
        }
    }

    /// The multiply-adds for one token that has `context` tokens to look at, and the cached values that it reads.
    pub fn attended(&self, context: usize) -> [f64; 2] {
        let (tokens, multiply_adds, values) = match self {
            Self::Attention(attention) => {
                let seen = attention.window.map_or(context, |window| context.min(window));
                (seen, 2 * attention.heads * attention.head_dim, attention.cached_values())
            }
            Self::Latent(latent) => return latent.attended(context),
            Self::Compressed(compressed) => return compressed.attended(context),
            // The state meets the key, is updated, and meets the query.
            Self::GatedDelta(delta) => (1, 3 * delta.values() * delta.key_dim, delta.values() * delta.key_dim),
        };
        [multiply_adds, values].map(|each| tokens as f64 * each as f64)
    }

    /// A mixer of the size of that rank's share, if the heads divide.
    pub(crate) fn share(&self, rank: Rank) -> Option<Self> {
        match self {
            Self::Attention(attention) => attention.share(rank).map(Self::Attention),
            Self::Latent(latent) => latent.share(rank).map(Self::Latent),
            Self::Compressed(compressed) => compressed.share(rank).map(Self::Compressed),
            Self::GatedDelta(delta) => delta.share(rank).map(Self::GatedDelta),
        }
    }

    pub(crate) fn tensors(&self, scope: &Scope) -> Vec<Forms> {
        match self {
            Self::Attention(attention) => attention.tensors(scope),
            Self::Latent(latent) => latent.tensors(scope),
            Self::Compressed(compressed) => compressed.tensors(scope),
            Self::GatedDelta(delta) => delta.tensors(scope),
        }
    }

    /// About how many F32 values of working space a GPU needs for each row of a step.
    pub(crate) fn working_values(&self) -> usize {
        match self {
            Self::Attention(attention) => 4 * attention.heads * attention.head_dim + attention.cached_values(),
            Self::Latent(latent) => {
                4 * latent.heads * (latent.head_dim() + latent.rank())
                    + latent.indexer.map_or(0, |it| it.working_values())
            }
            Self::Compressed(compressed) => compressed.working_values(),
            Self::GatedDelta(delta) => 4 * (delta.key_heads * delta.key_dim + delta.values()),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match self {
            Self::Attention(attention) => attention.check(),
            Self::Latent(latent) => latent.check(),
            Self::Compressed(compressed) => compressed.check(),
            Self::GatedDelta(delta) => delta.check(),
        }
    }
}

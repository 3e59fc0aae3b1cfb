//! How tensors get from where they are to the stage that needs them.
//!
//! The coordinator opens the [`Checkpoint`] and gives each stage a manifest of its own tensors. The stage's [`Store`]
//! finds each on its own disk, or fetches it into its cache from the hub or else from the coordinator.

mod cache;
mod check;
mod checkpoint;
mod fetch;
mod found;
mod shards;
mod store;
#[cfg(test)]
mod tests;

pub use checkpoint::Checkpoint;
pub use store::{Need, Store, Weights};

use crate::{Error, Sink};

/// The coordinator's copy of the tensors. Both calls block.
pub trait Supplier: Sync {
    /// A range of one of the manifest's files.
    fn read(&self, file: u32, start: u64, bytes: u64, sink: Sink) -> Result<(), Error>;
    /// A tensor's SHA-256, unless the coordinator would have to download the tensor for it.
    fn digest(&self, tensor: &str) -> Result<Option<Vec<u8>>, Error>;
}

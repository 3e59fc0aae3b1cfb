//! The forward pass: a stage's layers and their weights, over any back end and any number of tensor-parallel ranks.

pub mod ffn;
pub mod latent;
pub mod layer;
pub mod mixer;
pub mod shards;
pub mod source;
pub mod stopwatch;
pub mod trunk;
pub mod weights;

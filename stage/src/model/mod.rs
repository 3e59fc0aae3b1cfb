//! The forward pass: a stage's layers and their weights, over any back end and any number of tensor-parallel ranks.

mod activation_order;
pub mod assistant;
pub mod caches;
mod embedding;
pub mod experts;
mod feed_forward;
pub mod followers;
pub mod layer;
mod layer_embedding;
pub mod layouts;
pub mod loader;
pub mod mixer;
mod mlp;
mod norm;
mod projection;
mod qweight;
pub mod residual;
pub mod shards;
mod source;
pub mod stopwatch;
mod stored;
pub mod streams;
mod taps;
pub mod tower;
pub mod trunk;
pub mod workspace;

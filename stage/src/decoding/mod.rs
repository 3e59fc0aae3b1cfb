//! What only the terminal stage does: logits processors, sampling, pooling, and speculative decoding's verifier and
//! drafter.

pub mod assistant;
pub mod drafter;
mod join;
pub mod logits;
mod path;
pub mod pooling;
pub mod requests;
mod shortlist;
pub mod terminal;
pub mod verdict;

//! The real scheduler and real stages in one process, on tiny checkpoints, with a seeded order of events.

mod assistant;
mod cache_types;
mod checkpoints;
mod draft_model;
mod eagle3;
mod families;
mod forced_drafts;
mod formats;
mod gpu;
mod harness;
mod host_experts;
mod mtp;
mod pinned_bits;
mod request_params;
mod same_answer;
mod shards;
#[path = "../skip/mod.rs"]
mod skip;
mod trees;

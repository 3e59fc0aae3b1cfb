//! The stage processes that the coordinator knows of: a control connection to each, their health, and their links.

mod aliases;
pub mod connection;
mod health;
pub mod hosts;
pub mod identity;
mod status;

use std::time::Duration;

use baton_topology::membership::Roster;
use baton_wire::ClusterKey;
pub use health::LinkRates;
pub use status::{StageStatus, State, Status};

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

/// Where a model runs.
pub struct Cluster {
    pub roster: tokio::sync::watch::Receiver<Roster>,
    pub source: Source,
    pub key: ClusterKey,
    /// A stage that is silent for this long is lost.
    pub stage_timeout: Duration,
    /// How long requests wait while no plan fits.
    pub recovery_timeout: Duration,
}

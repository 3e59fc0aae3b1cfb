//! A stage as a server: its connections, the thread that runs steps in order, and what it reports about itself.

pub mod compute;
pub mod executor;
pub mod fetch;
pub mod meter;
pub mod relay;
pub mod server;
pub mod session;
pub mod shared;

//! The `baton` binary as its users meet it: real processes, QUIC and HTTP, all on loopback.

mod access;
mod api;
#[cfg(feature = "etcd")]
mod etcd;
mod failover;
#[cfg(target_arch = "x86_64")]
mod gpu;
mod harness;
mod lifecycle;
mod network;
mod operations;
mod plan;
mod smollm2;
mod startup;
mod streams;
mod weights;

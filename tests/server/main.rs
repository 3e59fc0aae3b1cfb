//! The `baton` binary as its users meet it: real processes, QUIC and HTTP, all on loopback.

mod api;
#[cfg(target_arch = "x86_64")]
mod gpu;
mod harness;
mod lifecycle;
mod smollm2;
mod startup;

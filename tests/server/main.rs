//! The `baton` binary as its users meet it: real processes, QUIC and HTTP, all on loopback.

mod api;
mod harness;
mod lifecycle;
mod smollm2;
mod startup;

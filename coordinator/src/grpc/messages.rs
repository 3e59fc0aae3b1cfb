//! The messages of `proto/mlx_engine.proto`, as `build.rs` generates them.

include!(concat!(env!("OUT_DIR"), "/mlx.grpc.engine.rs"));

//! Generates the gRPC messages. protox parses their file, so the build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["mlx_engine.proto"], ["proto"])?;
    Ok(prost_build::Config::new().btree_map(["."]).compile_fds(files)?)
}

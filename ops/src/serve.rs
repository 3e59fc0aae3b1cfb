//! `baton serve`.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use baton_coordinator::http::{self, Api, Keys};

use crate::cli::secrets::api_keys;
use crate::host::{cores, parse_seconds};
use crate::pipeline::{EngineArgs, Load, describe_split};

/// The work is light, and the cores are often a stage's too.
const MAX_HTTP_THREADS: usize = 4;

/// How long replies that are complete may take to reach their clients as the server ends.
const LAST_REPLIES: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id, a folder or a GGUF file
    model: String,
    /// The address to serve HTTP on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// Its port; 0 picks a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// What clients call the model [default: MODEL]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// Also serve the SMG gateway's gRPC protocol, on this port; 0 picks a free one
    #[arg(long, value_name = "PORT")]
    grpc_port: Option<u16>,
    /// Require this key, or one of several, for all but the health checks. Repeat it, or separate keys by commas
    #[arg(long, value_name = "KEY", env = "BATON_API_KEY", hide_env_values = true, value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file of further keys, one to a line
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Let pages from these origins, or from `*`, call the server from a browser [default: none]
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allowed_origins: Vec<String>,
    /// After SIGTERM, how long the requests in hand have to finish
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = parse_seconds)]
    drain_timeout: Duration,
    #[command(flatten)]
    engine: EngineArgs,
}

fn listen(host: &str, port: u16, flag: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind((host, port))
        .map_err(|error| anyhow!("cannot listen on {host}:{port}: {error}; choose another {flag} or --host"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub fn main(args: Args) -> Result<()> {
    let Args {
        model,
        host,
        port,
        grpc_port,
        served_model_name,
        api_key,
        api_key_file,
        allowed_origins,
        drain_timeout,
        engine,
    } = args;
    let keys = api_keys(api_key, api_key_file)?;
    // First, so that a port in use doesn't come to light only after a long download.
    let (listener, grpc) =
        (listen(&host, port, "--port")?, grpc_port.map(|port| listen(&host, port, "--grpc-port")).transpose()?);
    let (address, grpc_address) = (listener.local_addr()?, grpc.as_ref().map(TcpListener::local_addr).transpose()?);
    if is_exposed(address, &keys) {
        tracing::warn!("anyone who can reach {address} can use the model and replan the cluster; set --api-key");
    }

    // HTTP has threads of its own, so that no client can keep the pipeline's steps and heartbeats waiting.
    let threads = (cores() / 2).clamp(1, MAX_HTTP_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let name = served_model_name.unwrap_or(model.clone());
    let api = Arc::new(Api {
        engine: OnceLock::new(),
        name,
        root: model.clone(),
        keys: Keys::new(&keys),
        origins: allowed_origins,
    });
    let finish = runtime
        .block_on(async { http::start(listener.try_into()?, grpc.map(TryInto::try_into).transpose()?, api.clone()) })?;
    tracing::info!("listening on http://{address}");
    grpc_address.inspect(|address| tracing::info!("serving gRPC on {address}"));

    engine.run(&model, Load::ManyStreams, drain_timeout, async |engine, _| {
        let engine = api.engine.get_or_init(|| engine);
        loop {
            engine.readiness(true).await;
            tracing::info!("ready: {}, context of {} tokens", describe_split(engine), engine.status().max_model_len);
            engine.readiness(false).await;
        }
    })?;
    _ = runtime.block_on(async { tokio::time::timeout(LAST_REPLIES, finish).await });
    runtime.shutdown_background();
    Ok(())
}

fn is_exposed(address: SocketAddr, keys: &[String]) -> bool {
    keys.is_empty() && !address.ip().to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_beyond_loopback_with_no_key_is_exposed() {
        let exposed = |address: &str| is_exposed(address.parse().unwrap(), &[]);
        assert_eq!(["0.0.0.0:1", "[::]:1", "127.0.0.2:1", "[::1]:1"].map(exposed), [true, true, false, false]);
        assert!(!is_exposed("0.0.0.0:1".parse().unwrap(), &["key".into()]));
    }
}

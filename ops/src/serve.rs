//! `baton serve`.

use std::net::{TcpListener, ToSocketAddrs};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use baton_coordinator::http::Api;
use baton_coordinator::start_server;

use crate::access::AccessArgs;
use crate::host::{cores, parse_seconds};
use crate::pipeline::{EngineArgs, Load, describe_split};

/// The work is light, and the cores are often a stage's too.
const MAX_HTTP_THREADS: usize = 4;

/// How long replies that are complete may take to reach their clients as the server ends.
const LAST_REPLIES: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct ServeArgs {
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
    /// After SIGTERM, how long the requests in hand have to finish
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = parse_seconds)]
    drain_timeout: Duration,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

fn listen(host: &str, port: u16, flag: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind((host, port))
        .map_err(|error| anyhow!("cannot listen on {host}:{port}: {error}; choose another {flag} or --host"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub fn main(args: ServeArgs) -> Result<()> {
    let ServeArgs { model, host, port, grpc_port, served_model_name, drain_timeout, access, mut engine } = args;
    let addresses = (&*host, port).to_socket_addrs();
    let addresses = addresses.with_context(|| format!("cannot listen on {host}:{port}; choose another --host"))?;
    let access = access.open(&host, addresses.map(|address| address.ip()))?;
    engine.served_model_name = served_model_name.clone();
    // First, so that a port in use doesn't come to light only after a long download.
    let listener = listen(&host, port, "--port")?;
    let grpc = grpc_port.map(|port| listen(&host, port, "--grpc-port")).transpose()?;
    let address = listener.local_addr()?;
    let grpc_address = grpc.as_ref().map(TcpListener::local_addr).transpose()?;

    // HTTP has threads of its own, so that no client can keep the pipeline's steps and heartbeats waiting.
    let threads = (cores() / 2).clamp(1, MAX_HTTP_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let name = served_model_name.unwrap_or(model.clone());
    let api = Arc::new(Api { engine: OnceLock::new(), name, root: model.clone(), access, intake: Default::default() });
    let finish = runtime.block_on(async {
        start_server(listener.try_into()?, grpc.map(TryInto::try_into).transpose()?, api.clone())
    })?;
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

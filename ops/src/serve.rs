//! `baton serve`.

use std::net::TcpListener;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use baton_coordinator::http::{self, Api};

use crate::host::{cores, parse_seconds};
use crate::pipeline::{EngineArgs, Load, describe_split};

/// The work is light, and the cores are often a stage's too.
const MAX_HTTP_THREADS: usize = 4;

/// How long replies that are complete may take to reach their clients as the server ends.
const LAST_REPLIES: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id or a folder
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
    /// Require this bearer token on the routes under /v1, and to replan
    #[arg(long, value_name = "KEY", env = "BATON_API_KEY", hide_env_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// After SIGTERM, how long the requests in hand have to finish
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = parse_seconds)]
    drain_timeout: Duration,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn main(args: Args) -> Result<()> {
    let Args { model, host, port, served_model_name, api_key, drain_timeout, engine } = args;
    // First, so that a port in use doesn't come to light only after a long download.
    let listener = TcpListener::bind((host.as_str(), port))
        .map_err(|error| anyhow!("cannot listen on {host}:{port}: {error}; choose another --port or --host"))?;
    listener.set_nonblocking(true)?;
    let url = format!("http://{}", listener.local_addr()?);

    // HTTP has threads of its own, so that no client can keep the pipeline's steps and heartbeats waiting.
    let threads = (cores() / 2).clamp(1, MAX_HTTP_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let name = served_model_name.unwrap_or(model.clone());
    let api = Arc::new(Api { engine: OnceLock::new(), name, root: model.clone(), key: api_key });
    let finish = runtime.block_on(async { http::start(listener.try_into()?, api.clone()) })?;
    tracing::info!("listening on {url}");

    engine.run(&model, Load::ManyStreams, drain_timeout, async |engine| {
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

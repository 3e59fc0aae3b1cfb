//! What `run` and `serve` share: the engine's flags, and bringing a pipeline up and down around a piece of work.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_coordinator::scheduler::Speculate;
use baton_coordinator::{Cluster, Engine, Model, Options};
use baton_wire::{ClusterKey, Quantization};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use crate::device::Choice;
use crate::host::{self, parse_count};
use crate::local::{LocalStage, Recipe};

#[derive(clap::Args)]
#[command(next_help_heading = "Engine options")]
pub struct EngineArgs {
    /// Start this many stage processes on this machine [default: one for each GPU or --device; on the CPU, 2 for run]
    #[arg(long, value_name = "N", value_parser = parse_count::<4096>)]
    stages: Option<usize>,
    /// auto, cpu, cuda:N, or cuda:N,M,... to shard a stage over several GPUs; repeat it for each local stage
    #[arg(long, default_value = "auto", env = "BATON_DEVICE")]
    device: Vec<Choice>,
    /// Use the running stage at this address; repeat it for each, in order. Needs BATON_CLUSTER_KEY
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["stages", "threads"], value_parser = parse_address)]
    stage: Vec<String>,
    /// Compute threads of each local stage [default: all cores for run, an equal share for serve]
    #[arg(long, value_parser = parse_count::<1024>)]
    threads: Option<usize>,
    /// Quantise the weights as they load
    #[arg(long, default_value = "none", value_parser = one_of(&[("none", Quantization::None), ("q8_0", Quantization::Q8_0)]))]
    quantization: Quantization,
    /// Where drafts come from. It changes the speed, never the answer
    #[arg(long, default_value = "auto", value_parser = one_of(&SPECULATE))]
    speculate: Speculate,
    /// How far ngram and mtp draft, and the most that auto asks of the MTP head [default: 7, 3 and 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..32))]
    num_speculative_tokens: Option<u8>,
    /// An MTP head made for this model [default: the checkpoint's own, if it has one]
    #[arg(long, value_name = "FILE")]
    mtp_head: Option<PathBuf>,
    /// Never reuse the KV pages of an earlier request
    #[arg(long)]
    no_prefix_cache: bool,
    /// The most tokens of a prompt and its answer [default: the model's limit, or what the KV cache holds]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count::<{ 1 << 24 }>)]
    max_model_len: Option<usize>,
    /// The most sequences that run at once
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = parse_count::<65_536>)]
    max_num_seqs: usize,
    /// The most tokens in one step
    #[arg(long, value_name = "TOKENS", default_value_t = 512, value_parser = parse_count::<65_536>)]
    max_num_batched_tokens: usize,
    /// The size of the KV cache [default: what fits, up to the larger of 65536 and --max-model-len]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count::<{ 1 << 30 }>)]
    kv_cache_tokens: Option<usize>,
    /// A stage that is silent for this long is lost
    #[arg(long, value_name = "SECONDS", default_value = "1.5", value_parser = parse_timeout)]
    stage_timeout: Duration,
}

const SPECULATE: [(&str, Speculate); 4] =
    [("auto", Speculate::Auto), ("off", Speculate::Off), ("ngram", Speculate::Ngram), ("mtp", Speculate::Mtp)];

fn one_of<T: Copy + Send + Sync>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T> {
    let value = |name: String| choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1).ok_or("unknown");
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0)).try_map(value)
}

fn parse_address(text: &str) -> Result<String, &'static str> {
    let port =
        text.rsplit_once(':').filter(|(host, _)| !host.is_empty()).and_then(|(_, port)| port.parse::<u16>().ok());
    if port > Some(0) { Ok(text.into()) } else { Err("expected HOST:PORT") }
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.5..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds from 0.5 to 3600")
}

/// What a local pipeline is mostly asked to do, which sets its defaults.
#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    /// Stages take turns, so each may use every core.
    OneStream,
    ManyStreams,
}

pub enum Ended {
    Finished,
    BySignal(i32),
}

impl EngineArgs {
    /// Runs `work` against a pipeline for `model`, until it ends, the pipeline can't be formed, or a signal says to stop.
    pub fn run(self, model: &str, load: Load, work: impl AsyncFnOnce(Engine) -> Result<()>) -> Result<Ended> {
        let local = self.stage.is_empty();
        ensure!(local || self.device.len() == 1, "--device is for local stages; give it to each `baton stage` instead");
        let devices = if local { self.local_devices(load)? } else { Vec::new() };
        let count = devices.len() + self.stage.len();
        for (index, address) in self.stage.iter().enumerate() {
            ensure!(
                !self.stage[..index].contains(address),
                "--stage {address} is given twice; each stage runs one part"
            );
        }
        let secret = format!("{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>());
        let key = if local { ClusterKey::new(&secret)? } else { host::cluster_key()? };
        let model = Model::open(model, count, self.options())?;
        let mut recipes = Vec::new();
        if local {
            model.fetch_weights()?;
            let sharers = devices.iter().filter(|device| **device == Choice::Cpu).count().max(1);
            let threads =
                self.threads.unwrap_or((host::cores() / if load == Load::OneStream { 1 } else { sharers }).max(1));
            let needs: Vec<_> = devices.into_iter().zip(model.memory_needs()).collect();
            recipes.extend(needs.iter().map(|(device, need)| {
                let total: f64 = needs.iter().filter(|(other, _)| other.overlaps(device)).map(|(_, need)| need).sum();
                Recipe {
                    secret: secret.clone(),
                    threads,
                    device: device.clone(),
                    memory_percent: 100.0 * (need / total),
                }
            }));
        }

        // The worker drives the pipeline, while `work` has this thread and may block it.
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let cluster = Cluster { stages: self.stage, key, stage_timeout: self.stage_timeout };
        let outcome = runtime.block_on(supervise(model, cluster, recipes, work));
        // A read of the terminal can't be interrupted, and isn't worth waiting for.
        runtime.shutdown_background();
        outcome
    }

    /// Each local stage's device. With more stages than devices, the list repeats.
    fn local_devices(&self, load: Load) -> Result<Vec<Choice>> {
        let devices = self.device.iter().cloned().map(Choice::resolve).collect::<Result<Vec<_>>>()?.concat();
        let usual = if devices == [Choice::Cpu] && load == Load::OneStream { 2 } else { devices.len() };
        let count = self.stages.unwrap_or(usual);
        ensure!(count >= self.device.len(), "there are more --device flags than --stages");
        Ok(devices.into_iter().cycle().take(count).collect())
    }

    fn options(&self) -> Options {
        Options {
            quantization: self.quantization,
            speculate: self.speculate,
            draft_tokens: self.num_speculative_tokens,
            mtp_head: self.mtp_head.clone(),
            prefix_cache: !self.no_prefix_cache,
            max_model_len: self.max_model_len,
            max_sequences: self.max_num_seqs,
            max_step_tokens: self.max_num_batched_tokens,
            kv_cache_tokens: self.kv_cache_tokens,
        }
    }
}

async fn supervise(
    model: Model,
    mut cluster: Cluster,
    recipes: Vec<Recipe>,
    work: impl AsyncFnOnce(Engine) -> Result<()>,
) -> Result<Ended> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (mut tasks, has_served) = (JoinSet::new(), Arc::new(AtomicBool::new(false)));
    for recipe in recipes {
        let (stage, has_served) = (LocalStage::start(recipe).await?, has_served.clone());
        cluster.stages.push(stage.address.clone());
        tasks.spawn(stage.keep_running(move || has_served.load(Ordering::Relaxed)));
    }
    let (engine, supervisor) = Engine::new(model, cluster);
    tasks.spawn(async { Err(supervisor.run().await.into()) });
    let watcher = engine.clone();
    tokio::spawn(async move {
        watcher.readiness(true).await;
        has_served.store(true, Ordering::Relaxed);
    });

    let outcome = tokio::select! {
        outcome = work(engine) => outcome.map(|()| Ended::Finished),
        Some(ended) = tasks.join_next() => ended?.map(|()| Ended::Finished),
        _ = interrupt.recv() => Ok(Ended::BySignal(SignalKind::interrupt().as_raw_value())),
        _ = terminate.recv() => Ok(Ended::BySignal(SignalKind::terminate().as_raw_value())),
    };
    tasks.shutdown().await;
    // Lets the links say goodbye, so that remote stages are free for another coordinator at once.
    tokio::time::sleep(Duration::from_millis(20)).await;
    outcome
}

/// Such as `layers 0-18 | 19-29`.
pub fn describe_split(engine: &Engine) -> String {
    let ranges: Vec<_> =
        engine.status().stages.iter().map(|stage| format!("{}-{}", stage.layers[0], stage.layers[1] - 1)).collect();
    format!("layers {}", ranges.join(" | "))
}

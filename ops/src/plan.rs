//! `baton plan`: the split, the memory and the speed that given hosts would have, from a model's config alone.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use baton_model::{Drafting, ModelSpec, Parameters, Room};
use baton_topology::ModelFiles;
use baton_topology::planner::{self, Host, Links, Order, Planner, Terms, USABLE_MEMORY};
use baton_wire::{Quantization, Speed};

use crate::host::{gibibytes, parse_bytes, parse_count};
use crate::pipeline::quantizations;

const MOST_HOSTS: usize = 256;
const USUAL_BYTES_PER_SECOND: f64 = 900e9;
const USUAL_FLOP_PER_BYTE: f64 = 80.0;

#[derive(clap::Args)]
pub struct PlanArgs {
    /// A Hugging Face id, a folder, a GGUF file, or a config.json
    model: String,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// [COUNTx]MEMORY[@BANDWIDTH[@FLOPS]], such as 24GiB or 4x80GiB@2TB/s@200TFLOPS; repeat it for each, in order
    /// [default speed: 900GB/s, and 80 FLOPS for each byte a second]
    #[arg(long, value_name = "HOST", required = true, value_parser = parse_hosts)]
    host: Vec<(usize, Host)>,
    /// The one-way delay between two hosts. The coordinator shares the first
    #[arg(long, value_name = "MS", default_value = "0.1", value_parser = parse_delay)]
    link_ms: f64,
    #[arg(long, default_value = "none", value_parser = quantizations())]
    quantization: Quantization,
    /// The KV cache to leave room for [default: the model's context, up to 32768]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count::<{ 1 << 30 }>)]
    kv_cache_tokens: Option<usize>,
    /// Choose and order the hosts as for a cluster in etcd, with at least this many [default: all, as listed]
    #[arg(long, value_name = "N", value_parser = parse_count::<MOST_HOSTS>)]
    min_stages: Option<usize>,
    /// How many layers each stage has, instead of the best cut
    #[arg(long, value_name = "N,N,...", value_delimiter = ',', value_parser = parse_count::<4096>)]
    split: Option<Vec<usize>>,
    /// Predict the throughput of this many requests at once, and leave room for their recurrent states
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = parse_count::<65_536>)]
    streams: usize,
}

fn parse_delay(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|milliseconds| (0.0..=10_000.0).contains(milliseconds)).ok_or("expected 0 to 10000")
}

fn parse_hosts(text: &str) -> Result<(usize, Host), String> {
    let (count, rest) = text
        .split_once('x')
        .map_or(Ok((1, text)), |(count, rest)| parse_count::<MOST_HOSTS>(count).map(|count| (count, rest)))?;
    let rate = |text: &str, suffix: &str, unit: &str| {
        let rate = text
            .strip_suffix(suffix)
            .and_then(|size| parse_bytes(&format!("{size}{unit}")).ok())
            .filter(|&rate| rate > 0);
        rate.map(|rate| rate as f64).ok_or("expected a host such as 24GiB@900GB/s@70TFLOPS")
    };
    let mut parts = rest.splitn(3, '@');
    let memory_bytes = parse_bytes(parts.next().unwrap_or_default())?;
    let bytes_per_second = parts.next().map_or(Ok(USUAL_BYTES_PER_SECOND), |text| rate(text, "/s", ""))?;
    let flops = parts.next().map_or(Ok(USUAL_FLOP_PER_BYTE * bytes_per_second), |text| rate(text, "FLOPS", "B"))?;
    Ok((
        count,
        Host {
            memory_bytes,
            speed: Speed { bytes_per_second, flops: [flops; 2] },
            shards: 1,
            kind: String::new(),
            held: 0..0,
        },
    ))
}

pub fn main(args: PlanArgs) -> Result<()> {
    let text = match Path::new(&args.model) {
        path if path.is_file() && path.extension().is_some_and(|extension| extension == "json") => {
            ModelFiles::config_text_at(path)?
        }
        _ => ModelFiles::find_at(&args.model, args.revision.as_deref())?.config_text()?,
    };
    let spec = ModelSpec::parse(&text)?;
    let hosts: Vec<_> = args.host.iter().flat_map(|(count, host)| vec![host.clone(); *count]).collect();
    ensure!(hosts.len() <= MOST_HOSTS, "it can plan for at most {MOST_HOSTS} hosts");
    ensure!(args.min_stages <= Some(hosts.len()), "--min-stages is more than the {} hosts", hosts.len());
    let layers = spec.layers.len();
    let named = args.min_stages.is_none().then_some(hosts.len());
    ensure!(named <= Some(layers), "cannot split {layers} layers over {} stages; give --min-stages", hosts.len());
    let drafting = if spec.mtp.claimed { Drafting::Native } else { Drafting::None };
    let planner = |hosts: Vec<Host>| {
        let links = Links::uniform(hosts.len(), args.link_ms / 1e3);
        Planner::new(&spec, args.quantization, drafting, hosts, links)
    };
    let split = args.split.as_deref().map(|counts| planner::split(counts, layers, named)).transpose()?;
    let kv_tokens = args.kv_cache_tokens.unwrap_or(spec.max_positions.min(Room::USUAL.kv_tokens));
    let room = Room { kv_tokens, states: args.streams };
    let order = args.min_stages.map_or(Order::Given, |min_stages| Order::Free { min_stages });
    let terms = Terms { order, room, kinds: None, split: split.as_deref() };
    let mut whole = planner(hosts.clone())?;
    let Some(plan) = whole.plan(terms) else {
        let missing = whole.missing_bytes(terms).context("--split needs more hosts")?;
        let each = gibibytes(missing);
        let all = gibibytes(missing * hosts.len() as u64);
        bail!(
            "it doesn't fit with {kv_tokens} tokens of KV cache: each host needs {each} more, {all} in all; or lower --kv-cache-tokens, or use --quantization q8_0"
        );
    };

    let Parameters { trunk, routed, active, mtp } = spec.parameters();
    let experts =
        if routed > 0 { format!(", {routed} in routed experts, {active} used for a token") } else { String::new() };
    let head = if mtp > 0 { format!(", and {mtp} more in the MTP head") } else { String::new() };
    println!("Parameters: {trunk}{experts}{head}.\n");
    println!(
        "{:>4}{:>12}{:>10}{:>12}{:>12}{:>12}{:>12}",
        "Host", "Memory", "Layers", "Weights", "KV cache", "States", "To spare"
    );
    for (host, layers) in &plan.stages {
        let footprint = whole.footprint(*host);
        let memory = hosts[*host].memory_bytes;
        let weights = footprint.weight_bytes(layers);
        let state = args.streams as u64 * footprint.state_bytes(layers);
        let least = footprint.least_bytes(layers, room);
        let spare = ((memory as f64 * USABLE_MEMORY) as u64).saturating_sub(least);
        let [memory, weights, cache, state, spare] =
            [memory, weights, least - weights - state, state, spare].map(gibibytes);
        let layers = format!("{}-{}", layers.start, layers.end - 1);
        println!("{host:>4}{memory:>12}{layers:>10}{weights:>12}{cache:>12}{state:>12}{spare:>12}");
    }
    for host in (0..hosts.len()).filter(|host| plan.stages.iter().all(|(used, _)| used != host)) {
        println!("{host:>4}{:>12}{:>10}", gibibytes(hosts[host].memory_bytes), "spare");
    }
    println!("\nThe KV cache has {kv_tokens} tokens. A tenth of each host's memory is left for activations.");
    let predicted = whole.predict(&plan, args.streams);
    println!(
        "Predicted tokens/s, without speculation: {:.1} for one stream, {:.1} for {} streams, {:.0} for a prompt of 512.",
        predicted.one_stream, predicted.streams, args.streams, predicted.prefill
    );

    // Only memory decides this, so hosts of one size stand for one another.
    let mut tried = Vec::new();
    let mut vital = Vec::new();
    for (index, host) in hosts.iter().enumerate() {
        if !tried.contains(&host.memory_bytes) {
            tried.push(host.memory_bytes);
            let rest = planner([&hosts[..index], &hosts[index + 1..]].concat())?;
            let fits = [Order::Given, Order::Free { min_stages: 1 }]
                .into_iter()
                .any(|order| rest.plan(Terms { order, split: None, ..terms }).is_some());
            vital.extend((!fits).then(|| gibibytes(host.memory_bytes)));
        }
    }
    match vital.is_empty() {
        true => println!("It still fits after losing any one host."),
        false => println!("It no longer fits after losing a host of {}.", vital.join(" or ")),
    }
    Ok(())
}

//! What `baton plan` is asked, and the same in the planner's terms.

use std::ops::Range;

use anyhow::{Result, ensure};
use baton_coordinator::DEFAULT_STEP_TOKENS;
use baton_coordinator::supervisor::GPU_WORKING_BYTES;
use baton_model::{Drafting, LoadOptions, ModelSpec, Room};
use baton_topology::planner::{self, Format, Host, HostExperts, Links, Order, PipelinePlan, Planner, Terms};
use baton_wire::{CacheDtype, PAGE_TOKENS, Quantization};

use super::hosts::{HostGroup, MOST_HOSTS};
use crate::engine_args::{cache_dtypes, parse_host_experts, quantizations};
use crate::host::parse_count;

const USUAL_CONTEXT: usize = 4096;

/// The most sequences that a server runs at once.
pub const MOST_STREAMS: usize = 65_536;

#[derive(Clone, clap::Args)]
pub struct Question {
    /// [HOSTSx[GPUSx]]DEVICE[+HOST_MEMORY], such as RTX4090, 2x8xH100, RTX5090+512GiB or 4x80GiB@2TB/s@200TFLOPS;
    /// repeat it for each, in order
    #[arg(long, value_name = "HOST", required = true)]
    pub host: Vec<HostGroup>,
    /// The one-way delay between two hosts. The coordinator shares the first
    #[arg(long, value_name = "MS", default_value = "0.1", value_parser = parse_delay)]
    link_ms: f64,
    /// The bandwidth between two hosts, in gigabits a second
    #[arg(long, value_name = "GBPS", default_value = "10", value_parser = parse_bandwidth)]
    link_gbps: f64,
    /// Plan for the weights in another format: BF16, FP8, W8A8, W4A16, AWQ, GPTQ, NVFP4, MXFP4, or one of llama.cpp's,
    /// such as Q4_K_M or IQ2_XXS [default: the model's own]
    #[arg(long)]
    pub format: Option<Format>,
    /// Quantise the weights as they load
    #[arg(long, default_value = "none", value_parser = quantizations())]
    pub quantization: Quantization,
    /// How the KV cache holds keys and values; auto is F16
    #[arg(long, default_value = "auto", value_parser = cache_dtypes())]
    pub kv_cache_dtype: CacheDtype,
    /// The size of the KV cache [default: what fits]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count::<{ 1 << 30 }>)]
    pub kv_cache_tokens: Option<usize>,
    /// Each user's tokens, of prompt and answer [default: 4096]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count::<{ 1 << 24 }>)]
    pub context: Option<usize>,
    /// Leave room for this many users at once if that can be done, and predict their speed
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = parse_count::<MOST_STREAMS>)]
    pub streams: usize,
    /// How many layers' routed experts the GPUs leave to their hosts: auto (only if nothing else fits), all or a number
    #[arg(long, value_name = "LAYERS", default_value = "auto", value_parser = parse_host_experts)]
    pub host_experts: HostExperts,
    /// Choose and order the hosts as for a cluster in etcd, with at least this many [default: all, as listed]
    #[arg(long, value_name = "N", value_parser = parse_count::<MOST_HOSTS>)]
    pub min_stages: Option<usize>,
    /// How many layers each stage has, instead of the best cut
    #[arg(long, value_name = "N,N,...", value_delimiter = ',', value_parser = parse_count::<4096>)]
    pub split: Option<Vec<usize>>,
}

fn parse_delay(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|milliseconds| (0.0..=10_000.0).contains(milliseconds)).ok_or("expected 0 to 10000")
}

fn parse_bandwidth(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|gigabits| (0.001..=100_000.0).contains(gigabits)).ok_or("expected 0.001 to 100000")
}

/// A question about one model.
pub struct Setup {
    pub spec: ModelSpec,
    pub context: usize,
    /// One for each host.
    pub groups: Vec<HostGroup>,
    pub hosts: Vec<Host>,
    pub planner: Planner,
    options: LoadOptions,
    order: Order,
    split: Option<Vec<Range<usize>>>,
    host_experts: HostExperts,
    streams: usize,
    kv_cache_tokens: Option<usize>,
}

impl Question {
    pub fn setup(&self, config: &str) -> Result<Setup> {
        let spec = match self.format {
            Some(format) => format.apply(config)?,
            None => ModelSpec::parse(config)?,
        };
        let drafting = if spec.mtp.claimed { Drafting::Native } else { Drafting::None };
        let options = LoadOptions {
            quantization: self.quantization,
            cache_dtype: self.kv_cache_dtype,
            drafting,
            ..LoadOptions::default()
        };
        let context = self.context(&spec)?;

        let groups: Vec<_> = self.host.iter().flat_map(|group| vec![group.clone(); group.count]).collect();
        let count = groups.len();
        let layers = spec.layers.len();
        let named = self.min_stages.is_none().then_some(count);
        ensure!(count <= MOST_HOSTS, "it can plan for at most {MOST_HOSTS} hosts");
        ensure!(self.min_stages <= Some(count), "--min-stages is more than the {count} hosts");
        ensure!(
            named <= Some(spec.most_stages()),
            "cannot split {layers} layers over {count} stages; give --min-stages"
        );
        let split = self.split.as_deref().map(|counts| planner::split(counts, &spec, named)).transpose()?;
        ensure!(split.as_ref().map(Vec::len) <= Some(count), "--split needs more hosts");
        self.host_experts.check(&spec, spec.mtp.claimed)?;
        ensure!(
            matches!(self.host_experts, HostExperts::Fewest | HostExperts::NONE)
                || groups.iter().any(|group| group.cpu.is_some()),
            "--host-experts needs a host's own memory, as in --host RTX4090+256GiB"
        );

        let working_bytes = GPU_WORKING_BYTES + (options.row_bytes(&spec) * DEFAULT_STEP_TOKENS) as u64;
        let hosts: Vec<_> = groups.iter().map(|group| group.host(working_bytes)).collect();
        let links = Links { bandwidth: self.link_gbps * 1e9 / 8.0, ..Links::uniform(count, self.link_ms / 1e3) };
        Ok(Setup {
            planner: Planner::new(&spec, options, hosts.clone(), links)?,
            order: self.min_stages.map_or(Order::Given, |min_stages| Order::Free { min_stages }),
            streams: self.streams,
            kv_cache_tokens: self.kv_cache_tokens,
            host_experts: self.host_experts,
            spec,
            context,
            groups,
            hosts,
            options,
            split,
        })
    }

    fn context(&self, spec: &ModelSpec) -> Result<usize> {
        let most = spec.max_positions;
        let cache = self.kv_cache_tokens.unwrap_or(usize::MAX);
        let context = self.context.unwrap_or(USUAL_CONTEXT.min(most).min(cache));
        ensure!(context <= most, "--context can be at most {most}, the model's max_position_embeddings");
        ensure!(context <= cache, "--kv-cache-tokens must be at least --context");
        Ok(context)
    }
}

impl Setup {
    /// For one user.
    pub fn least_terms(&self) -> Terms<'_> {
        self.terms(1, self.host_experts)
    }

    fn terms(&self, streams: usize, host_experts: HostExperts) -> Terms<'_> {
        let kv_tokens = self.kv_cache_tokens.unwrap_or(streams * self.context.next_multiple_of(PAGE_TOKENS));
        let room = Room { kv_tokens, states: streams };
        Terms { split: self.split.as_deref(), host_experts, ..Terms::new(self.order, room) }
    }

    /// With the most room that fits. As in a server, room is given up before any experts leave the GPUs.
    pub fn plan(&self) -> Option<(PipelinePlan, Room)> {
        [self.host_experts.at_first(), self.host_experts].into_iter().find_map(|host_experts| {
            let terms = self.terms(self.most_streams(self.streams, host_experts)?, host_experts);
            Some((self.planner.plan(terms)?, terms.room))
        })
    }

    /// The most users that any cut has room for, up to `limit`.
    pub fn most_streams(&self, limit: usize, host_experts: HostExperts) -> Option<usize> {
        let fits = |fewer: u64| self.planner.fits(self.terms(limit - fewer as usize, host_experts));
        planner::least(0..=limit as u64 - 1, fits).map(|fewer| limit - fewer as usize)
    }

    /// Whether the other hosts hold the model and one user, with the same experts in host memory as `plan` has.
    pub fn fits_without(&self, lost: usize, plan: &PipelinePlan) -> Result<bool> {
        let rest = [&self.hosts[..lost], &self.hosts[lost + 1..]].concat();
        let links = Links::uniform(rest.len(), 0.0);
        let terms = Terms {
            host_experts: HostExperts::Layers(plan.host_experts),
            ..Terms::new(Order::Free { min_stages: 1 }, self.least_terms().room)
        };
        Ok(Planner::new(&self.spec, self.options, rest, links)?.fits(terms))
    }
}

//! The flags that say how one model is run. In a config file, each model has its own.

use std::path::PathBuf;

use baton_coordinator::scheduler::Speculate;
use baton_coordinator::{ChatOptions, LoraOptions, Options, Replicas, ToolFormat};
use baton_topology::planner::HostExperts;
use baton_wire::{CacheDtype, Quantization};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::device::Choice;
use crate::host::parse_count;

#[derive(clap::Args, Default)]
pub struct NameArgs {
    /// What clients call the model. Repeat it for more names; replies give the first [default: MODEL]
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    pub served_model_name: Vec<String>,
    /// Further names that clients may use
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = parse_name)]
    pub aliases: Vec<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Engine options")]
pub struct EngineArgs {
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// How many pipelines to form from the stages, or auto for as many as give the most throughput
    #[arg(long, value_name = "N|auto", default_value = "1", value_parser = parse_replicas)]
    replicas: Replicas,
    /// Let the planner choose each replica's stages, and take at least this many while they are there [default: 1 with --etcd or --discover, or else all]
    #[arg(long, value_name = "N", value_parser = parse_count::<4096>)]
    min_stages: Option<usize>,
    /// How many layers each stage has, instead of the planner's cut
    #[arg(long, value_name = "N,N,...", value_delimiter = ',', value_parser = parse_count::<4096>)]
    split: Option<Vec<usize>>,
    /// The most that the model may take of each stage's memory, on CPUs too [default: a share by its needs]
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    gpu_memory_utilization: Option<f64>,
    /// Quantise the weights as they load
    #[arg(long, default_value = "none", value_parser = quantizations())]
    quantization: Quantization,
    /// Where drafts come from. It changes the speed, never the answer
    #[arg(long, default_value = "auto", value_parser = one_of(&SPECULATE))]
    speculate: Speculate,
    /// How far to draft, or the longest chain that auto plans for [default: 7 for ngram, 8 for auto, or 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..32))]
    num_speculative_tokens: Option<u8>,
    /// An MTP head's file, the folder or hub id of an EAGLE-3 head or a Gemma 4 assistant, or `bundled` for
    /// SmolLM2-135M-Instruct [default: the checkpoint's own head, if it has one]
    #[arg(long, value_name = "HEAD")]
    mtp_head: Option<PathBuf>,
    /// A smaller model with the same vocabulary, which drafts in a process of its own on this machine
    #[arg(long, value_name = "MODEL")]
    draft_model: Option<String>,
    /// Its device [default: that of the first local stage, or cpu]
    #[arg(long, value_name = "DEVICE", requires = "draft_model")]
    pub draft_device: Option<Choice>,
    /// Its compute threads [default: as many as a local stage has, or a quarter of the cores]
    #[arg(long, value_name = "N", requires = "draft_model", value_parser = parse_count::<1024>)]
    pub draft_threads: Option<usize>,
    /// A Jinja chat template to use instead of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// How the model writes tool calls: hermes, smollm2, llama3_json, mistral, mistral_args, deepseek_v3,
    /// deepseek_v31, deepseek_v32, deepseek_v4, harmony, kimi_k2, minimax_m2, gemma4, granite or phi4_mini
    /// [default: as its chat template does]
    #[arg(long, value_name = "FORMAT")]
    tool_call_parser: Option<ToolFormat>,
    /// LoRA adapters in PEFT's format, each a folder or a hub id. A request picks one by giving its name as the model
    #[arg(long, value_name = "NAME=PATH", num_args = 1.., value_parser = parse_adapter)]
    lora_modules: Vec<(String, String)>,
    /// Keep room for adapters that an admin loads later; --lora-modules does so too
    #[arg(long)]
    enable_lora: bool,
    /// How many adapters the stages hold, and so can run, at once
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = parse_count::<256>)]
    max_loras: usize,
    /// The highest rank of an adapter [default: 16, or the highest among --lora-modules]
    #[arg(long, value_name = "RANK", value_parser = parse_count::<{ LoraOptions::MAX_RANK }>)]
    max_lora_rank: Option<usize>,
    /// Leave out the model's vision tower, and take no images
    #[arg(long)]
    language_model_only: bool,
    /// The hosts from which the server fetches an image by its URL [default: none, so only data URLs work]
    #[arg(long, value_name = "HOST,...", num_args = 1.., value_delimiter = ',', value_parser = parse_domain)]
    allowed_media_domains: Vec<String>,
    /// Never reuse the KV pages of an earlier request
    #[arg(long)]
    no_prefix_cache: bool,
    /// Keep no copy of a stage's KV pages on another, so that its loss means computing every context again
    #[arg(long)]
    no_kv_mirror: bool,
    /// The most tokens of a prompt and its answer [default: the model's limit, or what the KV cache holds]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count::<{ 1 << 24 }>)]
    max_model_len: Option<usize>,
    /// The most sequences that run at once
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = parse_count::<65_536>)]
    max_num_seqs: usize,
    /// The most tokens in one step [default: 512, and on GPUs up to 4096 as their memory allows]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count::<65_536>)]
    max_num_batched_tokens: Option<usize>,
    /// The size of the KV cache [default: what fits, up to the larger of 65536 and --max-model-len]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count::<{ 1 << 30 }>)]
    kv_cache_tokens: Option<usize>,
    /// How the KV cache holds keys and values; auto is F16, and the others take about half as much
    #[arg(long, default_value = "auto", value_parser = cache_dtypes())]
    kv_cache_dtype: CacheDtype,
    /// How many layers' routed experts the GPUs leave to their hosts: auto (only if nothing else fits), all or a number
    #[arg(long, value_name = "LAYERS", default_value = "auto", value_parser = parse_host_experts)]
    host_experts: HostExperts,
}

const SPECULATE: [(&str, Speculate); 5] = [
    ("auto", Speculate::Auto),
    ("off", Speculate::Off),
    ("ngram", Speculate::Ngram),
    ("mtp", Speculate::Mtp),
    ("draft_model", Speculate::DraftModel),
];

fn one_of<T: Copy + Send + Sync>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T> {
    let value = |name: String| choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1).ok_or("unknown");
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0)).try_map(value)
}

pub fn quantizations() -> impl TypedValueParser<Value = Quantization> {
    one_of(&[("none", Quantization::None), ("q8_0", Quantization::Q8_0)])
}

pub fn cache_dtypes() -> impl TypedValueParser<Value = CacheDtype> {
    one_of(&[("auto", CacheDtype::F16), ("fp8", CacheDtype::Fp8), ("q8_0", CacheDtype::Q8_0)])
}

pub fn parse_host_experts(text: &str) -> Result<HostExperts, &'static str> {
    match text {
        "auto" => Ok(HostExperts::Fewest),
        "all" => Ok(HostExperts::All),
        _ => text.parse().map(HostExperts::Layers).or(Err("expected auto, all or a number of layers")),
    }
}

fn parse_replicas(text: &str) -> Result<Replicas, &'static str> {
    let count =
        || parse_count::<1024>(text).map(Replicas::Fixed).or(Err("expected auto, or a whole number from 1 to 1024"));
    if text == "auto" { Ok(Replicas::Auto) } else { count() }
}

fn parse_share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0).ok_or("expected a number over 0 and up to 1")
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("a name can't be empty") } else { Ok(text.trim().into()) }
}

fn parse_adapter(text: &str) -> Result<(String, String), &'static str> {
    let (name, path) = text.split_once('=').filter(|(_, path)| !path.is_empty()).ok_or("expected NAME=PATH")?;
    Ok((parse_name(name)?, path.into()))
}

fn parse_domain(text: &str) -> Result<String, &'static str> {
    let host = text.trim().to_lowercase();
    let is_host =
        !host.is_empty() && host.chars().all(|letter| letter.is_ascii_alphanumeric() || ".-_".contains(letter));
    is_host.then_some(host).ok_or("expected a host's name, with no scheme, port, path or wildcard")
}

impl EngineArgs {
    /// `common` has those that are the same for every model.
    pub fn options(&self, common: &Options) -> Options {
        Options {
            revision: self.revision.clone(),
            quantization: self.quantization,
            speculate: self.speculate,
            draft_tokens: self.num_speculative_tokens,
            mtp_head: self.mtp_head.clone(),
            draft_model: self.draft_model.clone(),
            prefix_cache: !self.no_prefix_cache,
            kv_mirror: !self.no_kv_mirror,
            max_model_len: self.max_model_len,
            max_sequences: self.max_num_seqs,
            max_step_tokens: self.max_num_batched_tokens,
            kv_cache_tokens: self.kv_cache_tokens,
            cache_dtype: self.kv_cache_dtype,
            host_experts: self.host_experts,
            split: self.split.clone(),
            replicas: self.replicas,
            min_stages: self.min_stages,
            memory_share: self.gpu_memory_utilization,
            chat: ChatOptions { template: self.chat_template.clone(), tool_format: self.tool_call_parser },
            lora: LoraOptions {
                slots: if self.enable_lora || !self.lora_modules.is_empty() { self.max_loras } else { 0 },
                max_rank: self.max_lora_rank,
                modules: self.lora_modules.clone(),
            },
            language_model_only: self.language_model_only,
            media_domains: self.allowed_media_domains.clone(),
            ..common.clone()
        }
    }
}

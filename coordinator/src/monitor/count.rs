//! The metrics that are counted as answers go out and heartbeats come in. The `catalog` says what each means.

use std::time::Duration;

use baton_wire::{Command, Heartbeat, Traffic};
use metrics::{Counter, counter, histogram};

pub fn start(prompt_tokens: usize, cached_tokens: usize, since_arrival: Duration) {
    counter!("baton_prompt_tokens_total").increment(prompt_tokens as u64);
    counter!("baton_prefix_cache_queries_total").increment(prompt_tokens as u64);
    counter!("baton_prefix_cache_hits_total").increment(cached_tokens as u64);
    histogram!("baton_time_to_first_token_seconds").record(since_arrival);
}

pub fn token(was_drafted: bool, rejected_drafts: usize) {
    counter!("baton_generation_tokens_total").increment(1);
    counter!("baton_spec_decode_num_accepted_tokens_total").increment(was_drafted.into());
    counter!("baton_spec_decode_num_draft_tokens_total").increment(u64::from(was_drafted) + rejected_drafts as u64);
}

pub fn alternative(source: &'static str, was_accepted: bool) {
    counter!("baton_spec_decode_num_alternatives_total", "source" => source).increment(1);
    counter!("baton_spec_decode_num_accepted_alternatives_total", "source" => source).increment(was_accepted.into());
}

pub fn ending(reason: &'static str, since_arrival: Duration) {
    counter!("baton_request_success_total", "finished_reason" => reason).increment(1);
    histogram!("baton_e2e_request_latency_seconds").record(since_arrival);
}

pub fn tool_calls(calls: usize) {
    counter!("baton_tool_calls_total").increment(calls as u64);
}

pub fn adjustment(kind: &'static str) {
    counter!("baton_request_adjustments_total", "kind" => kind).increment(1);
}

/// Those that requests are counted by.
pub const FEATURES: [&str; 4] = ["beam_search", "lora", "images", "encoder"];

pub fn feature(name: &'static str) {
    counter!("baton_request_features_total", "feature" => name).increment(1);
}

pub fn failure() {
    counter!("baton_request_failure_total").increment(1);
}

/// `traffic` is what the coordinator's link to the stage has carried since the `last` heartbeat.
pub fn heartbeat(address: &str, traffic: Traffic, last: &Heartbeat, heartbeat: &Heartbeat) {
    let count = |name: &'static str, more: u64| counter!(name, "stage" => label(address)).increment(more);
    count("baton_coordinator_link_sent_packets_total", traffic.sent_packets);
    count("baton_coordinator_link_lost_packets_total", traffic.lost_packets);
    count("baton_stage_graph_captures_total", heartbeat.graph_captures.saturating_sub(last.graph_captures));
    count("baton_stage_graph_reuses_total", heartbeat.graph_reuses.saturating_sub(last.graph_reuses));
}

/// The exporter takes a backslash for the start of an escape, so it would drop some and make two names one.
pub fn label(text: &str) -> String {
    text.replace('\\', r"\\")
}

/// Those of a step that goes down the pipeline.
pub fn commands(commands: &[Command]) {
    for command in commands {
        match command {
            Command::Trim { .. } => counter!("baton_trims_total").increment(1),
            Command::Retire { .. } => counter!("baton_retires_total").increment(1),
            Command::DropAdapter(_) => counter!("baton_lora_loads_total").increment(1),
            Command::Release { .. } | Command::Seal(_) | Command::Mirror { .. } => {}
        }
    }
}

/// Counters of a model's prompt tokens and generated tokens.
pub fn model_tokens(model: &str) -> [Counter; 2] {
    ["baton_model_prompt_tokens_total", "baton_model_generation_tokens_total"]
        .map(|name| counter!(name, "model_name" => label(model)))
}

pub fn restoration(restored: usize, lost: usize) {
    counter!("baton_kv_blocks_restored_total").increment(restored as u64);
    counter!("baton_kv_blocks_lost_total").increment(lost as u64);
}

pub fn plan_ended(by_failure: bool) {
    counter!(if by_failure { "baton_failovers_total" } else { "baton_plan_changes_total" }).increment(1);
}

pub fn recovery(pause: Duration) {
    histogram!("baton_recovery_seconds").record(pause);
}

pub fn forwarded(choices: usize) {
    counter!("baton_forwarded_requests_total").increment(choices as u64);
}

pub fn deferrals(samples: u64) {
    if samples > 0 {
        counter!("baton_deferred_samples_total").increment(samples);
    }
}

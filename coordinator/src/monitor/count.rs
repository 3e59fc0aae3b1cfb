//! The metrics that follow an answer from its first token to its end. The `catalog` says what each means.

use std::time::Duration;

use metrics::{counter, histogram};

use crate::Ending;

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

pub fn ending(ending: &Ending, since_arrival: Duration) {
    counter!("baton_request_success_total", "finished_reason" => ending.name()).increment(1);
    histogram!("baton_e2e_request_latency_seconds").record(since_arrival);
}

pub fn tool_calls(calls: usize) {
    counter!("baton_tool_calls_total").increment(calls as u64);
}

pub fn adjustment(kind: &'static str) {
    counter!("baton_request_adjustments_total", "kind" => kind).increment(1);
}

pub fn failure() {
    counter!("baton_request_failure_total").increment(1);
}

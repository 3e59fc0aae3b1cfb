//! The coordinator's Prometheus metrics that are counted as things happen, and what each means.

use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

const SECONDS: [f64; 20] = [
    1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0,
    600.0,
];

/// How long samples may wait in memory to be sorted into buckets.
const UPKEEP: Duration = Duration::from_secs(10);

/// These start at zero, so that a rate takes in their first rise.
const COUNTERS: &[(&str, &str)] = &[
    ("baton_prompt_tokens_total", "Prompt tokens, cached or not"),
    ("baton_generation_tokens_total", "Tokens generated"),
    ("baton_prefix_cache_queries_total", "Prompt tokens that were looked for in the prefix cache"),
    ("baton_prefix_cache_hits_total", "Prompt tokens that were found there"),
    ("baton_tool_calls_total", "Calls to tools that the model began"),
    ("baton_request_failure_total", "Choices that ended in an error"),
    ("baton_num_preemptions_total", "Sequences that were set back for lack of KV pages, or to make way for others"),
    ("baton_deferred_samples_total", "Samples that were put off to a later step, because a grammar was still at work"),
    ("baton_spec_decode_num_drafts_total", "Verify windows with drafts"),
    ("baton_spec_decode_num_draft_tokens_total", "Drafted tokens"),
    ("baton_spec_decode_num_accepted_tokens_total", "Drafted tokens that held"),
    ("baton_unread_replies_total", "Replies that were given up because their clients did not read them"),
    ("baton_evicted_connections_total", "Connections that were closed to make way for new ones"),
    ("baton_reload_failures_total", "Times that key or certificate files were read again and could not be used"),
    ("baton_trims_total", "Sequences cut back after a draft failed"),
    ("baton_retires_total", "Verify windows that were accepted whole"),
    ("baton_failovers_total", "Plans that were ended by a failure"),
    ("baton_kv_blocks_restored_total", "Cached pages and snapshots that a new plan's stages all had"),
    ("baton_kv_blocks_lost_total", "Those that some stage could not get"),
    ("baton_plan_changes_total", "Plans that were ended for another, or for a change of coordinator"),
    (
        "baton_forwarded_requests_total",
        "Choices that were passed to the coordinator in charge, again after each change",
    ),
];

const HISTOGRAMS: [(&str, &str); 5] = [
    ("baton_time_to_first_token_seconds", "From a request's arrival to its first token"),
    ("baton_inter_token_latency_seconds", "Between a choice's outputs; the tokens of one verdict are one output"),
    ("baton_request_queue_time_seconds", "How long a choice waited before it first ran"),
    ("baton_e2e_request_latency_seconds", "From a request's arrival to its end"),
    ("baton_recovery_seconds", "A choice's wait from its last token before a change of plan to its first after"),
];

/// Each one's name, type and meaning. `http` keeps and writes these itself.
pub const BY_KEY: [(&str, &str, &str); 3] = [
    ("baton_http_requests_total", "counter", "HTTP and gRPC requests that have ended"),
    ("baton_key_tokens_total", "counter", "The tokens of those requests"),
    ("baton_key_requests_in_progress", "gauge", "Requests that count against a key's max_requests"),
];

/// Installs the process's recorder.
pub fn install() -> std::io::Result<PrometheusHandle> {
    let handle = PrometheusBuilder::new().set_buckets(&SECONDS).and_then(PrometheusBuilder::install_recorder);
    let handle = handle.map_err(std::io::Error::other)?;
    let upkeep = handle.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP).await;
            upkeep.run_upkeep();
        }
    });
    for &(name, help) in COUNTERS {
        describe_counter!(name, help);
        counter!(name).increment(0);
    }
    for (name, help) in HISTOGRAMS {
        describe_histogram!(name, help);
        _ = histogram!(name);
    }
    for reason in ["stop", "length"] {
        counter!("baton_request_success_total", "finished_reason" => reason).increment(0);
    }
    describe_counter!("baton_request_success_total", "Choices that were answered to their end");
    for kind in ["media_left_out", "schema_loosened", "tool_left_out"] {
        counter!("baton_request_adjustments_total", "kind" => kind).increment(0);
    }
    super::count::FEATURES
        .into_iter()
        .for_each(|name| counter!("baton_request_features_total", "feature" => name).increment(0));
    describe_counter!(
        "baton_request_features_total",
        "Requests that used beam search, an adapter, images or an encoder"
    );
    counter!("baton_lora_loads_total").increment(0);
    describe_counter!("baton_lora_loads_total", "Times that an adapter was sent to a replica's stages");
    describe_counter!("baton_request_adjustments_total", "Parts of requests that were left out or loosened");
    describe_counter!("baton_spec_decode_num_draft_tokens_per_pos_total", "Drafted tokens, by place in the window");
    describe_counter!("baton_spec_decode_num_accepted_tokens_per_pos_total", "Those of them that held");
    describe_counter!("baton_spec_decode_num_alternatives_total", "Other drafts for the same places, which make trees");
    describe_counter!("baton_spec_decode_num_accepted_alternatives_total", "Those of them that held");
    describe_counter!("baton_coordinator_link_sent_packets_total", "Packets sent to a stage");
    describe_counter!("baton_coordinator_link_lost_packets_total", "Those of them that were lost");
    describe_counter!("baton_stage_graph_captures_total", "CUDA graphs made");
    describe_counter!("baton_stage_graph_reuses_total", "Launches of CUDA graphs");
    describe_histogram!("baton_link_transit_seconds", "From the end of a step on one side to its arrival on the other");
    describe_histogram!(
        "baton_draft_model_step_seconds",
        "From sending the draft model a step until its drafts are back"
    );
    describe_counter!("baton_model_prompt_tokens_total", "Prompt tokens, by model");
    describe_counter!("baton_model_generation_tokens_total", "Tokens generated, by model");
    describe_gauge!("baton_connections", "Open HTTP and gRPC connections");
    describe_gauge!("baton_response_store_bytes", "The memory that stored responses take");
    Ok(handle)
}

//! A stage's Prometheus metrics. Steps are counted once they have left, and the rest is read when someone asks.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use baton_wire::{Heartbeat, StageTime, Traffic};
use metrics::{Counter, Histogram, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusRecorder};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

const SECONDS: [f64; 15] = [1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];
const ROWS: [f64; 12] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0, 2048.0, 8192.0];

/// Samples wait in memory until they are sorted into buckets, which steps prompt so that an idle stage needs no timer.
const STEPS_PER_UPKEEP: u64 = 256;

#[derive(Clone, Copy)]
pub enum Peer {
    Coordinator,
    Next,
}

/// What the stage holds now.
#[derive(Default)]
pub struct Holdings {
    pub layers: u32,
    pub queued_steps: usize,
    pub kv_pages: u32,
    pub kv_pages_used: usize,
}

pub struct Meter {
    recorder: PrometheusRecorder,
    start: Instant,
    steps: AtomicU64,
    busy_micros: AtomicU64,
    /// A step's time is counted at its end, so this is kept from falling back then.
    idle_micros: AtomicU64,
    step_seconds: Histogram,
    wait_seconds: Histogram,
    step_rows: Histogram,
    void_rows: Counter,
    /// By peer, as last counted.
    traffic: Mutex<[Traffic; 2]>,
}

impl Meter {
    pub fn new(memory_bytes: u64) -> Self {
        let builder = PrometheusBuilder::new().set_buckets(&SECONDS);
        let builder = builder.and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("rows".into()), &ROWS));
        let recorder = builder.expect("the lists of buckets are not empty").build_recorder();
        let (step_seconds, wait_seconds, step_rows, void_rows) = metrics::with_local_recorder(&recorder, || {
            describe();
            gauge!("baton_stage_memory_limit_bytes").set(memory_bytes as f64);
            (
                histogram!("baton_stage_step_seconds"),
                histogram!("baton_stage_queue_wait_seconds"),
                histogram!("baton_stage_step_rows"),
                counter!("baton_stage_void_rows_total"),
            )
        });
        let start = Instant::now();
        let steps = Default::default();
        let busy_micros = Default::default();
        let idle_micros = Default::default();
        let traffic = Default::default();
        Self {
            recorder,
            start,
            steps,
            busy_micros,
            idle_micros,
            step_seconds,
            wait_seconds,
            step_rows,
            void_rows,
            traffic,
        }
    }

    pub fn step(&self, time: StageTime, rows: u32, void_rows: u32) {
        self.busy_micros.fetch_add(time.compute_micros.into(), Ordering::Relaxed);
        self.void_rows.increment(void_rows.into());
        // One that only carries commands would make steps look cheaper than they are.
        if rows > 0 {
            self.step_seconds.record(Duration::from_micros(time.compute_micros.into()));
            self.wait_seconds
                .record(Duration::from_micros(time.held_micros.saturating_sub(time.compute_micros).into()));
            self.step_rows.record(rows);
        }
        if self.steps.fetch_add(1, Ordering::Relaxed).is_multiple_of(STEPS_PER_UPKEEP) {
            self.recorder.handle().run_upkeep();
        }
    }

    /// Takes a link's figures, or `None` if there is no such link now.
    pub fn link(&self, peer: Peer, traffic: Option<Traffic>) {
        let traffic = traffic.unwrap_or_default();
        let mut counted = self.traffic.lock().unwrap_or_else(PoisonError::into_inner);
        let more = traffic.since(std::mem::replace(&mut counted[peer as usize], traffic));
        let link = ["coordinator", "next"][peer as usize];
        metrics::with_local_recorder(&self.recorder, || {
            gauge!("baton_link_round_trip_seconds", "link" => link).set(f64::from(more.round_trip_micros) / 1e6);
            counter!("baton_link_sent_bytes_total", "link" => link).increment(more.sent_bytes);
            counter!("baton_link_received_bytes_total", "link" => link).increment(more.received_bytes);
            counter!("baton_link_sent_packets_total", "link" => link).increment(more.sent_packets);
            counter!("baton_link_lost_packets_total", "link" => link).increment(more.lost_packets);
        });
    }

    pub fn render(&self, heartbeat: &Heartbeat, holdings: &Holdings) -> String {
        metrics::with_local_recorder(&self.recorder, || {
            gauge!("baton_stage_layers").set(holdings.layers);
            gauge!("baton_stage_queue_depth").set(holdings.queued_steps as f64);
            gauge!("baton_stage_kv_pages").set(holdings.kv_pages);
            gauge!("baton_stage_kv_pages_used").set(holdings.kv_pages_used as f64);
            gauge!("baton_stage_sequences").set(heartbeat.counts.sequences);
            gauge!("baton_stage_checkpoints").set(heartbeat.counts.checkpoints);
            gauge!("baton_stage_fetch_remaining_bytes").set(heartbeat.bytes_to_fetch as f64);
            gauge!("baton_stage_resident_memory_bytes").set(resident_bytes().map_or(f64::NAN, |bytes| bytes as f64));
            counter!("baton_stage_graph_captures_total").absolute(heartbeat.graph_captures);
            counter!("baton_stage_graph_reuses_total").absolute(heartbeat.graph_reuses);
        });
        let busy = self.busy_micros.load(Ordering::Relaxed);
        let idle = (self.start.elapsed().as_micros() as u64).saturating_sub(busy);
        let idle = self.idle_micros.fetch_max(idle, Ordering::Relaxed).max(idle);
        // The recorder's counters are whole numbers, which seconds are not.
        let seconds = |state: &str, help: &str, micros: u64| {
            let name = format!("baton_stage_{state}_seconds_total");
            format!("# HELP {name} {help}\n# TYPE {name} counter\n{name} {}\n", micros as f64 / 1e6)
        };
        self.recorder.handle().render()
            + &seconds("busy", "Time spent computing steps", busy)
            + &seconds("idle", "Time spent otherwise", idle)
    }
}

fn resident_bytes() -> Option<u64> {
    let mut system = System::new();
    let pid = sysinfo::get_current_pid().ok()?;
    let memory = ProcessRefreshKind::nothing().with_memory().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
    Some(system.process(pid)?.memory())
}

fn describe() {
    describe_histogram!("baton_stage_step_seconds", "Time to compute a step, drafting included");
    describe_histogram!("baton_stage_queue_wait_seconds", "Time that a step waited behind others");
    describe_histogram!("baton_stage_step_rows", "Tokens computed in a step");
    describe_counter!("baton_stage_void_rows_total", "Tokens of void windows, which were not computed");
    describe_counter!("baton_stage_graph_captures_total", "CUDA graphs made");
    describe_counter!("baton_stage_graph_reuses_total", "Launches of CUDA graphs");
    describe_gauge!("baton_stage_layers", "Layers assigned to it; 0 for a spare");
    describe_gauge!("baton_stage_queue_depth", "Steps that wait for the compute thread");
    describe_gauge!("baton_stage_kv_pages", "KV pages that it has room for");
    describe_gauge!("baton_stage_kv_pages_used", "KV pages of its sequences; a shared page counts for each");
    describe_gauge!("baton_stage_sequences", "Sequences that it holds");
    describe_gauge!("baton_stage_checkpoints", "Verify windows that are neither retired nor trimmed");
    describe_gauge!("baton_stage_fetch_remaining_bytes", "Weights still to be fetched");
    describe_gauge!("baton_stage_resident_memory_bytes", "The process's resident memory on its host");
    describe_gauge!("baton_stage_memory_limit_bytes", "What it may use on each of its devices");
    describe_gauge!("baton_link_round_trip_seconds", "QUIC's smoothed round trip; 0 while there is no such link");
    describe_counter!("baton_link_sent_bytes_total", "UDP payload sent");
    describe_counter!("baton_link_received_bytes_total", "UDP payload received");
    describe_counter!("baton_link_sent_packets_total", "Packets sent");
    describe_counter!("baton_link_lost_packets_total", "Packets sent and lost");
}

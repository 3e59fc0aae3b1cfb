//! What heartbeats show of a stage's health and of its links, smoothed for display.

use std::net::SocketAddr;
use std::time::Duration;

use baton_wire::{Heartbeat, Link, StageInfo, Traffic};
use metrics::counter;

use crate::monitor::label;

/// How long an average remembers.
const MEMORY_SECONDS: f64 = 3.0;

#[derive(Clone, Default)]
pub struct Vitals {
    /// The coordinator's link to it, which is closed if it has been lost.
    pub link: Option<Link>,
    pub metrics: Option<SocketAddr>,
    pub memory_bytes: u64,
    pub progress: Option<f32>,
    /// On the coordinator's link to it, on that link's way back, and on its own to the next stage.
    pub control: Flow,
    pub back: Flow,
    pub next: Option<Flow>,
}

#[derive(Clone, Copy, Default)]
pub struct Flow {
    pub total: Traffic,
    /// Each per second.
    pub sent_bytes: f64,
    pub sent_packets: f64,
    pub lost_packets: f64,
}

fn smooth(average: &mut f64, value: f64, seconds: f64) {
    *average += (value - *average) * (1.0 - (-seconds / MEMORY_SECONDS).exp());
}

impl Flow {
    /// Returns what was added.
    fn update(&mut self, total: Traffic, seconds: f64) -> Traffic {
        let more = total.since(std::mem::replace(&mut self.total, total));
        smooth(&mut self.sent_bytes, more.sent_bytes as f64 / seconds, seconds);
        smooth(&mut self.sent_packets, more.sent_packets as f64 / seconds, seconds);
        smooth(&mut self.lost_packets, more.lost_packets as f64 / seconds, seconds);
        more
    }
}

impl Vitals {
    pub fn new(link: &Link, info: &StageInfo) -> Self {
        Self {
            link: Some(link.clone()),
            metrics: info.metrics,
            memory_bytes: info.device.memory_bytes,
            ..Self::default()
        }
    }

    pub fn update(&mut self, address: &str, last: &Heartbeat, heartbeat: &Heartbeat, elapsed: Duration) {
        let seconds = elapsed.as_secs_f64().max(1e-6);
        self.progress = heartbeat.progress;
        self.next = heartbeat.next_link.map(|traffic| {
            let mut flow = self.next.unwrap_or_default();
            flow.update(traffic, seconds);
            flow
        });
        self.back.update(heartbeat.coordinator_link.unwrap_or_default(), seconds);
        let more = self.control.update(self.link.as_ref().map(Link::traffic).unwrap_or_default(), seconds);
        let count = |name: &'static str, more: u64| counter!(name, "stage" => label(address)).increment(more);
        count("baton_coordinator_link_sent_packets_total", more.sent_packets);
        count("baton_coordinator_link_lost_packets_total", more.lost_packets);
        count("baton_stage_graph_captures_total", heartbeat.graph_captures.saturating_sub(last.graph_captures));
        count("baton_stage_graph_reuses_total", heartbeat.graph_reuses.saturating_sub(last.graph_reuses));
    }
}

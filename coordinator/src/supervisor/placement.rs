//! A plan as the supervisor keeps it: which stage has which layers, and how much they can hold.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::identity::Fingerprint;

/// How much a pipeline can hold.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Capacity {
    pub kv_pages: usize,
    /// Those of the sliding-window layers.
    pub window_pages: usize,
    /// The size to report: that of the sliding windows' cache if no layer has another.
    pub cache_tokens: usize,
    pub state_slots: usize,
    pub max_model_len: usize,
    pub step_tokens: usize,
}

/// The routed experts that one GPU stage keeps in its host's memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hosted {
    pub layers: Vec<usize>,
    pub bytes: u64,
}

/// What a model takes of one stage's memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reserved {
    /// On each of its devices, with the working space.
    pub device: u64,
    /// For experts in the host's memory.
    pub host: u64,
}

/// The sizes of step for which each stage's time is predicted.
pub const PREDICTED_ROWS: [usize; 4] = [1, 8, 64, 512];

/// One replica's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    /// Each stage's address and layers.
    pub stages: Vec<(String, Range<usize>)>,
    pub capacity: Capacity,
    /// The kind of device that each layer is on.
    pub kinds: Vec<String>,
    /// How many layers have their routed experts in host memory if they are on a GPU, and each stage's part of those.
    pub host_experts: usize,
    pub hosted: Vec<Hosted>,
    /// Two plans give the same answers if they agree in this.
    pub fingerprint: Fingerprint,
    /// What each stage's weights, KV cache and states come to, on each of its devices.
    pub bytes: Vec<u64>,
    pub reserved: Vec<Reserved>,
    /// What a copy of each stage's KV cache and snapshots would come to.
    pub cache_bytes: Vec<u64>,
    /// The predicted number of the planner's reference requests a second.
    pub throughput: f64,
    /// For decoding and for prefill, for each of [`PREDICTED_ROWS`]: each stage's seconds at the speed that it measured.
    pub step_seconds: [[Vec<f64>; PREDICTED_ROWS.len()]; 2],
}

impl Placement {
    pub fn addresses(&self) -> impl Iterator<Item = &str> {
        self.stages.iter().map(|(address, _)| address.as_str())
    }

    /// The stage that follows this one.
    pub fn after(&self, address: &str) -> Option<&str> {
        self.addresses().skip_while(|its| *its != address).nth(1)
    }

    /// Whether a pipeline would have no reason to change from one to the other.
    pub fn is_like(&self, other: &Self) -> bool {
        let has_the_context = self.capacity.max_model_len >= other.capacity.max_model_len;
        self.stages == other.stages && self.hosted == other.hosted && has_the_context
    }

    /// Whether it has every figure for every stage, as one from another coordinator may not.
    pub fn is_whole(&self) -> bool {
        let lengths = [self.hosted.len(), self.bytes.len(), self.reserved.len(), self.cache_bytes.len()];
        let mut lengths = self.step_seconds.iter().flatten().map(Vec::len).chain(lengths);
        !self.stages.is_empty() && lengths.all(|length| length == self.stages.len())
    }

    /// The predicted time to compute so many tokens of prompts.
    pub fn prefill_time(&self, tokens: usize) -> Duration {
        let [_, [.., largest_step]] = &self.step_seconds;
        let [.., rows] = PREDICTED_ROWS;
        let slowest = largest_step.iter().copied().fold(0.0, f64::max);
        Duration::try_from_secs_f64(slowest * tokens as f64 / rows as f64).unwrap_or_default()
    }

    pub fn has(&self, address: &str) -> bool {
        self.addresses().any(|its| its == address)
    }
}

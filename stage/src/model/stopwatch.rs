//! Timing the parts of a step, for a client that asked for a trace.

use std::time::Instant;

use baton_kernels::Backend;
use baton_wire::KernelTiming;

#[derive(Default)]
pub struct Stopwatch {
    /// When the last kernel ended, while it is running.
    since: Option<Instant>,
    /// The layer that is running, if one is.
    pub layer: Option<u32>,
    timings: Vec<KernelTiming>,
}

impl Stopwatch {
    pub fn start(&mut self) {
        self.since = Some(Instant::now());
    }

    /// Charges the time since the last call to `kernel`. No picks may be waiting to be collected.
    pub fn record<B: Backend>(&mut self, backend: &mut B, kernel: &'static str) {
        let Some(since) = &mut self.since else { return };
        // This waits for a device that queues its work. If that has failed, the step's own wait says so again.
        _ = backend.samples();
        let nanos = std::mem::replace(since, Instant::now()).elapsed().as_nanos() as u64;
        self.timings.push(KernelTiming { stage: 0, layer: self.layer, kernel: kernel.into(), nanos });
    }

    pub fn stop(&mut self, stage: usize) -> impl Iterator<Item = KernelTiming> {
        self.since = None;
        self.timings.drain(..).map(move |timing| KernelTiming { stage: stage as u32, ..timing })
    }
}

pub fn micros_since(start: Instant) -> u32 {
    start.elapsed().as_micros().try_into().unwrap_or(u32::MAX)
}

//! Timing the parts of a step, for a client that asked for a trace.

use std::time::Instant;

use baton_kernels::Backend;
use baton_wire::Lap;

#[derive(Default)]
pub struct Stopwatch {
    /// When the last lap ended, while it is running.
    since: Option<Instant>,
    /// The layer that is running, if one is.
    pub layer: Option<u32>,
    laps: Vec<Lap>,
}

impl Stopwatch {
    pub fn start(&mut self) {
        self.since = Some(Instant::now());
    }

    /// Charges the time since the last lap to `kernel`. No picks may be waiting to be collected.
    pub fn lap<B: Backend>(&mut self, backend: &mut B, kernel: &'static str) {
        let Some(since) = &mut self.since else { return };
        // This waits for a device that queues its work. If that has failed, the step's own wait says so again.
        _ = backend.samples();
        let nanos = std::mem::replace(since, Instant::now()).elapsed().as_nanos() as u64;
        self.laps.push(Lap { stage: 0, layer: self.layer, kernel: kernel.into(), nanos });
    }

    pub fn stop(&mut self, stage: usize) -> impl Iterator<Item = Lap> {
        self.since = None;
        self.laps.drain(..).map(move |lap| Lap { stage: stage as u32, ..lap })
    }
}

//! One generation of the pipeline: the stream of steps to its first stage, and of verdicts from its last.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use baton_wire::{Link, Purpose, Step, Verdict};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::placement::Placement;
use crate::scheduler::MAX_STEPS_IN_FLIGHT;

/// A placement, and those of its stages that have not yet said that they are ready for it.
pub struct Pending {
    pub placement: Placement,
    pub awaited: Vec<String>,
}

impl Pending {
    pub fn new(placement: Placement) -> Self {
        Self { awaited: placement.stages.iter().map(|(address, _)| address.clone()).collect(), placement }
    }
}

pub struct Line {
    pub plan: Pending,
    steps: mpsc::Sender<Step>,
    verdicts: mpsc::Receiver<Result<Verdict, baton_wire::Error>>,
    departures: VecDeque<Instant>,
    _tasks: JoinSet<Result<(), baton_wire::Error>>,
}

impl Line {
    /// A link that breaks is not reported here. The stage's control channel tells why.
    pub fn open(placement: Placement, first: Link, last: Link) -> Self {
        let ((steps, mut queued), (arrived, verdicts)) =
            (mpsc::channel(MAX_STEPS_IN_FLIGHT), mpsc::channel(MAX_STEPS_IN_FLIGHT));
        let (generation, mut tasks) = (placement.generation, JoinSet::new());
        tasks.spawn(async move {
            let (mut steps, _unused) = first.open::<Step, ()>(Purpose::Steps(generation)).await?;
            while let Some(step) = queued.recv().await {
                steps.send(&step).await?;
            }
            Ok(())
        });
        tasks.spawn(async move {
            let (_unused, mut verdicts) = last.open::<(), Verdict>(Purpose::Verdicts(generation)).await?;
            loop {
                match verdicts.receive().await {
                    Err(closed @ baton_wire::Error::Closed(_)) => return Err(closed),
                    verdict => _ = arrived.send(verdict).await,
                }
            }
        });
        Self { plan: Pending::new(placement), steps, verdicts, departures: VecDeque::new(), _tasks: tasks }
    }

    /// The queue has room for every step that can be in flight.
    pub fn send(&mut self, step: Step) {
        self.departures.push_back(Instant::now());
        _ = self.steps.try_send(step);
    }

    /// The next verdict, and how long after its step it came. Cancel-safe.
    pub async fn verdict(&mut self) -> Option<(Result<Verdict, baton_wire::Error>, Duration)> {
        let verdict = self.verdicts.recv().await?;
        Some((verdict, self.departures.pop_front().map_or(Duration::ZERO, |departure| departure.elapsed())))
    }
}

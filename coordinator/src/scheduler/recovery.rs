//! Carrying jobs over from one pipeline to the next, and finding the one that makes stages crash.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Event, Failure, JobId, Scheduler};

/// A sequence that was in flight at this many crashes, with no new token in between, runs alone.
const CRASHES_TO_SUSPECT: u32 = 2;

/// The crashes that a sequence may have caused since its last new token.
#[derive(Clone, Debug, Default)]
pub struct Crashes {
    count: u32,
    /// Those that were in flight at each of them. A token that crashes a stage does so every time.
    positions: Range<usize>,
}

impl Crashes {
    fn add(&mut self, in_flight: Range<usize>) {
        let common = self.positions.start.max(in_flight.start)..self.positions.end.min(in_flight.end);
        (self.count, self.positions) = if common.is_empty() { (1, in_flight) } else { (self.count + 1, common) };
    }

    pub fn make_suspect(&self) -> bool {
        self.count >= CRASHES_TO_SUSPECT
    }
}

impl Scheduler {
    /// The stages have forgotten every sequence, and no verdict is to come. Nothing runs until [`resume`](Self::resume).
    pub fn interrupt(&mut self, crashed: bool) {
        self.note_urgent_blocks();
        self.release_holds(|_| true);
        let mut in_flight = BTreeMap::<_, Range<usize>>::new();
        for span in self.flights.drain(..).flat_map(|flight| flight.spans) {
            let range = in_flight.entry(span.job).or_insert(span.positions.clone());
            *range = range.start.min(span.positions.start)..range.end.max(span.positions.end);
            span.alternatives.iter().for_each(|(_, alternative)| self.pages.release_spare(alternative));
        }
        if crashed && in_flight.is_empty() {
            self.acquit();
        }
        while let Some(&id) = self.running.keys().next()
            && let Some(mut sequence) = self.release(id)
        {
            if let Some(positions) = in_flight.remove(&id).filter(|_| crashed) {
                sequence.crashes.add(positions);
            }
            if sequence.crashes.count > CRASHES_TO_SUSPECT {
                self.events.push((id, Event::Failed(Failure::Crashes)));
            } else {
                self.waiting.insert(id, sequence);
            }
        }
        self.commands.clear();
        self.cancels.clear();
        self.may_have_suspects = true;
    }

    /// A stage has shown that it fails by itself, so no job is to blame for the crashes so far.
    pub fn acquit(&mut self) {
        let all = self.running.values_mut().chain(self.waiting.values_mut());
        all.for_each(|sequence| sequence.crashes = Crashes::default());
    }

    /// While suspects are held back, the others run, and the stages can show whether they also crash without them.
    pub fn hold_suspects(&mut self, hold: bool) {
        self.holds_suspects = hold;
    }

    /// The only job that may run for now, if there is one. Others give way to it.
    pub(super) fn suspect(&mut self) -> Option<JobId> {
        // One that is running already stays alone, even if another replica's crash holds the rest back.
        let waiting = self.waiting.iter().take_while(|_| !self.holds_suspects);
        let mut all = self.running.iter().chain(waiting).take_while(|_| self.may_have_suspects);
        let suspect = all.find(|(_, sequence)| sequence.crashes.make_suspect()).map(|(id, _)| *id);
        self.may_have_suspects &= suspect.is_some() || self.holds_suspects;
        let others: Vec<_> =
            self.running.keys().copied().filter(|id| suspect.is_some_and(|suspect| suspect != *id)).collect();
        others.into_iter().for_each(|id| self.preempt(id));
        suspect
    }
}

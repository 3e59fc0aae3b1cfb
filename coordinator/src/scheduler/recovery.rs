//! Carrying jobs over from one pipeline to the next, and finding the one that makes stages crash.

use std::collections::BTreeSet;

use super::cost::Costs;
use super::pages::Pages;
use super::states::States;
use super::{Event, Failure, JobId, Scheduler, Settings};

/// A sequence that was in flight at this many crashes, with no new token in between, runs alone.
const CRASHES_TO_SUSPECT: u32 = 2;

impl Scheduler {
    /// The stages have lost all that they held, and no verdict is to come. Nothing runs until [`resume`](Self::resume).
    pub fn interrupt(&mut self, crashed: bool) {
        let blamed: BTreeSet<_> = self.flights.drain(..).flat_map(|flight| flight.spans).map(|span| span.job).collect();
        while let Some(&id) = self.running.keys().next()
            && let Some(mut sequence) = self.release(id)
        {
            sequence.crashes += u32::from(crashed && blamed.contains(&id));
            if sequence.crashes > CRASHES_TO_SUSPECT {
                self.events.push((id, Event::Failed(Failure::Crashes)));
            } else {
                self.waiting.insert(id, sequence);
            }
        }
        self.commands.clear();
        self.cancels.clear();
        self.may_have_suspects = true;
    }

    /// Begins on a pipeline that holds nothing yet. Each job is replayed from its tokens, as after pre-emption.
    pub fn resume(&mut self, settings: Settings) {
        (self.pages, self.states) = (Pages::new(settings.kv_pages), States::new(settings.state_slots));
        (self.costs, self.settings) = (Costs::new(settings.longest_span()), settings);
        self.has_lexicon = false;
        for (id, sequence) in std::mem::take(&mut self.waiting) {
            self.enqueue(id, sequence);
        }
    }

    /// The most tokens that any job may come to.
    pub fn longest_job(&self) -> usize {
        let jobs = self.running.values().chain(self.waiting.values()).map(|sequence| &sequence.job);
        jobs.map(|job| job.prompt.len() + job.max_tokens).max().unwrap_or(0)
    }

    /// The only job that may run for now, if there is one. Others give way to it.
    pub(super) fn suspect(&mut self) -> Option<JobId> {
        let mut all = self.running.iter().chain(&self.waiting).take_while(|_| self.may_have_suspects);
        let suspect = all.find(|(_, sequence)| sequence.crashes >= CRASHES_TO_SUSPECT).map(|(id, _)| *id);
        self.may_have_suspects = suspect.is_some();
        let others: Vec<_> =
            self.running.keys().copied().filter(|id| suspect.is_some_and(|suspect| suspect != *id)).collect();
        for id in others {
            let sequence = self.release(id);
            self.waiting.extend(sequence.map(|sequence| (id, sequence)));
        }
        suspect
    }
}

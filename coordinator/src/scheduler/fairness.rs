//! Sharing the pipeline equally among clients, and among the requests of each client.
//!
//! Whoever runs the fewest sequences starts the next, and those who run equally many take turns. If there is no room,
//! whoever holds more than an equal share gives some up. All that holds within one priority: a job with a lower number
//! starts before any with a higher one, and takes their room.

use std::collections::{BTreeMap, BTreeSet};

use baton_wire::PAGE_TOKENS;

use super::sequence::{Sequence, Turn};
use super::{ClientId, JobId, RequestId, Scheduler};

/// A request's choices start together, up to this fraction of the sequences that can run, so that they share their
/// prompt's pages and end together. Further ones give way to other requests.
const GROUPS: usize = 16;

/// Keys come and go, so beyond this many the turns of clients that have no job are forgotten.
const REMEMBERED_CLIENTS: usize = 1024;

#[derive(Default)]
pub struct Turns {
    now: Turn,
    /// When each client last started a job.
    started: BTreeMap<ClientId, Turn>,
    /// The client that came first in the last step with prompts.
    prefilled: ClientId,
}

impl Turns {
    pub fn now(&self) -> Turn {
        self.now
    }
}

#[derive(Clone, Copy)]
pub enum Resource {
    /// Places among the running sequences, with their recurrent states.
    Slots,
    /// A page that sequences share counts for each.
    Pages,
}

impl Resource {
    fn taken_by(self, sequence: &Sequence) -> usize {
        match self {
            Self::Slots => 1,
            Self::Pages => sequence.known_tokens().len().div_ceil(PAGE_TOKENS),
        }
    }
}

/// How much of a resource each client and each request holds.
#[derive(Default)]
pub struct Shares {
    clients: BTreeMap<ClientId, usize>,
    requests: BTreeMap<RequestId, usize>,
}

impl Shares {
    pub fn of<'a>(running: impl Iterator<Item = &'a Sequence>, resource: Resource) -> Self {
        let mut shares = Self::default();
        for sequence in running {
            *shares.clients.entry(sequence.job.client).or_default() += resource.taken_by(sequence);
            *shares.requests.entry(sequence.job.request).or_default() += resource.taken_by(sequence);
        }
        shares
    }

    fn client(&self, sequence: &Sequence) -> usize {
        self.clients.get(&sequence.job.client).copied().unwrap_or(0)
    }

    fn request(&self, sequence: &Sequence) -> usize {
        self.requests.get(&sequence.job.request).copied().unwrap_or(0)
    }
}

impl Scheduler {
    fn group(&self) -> usize {
        self.settings.max_running().div_ceil(GROUPS)
    }

    /// The waiting job with the lowest starts next.
    pub(super) fn rank(&self, sequence: &Sequence, slots: &Shares) -> impl Ord + use<> {
        let last_start = self.turns.started.get(&sequence.job.client).copied();
        let groups = slots.request(sequence) / self.group();
        (sequence.job.priority, !sequence.job.is_under_way(), slots.client(sequence), last_start, groups, sequence.turn)
    }

    /// After a job has started, its client goes to the back of the queue. So does its request, if a group is running.
    pub(super) fn pass_turn(&mut self, client: ClientId, request: RequestId) {
        self.turns.now.0 += 1;
        self.turns.started.insert(client, self.turns.now);
        if self.turns.started.len() > REMEMBERED_CLIENTS {
            let present: BTreeSet<_> =
                self.running.values().chain(self.waiting.values()).map(|it| it.job.client).collect();
            self.turns.started.retain(|client, _| present.contains(client));
        }
        if self.running.values().filter(|sequence| sequence.job.request == request).count() >= self.group() {
            let siblings = self.waiting.values_mut().filter(|sequence| sequence.job.request == request);
            siblings.for_each(|sequence| sequence.turn = self.turns.now);
            self.turns.now.0 += 1;
        }
    }

    /// A sequence that should make way for `waiting`. Either its priority is a later one, or it is the same and its
    /// owner would still hold at least as much afterwards. In that case it has got to the end of its prompt, so
    /// pre-emptions can't go round in a circle.
    pub(super) fn victim_for(&self, waiting: &Sequence, lacking: Resource) -> Option<JobId> {
        let [slots, held] = [Resource::Slots, lacking].map(|resource| Shares::of(self.running.values(), resource));
        let owes = |other: &Sequence| {
            let margin = lacking.taken_by(other) + lacking.taken_by(waiting);
            if other.job.client != waiting.job.client {
                return held.client(other) >= held.client(waiting) + margin;
            }
            slots.request(waiting) < self.group()
                && slots.request(other) > self.group()
                && held.request(other) >= held.request(waiting) + margin
        };
        let may_go = |other: &Sequence| match other.job.priority == waiting.job.priority {
            true => other.is_decoding() && owes(other),
            false => other.job.priority > waiting.job.priority,
        };
        self.last_in_line(&held, &slots, may_go)
    }

    /// The sequence to pre-empt when the pages run out.
    pub(super) fn victim_for_page(&self) -> Option<JobId> {
        let [slots, pages] = [Resource::Slots, Resource::Pages].map(|it| Shares::of(self.running.values(), it));
        self.last_in_line(&pages, &slots, |_| true)
    }

    /// Within the last priority, the youngest sequence of the client that holds most, and of a request that runs more
    /// than a group if there is one.
    fn last_in_line(&self, held: &Shares, slots: &Shares, may_go: impl Fn(&Sequence) -> bool) -> Option<JobId> {
        let candidates = self.running.iter().filter(|(_, sequence)| may_go(sequence));
        let last =
            candidates.max_by_key(|(_, it)| (it.job.priority, held.client(it), slots.request(it).max(self.group())));
        last.map(|(id, _)| *id)
    }

    /// Divides a step's prompt `rows`. Half go to the shortest prompts, so that they don't wait for long ones. The rest
    /// go to the oldest, so that long ones end too, and clients take turns to come first. Priority goes before both.
    pub(super) fn divide_prefill(&mut self, mut rows: usize) -> Vec<(JobId, usize)> {
        struct PrefillShare {
            id: JobId,
            client: ClientId,
            priority: i32,
            unsent: usize,
            rows: usize,
        }
        let part = |(&id, sequence): (&JobId, &Sequence)| PrefillShare {
            id,
            client: sequence.job.client,
            priority: sequence.job.priority,
            unsent: sequence.unsent_prefill(),
            rows: 0,
        };
        let mut parts: Vec<_> = self.running.iter().map(part).filter(|part| part.unsent > 0).collect();
        let half = rows / 2;
        let mut hand_out = |parts: &mut [PrefillShare], most: usize| {
            let kept = rows.saturating_sub(most);
            for part in parts {
                let more = (part.unsent - part.rows).min(rows - kept);
                part.rows += more;
                rows -= more;
            }
        };
        parts.sort_by_key(|part| (part.priority, part.unsent));
        hand_out(&mut parts, half);
        parts.sort_by_key(|part| (part.priority, part.client <= self.turns.prefilled, part.client, part.id));
        hand_out(&mut parts, usize::MAX);
        self.turns.prefilled = parts.first().map_or(self.turns.prefilled, |part| part.client);
        parts.iter().filter(|part| part.rows > 0).map(|part| (part.id, part.rows)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::{Job, Settings, Speculate};

    #[test]
    fn only_the_turns_of_clients_that_have_left_are_forgotten() {
        let mut scheduler = Scheduler::new(Settings {
            kv_pages: 4,
            window_cache: None,
            state_slots: 0,
            max_model_len: 64,
            max_sequences: 1,
            max_step_tokens: 64,
            prefix_cache: true,
            speculate: Speculate::Off,
            draft_tokens: None,
            mtp_head: false,
            verifies_trees: false,
            encoder: None,
            adapter_slots: 0,
        });
        scheduler.submit(JobId(0), Job { prompt: [baton_wire::Token(1)].into(), max_tokens: 1, ..Job::default() });
        (0..5000).for_each(|client| scheduler.pass_turn(ClientId(client), RequestId(client)));
        let started = &scheduler.turns.started;
        assert!(started.len() <= REMEMBERED_CLIENTS && started.contains_key(&ClientId(0)));
    }
}

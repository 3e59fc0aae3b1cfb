//! Slots for recurrent state: one for each running sequence, and snapshots that let cached prefixes be used.
//!
//! KV pages alone can't resume a model with recurrent layers: it also needs the state as it was at the end of the last
//! page. A state is large, so a sequence saves it only where another is likely to start.

use std::collections::VecDeque;

use baton_wire::{PAGE_TOKENS, StateSlot, StateUse};

use super::pool::Prefix;

/// The most snapshots that are kept. A running sequence takes a snapshot's slot when it needs one.
pub const MAX_SNAPSHOTS: usize = 32;

/// One sequence's slots.
pub struct StateLease {
    slot: StateSlot,
    /// The snapshot to begin from, which is pinned until the first span has been sent.
    restore: Option<StateSlot>,
    /// Positions still to be saved at, in order.
    pub stops: VecDeque<usize>,
    /// Snapshots whose verdict hasn't come yet.
    saving: VecDeque<(usize, StateSlot)>,
}

struct Snapshot {
    prefix: Prefix,
    slot: StateSlot,
    pins: usize,
}

pub struct States {
    free: Vec<StateSlot>,
    /// Least recently used first.
    snapshots: Vec<Snapshot>,
    count: usize,
}

impl States {
    pub fn new(count: usize) -> Self {
        Self { free: (0..count as u32).rev().map(StateSlot).collect(), snapshots: Vec::new(), count }
    }

    /// The slots that sequences hold or pin.
    pub fn used(&self) -> usize {
        self.count - self.free.len() - self.snapshots.iter().filter(|snapshot| snapshot.pins == 0).count()
    }

    /// A slot for a sequence whose first pages are cached as `prefixes`, and how many tokens a snapshot lets it skip.
    /// It will save where it parts from the cache, and at the last page boundary of its `shareable` tokens.
    pub fn acquire(&mut self, prefixes: &[Prefix], shareable: usize) -> Option<(StateLease, usize)> {
        let snapshot = |prefix: &Prefix| self.snapshots.iter().position(|snapshot| snapshot.prefix == *prefix);
        let best = prefixes.iter().enumerate().rev().find_map(|(page, prefix)| Some((page, snapshot(prefix)?)));
        // Restoring takes two slots. With only one to be had, it is better to start afresh than to wait.
        let best = best.filter(|&(_, index)| self.count - self.used() > usize::from(self.snapshots[index].pins == 0));
        let restore = best.map(|(_, index)| {
            let snapshot = self.snapshots.remove(index);
            self.snapshots.push(Snapshot { pins: snapshot.pins + 1, ..snapshot });
            snapshot.slot
        });
        let skipped = best.map_or(0, |(page, _)| page + 1);
        let mut stops: Vec<_> =
            [prefixes.len(), shareable / PAGE_TOKENS].into_iter().filter(|&pages| pages > skipped).collect();
        stops.dedup();
        let stops = stops.into_iter().map(|pages| pages * PAGE_TOKENS).collect();
        Some((StateLease { slot: self.take()?, restore, stops, saving: VecDeque::new() }, skipped * PAGE_TOKENS))
    }

    /// How a span that ends at `end` uses the lease.
    pub fn use_for(&mut self, lease: &mut StateLease, end: usize) -> StateUse {
        let save = lease.stops.pop_front_if(|stop| *stop == end).and_then(|_| self.take());
        lease.saving.extend(save.map(|slot| (end, slot)));
        let restore = self.unpin(lease);
        StateUse { slot: lease.slot, restore, save }
    }

    /// The stages have got to `end`, and the tokens so far make `prefix`.
    pub fn publish(&mut self, lease: &mut StateLease, end: usize, prefix: Prefix) {
        let Some((_, slot)) = lease.saving.pop_front_if(|(position, _)| *position == end) else { return };
        if self.snapshots.iter().any(|snapshot| snapshot.prefix == prefix) {
            return self.free.push(slot);
        }
        self.snapshots.push(Snapshot { prefix, slot, pins: 0 });
        if self.snapshots.len() > MAX_SNAPSHOTS {
            let evicted = self.evict();
            self.free.extend(evicted);
        }
    }

    pub fn release(&mut self, mut lease: StateLease) {
        self.unpin(&mut lease);
        self.free.extend(lease.saving.into_iter().map(|(_, slot)| slot).chain([lease.slot]));
    }

    fn take(&mut self) -> Option<StateSlot> {
        self.free.pop().or_else(|| self.evict())
    }

    fn evict(&mut self) -> Option<StateSlot> {
        let index = self.snapshots.iter().position(|snapshot| snapshot.pins == 0)?;
        Some(self.snapshots.remove(index).slot)
    }

    fn unpin(&mut self, lease: &mut StateLease) -> Option<StateSlot> {
        let slot = lease.restore.take()?;
        self.snapshots.iter_mut().filter(|snapshot| snapshot.slot == slot).for_each(|snapshot| snapshot.pins -= 1);
        Some(slot)
    }
}

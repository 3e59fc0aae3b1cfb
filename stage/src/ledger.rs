//! What a stage remembers of each sequence: enough to tell a window that continues it from a void one.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_wire::{
    Command, Epoch, MAX_UNSETTLED_TOKENS, Position, SequenceId, Source, Span, SpanKind, StageCounts, Token,
};

use crate::{Error, require};

#[derive(Default)]
struct Entry {
    /// Where the next span must start.
    length: Position,
    /// Where its recurrent state stands. What follows is in the state's log, and can still be cut.
    folded: Position,
    epoch: Epoch,
    cancelled: Option<Epoch>,
    /// Known only to the terminal stage: the token that the next window must start with.
    last_sample: Option<Token>,
    /// Oldest first.
    checkpoints: Vec<Checkpoint>,
}

/// A span with tentative tokens, which awaits Retire or Trim. Until then those tokens stay in the recurrent state's log.
struct Checkpoint {
    start: Position,
    first_tentative: Position,
}

impl Entry {
    /// Takes in a span that is to be computed, and returns the positions that it folds into the recurrent state.
    fn append(&mut self, span: &Span) -> Result<Range<usize>, Error> {
        let end = span.positions().end;
        let committed = span.tokens.len().checked_sub(span.tentative as usize);
        let committed = committed.ok_or(Error::Protocol("more tentative tokens than tokens"))?;
        require(committed == 0 || self.checkpoints.is_empty(), "a checkpoint that was neither retired nor trimmed")?;
        if span.tentative > 0 {
            let first_tentative = Position::at(span.start.index() + committed);
            self.checkpoints.push(Checkpoint { start: span.start, first_tentative });
        }
        let source = span.inputs.source.filter(|_| span.kind == SpanKind::Encode);
        self.length = Position::at(source.map_or(end, Source::end));
        let Some(state) = span.state else { return Ok(0..0) };
        let settled = self.checkpoints.first().map_or(self.length, |oldest| oldest.first_tentative);
        let log_room = if state.save.is_some() { 0 } else { MAX_UNSETTLED_TOKENS };
        require(self.folded <= settled && end <= settled.index() + log_room, "more tentative tokens than a log holds")?;
        Ok(std::mem::replace(&mut self.folded, settled).index()..settled.index())
    }
}

/// Clones share one ledger: the compute thread keeps it, while Cancel and heartbeats reach it from the network's.
#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<HashMap<SequenceId, Entry>>>);

impl Ledger {
    /// Applies a step's commands and enters its spans, marking those that are not to be computed.
    /// For each of the others, returns the positions to fold into its recurrent state.
    pub fn enter(&self, commands: &[Command], spans: &mut [Span]) -> Result<Vec<Range<usize>>, Error> {
        let mut entries = self.entries();
        let mut folds = Vec::new();
        for command in commands {
            match *command {
                Command::Trim { sequence, length, epoch } => {
                    let entry = entries.get_mut(&sequence).ok_or(Error::Protocol("Trim of an unknown sequence"))?;
                    require((entry.folded..=entry.length).contains(&length), "Trim outside what can be cut")?;
                    entry.length = length;
                    entry.epoch = epoch;
                    entry.checkpoints.clear();
                }
                Command::Retire { sequence, start } => {
                    entries.entry(sequence).and_modify(|entry| entry.checkpoints.retain(|open| open.start != start));
                }
                Command::Release { sequence } => _ = entries.remove(&sequence),
                Command::Seal(_) | Command::Mirror { .. } | Command::DropAdapter(_) => {}
            }
        }
        for span in spans {
            let is_window = span.kind == SpanKind::Window;
            require(!is_window || entries.contains_key(&span.sequence), "a window of an unknown sequence")?;
            // A first span starts after whatever the prefix cache supplied.
            let restores = !entries.contains_key(&span.sequence) && span.start > Position(0);
            require(span.state.is_none_or(|state| state.restore.is_some() == restores), "a snapshot out of place")?;
            let folded_at_first = span.state.map_or(Position(0), |_| span.start);
            let entry = entries.entry(span.sequence).or_insert(Entry {
                length: span.start,
                folded: folded_at_first,
                ..Entry::default()
            });
            require(span.epoch == entry.epoch, "a span of another epoch")?;
            let continues = span.start == entry.length && !span.void;
            if is_window {
                let follows_sample = entry.last_sample.is_none_or(|token| span.tokens.first() == Some(&token));
                span.void = !continues || !follows_sample || entry.cancelled >= Some(span.epoch);
            } else {
                require(continues, "a prefill chunk out of place")?;
            }
            if span.void {
                continue;
            }
            folds.push(entry.append(span)?);
        }
        Ok(folds)
    }

    /// The terminal stage sampled `token` for `position`, which rejects whatever the span held from there on.
    pub fn sampled(&self, sequence: SequenceId, position: Position, token: Token) {
        self.entries().entry(sequence).and_modify(|entry| (entry.length, entry.last_sample) = (position, Some(token)));
    }

    pub fn cancel(&self, sequence: SequenceId, epoch: Epoch) {
        self.entries().entry(sequence).and_modify(|entry| entry.cancelled = entry.cancelled.max(Some(epoch)));
    }

    pub fn counts(&self) -> StageCounts {
        let entries = self.entries();
        let checkpoints = entries.values().map(|entry| entry.checkpoints.len() as u32).sum();
        StageCounts { sequences: entries.len() as u32, checkpoints }
    }

    /// A page that sequences share counts for each.
    pub(crate) fn pages(&self) -> usize {
        self.entries().values().map(|entry| entry.length.index().div_ceil(baton_wire::PAGE_TOKENS)).sum()
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<SequenceId, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use baton_wire::{Sampling, StateUse};

    use super::*;

    const ID: SequenceId = SequenceId(1);
    const PREFILL: SpanKind = SpanKind::Prefill { next: None, score: false };

    /// A window that begins with it follows others in flight.
    const DRAFT: u32 = 7;

    fn span(kind: SpanKind, epoch: u32, start: u32, tokens: &[u32]) -> Span {
        Span {
            inputs: Default::default(),
            sequence: ID,
            epoch: Epoch(epoch),
            start: Position(start),
            tokens: tokens.iter().copied().map(Token).collect(),
            pages: Vec::new(),
            kind,
            sampling: Sampling::GREEDY,
            state: None,
            window_pages: None,
            tentative: if kind == SpanKind::Window { tokens.len() as u32 - u32::from(tokens[0] != DRAFT) } else { 0 },
            draft_depth: 0,
            alternatives: Vec::new(),
            void: false,
        }
    }

    /// Whether the span is computed.
    fn runs(ledger: &Ledger, kind: SpanKind, epoch: u32, start: u32, tokens: &[u32]) -> Result<bool, Error> {
        let mut spans = [span(kind, epoch, start, tokens)];
        ledger.enter(&[], &mut spans).map(|_| !spans[0].void)
    }

    #[test]
    fn the_terminal_voids_a_window_that_does_not_follow_its_last_sample() {
        let ledger = Ledger::default();
        runs(&ledger, PREFILL, 0, 16, &[1, 2]).unwrap();
        ledger.sampled(ID, Position(18), Token(3));
        assert!(!runs(&ledger, SpanKind::Window, 0, 18, &[9, 4]).unwrap());
        assert!(!runs(&ledger, SpanKind::Window, 0, 19, &[3, 4]).unwrap());
        assert_eq!(ledger.counts(), StageCounts { sequences: 1, checkpoints: 0 });
        assert!(runs(&ledger, SpanKind::Window, 0, 18, &[3, 4]).unwrap());
    }

    #[test]
    fn retire_frees_one_checkpoint_and_trim_the_rest() {
        let ledger = Ledger::default();
        runs(&ledger, PREFILL, 0, 0, &[1]).unwrap();
        for start in [1, 3, 5] {
            assert!(runs(&ledger, SpanKind::Window, 0, start, &[7, 7]).unwrap());
        }
        let counts_after = |command| ledger.enter(&[command], &mut []).map(|_| ledger.counts()).unwrap();
        assert_eq!(counts_after(Command::Retire { sequence: ID, start: Position(1) }).checkpoints, 2);
        assert_eq!(counts_after(Command::Retire { sequence: ID, start: Position(1) }).checkpoints, 2);
        assert_eq!(counts_after(Command::Trim { sequence: ID, length: Position(4), epoch: Epoch(1) }).checkpoints, 0);
        assert!(runs(&ledger, SpanKind::Window, 1, 4, &[8, 8]).unwrap());
        assert_eq!(counts_after(Command::Release { sequence: ID }), StageCounts::default());
    }

    #[test]
    fn only_retire_lets_a_window_s_drafts_into_the_recurrent_state() {
        let ledger = Ledger::default();
        let fold = |commands: &[Command], kind, start, tokens: &[u32]| {
            let span = Span { state: Some(StateUse::default()), ..span(kind, 0, start, tokens) };
            ledger.enter(commands, &mut [span]).map(|folds| folds[0].clone())
        };
        let retire = |start| Command::Retire { sequence: ID, start: Position(start) };
        assert_eq!(fold(&[], PREFILL, 0, &[1, 2]).unwrap(), 0..2);
        assert_eq!(fold(&[], SpanKind::Window, 2, &[3, 4, 5]).unwrap(), 2..3);
        assert_eq!(fold(&[], SpanKind::Window, 5, &[DRAFT; 2]).unwrap(), 3..3);
        assert_eq!(fold(&[retire(2)], SpanKind::Window, 7, &[DRAFT; 2]).unwrap(), 3..5);
        assert!(fold(&[retire(5)], SpanKind::Window, 9, &[6]).is_err());
        assert!(fold(&[], SpanKind::Window, 9, &[DRAFT; MAX_UNSETTLED_TOKENS]).is_err());
    }

    #[test]
    fn cancel_skips_only_windows_of_its_epoch_whenever_it_arrives() {
        let ledger = Ledger::default();
        ledger.cancel(ID, Epoch(0));
        assert_eq!(ledger.counts().sequences, 0);
        runs(&ledger, PREFILL, 0, 0, &[1]).unwrap();
        ledger.cancel(ID, Epoch(0));
        assert!(runs(&ledger, PREFILL, 0, 1, &[2]).unwrap());
        assert!(!runs(&ledger, SpanKind::Window, 0, 2, &[3]).unwrap());
        ledger.enter(&[Command::Trim { sequence: ID, length: Position(2), epoch: Epoch(1) }], &mut []).unwrap();
        ledger.cancel(ID, Epoch(0));
        assert!(runs(&ledger, SpanKind::Window, 1, 2, &[3]).unwrap());
    }

    #[test]
    fn spans_out_of_place_are_errors() {
        let ledger = Ledger::default();
        assert!(runs(&ledger, SpanKind::Window, 0, 0, &[1]).is_err());
        runs(&ledger, PREFILL, 0, 0, &[1]).unwrap();
        assert!(runs(&ledger, PREFILL, 0, 5, &[1]).is_err());
        assert!(runs(&ledger, SpanKind::Window, 1, 1, &[1]).is_err());
    }
}

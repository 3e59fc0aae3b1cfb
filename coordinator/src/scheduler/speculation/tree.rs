//! Which leaves to add to a window's chain of drafts.
//!
//! A leaf is another draft for one place in the chain. If it is right where the chain is wrong, the trip yields one more
//! token. It needs no more drafting, and the windows that follow still go on from the chain.

use super::timing::{DraftTiming, MAX_TREE_ROWS};
use super::{Guess, Slot};

/// A leaf must yield this many times what its row costs, since the row also holds up the windows behind it.
const MARGIN: f64 = 1.25;

/// None is sent with a lower chance of being used, whatever rows seem to cost.
const LEAST_CHANCE: f64 = 0.005;

/// Each leaf reads the context's keys by itself, which the costs of rows don't show. So many may be read for a window.
const MOST_KEYS: usize = 32 << 10;

pub struct Leaf {
    /// Which of the window's drafts it stands in for.
    pub draft: usize,
    pub guess: Guess,
}

/// The leaves that gain most, while a second yields `rate` tokens. `alternatives` gives those to one of the `drafts`.
pub fn grow(
    timing: &DraftTiming,
    slot: &Slot,
    drafts: &[Guess],
    rate: f64,
    mut alternatives: impl FnMut(usize) -> Vec<Guess>,
) -> Vec<Leaf> {
    let rows = drafts.len() + usize::from(slot.is_first);
    let room = slot.tree_limit.saturating_sub(drafts.len()).min(MAX_TREE_ROWS - rows);
    let room = room.min(MOST_KEYS / slot.tokens.len().max(1));
    if room == 0 || drafts.is_empty() {
        return Vec::new();
    }
    let cost = |leaves: usize| MARGIN * rate * (timing.round(rows + leaves) - timing.round(rows));
    let mut candidates = Vec::new();
    let mut reach = slot.reach;
    for (draft, guess) in drafts.iter().enumerate() {
        // A window's first token is judged by the window before it.
        if (slot.is_first || draft > 0) && reach * (1.0 - guess.odds) >= LEAST_CHANCE {
            candidates.extend(alternatives(draft).into_iter().map(|guess| (reach * guess.odds, Leaf { draft, guess })));
        }
        reach *= guess.odds;
    }
    candidates.retain(|(chance, _)| *chance >= LEAST_CHANCE);
    candidates.sort_by(|one, other| other.0.total_cmp(&one.0));
    let mut tokens = 0.0;
    let gains = candidates.iter().take(room).zip(1..).map(|((chance, _), count)| {
        tokens += chance;
        (count, tokens - cost(count))
    });
    let (count, _) = gains.fold((0, 0.0), |best, next| if next.1 > best.1 { next } else { best });
    candidates.into_iter().take(count).map(|(_, leaf)| leaf).collect()
}

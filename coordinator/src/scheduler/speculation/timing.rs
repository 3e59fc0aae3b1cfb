//! How many drafts to put in a window, so that the most tokens are committed in a second.
//!
//! A run of windows ends when a draft fails, and the next run starts from the token that took its place. A short window
//! leaves and comes back sooner. A long one may save a trip, and so may others that follow it while it is in flight.

use super::super::cost::Costs;

/// The most rows of a window's chain, and of its tree.
pub const MAX_ROWS: usize = 16;
pub const MAX_TREE_ROWS: usize = 64;

/// The sizes that are tried for the windows that follow one.
const FOLLOWING_ROWS: [usize; 4] = [2, 4, 8, MAX_ROWS];

/// A window follows others only if its first draft, and all before that, are at least this likely to hold.
pub const FOLLOW_ON_ODDS: f64 = 0.3;

/// If they don't, it holds up the next run for about this share of its time on a stage.
const WASTE: f64 = 0.5;

/// No draft is worth looking for if it is less likely than this to be reached.
const LEAST_ODDS: f64 = 0.03;

/// What windows cost while some number of sequences are decoding. Both lists are by rows, from one.
#[derive(Default)]
pub struct DraftTiming {
    /// Seconds in which each sequence gets one window through.
    rounds: [f64; MAX_ROWS],
    /// The same for the largest tree.
    tree_round: f64,
    /// Seconds after which another of each could follow.
    spacings: [f64; MAX_ROWS],
    /// What the draft model needs for each draft.
    pub draft_seconds: f64,
}

impl DraftTiming {
    pub fn new(costs: &Costs, decoding: usize, draft_seconds: f64) -> Self {
        Self {
            rounds: std::array::from_fn(|drafts| costs.decode_groups(decoding, drafts + 1, 0.0).1),
            tree_round: costs.decode_groups(decoding, MAX_TREE_ROWS, 0.0).1,
            spacings: std::array::from_fn(|drafts| decoding as f64 * costs.period(drafts + 1)),
            draft_seconds,
        }
    }

    /// Seconds in which each sequence gets a window of so many rows through.
    pub fn round(&self, rows: usize) -> f64 {
        let longest = self.rounds[MAX_ROWS - 1];
        let beyond =
            || longest + (self.tree_round - longest) * (rows - MAX_ROWS) as f64 / (MAX_TREE_ROWS - MAX_ROWS) as f64;
        self.rounds.get(rows - 1).copied().unwrap_or_else(beyond)
    }

    /// Whether the stages have room for another window while one of so many rows is in flight.
    pub fn overlaps(&self, rows: usize) -> bool {
        1.5 * self.spacings[rows - 1] <= self.rounds[rows - 1]
    }

    /// A draft that is less likely than this to be reached can't pay for its row.
    pub fn least_odds(&self) -> f64 {
        let cheapest_row = self.rounds.windows(2).map(|pair| pair[1] - pair[0]).fold(f64::MAX, f64::min);
        if self.overlaps(1) { LEAST_ODDS } else { LEAST_ODDS.max(cheapest_row / self.rounds[0]) }
    }

    /// How many drafts the next window should have, and the tokens that a second then yields. `odds` has each one's
    /// chance of holding if those before it do, and the draft model has yet to make all but the first `ready`. A run's
    /// first window also has a committed token.
    pub fn best_length(&self, odds: &[f64], ready: usize, is_first: bool) -> (usize, f64) {
        let reached = odds.iter().scan(1.0, |reach, odds| {
            *reach *= odds;
            Some(*reach)
        });
        let draft_seconds = if ready < odds.len() { self.draft_seconds } else { 0.0 };
        let run = Run { timing: self, reached: reached.collect(), ready, draft_seconds };
        let committed = usize::from(is_first);
        let least = match is_first {
            true => 0,
            // The first stage is busy with the window before, and more drafts will be ready by the time that it is free.
            false if draft_seconds > 0.0 => {
                ((self.spacings[0] / draft_seconds).round() as usize).clamp(1, MAX_ROWS / 2)
            }
            false => 1,
        };
        let sizes = &FOLLOWING_ROWS[..if self.overlaps(1) { FOLLOWING_ROWS.len() } else { 1 }];
        let rate = |drafts| sizes.iter().map(|&size| run.rate(committed, drafts, size)).fold(0.0, f64::max);
        let rates = (least..=odds.len().min(MAX_ROWS - committed)).map(|drafts| (drafts, rate(drafts)));
        rates.reduce(|best, next| if next.1 > best.1 { next } else { best }).unwrap_or((odds.len(), f64::INFINITY))
    }
}

struct Run<'a> {
    timing: &'a DraftTiming,
    /// For each draft, the chance that it and all before it hold.
    reached: Vec<f64>,
    ready: usize,
    draft_seconds: f64,
}

impl Run<'_> {
    /// Expected tokens over expected seconds, for one window of so many tokens and then others of `size` drafts.
    fn rate(&self, committed: usize, drafts: usize, size: usize) -> f64 {
        let DraftTiming { rounds, spacings, .. } = self.timing;
        let drafted_by = |drafts: usize| drafts.max(self.ready) as f64 * self.draft_seconds;
        let mut rows = committed + drafts;
        let mut sent = drafts;
        let mut departure = drafted_by(sent);
        let mut arrival = departure + rounds[rows - 1];
        let mut seconds = arrival;
        while let Some(&needed) = self.reached.get(sent).filter(|&&odds| odds >= FOLLOW_ON_ODDS)
            && self.timing.overlaps(rows)
        {
            let free = departure + spacings[rows - 1];
            rows = size.min(self.reached.len() - sent);
            sent += rows;
            departure = free.max(drafted_by(sent));
            let later = arrival.max(departure + rounds[rows - 1]);
            seconds += needed * (later - arrival) + (1.0 - needed) * WASTE * spacings[rows - 1];
            arrival = later;
        }
        (1.0 + self.reached[..sent].iter().sum::<f64>()) / seconds
    }
}

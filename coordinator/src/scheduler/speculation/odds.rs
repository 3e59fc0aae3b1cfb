//! How likely a draft is to hold if those before it do, learnt from every committed token.

use baton_wire::Token;

use super::sources::{CLASSES, DraftProposal, DraftSource};

const SOURCES: usize = DraftSource::ALL.len();

/// The first guess at how each class of suffix match fares. For a network, that is its own confidence.
const MATCH_ODDS: [f64; CLASSES] = [0.3, 0.3, 0.5, 0.65, 0.8, 0.85, 0.93, 0.97];

/// The probabilities that divide runners-up into classes.
const RUNNER_UP_BOUNDS: [f32; CLASSES - 1] = [0.02, 0.04, 0.08, 0.12, 0.18, 0.25, 0.35];

/// A first guess counts as so many drafts, and a mean is over about so many of the latest.
const FIRST_WEIGHT: f64 = 10.0;
const MEMORY: f64 = 50.0;

/// What each source proposes for one position.
pub type Proposals = [Option<DraftProposal>; SOURCES];

#[derive(Clone, Copy)]
pub struct Guess {
    pub token: Token,
    pub source: DraftSource,
    pub odds: f64,
}

#[derive(Clone, Copy)]
struct Mean {
    value: f64,
    weight: f64,
}

impl Mean {
    fn new(value: f64) -> Self {
        Self { value, weight: FIRST_WEIGHT }
    }

    fn add(&mut self, held: bool) {
        self.weight = MEMORY.min(self.weight + 1.0);
        self.value += (f64::from(held) - self.value) / self.weight;
    }
}

/// How a proposal stands with the other sources.
#[derive(Clone, Copy)]
enum Support {
    Alone,
    Seconded,
    Disputed,
}

pub struct Odds {
    /// By whether the answer is sampled, and by source, class and support.
    of_kinds: [[[[Mean; 3]; CLASSES]; SOURCES]; 2],
    /// The same without support.
    of_runners_up: [[[Mean; CLASSES]; SOURCES]; 2],
    of_sources: [Mean; SOURCES],
}

/// Each proposal there is, with its source and its support.
fn weighed(proposals: &Proposals) -> impl Iterator<Item = (DraftSource, DraftProposal, Support)> {
    let all = proposals.iter().flatten().count();
    DraftSource::ALL.into_iter().zip(proposals).filter_map(move |(source, proposal)| {
        let own = (*proposal)?;
        let support = match proposals.iter().flatten().filter(|other| other.token == own.token).count() {
            2.. => Support::Seconded,
            _ if all > 1 => Support::Disputed,
            _ => Support::Alone,
        };
        Some((source, own, support))
    })
}

/// Each runner-up there is, with its source and its class.
fn runners_up(proposals: &Proposals) -> impl Iterator<Item = (DraftSource, Token, usize)> {
    DraftSource::ALL.into_iter().zip(proposals).flat_map(|(source, proposal)| {
        let class = |probability: f32| RUNNER_UP_BOUNDS.partition_point(|&bound| bound <= probability);
        let own = proposal.iter().flat_map(|proposal| proposal.runners_up.iter().flatten());
        own.map(move |&(token, probability)| (source, token, class(probability)))
    })
}

impl Odds {
    pub fn new() -> Self {
        let of_class = |source, class: usize| {
            let odds = match source {
                DraftSource::Mtp | DraftSource::Model => (class as f64 + 0.5) / CLASSES as f64,
                DraftSource::Prediction | DraftSource::Ngram => MATCH_ODDS[class],
            };
            [odds, (1.0 + odds) / 2.0, odds * odds].map(Mean::new)
        };
        let of_kinds = DraftSource::ALL.map(|source| std::array::from_fn(|class| of_class(source, class)));
        let of_sources = DraftSource::ALL.map(|source| Mean::new(if source == DraftSource::Model { 0.7 } else { 0.5 }));
        let least = |class: usize| class.checked_sub(1).map_or(0.0, |below| RUNNER_UP_BOUNDS[below].into());
        let of_runners_up = [[std::array::from_fn(|class| Mean::new(least(class))); SOURCES]; 2];
        Self { of_kinds: [of_kinds; 2], of_runners_up, of_sources }
    }

    /// Those of a draft that the source has not made yet.
    pub fn usual(&self, source: DraftSource) -> f64 {
        self.of_sources[source as usize].value
    }

    fn guesses(&self, proposals: &Proposals, is_sampled: bool) -> impl Iterator<Item = Guess> {
        let of_kinds = &self.of_kinds[usize::from(is_sampled)];
        weighed(proposals).map(|(source, DraftProposal { token, class, .. }, support)| Guess {
            token,
            source,
            odds: of_kinds[source as usize][class][support as usize].value,
        })
    }

    pub fn best(&self, proposals: &Proposals, is_sampled: bool) -> Option<Guess> {
        self.guesses(proposals, is_sampled).reduce(|best, next| match next.token == best.token {
            true => Guess { odds: best.odds.max(next.odds), ..best },
            false if next.odds > best.odds => next,
            false => best,
        })
    }

    /// The tokens that may come instead of `draft`, each once and the likeliest first.
    pub fn alternatives(&self, proposals: &Proposals, is_sampled: bool, draft: Guess) -> Vec<Guess> {
        let of_runners_up = &self.of_runners_up[usize::from(is_sampled)];
        let others = runners_up(proposals).map(|(source, token, class)| Guess {
            token,
            source,
            odds: of_runners_up[source as usize][class].value,
        });
        let mut all: Vec<_> = self.guesses(proposals, is_sampled).chain(others).collect();
        all.sort_by(|one, other| other.odds.total_cmp(&one.odds));
        let mut seen = vec![draft.token];
        let mut left = 1.0 - draft.odds;
        all.retain_mut(|guess| {
            if seen.contains(&guess.token) {
                return false;
            }
            seen.push(guess.token);
            guess.odds = guess.odds.min(left);
            left -= guess.odds;
            true
        });
        all
    }

    pub fn learn(&mut self, proposals: &Proposals, is_sampled: bool, committed: Token) {
        for (source, DraftProposal { token, class, .. }, support) in weighed(proposals) {
            self.of_kinds[usize::from(is_sampled)][source as usize][class][support as usize].add(token == committed);
            self.of_sources[source as usize].add(token == committed);
        }
        for (source, token, class) in runners_up(proposals) {
            self.of_runners_up[usize::from(is_sampled)][source as usize][class].add(token == committed);
        }
    }
}

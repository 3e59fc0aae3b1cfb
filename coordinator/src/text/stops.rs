//! Stop strings, in text that arrives in pieces.

use std::ops::Range;
use std::sync::Arc;

use super::marks;

pub struct Stops {
    stops: Arc<[String]>,
    /// Whether the text ends with its stop, or before it.
    is_inclusive: bool,
    /// The end of the text so far, which may yet turn out to begin a stop.
    held: String,
    /// The parts of that which count for a stop, but are left out of the answer.
    hidden: Vec<Range<usize>>,
}

impl Stops {
    pub fn new(stops: Arc<[String]>, is_inclusive: bool) -> Self {
        Self { stops, is_inclusive, held: String::new(), hidden: Vec::new() }
    }

    /// Appends to `out` what is now known to come before any stop. Returns the stop that has been reached, if one has.
    pub fn push(&mut self, text: &str, out: &mut String) -> Option<String> {
        self.held += text;
        let (start, stop) = marks::find(&self.held, &self.stops);
        let stop = stop.map(String::from);
        self.release(start, out);
        let stop = stop?;
        self.finish();
        if self.is_inclusive {
            *out += &stop;
        }
        Some(stop)
    }

    /// The same for the text of a special token that the answer doesn't show.
    pub fn push_hidden(&mut self, text: &str, out: &mut String) -> Option<String> {
        self.hidden.push(self.held.len()..self.held.len() + text.len());
        self.push(text, out)
    }

    /// The stop that is this mark, give or take white space.
    pub fn naming(&self, mark: &str) -> Option<String> {
        self.stops.iter().find(|stop| stop.trim() == mark).cloned()
    }

    /// What was held back, now that no more text is coming.
    pub fn finish(&mut self) -> String {
        let mut rest = String::new();
        self.release(self.held.len(), &mut rest);
        rest
    }

    fn release(&mut self, length: usize, out: &mut String) {
        let is_shown = |(at, _): &(usize, char)| !self.hidden.iter().any(|range| range.contains(at));
        out.extend(self.held[..length].char_indices().filter(is_shown).map(|(_, letter)| letter));
        self.held.drain(..length);
        self.hidden.retain_mut(|range| {
            *range = range.start.saturating_sub(length)..range.end.saturating_sub(length);
            range.end > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn pieces_give_what_a_search_of_the_whole_text_does(pieces in vec("[ab🦀]{0,3}", 0..8), stops in vec("[ab🦀]{1,4}", 0..3)) {
            let mut filter = Stops::new(stops.clone().into(), false);
            let mut got = String::new();
            let stopped = pieces.iter().any(|piece| filter.push(piece, &mut got).is_some());

            let cut = |count: usize| {
                let text = pieces[..count].concat();
                stops.iter().filter_map(|stop| text.find(stop)).min().map(|start| text[..start].to_owned())
            };
            let want = (0..=pieces.len()).find_map(cut);
            prop_assert_eq!((stopped, got + &filter.finish()), (want.is_some(), want.unwrap_or(pieces.concat())));
        }
    }
}

//! Stop strings, in text that arrives in pieces.

use std::sync::Arc;

use super::marks;

pub struct Stops {
    stops: Arc<[String]>,
    /// Whether the text ends with its stop, or before it.
    is_inclusive: bool,
    /// The end of the text so far, which may yet turn out to begin a stop.
    held: String,
}

impl Stops {
    pub fn new(stops: Arc<[String]>, is_inclusive: bool) -> Self {
        Self { stops, is_inclusive, held: String::new() }
    }

    /// Appends to `out` what is now known to come before any stop. Returns the stop that has been reached, if one has.
    pub fn push(&mut self, text: &str, out: &mut String) -> Option<String> {
        self.held += text;
        let (start, stop) = marks::find(&self.held, &self.stops);
        out.extend(self.held.drain(..start));
        let stop = stop?;
        self.held.clear();
        if self.is_inclusive {
            *out += stop;
        }
        Some(stop.into())
    }

    /// What was held back, now that no more text is coming.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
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
            let (mut filter, mut got) = (Stops::new(stops.clone().into(), false), String::new());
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

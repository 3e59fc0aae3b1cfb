//! Stop strings, in text that arrives in pieces.

pub struct Stops {
    stops: Vec<String>,
    /// The end of the text so far, which may yet turn out to begin a stop.
    held: String,
}

impl Stops {
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new() }
    }

    /// Appends to `out` what is now known to come before any stop. Returns whether a stop has been reached.
    pub fn push(&mut self, text: &str, out: &mut String) -> bool {
        self.held += text;
        if let Some(start) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            *out += &self.finish()[..start];
            return true;
        }
        let may_begin = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let safe = self.held.char_indices().map(|(start, _)| start).find(may_begin).unwrap_or(self.held.len());
        out.extend(self.held.drain(..safe));
        false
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
            let (mut filter, mut got) = (Stops::new(stops.clone()), String::new());
            let stopped = pieces.iter().any(|piece| filter.push(piece, &mut got));

            let cut = |count: usize| {
                let text = pieces[..count].concat();
                stops.iter().filter_map(|stop| text.find(stop)).min().map(|start| text[..start].to_owned())
            };
            let want = (0..=pieces.len()).find_map(cut);
            prop_assert_eq!((stopped, got + &filter.finish()), (want.is_some(), want.unwrap_or(pieces.concat())));
        }
    }
}

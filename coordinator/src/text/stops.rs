//! Stop strings, in text that arrives in pieces.

pub struct Stops {
    stops: Vec<String>,
    /// Whether the text ends with its stop, or before it.
    is_inclusive: bool,
    /// The end of the text so far, which may yet turn out to begin a stop.
    held: String,
}

impl Stops {
    pub fn new(stops: Vec<String>, is_inclusive: bool) -> Self {
        Self { stops, is_inclusive, held: String::new() }
    }

    /// Appends to `out` what is now known to come before any stop. Returns the stop that has been reached, if one has.
    pub fn push(&mut self, text: &str, out: &mut String) -> Option<String> {
        self.held += text;
        if let Some((start, stop)) = self.stops.iter().filter_map(|stop| Some((self.held.find(stop)?, stop))).min() {
            *out += &std::mem::take(&mut self.held)[..start + if self.is_inclusive { stop.len() } else { 0 }];
            return Some(stop.clone());
        }
        out.extend(self.held.drain(..unfinished(&self.held, &self.stops)));
        None
    }

    /// What was held back, now that no more text is coming.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// Where the longest end of `text` starts that may yet become one of `marks`.
pub fn unfinished(text: &str, marks: &[impl AsRef<str>]) -> usize {
    let may_begin = |&start: &usize| marks.iter().any(|mark| mark.as_ref().starts_with(&text[start..]));
    text.char_indices().map(|(start, _)| start).find(may_begin).unwrap_or(text.len())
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
            let (mut filter, mut got) = (Stops::new(stops.clone(), false), String::new());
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

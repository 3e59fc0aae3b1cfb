//! The case that uses the sampling kernels.

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::data::Recipe;
use super::run::{CaseRun, limits, rows_of};
use crate::{Backend, Change, Error, LogitsEdit, Pick};

impl<B: Backend> CaseRun<'_, B> {
    /// Also embeds each token where it was sampled.
    pub fn sample(&mut self, vocab: usize, shortlisted: bool) -> Result<(), Error> {
        const PICKS: usize = 48;
        let Self { backend, random, .. } = self;
        let mut values = random.values(PICKS * vocab, 6.0);
        // Rows full of ties, and rows that are not finite.
        values[..PICKS / 3 * vocab].iter_mut().for_each(|value| *value = value.round() + 0.0);
        values[20 * vocab + 3] = f32::NAN;
        values[21 * vocab + 5] = f32::INFINITY;
        values[23 * vocab - 1] = f32::NEG_INFINITY;
        let tokens: Option<Vec<_>> =
            shortlisted.then(|| (0..vocab as u32).map(|column| column * 3 % vocab as u32).collect());
        let rng = &mut random.0;
        // Some change every column, which takes several launches, and one allows none.
        let edit = |index: usize| {
            let columns = (0..vocab as u32).step_by([1, 1, 7, 500][index % 4]);
            let change = |column| Change {
                column,
                bias: rng.random_range(-3.0..3.0),
                repetition: rng.random_range(0.5..2.0),
                penalty: *[0.0, 1.5, -1.0, f32::INFINITY].choose(rng).expect("a choice"),
            };
            let changes = columns.map(change).collect();
            let word = |_| if index == 3 { 0 } else { rng.random::<u32>() & rng.random::<u32>() };
            LogitsEdit {
                changes,
                allowed: (!index.is_multiple_of(5)).then(|| (0..vocab.div_ceil(32)).map(word).collect()),
            }
        };
        let edits: Vec<_> = (0..PICKS).map(edit).collect();
        let pick = |position: usize| Pick {
            forced: rng.random_ratio(1, 8).then(|| rng.random_range(0..vocab as u32)),
            temperature: [0.0, 0.3, 1.0, 1.0, 2.0, 1e-40][position % 6],
            top_k: *[0, 0, 1, 7, 50, 100_000].choose(rng).expect("a choice"),
            top_p: *[1.0, 1.0, 0.93, 0.41, 1e-9].choose(rng).expect("a choice"),
            seed: rng.random(),
            position: position as u32,
            logprobs: *[None, Some(0), Some(5), Some(100)].choose(rng).expect("a choice"),
            min_p: *[0.0, 0.0, 0.2].choose(rng).expect("a choice"),
            top_n_sigma: *[0.0, 0.0, 0.3].choose(rng).expect("a choice"),
            entropy: rng.random(),
            edit: (position % 7 < 4).then(|| &edits[position]),
        };
        let picks: Vec<_> = (0..PICKS).map(pick).collect();
        let table = random.matrix(*backend, 4, vocab, Recipe::BF16)?;
        let mut logits = backend.rows(PICKS, vocab)?;
        let mut out = backend.rows(PICKS, 4)?;
        backend.reserve(limits(PICKS, vocab))?;
        for rows in self.cuts.of(PICKS, self.seed) {
            backend.upload(rows_of(&values, &rows, vocab), &mut logits);
            backend.sample(&logits, tokens.as_deref(), &picks[rows]);
        }
        backend.embed_samples(&table, &(0..PICKS).rev().collect::<Vec<_>>(), &mut out);
        self.results.extend(backend.download(&out)?);
        for sample in backend.samples()? {
            self.results.push(sample.as_ref().map_or(-1.0, |sample| sample.token as f32));
            for sample in sample.into_iter() {
                let top = sample.top.into_iter().flat_map(|(token, logprob)| [token as f32, logprob]);
                self.results.extend(sample.logprob.into_iter().chain(sample.entropy).chain(top));
            }
        }
        Ok(())
    }
}

//! Takes a case's random rows through a back end, all at once or in batches.

use std::ops::Range;

use rand::seq::SliceRandom;

use super::data::{Random, Recipe};
use crate::{
    Attention, Backend, DeltaShape, Error, Heads, Limits, MAX_UNSETTLED_TOKENS, PAGE_TOKENS, SpanLayout, StateLayout,
    Write,
};

pub const ROWS: usize = 150;

pub fn limits(rows: usize, width: usize) -> Limits {
    Limits { rows, pages: 1024, part: 0, transfer: rows * width, picks: rows * Limits::TOP_PICK, adapted: [2, 2] }
}

/// How a case's rows are divided into batches.
#[derive(Clone, Copy)]
pub enum Cuts {
    None,
    /// Into sizes that reach every variant of a kernel.
    Random,
}

impl Cuts {
    pub fn of(self, count: usize, seed: u64) -> Vec<Range<usize>> {
        let mut sizes = [1, 1, 2, 5, 13, 30, 50];
        let mut start = 0;
        sizes.shuffle(&mut Random::new(!seed).0);
        let next = |size: usize| {
            let end = if matches!(self, Self::None) { count } else { count.min(start + size) };
            (start < count).then(|| std::mem::replace(&mut start, end)..end)
        };
        // Long cases also have some batches of many rows.
        sizes.into_iter().chain([100, 190]).cycle().map_while(next).collect()
    }
}

pub struct CaseRun<'a, B> {
    pub backend: &'a mut B,
    pub random: Random,
    pub cuts: Cuts,
    pub seed: u64,
    pub results: Vec<f32>,
}

pub fn rows_of<'a>(values: &'a [f32], rows: &Range<usize>, width: usize) -> &'a [f32] {
    &values[rows.start * width..rows.end * width]
}

impl<B: Backend> CaseRun<'_, B> {
    pub fn embed(&mut self, recipe: Recipe) -> Result<(), Error> {
        let Self { backend, random, .. } = self;
        let table = random.matrix(*backend, 300, ROWS, recipe)?;
        let mut out = backend.rows(ROWS, 300)?;
        backend.reserve(limits(ROWS, 300))?;
        for rows in self.cuts.of(ROWS, self.seed) {
            backend.embed(&table, &rows.map(|row| (row * 7 % ROWS) as u32).collect::<Vec<_>>(), &mut out);
            self.results.extend(backend.download(&out)?);
        }
        Ok(())
    }

    pub fn product(&mut self, recipe: Recipe, write: Write, [count, inputs, outputs]: [usize; 3]) -> Result<(), Error> {
        let Self { backend, random, .. } = self;
        let matrix = random.matrix(*backend, inputs, outputs, recipe)?;
        let values = random.values(count * inputs, 2.0);
        let before = random.values(count * outputs, 1.0);
        let mut input = backend.rows(count, inputs)?;
        let mut out = backend.rows(count, outputs)?;
        backend.reserve(limits(count, inputs.max(outputs)))?;
        for rows in self.cuts.of(count, self.seed) {
            backend.upload(rows_of(&values, &rows, inputs), &mut input);
            backend.upload(rows_of(&before, &rows, outputs), &mut out);
            backend.project(&input, &matrix, write, &mut out);
            self.results.extend(backend.download(&out)?);
        }
        Ok(())
    }

    pub fn chain(&mut self, recipe: Recipe) -> Result<(), Error> {
        const WIDTH: usize = 72;
        let Self { backend, random, .. } = self;
        let mut matrix = |inputs, outputs, gated| random.matrix(*backend, inputs, outputs, Recipe { gated, ..recipe });
        let join = matrix(2 * WIDTH, WIDTH, false)?;
        let square = matrix(WIDTH, WIDTH, false)?;
        let up = matrix(WIDTH, 100, true)?;
        let down = matrix(100, WIDTH, false)?;
        let norm = random.norm(*backend, WIDTH)?;
        let values = random.values(ROWS * WIDTH, 2.0);
        let [all, x, y, joined] = [WIDTH, WIDTH, WIDTH, 2 * WIDTH].map(|width| backend.rows(ROWS, width));
        let [all, x, y, joined, wide] = &mut [all?, x?, y?, joined?, backend.transient_rows(ROWS, 100)?];
        backend.reserve(limits(ROWS, WIDTH))?;
        backend.upload(&values, all);
        for rows in self.cuts.of(ROWS, self.seed) {
            let pairs: Vec<_> = rows.enumerate().map(|(to, row)| (ROWS - 1 - row, to)).collect();
            backend.copy_rows(all, &pairs, pairs.len(), x);
            backend.rms_norm(x, &norm, y);
            backend.concat(x, y, joined);
            backend.project(joined, &join, Write::Replace, y);
            backend.project(y, &square, Write::Add, x);
            backend.project(x, &square, Write::Add, y);
            backend.rms_norm(y, &norm, x);
            backend.project(x, &up, Write::Replace, wide);
            backend.project(wide, &down, Write::Add, y);
            backend.scale(y, 0.25, Write::Replace, x);
            backend.scale(x, -1.5, Write::Add, y);
            self.results.extend(backend.download(y)?);
        }
        Ok(())
    }

    pub fn norm(&mut self, width: usize) -> Result<(), Error> {
        const COUNT: usize = 3;
        let Self { backend, random, .. } = self;
        let norm = random.norm(*backend, width)?;
        let values = random.values(COUNT * width, 2.0);
        let mut input = backend.rows(COUNT, width)?;
        let mut out = backend.rows(COUNT, width)?;
        backend.reserve(limits(COUNT, width))?;
        for rows in self.cuts.of(COUNT, self.seed) {
            backend.upload(rows_of(&values, &rows, width), &mut input);
            backend.rms_norm(&input, &norm, &mut out);
            self.results.extend(backend.download(&out)?);
        }
        Ok(())
    }

    /// Two sequences with the same tokens share each batch, the second with only its early positions. When cut, the
    /// first's last row in a batch also runs in a fork of its page, and the sequence goes on from there.
    pub fn attention(
        &mut self,
        heads: Heads,
        positions: usize,
        window: Option<usize>,
        extras: bool,
    ) -> Result<(), Error> {
        const SHORT: usize = 40;
        let Self { backend, random, .. } = self;
        let outputs = heads.outputs();
        let width = heads.inputs(extras);
        let first_key = usize::from(extras);
        let mut pages: Vec<_> = (0..(positions + SHORT) as u32 / 16 + 3).collect();
        pages.shuffle(&mut random.0);
        let norms =
            if extras { Some([random.norm(*backend, heads.dim)?, random.norm(*backend, heads.dim)?]) } else { None };
        let plain = Attention::plain(backend.kv_cache(pages.len(), heads)?, heads);
        let amplitude = if extras { 1.2 } else { 1.0 };
        let sinks = window.map(|_| backend.vector(random.values(heads.query, 4.0))).transpose()?;
        let mut layer = Attention { sinks, norms, window, first_key, gated: extras, amplitude, ..plain };
        let pairs =
            if heads.latent > 0 { (heads.dim - heads.latent) / 2 } else { heads.dim / if extras { 8 } else { 2 } };
        let mut batch = backend.batch((0..pairs).map(|pair| 0.8f32.powi(pair as i32)).collect())?;
        let values = random.values(positions * width, 2.0);
        let room = pages.len() * PAGE_TOKENS;
        let mut qkv = backend.rows(room, width)?;
        let mut out = backend.rows(room, outputs)?;
        backend.reserve(limits(room, width))?;
        let mut attend = |spans: &[SpanLayout], values: &[f32]| {
            backend.arrange(spans, &mut batch);
            backend.upload(values, &mut qkv);
            backend.attend(&mut qkv, &mut layer, &batch, &mut out);
            backend.download(&out)
        };
        let span = |positions, pages: &[u32]| SpanLayout::new(positions, pages.to_vec());

        // What an earlier owner left in a page must never show.
        let spoiled: Vec<_> = pages.iter().map(|&page| span(first_key..PAGE_TOKENS, &[page])).collect();
        attend(&spoiled, &vec![f32::NAN; pages.len() * (PAGE_TOKENS - first_key) * width])?;
        let (spare, pages) = pages.split_last_mut().expect("there are pages");
        let (short_pages, long_pages) = pages.split_at_mut(SHORT.div_ceil(PAGE_TOKENS));
        let mut short_results = Vec::new();
        for long in self.cuts.of(positions, self.seed) {
            let long = long.start.max(first_key)..long.end;
            let short = long.start.min(SHORT)..long.end.min(SHORT);
            let mut input = [rows_of(&values, &short, width), rows_of(&values, &long, width)].concat();
            let mut spans = vec![span(short.clone(), short_pages), span(long.clone(), long_pages)];
            let forks = matches!(self.cuts, Cuts::Random) && !long.is_empty();
            if forks {
                let last = long.end - 1..long.end;
                input.extend(rows_of(&values, &last, width));
                std::mem::swap(spare, &mut long_pages[last.start / PAGE_TOKENS]);
                spans.push(SpanLayout { forked_from: Some(*spare), ..span(last, long_pages) });
            }
            let mut results = attend(&spans, &input)?;
            if forks {
                results.drain(results.len() - 2 * outputs..results.len() - outputs);
            }
            self.results.extend(results.split_off(short.len() * outputs));
            short_results.extend(results);
        }
        self.results.extend(short_results);
        Ok(())
    }

    /// When cut, small batches are followed by drafts that are rejected, and others move to a new slot by a snapshot.
    pub fn recurrence(&mut self, shape: DeltaShape) -> Result<(), Error> {
        const DRAFTS: usize = 2;
        let Self { backend, random, .. } = self;
        let mut layer = random.recurrence(*backend, 3, shape)?;
        let values = random.values((ROWS + DRAFTS) * shape.inputs(), 2.0);
        let mut input = backend.rows(ROWS, shape.inputs())?;
        let mut out = backend.rows(ROWS, shape.outputs())?;
        let mut batch = backend.batch(Vec::new())?;
        backend.reserve(limits(ROWS, shape.inputs()))?;
        let mut state = StateLayout { slot: 0, folded: 0, settled: 0, restore: None, save: None };
        for rows in self.cuts.of(ROWS, self.seed) {
            let drafts = if rows.len() + DRAFTS <= MAX_UNSETTLED_TOKENS { DRAFTS } else { 0 };
            let (slot, restore) = state.save.map_or((state.slot, None), |snapshot| (1 - state.slot, Some(snapshot)));
            let save = (drafts == 0 && restore.is_none()).then_some(2);
            state = StateLayout {
                slot,
                restore,
                save,
                folded: state.settled,
                settled: if drafts > 0 { rows.start } else { rows.end },
            };
            let span = SpanLayout { state: Some(state), ..SpanLayout::new(rows.start..rows.end + drafts, vec![0; 16]) };
            backend.arrange(&[span], &mut batch);
            backend.upload(
                &[rows_of(&values, &rows, shape.inputs()), rows_of(&values, &(0..drafts), shape.inputs())].concat(),
                &mut input,
            );
            backend.recur(&input, &mut layer, &batch, &mut out);
            self.results.extend(&backend.download(&out)?[..rows.len() * shape.outputs()]);
        }
        Ok(())
    }
}

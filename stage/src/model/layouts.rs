//! Where the rows of a step lie in each of a stage's caches.

use std::collections::BTreeMap;
use std::ops::Range;

use baton_kernels::{SpanLayout, StateLayout};
use baton_wire::{AdapterSlot, Alternative, MAX_STEP_SOURCES, PAGE_TOKENS, Span, SpanKind, StateSlot};

/// The rows of a step that go through the encoder, and the others.
#[derive(Default)]
pub struct StepLayouts {
    pub encoder: Layouts,
    pub decoder: Layouts,
}

/// Its lists of layouts have one for each span and each alternative, unless they say otherwise.
#[derive(Default)]
pub struct Layouts {
    /// For full attention and recurrent layers.
    pub full: Vec<SpanLayout>,
    /// For sliding-window layers, if the model has any.
    pub window: Vec<SpanLayout>,
    /// For cross-attention, if it has that: the spans' sources, and then those that this step encodes.
    pub cross: [Vec<SpanLayout>; 2],
    /// One for each row, for embedding and for experts that are chosen by token.
    pub tokens: Vec<u32>,
    /// One for each of an encoder's rows.
    pub token_types: Vec<u32>,
    pub adapters: BTreeMap<AdapterSlot, Vec<u32>>,
}

/// An encoder's keys last for one layer of one step, so they lie in pages of the stage's own. So many do for these `rows`.
pub fn scratch_pages(rows: usize) -> usize {
    rows.div_ceil(PAGE_TOKENS) + rows.min(MAX_STEP_SOURCES)
}

impl StepLayouts {
    /// `folds` are the positions that each span folds into its recurrent state.
    pub fn new(spans: &[&Span], folds: Vec<Range<usize>>) -> Self {
        let Self { mut encoder, mut decoder } = Self::default();
        for (span, fold) in spans.iter().zip(folds) {
            let Some(source) = span.inputs.source.filter(|_| span.kind == SpanKind::Encode) else {
                decoder.add(span, fold);
                continue;
            };
            encoder.add_whole(span.tokens.len(), Vec::new());
            encoder.tokens.extend(span.tokens.iter().map(|token| token.0));
            encoder.token_types.extend((0..source.tokens).map(|index| u32::from(index >= source.first_text)));
            decoder.cross[1].push(layout(span, span.positions()));
        }
        Self { encoder, decoder }
    }

    pub fn rows(&self) -> usize {
        self.encoder.rows() + self.decoder.rows()
    }
}

impl Layouts {
    fn add(&mut self, span: &Span, fold: Range<usize>) {
        let index = |slot: StateSlot| slot.0 as usize;
        let state = span.state.map(|state| StateLayout {
            slot: index(state.slot),
            folded: fold.start,
            settled: fold.end,
            restore: state.restore.map(index),
            save: state.save.map(index),
        });
        if let Some(slot) = span.inputs.adapter {
            let first = self.tokens.len() as u32;
            self.adapters.entry(slot).or_default().extend(first..first + span.rows() as u32);
        }
        self.tokens.extend(span.tokens.iter().map(|token| token.0));
        let mut own =
            SpanLayout { state, coordinates: span.inputs.coordinates.clone(), ..layout(span, span.positions()) };
        if let Some(source) = span.inputs.source {
            // The decoder counts its positions from 0.
            own.positions = own.positions.start - source.end()..own.positions.end - source.end();
            let pages = own.pages.drain(..source.end() / PAGE_TOKENS).collect();
            self.cross[0].push(SpanLayout {
                keys: Some(source.tokens as usize),
                ..SpanLayout::new(own.positions.clone(), pages)
            });
        }
        self.full.push(own);
        self.window.extend(window_layout(span, span.positions()));
        span.alternatives.iter().for_each(|alternative| self.add_alternative(span, alternative));
    }

    fn add_alternative(&mut self, span: &Span, alternative: &Alternative) {
        let branch = span.branch(alternative);
        let position = branch.positions().end - 1;
        let number = position / PAGE_TOKENS;
        self.tokens.push(alternative.token.0);
        self.full.push(SpanLayout {
            coordinates: branch.inputs.coordinates.last().into_iter().copied().collect(),
            forked_from: Some(span.pages[number].0),
            ..layout(&branch, position..position + 1)
        });
        let forked_from = span.window_pages.as_ref().map(|window| window.page(number).0);
        self.window.extend(window_layout(&branch, position..position + 1).map(|it| SpanLayout { forked_from, ..it }));
    }

    /// A row of an assistant for the token at `position`, which isn't in the cache. It sees what the token before saw.
    pub fn add_draft(&mut self, span: &Span, position: usize) {
        let turned = |layout| SpanLayout { coordinates: vec![[position as u32; 3]], ..layout };
        self.full.push(turned(layout(span, position - 1..position)));
        self.window.extend(window_layout(span, position - 1..position).map(turned));
    }

    /// So many `rows` that all see one another, in the next of the [`scratch_pages`].
    pub fn add_whole(&mut self, rows: usize, coordinates: Vec<[u32; 3]>) {
        let first = self.full.last().and_then(|last| last.pages.last()).map_or(0, |last| last + 1);
        let pages = (first..first + rows.div_ceil(PAGE_TOKENS) as u32).collect();
        self.full.push(SpanLayout { keys: Some(rows), coordinates, ..SpanLayout::new(0..rows, pages) });
    }

    pub fn rows(&self) -> usize {
        self.full.iter().map(|span| span.positions.len()).sum()
    }
}

/// Some `positions` of the span's sequence, for full attention.
pub fn layout(span: &Span, positions: Range<usize>) -> SpanLayout {
    SpanLayout::new(positions, span.pages.iter().map(|page| page.0).collect())
}

/// The same for sliding windows, if the model has any.
fn window_layout(span: &Span, positions: Range<usize>) -> Option<SpanLayout> {
    let window = span.window_pages.as_ref()?;
    // A mask hides the pages that have left the window, so any page can stand in for them.
    let pages = std::iter::repeat_n(0, window.first as usize).chain(window.ids.iter().map(|page| page.0));
    let pages = pages.take(positions.end.div_ceil(PAGE_TOKENS)).collect();
    Some(SpanLayout::new(positions, pages))
}

//! The MTP head: one more layer that guesses the tokens after the last sample.
//!
//! Its row for position i pairs token i with the trunk's hidden state at i - 1, so a page's rows depend on nothing after
//! the page and can be shared like the trunk's. Position 0 has no row. The hidden state that a span's first row needs is
//! kept with its page, so the head holds nothing for a sequence as such.

use baton_kernels::{Backend, Pick, SpanLayout};
use baton_model::Rank;
use baton_wire::{Draft, Outcome, PAGE_TOKENS, Span};

use crate::Error;
use crate::decoding::join::Join;
use crate::decoding::path::AcceptedPath;
use crate::decoding::shortlist::Shortlist;
use crate::decoding::terminal::{Sampler, pick_at, scored};
use crate::model::caches::HeadLayer;
use crate::model::experts::HostCpu;
use crate::model::layer::Layer;
use crate::model::layouts::{Layouts, layout};
use crate::model::loader::Loader;
use crate::model::mixer::CacheSizes;
use crate::model::streams::FinalNorm;
use crate::model::workspace::{Share, Workspace};

/// The drafts of a longer chain have no runners-up, so that they fit the room that is kept for one row's picks.
const MOST_LISTED_DEPTH: u8 = 64;

pub struct Drafter<B: Backend> {
    join: Join<B>,
    pub head: HeadLayer<B>,
    norm: FinalNorm<B>,
    pub shortlist: Shortlist<B>,
    /// For the whole vocabulary. A head from a file has only its list.
    pub picker: Option<Sampler<B>>,
    kv_pages: usize,
    rows: Workspace<B>,
}

/// The trunk's tables, which the head shares.
pub struct Tables<'a, B: Backend> {
    pub embedding: &'a B::Matrix,
    pub lm_head: &'a B::Matrix,
}

/// A sequence that is being drafted for.
struct Chain<'a> {
    span: &'a Span,
    /// Where its drafts go, and how many it still wants.
    outcome: usize,
    wanted: usize,
    /// Its newest row: where that is in the batch, and in the sequence.
    row: usize,
    position: usize,
}

impl<B: Backend> Drafter<B> {
    pub fn load(
        loader: &mut Loader<B>,
        vocab: Option<&[u32]>,
        lm_head: &str,
        host: HostCpu,
        capacity: usize,
    ) -> Result<Self, Error> {
        // Only a head from a file of its own has a vocabulary.
        let spec = &if vocab.is_some() { loader.spec.for_head_file() } else { loader.spec.clone() };
        let Loader { backend, assignment, lookup, .. } = loader;
        let loader = &mut Loader { backend: &mut **backend, spec, assignment, rank: Rank::ONLY, lookup };
        let index = spec.layers.len();
        let kv_pages = assignment.kv_pages as usize;
        let weights = spec.mtp_weights();
        let mut layer = Layer::load(loader, index, host)?;
        layer.mixer.resize(loader.backend, CacheSizes::assigned(assignment))?;
        let share = Share { spec, assignment, layers: index..index + 1, rank: Rank::ONLY, host };
        Ok(Self {
            join: Join::load(loader, capacity)?,
            head: HeadLayer { index, layer, page_hidden: loader.backend.rows(kv_pages, spec.residual_width())? },
            norm: FinalNorm::load(loader, &weights.scope, &weights.head, capacity)?,
            shortlist: Shortlist::load(
                loader,
                lm_head,
                vocab.map_or_else(|| spec.common_tokens().collect(), <[_]>::to_vec),
            )?,
            picker: vocab.is_none().then(|| Sampler::new(loader.backend, spec, spec.vocab)).transpose()?,
            kv_pages,
            rows: Workspace::new(loader.backend, share, capacity)?,
        })
    }

    /// Enters the tokens that stand into the head's cache, and sets the device drafting for the spans that want it.
    /// `trunk` holds the spans' rows, and those after the final norm. Returns the outcome that each draft is for, which
    /// [`collect`] takes.
    pub fn extend(
        &mut self,
        backend: &mut B,
        tables: Tables<B>,
        (trunk, hidden): (&mut Workspace<B>, &B::Rows),
        spans: &[&Span],
        outcomes: &[Outcome],
    ) -> Vec<usize> {
        let mut tokens = Vec::new();
        let mut layouts = Vec::new();
        let mut chains = Vec::new();
        let mut from_pages = Vec::new();
        let mut from_trunk = Vec::new();
        let mut to_pages = Vec::new();
        let paths = AcceptedPath::all(spans, outcomes);
        for path @ &AcceptedPath { ref span, samples, end, outcome, .. } in &paths {
            let start = span.start.index();
            samples.iter().filter(|_| self.picker.is_some()).for_each(|sample| self.shortlist.observe(sample.token));
            let page_of = |position: usize| span.pages[position / PAGE_TOKENS].0 as usize;
            let depth = usize::from(span.draft_depth).min(span.pages.len() * PAGE_TOKENS - end);
            let sample = samples.last().filter(|_| depth > 0).map(|sample| &sample.token);

            let positions = start.max(1)..end + usize::from(sample.is_some());
            for (position, token) in
                (start..).zip(span.tokens[..end - start].iter().chain(sample)).skip(positions.start - start)
            {
                if position == start {
                    from_pages.push((path.earlier_page as usize, tokens.len()));
                } else {
                    from_trunk.push((path.row_of(position - 1), tokens.len()));
                }
                tokens.push(token.0);
            }
            let last_in_page = (start..end).filter(|position| position + 1 == end || (position + 1) % PAGE_TOKENS == 0);
            to_pages.extend(last_in_page.map(|position| (path.row_of(position), page_of(position))));
            layouts.push(SpanLayout { forked_from: path.forked_from(), ..layout(span, positions) });
            if sample.is_some() {
                chains.push(Chain { span, outcome, wanted: depth, row: tokens.len() - 1, position: end });
            }
        }
        let (trunk, previous) = self.join.trunk_states(backend, trunk, hidden);
        backend.copy_rows(&self.head.page_hidden, &from_pages, tokens.len(), previous);
        backend.copy_rows(trunk, &from_trunk, tokens.len(), previous);
        backend.copy_rows(trunk, &to_pages, self.kv_pages, &mut self.head.page_hidden);

        // Each draft goes straight into the next row on the device, and all are collected at the end.
        let mut owners = Vec::new();
        backend.embed(tables.embedding, &tokens, &mut self.join.embedded);
        while !layouts.is_empty() {
            self.join.apply(backend, &mut self.rows);
            self.rows.arrange(backend, &Layouts { full: layouts, ..Layouts::default() });
            if chains.is_empty() {
                self.head.layer.fill_cache(backend, &mut self.rows);
                break;
            }
            self.head.layer.forward(backend, &mut self.rows, None);
            self.norm.apply(backend, &self.rows.stream.residual, &mut self.rows.stream.normed);
            let first_sample = owners.len();
            owners.extend(chains.iter().map(|chain| chain.outcome));
            layouts = self.draft(backend, &tables, &mut chains, first_sample);
        }
        backend.start_samples();
        owners
    }

    /// Samples a draft for each chain, after `first_sample` earlier ones, and sets up the next row of those that go on.
    fn draft(
        &mut self,
        backend: &mut B,
        tables: &Tables<B>,
        chains: &mut Vec<Chain>,
        first_sample: usize,
    ) -> Vec<SpanLayout> {
        let pick = |chain: &Chain| (chain.row, draft_pick(chain.span, chain.position + 1));
        let picks: Vec<_> = chains.iter().map(pick).collect();
        let (picker, head, vocab) = match (self.picker.as_mut(), &mut self.shortlist) {
            (Some(picker), shortlist) if !shortlist.suits_answers() => (picker, tables.lm_head, None),
            (_, Shortlist { picker, rows, tokens, .. }) => (picker, &*rows, Some(&tokens[..])),
        };
        picker.pick(backend, head, vocab, &self.rows.stream.normed, &picks);
        let mut samples = Vec::new();
        let mut layouts = Vec::new();
        let mut pairs = Vec::new();
        let mut next_sample = first_sample;
        chains.retain_mut(|chain| {
            chain.wanted -= 1;
            next_sample += 1;
            if chain.wanted == 0 {
                return false;
            }
            pairs.push((chain.row, samples.len()));
            chain.row = samples.len();
            chain.position += 1;
            samples.push(next_sample - 1);
            layouts.push(layout(chain.span, chain.position..chain.position + 1));
            true
        });
        let state = self.join.hidden_state([&self.rows.stream.residual, &self.rows.stream.normed]);
        backend.copy_rows(state, &pairs, pairs.len(), &mut self.join.previous);
        backend.embed_samples(tables.embedding, &samples, &mut self.join.embedded);
        layouts
    }
}

/// The trunk will sample with the same noise, which makes a draft at any temperature as likely to hold as it can be.
pub fn draft_pick(span: &Span, position: usize) -> Pick<'static> {
    let listed = if span.draft_depth <= MOST_LISTED_DEPTH { 1 + Draft::RUNNERS_UP } else { 0 };
    Pick { logprobs: Some(listed), ..pick_at(span, position) }
}

/// Waits for the drafts, and adds them to their outcomes.
pub fn collect<B: Backend>(backend: &mut B, owners: Vec<usize>, outcomes: &mut [Outcome]) -> Result<(), Error> {
    let mut broken = vec![false; outcomes.len()];
    for (owner, sample) in owners.into_iter().zip(backend.finish_samples()?) {
        match (&mut outcomes[owner], sample) {
            (Outcome::Done { drafts, .. }, Some(sample)) if !broken[owner] => drafts.push(Draft::from(&scored(sample))),
            _ => broken[owner] = true,
        }
    }
    Ok(())
}

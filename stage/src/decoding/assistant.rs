//! Drafting with a Gemma 4 assistant.
//!
//! It pairs the last sample with the trunk's hidden state before it, and attends to the trunk's own keys. Every draft of a
//! chain stands at the sample's position. It has no cache, so it costs nothing in a step that wants no drafts.

use std::sync::Arc;

use baton_kernels::{Backend, Write};
use baton_model::{self as spec, Linear};
use baton_wire::{Outcome, Span};

use crate::Error;
use crate::decoding::drafter::draft_pick;
use crate::decoding::path::AcceptedPath;
use crate::decoding::terminal::Sampler;
use crate::model::followers::Followers;
use crate::model::layouts::Layouts;
use crate::model::loader::Loader;
use crate::model::streams::FinalNorm;
use crate::model::trunk::Trunk;

/// All but its layers.
pub struct Assistant<B: Backend> {
    projections: [B::Matrix; 2],
    norm: FinalNorm<B>,
    lm_head: B::Matrix,
    pub picker: Sampler<B>,
    /// The trunk's.
    embedding_scale: f32,
    /// Each chain's token and hidden state, as wide as the trunk, and then the two side by side.
    embedded: B::Rows,
    previous: B::Rows,
    joined: B::Rows,
    spare: B::Rows,
}

/// A sequence that is being drafted for.
struct AssistedChain<'a> {
    span: &'a Span,
    /// Where its drafts go.
    outcome: usize,
    /// That of its last sample.
    position: usize,
}

impl<B: Backend> Assistant<B> {
    /// The `loader` has the assistant's spec and tensors.
    pub fn load(loader: &mut Loader<B>, spec: &spec::Assistant, trunk: &spec::ModelSpec) -> Result<Self, Error> {
        let model = &spec.model;
        let capacity = loader.assignment.max_step_tokens as usize;
        let [before, after] = &spec.projections;
        Ok(Self {
            projections: [loader.whole(before)?, loader.whole(after)?],
            norm: FinalNorm::load(loader, &model.head_scope(), &model.head, capacity)?,
            lm_head: loader.whole(&Linear { weight: spec.lm_head(), bias: None })?,
            picker: Sampler::new(loader.backend, model, model.vocab)?,
            embedding_scale: trunk.embedding_scale,
            embedded: loader.backend.rows(capacity, trunk.hidden)?,
            previous: loader.backend.rows(capacity, trunk.hidden)?,
            joined: loader.backend.rows(capacity, 2 * trunk.hidden)?,
            spare: loader.backend.rows(capacity, trunk.hidden)?,
        })
    }

    /// Sets the devices drafting for the spans that want it. `hidden` has the spans' rows after the final norm, and
    /// `embedding` names the trunk's table. Returns the outcome that each draft is for.
    pub fn draft(
        &mut self,
        (trunk, followers): (&mut Trunk<B>, &Followers<B>),
        embedding: &str,
        hidden: &B::Rows,
        spans: &[&Span],
        outcomes: &[Outcome],
    ) -> Result<Vec<usize>, Error> {
        let mut chains = Vec::new();
        let mut tokens = Vec::new();
        let mut pairs = Vec::new();
        let paths = AcceptedPath::all(spans, outcomes);
        for path in paths.iter().filter(|path| path.span.draft_depth > 0) {
            if let Some(sample) = path.samples.last() {
                pairs.push((path.row_of(path.end - 1), chains.len()));
                tokens.push(sample.token.0);
                chains.push(AssistedChain { span: &path.span, outcome: path.outcome, position: path.end });
            }
        }
        let shard = &mut trunk.shard;
        shard.backend.copy_rows(hidden, &pairs, pairs.len(), &mut self.previous);
        shard.backend.embed(&shard.tables[embedding], &tokens, &mut self.embedded);

        let mut owners = Vec::new();
        let mut depth = 0;
        while !chains.is_empty() {
            depth += 1;
            self.pick(trunk, followers, &chains, depth)?;
            let going_on = (0..chains.len()).filter(|&row| usize::from(chains[row].span.draft_depth) > depth);
            let pairs: Vec<_> = going_on.zip(0..).collect();
            let samples: Vec<_> = pairs.iter().map(|(row, _)| owners.len() + row).collect();
            owners.extend(chains.iter().map(|chain| chain.outcome));
            chains.retain(|chain| usize::from(chain.span.draft_depth) > depth);
            let shard = &mut trunk.shard;
            shard.backend.copy_rows(&self.spare, &pairs, pairs.len(), &mut self.previous);
            shard.backend.embed_samples(&shard.tables[embedding], &samples, &mut self.embedded);
        }
        trunk.shard.backend.start_samples();
        Ok(owners)
    }

    /// Samples the draft at this `depth` for each chain, and leaves its hidden state in `spare`.
    fn pick(
        &mut self,
        trunk: &mut Trunk<B>,
        followers: &Followers<B>,
        chains: &[AssistedChain],
        depth: usize,
    ) -> Result<(), Error> {
        let [before, after] = &self.projections;
        let backend = &mut trunk.shard.backend;
        let stream = &mut trunk.assistant.as_mut().expect("its layers are loaded with it").rows.stream;
        backend.scale(&self.embedded, self.embedding_scale, Write::Replace, &mut self.spare);
        backend.concat(&self.spare, &self.previous, &mut self.joined);
        backend.project(&self.joined, before, Write::Replace, &mut stream.residual);

        let mut layouts = Layouts::default();
        chains.iter().for_each(|chain| layouts.add_draft(chain.span, chain.position));
        let layouts = Arc::new(layouts);
        if trunk.is_sharded {
            // This may make a graph, which must not happen while the followers' cards wait for this one.
            backend.submit()?;
        }
        followers.assist(&layouts);
        trunk.assist(&layouts)?;

        let backend = &mut trunk.shard.backend;
        let stream = &mut trunk.assistant.as_mut().expect("its layers are loaded with it").rows.stream;
        self.norm.apply(backend, &stream.residual, &mut stream.normed);
        let pick = |chain: &AssistedChain| draft_pick(chain.span, chain.position + depth);
        let picks: Vec<_> = chains.iter().map(pick).enumerate().collect();
        self.picker.pick(backend, &self.lm_head, None, &stream.normed, &picks);
        backend.project(&stream.normed, after, Write::Replace, &mut self.spare);
        Ok(())
    }
}

//! Whether a step keeps to the protocol. It comes from a peer, and the back end takes its indices on trust.

use std::collections::HashSet;

use baton_kernels::MAX_TOP_TOKENS;
use baton_model::ModelSpec;
use baton_wire::{
    Alternative, Assignment, MAX_FRAME_BYTES, MAX_STEP_SOURCES, PAGE_TOKENS, Span, SpanInputs, SpanKind, StateSlot,
    Step, WindowPages,
};

use crate::{Error, require};

/// As many as a frame can list. An alternative counts its span's again.
pub const MAX_STEP_PAGES: usize = MAX_FRAME_BYTES / size_of::<u32>();

/// Returns its rows in the encoder and in the decoder.
pub fn check(step: &Step, spec: &ModelSpec, assignment: &Assignment) -> Result<[usize; 2], Error> {
    let Assignment { kv_pages, window_pages, state_slots, max_step_tokens, .. } = assignment;
    let mut sequences = HashSet::new();
    let mut slots = HashSet::new();
    let is_recurrent = spec.is_recurrent();
    let window = spec.window();
    for span in &step.spans {
        require(
            span.state.is_some() == is_recurrent && span.window_pages.is_some() == window.is_some(),
            "a span that doesn't suit the model's layers",
        )?;
        if let Some(state) = span.state {
            let exists = |slot: &StateSlot| slot.0 < *state_slots;
            let mut written = [state.slot].into_iter().chain(state.save);
            require(
                state.restore.iter().all(exists) && written.all(|slot| exists(&slot) && slots.insert(slot)),
                "a bad state slot",
            )?;
        }
        check_inputs(span, spec, assignment)?;
        let next = if let SpanKind::Prefill { next, .. } = &span.kind { next.as_ref() } else { None };
        let sampling = span.sampling;
        require(sequences.insert(span.sequence), "two spans of one sequence in a step")?;
        require(!span.tokens.is_empty(), "an empty span")?;
        require(span.tokens.iter().chain(next).all(|token| (token.0 as usize) < spec.vocab), "an unknown token")?;
        let known = span.pages.len() <= *kv_pages as usize && span.pages.iter().all(|page| page.0 < *kv_pages);
        require(known, "an unknown page")?;
        if let Some((WindowPages { first, ids }, window)) = span.window_pages.as_ref().zip(window) {
            require(ids.iter().all(|page| page.0 < *window_pages), "an unknown page")?;
            let first_kept = *first as usize * PAGE_TOKENS;
            let covers = first_kept <= (span.start.index() + 1).saturating_sub(window)
                && span.positions().end <= first_kept + ids.len() * PAGE_TOKENS;
            require(covers, "a window beyond its pages")?;
        }
        require(sampling.logprobs <= Some(MAX_TOP_TOKENS as u32), "too many top tokens")?;
        require(
            span.positions().end <= spec.max_positions.min(span.pages.len() * PAGE_TOKENS),
            "a span beyond its pages",
        )?;
        require(
            sampling.temperature >= 0.0 && sampling.top_p > 0.0 && sampling.top_p <= 1.0 && sampling.min_p <= 1.0,
            "bad sampling settings",
        )?;
        check_alternatives(span, spec, assignment)?;
    }
    let pages: usize = step.spans.iter().map(|span| span.pages.len() * (1 + span.alternatives.len())).sum();
    require(pages <= MAX_STEP_PAGES, "too many pages in a step")?;

    let count = |is_counted: fn(&&Span) -> bool| step.spans.iter().filter(is_counted).count();
    require(count(|span| span.kind == SpanKind::Encode) <= MAX_STEP_SOURCES, "too many sources in a step")?;
    require(count(|span| span.inputs.picture.is_some()) <= 1, "too many pictures in a step")?;
    for (slot, piece) in &step.adapter_pieces {
        let fits = slot.0 < assignment.adapter_slots && (1..=assignment.adapter_rank).contains(&piece.rank);
        require(fits, "an adapter that there is no room for")?;
    }
    let mut rows = [0; 2];
    for span in step.spans.iter().filter(|span| !span.void) {
        rows[usize::from(span.kind != SpanKind::Encode)] += span.rows();
    }
    require(rows[0] + rows[1] <= *max_step_tokens as usize, "too many tokens in a step").map(|()| rows)
}

/// The span's own pages have been checked.
fn check_alternatives(span: &Span, spec: &ModelSpec, assignment: &Assignment) -> Result<(), Error> {
    let is_allowed = span.alternatives.is_empty() || (span.kind == SpanKind::Window && spec.verifies_trees());
    require(is_allowed, "a tree where there can only be a chain")?;
    for &Alternative { offset, token, page, window_page } in &span.alternatives {
        let differs = offset > 0 && span.tokens.get(offset as usize).is_some_and(|draft| *draft != token);
        require(differs && (token.0 as usize) < spec.vocab, "an alternative to no draft")?;
        let number = (span.start.index() + offset as usize) / PAGE_TOKENS;
        let has_window_page = match (&span.window_pages, window_page) {
            (Some(window), Some(page)) => page.0 < assignment.window_pages && page != window.page(number),
            (window, page) => window.is_none() && page.is_none(),
        };
        let has_page = page.0 < assignment.kv_pages && page != span.pages[number];
        require(has_page && has_window_page, "an alternative with no page of its own")?;
    }
    Ok(())
}

fn check_inputs(span: &Span, spec: &ModelSpec, assignment: &Assignment) -> Result<(), Error> {
    let SpanInputs { source, adapter, picture, coordinates } = &span.inputs;
    let positions = span.positions();
    let suits_encoder = match (source, &spec.encoder) {
        (Some(source), Some(encoder)) if (1..=encoder.max_positions).contains(&(source.tokens as usize)) => {
            match span.kind {
                SpanKind::Encode => positions == (0..source.tokens as usize) && !span.void,
                _ => source.end() <= positions.start && positions.end - source.end() <= spec.decoder_positions(),
            }
        }
        (None, None) => span.kind != SpanKind::Encode,
        _ => false,
    };
    require(suits_encoder, "a span that doesn't suit the model's encoder")?;
    require(adapter.is_none_or(|slot| slot.0 < assignment.adapter_slots), "an unknown adapter")?;
    require([0, span.tokens.len()].contains(&coordinates.len()), "the wrong number of coordinates")?;
    let Some(picture) = picture else { return Ok(()) };
    let tokens = picture.positions().len();
    let fits = spec.vision.as_ref().is_some_and(|vision| {
        (1..=vision.max_tokens).contains(&tokens) && picture.pixels.len() == 3 * tokens * vision.token_side().pow(2)
    });
    require(fits && assignment.layers.start == 0, "a picture that doesn't suit the stage")
}

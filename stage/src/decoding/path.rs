//! What stands of each span once it has been judged, which is what a head drafts from.

use std::borrow::Cow;

use baton_wire::{Outcome, PAGE_TOKENS, Scored, Span};

/// The way through a span's tree that its samples took.
pub struct AcceptedPath<'a> {
    /// Which of the step's outcomes it has.
    pub outcome: usize,
    /// With the alternative in its place and its page, if one was accepted.
    pub span: Cow<'a, Span>,
    /// The page that holds the tokens just before the span. It differs from that span's if the alternative replaced it.
    pub earlier_page: u32,
    pub samples: &'a [Scored],
    /// The position after the last token that stands.
    pub end: usize,
    /// Among the step's rows, those of its first token and of its last.
    first_row: usize,
    last_row: usize,
}

impl<'a> AcceptedPath<'a> {
    /// For the spans of which anything stands.
    pub fn all(spans: &[&'a Span], outcomes: &'a [Outcome]) -> Vec<Self> {
        let mut paths = Vec::new();
        let mut next_row = 0;
        for (outcome, &span) in spans.iter().enumerate() {
            let first_row = next_row;
            next_row += span.rows();
            let Outcome::Done { samples, .. } = &outcomes[outcome] else { continue };
            let kept = span.kind.kept(span.tokens.len(), samples.len());
            if kept == 0 {
                continue;
            }
            let alternative = span.alternatives.iter().position(|it| it.is_accepted(samples));
            paths.push(Self {
                outcome,
                span: alternative.map_or(Cow::Borrowed(span), |it| Cow::Owned(span.branch(&span.alternatives[it]))),
                earlier_page: span.pages[span.start.index().saturating_sub(1) / PAGE_TOKENS].0,
                samples,
                end: span.start.index() + kept,
                first_row,
                last_row: first_row + alternative.map_or(kept - 1, |it| span.tokens.len() + it),
            });
        }
        paths
    }

    pub fn row_of(&self, position: usize) -> usize {
        if position + 1 == self.end { self.last_row } else { self.first_row + position - self.span.start.index() }
    }

    /// The page that a layer which didn't see the alternative must still fork, as in `SpanLayout`.
    pub fn forked_from(&self) -> Option<u32> {
        let start = self.span.start.index();
        let is_replaced =
            !start.is_multiple_of(PAGE_TOKENS) && self.span.pages[start / PAGE_TOKENS].0 != self.earlier_page;
        is_replaced.then_some(self.earlier_page)
    }
}

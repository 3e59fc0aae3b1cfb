//! One choice's stream of text: the one event stream that every client dialect is translated from.

use std::sync::Arc;
use std::time::Instant;

use baton_wire::{Scored, Token};
use metrics::{counter, histogram};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::scheduler::{Event, Failure, Finish};
use crate::text::{Decoder, Stops};
use crate::{Model, Prompt, Refusal, Request};

/// What an answer has gained. A token's text may come in a later piece than its score.
#[derive(Debug, Default)]
pub struct Piece {
    pub text: String,
    /// Empty unless log-probabilities were asked for.
    pub scores: Vec<TokenScore>,
    /// Set on the last piece.
    pub finish: Option<Finish>,
}

#[derive(Debug)]
pub struct TokenScore {
    /// A token's bytes need not be whole characters.
    pub bytes: Vec<u8>,
    /// A prompt's first token has none.
    pub logprob: Option<f32>,
    pub top: Vec<(Vec<u8>, f32)>,
    /// In characters from the start of the choice's text.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
}

pub struct Answer {
    model: Arc<Model>,
    /// Gone once the answer has ended.
    events: Option<mpsc::Receiver<Result<Event, Refusal>>>,
    prompt: Arc<[Token]>,
    echo: bool,
    /// The prompt as the client wrote it, which decoding its tokens need not give back.
    echo_text: Option<String>,
    logprobs: bool,
    decoder: Decoder,
    stops: Stops,
    characters: usize,
    usage: Usage,
    arrival: Instant,
    _place: Option<OwnedSemaphorePermit>,
}

impl Answer {
    pub(crate) fn new(
        model: Arc<Model>,
        request: &Request,
        prompt: &Prompt,
        tokens: Arc<[Token]>,
        events: mpsc::Receiver<Result<Event, Refusal>>,
        place: Option<OwnedSemaphorePermit>,
        arrival: Instant,
    ) -> Self {
        Self {
            // A chat reply is a text of its own, while a completion carries on from its prompt.
            decoder: Decoder::new(matches!(prompt, Prompt::Chat { .. })),
            model,
            events: Some(events),
            usage: Usage { prompt_tokens: tokens.len(), ..Usage::default() },
            prompt: tokens,
            echo: request.echo,
            echo_text: if let (Prompt::Text(text), true) = (prompt, request.echo) { Some(text.clone()) } else { None },
            logprobs: request.logprobs.is_some(),
            stops: Stops::new(request.stop.clone()),
            characters: 0,
            arrival,
            _place: place,
        }
    }

    /// Of the pieces so far.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// The next piece that has something in it. After the last piece or an error, `None`.
    pub async fn next(&mut self) -> Option<Result<Piece, Refusal>> {
        let mut piece = Piece::default();
        while piece.text.is_empty() && piece.scores.is_empty() && piece.finish.is_none() {
            match self
                .events
                .as_mut()?
                .recv()
                .await
                .unwrap_or_else(|| Err(Refusal::Unavailable("the server is shutting down".into())))
            {
                Ok(Event::Started { cached_tokens, prompt_scores }) => {
                    self.start(cached_tokens, prompt_scores, &mut piece)
                }
                Ok(Event::Token { scored, drafted, rejected }) => {
                    self.count(drafted, rejected);
                    self.add(scored, &mut piece);
                }
                Ok(Event::Finished(finish)) => {
                    let stopped = self.stops.push(&self.decoder.finish(), &mut piece.text);
                    piece.text += &self.stops.finish();
                    piece.finish = Some(if stopped { Finish::Stop } else { finish });
                }
                Ok(Event::Failed(failure @ Failure::NoRoom)) => {
                    return self.fail(Refusal::Unavailable(failure.to_string()));
                }
                Ok(Event::Failed(failure)) => return self.fail(Refusal::Internal(failure.to_string())),
                Err(refusal) => return self.fail(refusal),
            }
        }
        if let Some(finish) = piece.finish {
            self.events = None;
            counter!("baton_request_success_total", "finished_reason" => finish.name()).increment(1);
            histogram!("baton_e2e_request_latency_seconds").record(self.arrival.elapsed());
        }
        Some(Ok(piece))
    }

    fn fail(&mut self, refusal: Refusal) -> Option<Result<Piece, Refusal>> {
        self.events = None;
        counter!("baton_request_failure_total").increment(1);
        Some(Err(refusal))
    }

    fn start(&mut self, cached_tokens: usize, prompt_scores: Vec<Scored>, piece: &mut Piece) {
        self.usage.cached_tokens = cached_tokens;
        counter!("baton_prompt_tokens_total").increment(self.prompt.len() as u64);
        counter!("baton_prefix_cache_queries_total").increment(self.prompt.len() as u64);
        counter!("baton_prefix_cache_hits_total").increment(cached_tokens as u64);
        histogram!("baton_time_to_first_token_seconds").record(self.arrival.elapsed());
        if !self.echo {
            return;
        }
        let (mut decoder, mut scores) = (Decoder::new(true), prompt_scores.into_iter());
        for (index, &token) in self.prompt.clone().iter().enumerate() {
            let scored = if index > 0 { scores.next() } else { None };
            piece.scores.extend(
                self.logprobs.then(|| self.score(scored.unwrap_or(Scored { token, logprob: None, top: Vec::new() }))),
            );
            let text = decoder.push(&self.model.text, token, true);
            self.characters += text.chars().count();
            piece.text += &text;
        }
        match self.echo_text.take() {
            Some(text) => {
                // Tokens that the tokenizer added before the text take no room in it.
                let added = piece.text.rfind(&text).map_or(0, |start| piece.text[..start].chars().count());
                (self.characters, piece.text) = (text.chars().count(), text);
                piece
                    .scores
                    .iter_mut()
                    .for_each(|score| score.offset = score.offset.saturating_sub(added).min(self.characters));
            }
            // Token ids may end within a character, which the answer then completes.
            None => self.decoder = decoder,
        }
    }

    fn count(&mut self, drafted: bool, rejected: usize) {
        self.usage.completion_tokens += 1;
        self.usage.accepted_drafts += usize::from(drafted);
        self.usage.rejected_drafts += rejected;
        counter!("baton_generation_tokens_total").increment(1);
        counter!("baton_spec_decode_num_accepted_tokens_total").increment(drafted.into());
        counter!("baton_spec_decode_num_draft_tokens_total").increment(u64::from(drafted) + rejected as u64);
    }

    fn add(&mut self, scored: Scored, piece: &mut Piece) {
        let text = self.decoder.push(&self.model.text, scored.token, false);
        piece.scores.extend(self.logprobs.then(|| self.score(scored)));
        self.characters += text.chars().count();
        if self.stops.push(&text, &mut piece.text) {
            piece.finish = Some(Finish::Stop);
        }
    }

    fn score(&self, scored: Scored) -> TokenScore {
        let bytes = |token| self.model.text.bytes(token).to_vec();
        let top = scored.top.into_iter().map(|(token, logprob)| (bytes(token), logprob)).collect();
        TokenScore { bytes: bytes(scored.token), logprob: scored.logprob, top, offset: self.characters }
    }
}

impl Finish {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}

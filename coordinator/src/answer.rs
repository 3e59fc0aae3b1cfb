//! One choice's stream of text: the one event stream that every client dialect is translated from.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_wire::{Scored, Token};
use metrics::{counter, histogram};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::prepare::Prepared;
use crate::sampler::RepetitionDetection;
use crate::scheduler::{Event, Failure, Finish};
use crate::signals::{Signal, Window};
use crate::text::{CallParser, Decoder, Reader};
use crate::{Model, Part, Parts, Prompt, Refusal, Request};

/// What an answer has gained. A token's text may come in a later piece than the token.
#[derive(Debug, Default)]
pub struct Piece {
    pub parts: Parts,
    pub tokens: Vec<Token>,
    /// These four are empty unless they were asked for.
    pub scores: Vec<TokenScore>,
    pub(crate) signals: Vec<Signal>,
    pub(crate) window: Option<Window>,
    pub readout: Vec<f32>,
    /// Set on the last piece.
    pub ending: Option<Ending>,
}

impl Piece {
    pub(crate) fn append(&mut self, later: Self) {
        later.parts.into_iter().for_each(|part| self.parts.add(part));
        self.tokens.extend(later.tokens);
        self.scores.extend(later.scores);
        self.signals.extend(later.signals);
        self.readout.extend(later.readout);
        (self.window, self.ending) = (later.window.or(self.window), later.ending);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// One of the model's end tokens, or of the request's.
    Token(Token),
    /// A stop string.
    Text(String),
    /// The model has called tools, and awaits their results.
    ToolCalls,
    Repetition,
    Length,
}

#[derive(Debug)]
pub struct TokenScore {
    pub token: Token,
    /// A token's bytes need not be whole characters.
    pub bytes: Vec<u8>,
    /// A prompt's first token has none.
    pub logprob: Option<f32>,
    pub top: Vec<(Token, Vec<u8>, f32)>,
    /// In characters from the start of the choice's text.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of the completion's that were reasoning, with its marks.
    pub reasoning_tokens: usize,
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
    /// From the request's arrival to the first token, and to the latest.
    pub token_times: Option<(Duration, Duration)>,
}

pub struct Answer {
    model: Arc<Model>,
    /// Gone once the answer has ended.
    events: Option<mpsc::Receiver<Result<Event, Refusal>>>,
    prompt: Arc<[Token]>,
    echo: bool,
    /// The prompt as the client wrote it, which decoding its tokens need not give back.
    echo_text: Option<String>,
    logprobs: Option<u32>,
    reader: Reader,
    stop_tokens: Arc<[Token]>,
    min_tokens: usize,
    repetition: Option<RepetitionDetection>,
    tokens: Vec<Token>,
    /// The size of their window, and all so far.
    signals: Option<(usize, Vec<Signal>)>,
    usage: Usage,
    arrival: Instant,
    _place: Option<OwnedSemaphorePermit>,
}

impl Answer {
    pub(crate) fn new(
        model: Arc<Model>,
        request: &Request,
        prepared: &Prepared,
        stop_tokens: Arc<[Token]>,
        events: mpsc::Receiver<Result<Event, Refusal>>,
        place: Option<OwnedSemaphorePermit>,
        arrival: Instant,
    ) -> Self {
        Self {
            reader: prepared.reader(&model.text, request),
            model,
            events: Some(events),
            usage: Usage { prompt_tokens: prepared.tokens.len(), ..Usage::default() },
            prompt: prepared.tokens.clone(),
            echo: request.echo,
            echo_text: match &prepared.prompt {
                Prompt::Text(text) | Prompt::Exact(text) if request.echo => Some(text.clone()),
                _ => None,
            },
            logprobs: request.logprobs,
            stop_tokens,
            min_tokens: request.sampler.min_tokens as usize,
            repetition: request.sampler.repetition_detection,
            tokens: Vec::new(),
            signals: request.signals.map(|window| (window, Vec::new())),
            arrival,
            _place: place,
        }
    }

    /// Of the pieces so far.
    pub fn usage(&self) -> Usage {
        Usage { reasoning_tokens: self.reader.reasoning_tokens, ..self.usage }
    }

    /// The next piece that has something in it. After the last piece or an error, `None`.
    pub async fn next(&mut self) -> Option<Result<Piece, Refusal>> {
        let mut piece = Piece::default();
        while piece.parts.is_empty() && piece.scores.is_empty() && piece.signals.is_empty() && piece.ending.is_none() {
            let event = self.events.as_mut()?.recv().await;
            match event.unwrap_or_else(|| Err(Refusal::Unavailable("the server is shutting down".into()))) {
                Ok(Event::Started { cached_tokens, prompt_scores, readout }) => {
                    piece.readout = readout;
                    self.start(cached_tokens, prompt_scores, &mut piece)
                }
                Ok(Event::Token { scored, drafted, rejected }) => {
                    self.count(drafted, rejected);
                    self.add(scored, &mut piece);
                }
                Ok(Event::Finished(finish)) => {
                    let last = self.tokens.last().filter(|_| finish == Finish::Stop);
                    self.end(last.map_or(Ending::Length, |&token| Ending::Token(token)), &mut piece);
                }
                Ok(Event::Failed(failure)) => {
                    return self.fail(match failure {
                        Failure::NoRoom => Refusal::Unavailable(failure.to_string()),
                        Failure::Stuck(_) => Refusal::Invalid { param: None, message: failure.to_string() },
                        Failure::NotFinite | Failure::Crashes => Refusal::Internal(failure.to_string()),
                    });
                }
                Err(refusal) => return self.fail(refusal),
            }
        }
        Some(Ok(piece))
    }

    fn end(&mut self, ending: Ending, piece: &mut Piece) {
        let is_complete = matches!(ending, Ending::Token(_) | Ending::ToolCalls);
        let ending = match self.reader.finish(is_complete, &mut piece.parts) {
            Some(stop) => Ending::Text(stop),
            None if is_complete && self.reader.calls.as_ref().is_some_and(CallParser::has_calls) => Ending::ToolCalls,
            None => ending,
        };
        counter!("baton_request_success_total", "finished_reason" => ending.name()).increment(1);
        histogram!("baton_e2e_request_latency_seconds").record(self.arrival.elapsed());
        (self.events, piece.ending) = (None, Some(ending));
    }

    fn fail(&mut self, refusal: Refusal) -> Option<Result<Piece, Refusal>> {
        self.events = None;
        counter!("baton_request_failure_total").increment(1);
        Some(Err(refusal))
    }

    fn start(&mut self, cached_tokens: usize, prompt_scores: Vec<Scored>, piece: &mut Piece) {
        let now = self.arrival.elapsed();
        (self.usage.cached_tokens, self.usage.token_times) = (cached_tokens, Some((now, now)));
        counter!("baton_prompt_tokens_total").increment(self.prompt.len() as u64);
        counter!("baton_prefix_cache_queries_total").increment(self.prompt.len() as u64);
        counter!("baton_prefix_cache_hits_total").increment(cached_tokens as u64);
        histogram!("baton_time_to_first_token_seconds").record(self.arrival.elapsed());
        if !self.echo {
            return;
        }
        let (mut decoder, mut scores, mut echoed) = (Decoder::new(true), prompt_scores.into_iter(), String::new());
        for (index, &token) in self.prompt.clone().iter().enumerate() {
            let scored = if index > 0 { scores.next() } else { None };
            piece.scores.extend(self.score(scored.unwrap_or(Scored { token, ..Scored::default() })));
            let text = decoder.push(&self.model.text, token, true);
            self.reader.characters += text.chars().count();
            echoed += &text;
        }
        match self.echo_text.take() {
            Some(text) => {
                // Tokens that the tokenizer added before the text take no room in it.
                let (added, length) =
                    (echoed.rfind(&text).map_or(0, |start| echoed[..start].chars().count()), text.chars().count());
                piece.scores.iter_mut().for_each(|score| score.offset = score.offset.saturating_sub(added).min(length));
                (self.reader.characters, echoed) = (length, text);
            }
            // Token ids may end within a character, which the answer then completes.
            None => self.reader.decoder = decoder,
        }
        piece.parts.add(Part::Text(echoed));
    }

    fn count(&mut self, drafted: bool, rejected: usize) {
        // The first token comes with the start.
        if let (Some((_, latest)), 1..) = (&mut self.usage.token_times, self.usage.completion_tokens) {
            *latest = self.arrival.elapsed();
        }
        self.usage.completion_tokens += 1;
        self.usage.accepted_drafts += usize::from(drafted);
        self.usage.rejected_drafts += rejected;
        counter!("baton_generation_tokens_total").increment(1);
        counter!("baton_spec_decode_num_accepted_tokens_total").increment(drafted.into());
        counter!("baton_spec_decode_num_draft_tokens_total").increment(u64::from(drafted) + rejected as u64);
    }

    fn add(&mut self, scored: Scored, piece: &mut Piece) {
        let token = scored.token;
        self.tokens.push(token);
        piece.tokens.push(token);
        if let Some((size, all)) = &mut self.signals {
            all.extend(Signal::of(&scored));
            piece.signals.extend(all.last());
            piece.window = Window::of(all, *size);
        }
        piece.scores.extend(self.score(scored));
        // The scheduler ends the answer here, and the token is no part of its text.
        if self.stop_tokens.contains(&token) {
            return;
        }
        if let Some(stop) =
            self.reader.push(&self.model.text, token, self.tokens.len() > self.min_tokens, &mut piece.parts)
        {
            self.end(Ending::Text(stop), piece);
        } else if self.reader.calls.as_ref().is_some_and(CallParser::is_done) {
            self.end(Ending::ToolCalls, piece);
        } else if self.repetition.is_some_and(|repetition| repetition.finds(&self.tokens)) {
            self.end(Ending::Repetition, piece);
        }
    }

    fn score(&self, Scored { token, logprob, top, .. }: Scored) -> Option<TokenScore> {
        let bytes = |token| self.model.text.bytes(token).to_vec();
        let top = top.into_iter().take(self.logprobs? as usize).map(|(token, logprob)| (token, bytes(token), logprob));
        Some(TokenScore { token, bytes: bytes(token), logprob, top: top.collect(), offset: self.reader.characters })
    }
}

impl Ending {
    /// As OpenAI and vLLM call it.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Token(_) | Self::Text(_) => "stop",
            Self::ToolCalls => "tool_calls",
            Self::Repetition => "repetition",
            Self::Length => "length",
        }
    }
}

//! Reading an answer token by token into its parts: reasoning, text and tool calls.

use baton_wire::{Phase, Thinking, Token};

use super::marks::Gap;
use super::{CallParser, Decoder, Part, Parts, Stops, Text};

pub struct Reader {
    pub decoder: Decoder,
    stops: Stops,
    thinking: Option<Thinking>,
    pub calls: Option<CallParser>,
    /// The special tokens whose text is kept, or `None` for all.
    pub kept: Option<Vec<Token>>,
    /// Of all that has been decoded.
    pub characters: usize,
    pub reasoning_tokens: usize,
    /// Before what may be a mark of reasoning.
    gap: Gap,
    follows_mark: bool,
}

impl Reader {
    pub fn new(decoder: Decoder, stops: Stops, thinking: Option<Thinking>) -> Self {
        Self {
            decoder,
            stops,
            thinking,
            calls: None,
            kept: Some(Vec::new()),
            characters: 0,
            reasoning_tokens: 0,
            gap: Gap::default(),
            follows_mark: thinking.is_some_and(|thinking| matches!(thinking.phase, Phase::Within(_))),
        }
    }

    /// Returns the stop string that the token completes, if it `may_stop`. They don't apply within reasoning.
    pub fn push(&mut self, text: &Text, token: Token, may_stop: bool, parts: &mut Parts) -> Option<String> {
        let was_reasoning = self.is_reasoning();
        self.reasoning_tokens += usize::from(self.thinking.as_mut().is_some_and(|thinking| thinking.advance(token)));
        if self.is_reasoning() != was_reasoning {
            parts.add(Part::Reasoning(self.decoder.finish()));
            self.gap.clear();
            self.follows_mark = true;
            return self.stops.naming(&text.spelling(token)).filter(|_| may_stop);
        }
        let keeps_special = self.kept.as_ref().is_none_or(|kept| kept.contains(&token));
        if !keeps_special && may_stop && !was_reasoning && text.token_table.is_special(token) {
            let mut safe = String::new();
            let stop = self.stops.push(&self.gap.take(), &mut safe);
            let stop = stop.or_else(|| self.stops.push_hidden(&text.spelling(token), &mut safe));
            self.answer(safe, parts);
            return stop;
        }
        let decoded = self.decoder.push(text, token, keeps_special);
        self.characters += decoded.chars().count();
        self.place(&decoded, may_stop, parts)
    }

    /// No more tokens are coming. The answer `is_complete` if the model ended it.
    pub fn finish(&mut self, is_complete: bool, parts: &mut Parts) -> Option<String> {
        let rest = self.decoder.finish();
        self.thinking = self.thinking.filter(|_| self.is_reasoning());
        let stop = self.place(&rest, true, parts);
        let held = self.stops.finish();
        self.answer(held, parts);
        self.calls.iter_mut().for_each(|calls| calls.finish(is_complete, parts));
        stop
    }

    fn is_reasoning(&self) -> bool {
        self.thinking.is_some_and(|thinking| matches!(thinking.phase, Phase::Within(_)))
    }

    fn place(&mut self, mut decoded: &str, may_stop: bool, parts: &mut Parts) -> Option<String> {
        if self.follows_mark {
            decoded = decoded.trim_start();
            self.follows_mark = decoded.is_empty();
        }
        let may_meet_mark = self.thinking.is_some_and(|thinking| thinking.phase != Phase::After);
        let ready = if may_meet_mark { self.gap.push(decoded) } else { self.gap.take() + decoded };
        if self.is_reasoning() {
            parts.add(Part::Reasoning(ready));
            return None;
        }
        let mut safe = String::new();
        let stop = if may_stop { self.stops.push(&ready, &mut safe) } else { None };
        if stop.is_some() {
            // What follows a stop is dropped, down to the bytes of an unfinished character.
            self.gap.clear();
            self.decoder.finish();
        }
        self.answer(if may_stop { safe } else { ready }, parts);
        stop
    }

    fn answer(&mut self, text: String, parts: &mut Parts) {
        match &mut self.calls {
            Some(calls) => calls.push(&text, parts),
            None => parts.add(Part::Text(text)),
        }
    }
}

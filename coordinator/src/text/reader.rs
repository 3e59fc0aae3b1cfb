//! Reading an answer token by token into its parts: reasoning, text and tool calls.

use baton_wire::{Phase, Thinking, Token};

use super::{CallParser, Decoder, Stops, Text};

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Text(String),
    /// A call to the tool of this name begins.
    Call(String),
    /// More of the latest call's JSON.
    Arguments(String),
}

/// In the order that they were written. None is empty, and neighbours of one kind are joined.
#[derive(Clone, Debug, Default)]
pub struct Parts(Vec<Part>);

impl Parts {
    pub fn add(&mut self, part: Part) {
        match (self.0.last_mut(), part) {
            (_, Part::Reasoning(more) | Part::Text(more) | Part::Arguments(more)) if more.is_empty() => {}
            (Some(Part::Reasoning(text)), Part::Reasoning(more))
            | (Some(Part::Text(text)), Part::Text(more))
            | (Some(Part::Arguments(text)), Part::Arguments(more)) => *text += &more,
            (_, part) => self.0.push(part),
        }
    }

    pub fn text(&self) -> String {
        self.iter().filter_map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None }).collect()
    }
}

impl std::ops::Deref for Parts {
    type Target = [Part];

    fn deref(&self) -> &[Part] {
        &self.0
    }
}

impl IntoIterator for Parts {
    type Item = Part;
    type IntoIter = std::vec::IntoIter<Part>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

pub struct Reader {
    pub decoder: Decoder,
    pub stops: Stops,
    pub thinking: Option<Thinking>,
    pub calls: Option<CallParser>,
    /// The special tokens whose text is kept, or `None` for all.
    pub kept: Option<Vec<Token>>,
    /// Of all that has been decoded.
    pub characters: usize,
    pub reasoning_tokens: usize,
    /// White space, which is dropped if a mark of reasoning follows it.
    gap: String,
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
            gap: String::new(),
            follows_mark: thinking.is_some_and(|thinking| matches!(thinking.phase, Phase::Within(_))),
        }
    }

    /// Returns the stop string that the token completes, if it `may_stop`. They don't apply to reasoning.
    pub fn push(&mut self, text: &Text, token: Token, may_stop: bool, parts: &mut Parts) -> Option<String> {
        let was_reasoning = self.is_reasoning();
        self.reasoning_tokens += usize::from(self.thinking.as_mut().is_some_and(|thinking| thinking.advance(token)));
        if self.is_reasoning() != was_reasoning {
            parts.add(Part::Reasoning(self.decoder.finish()));
            (self.gap, self.follows_mark) = (String::new(), true);
            return None;
        }
        let decoded = self.decoder.push(text, token, self.kept.as_ref().is_none_or(|kept| kept.contains(&token)));
        self.characters += decoded.chars().count();
        self.place(&decoded, may_stop, parts)
    }

    /// No more tokens are coming. The answer `is_complete` if the model ended it.
    pub fn finish(&mut self, is_complete: bool, parts: &mut Parts) -> Option<String> {
        let rest = self.decoder.finish();
        self.thinking = self.thinking.filter(|_| self.is_reasoning());
        let (stop, held) = (self.place(&rest, true, parts), self.stops.finish());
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
        self.gap += decoded;
        let may_meet_mark = self.thinking.is_some_and(|thinking| thinking.phase != Phase::After);
        let ready: String =
            self.gap.drain(..if may_meet_mark { self.gap.trim_end().len() } else { self.gap.len() }).collect();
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

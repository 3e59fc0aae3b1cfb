//! The slow part of taking a request in: rendering and tokenizing its prompts, and trying its grammar.

use std::sync::Arc;

use baton_wire::{Brief, Lexicon, Phase, Steering, Thinking, Token};

use crate::text::grammar::{self, Calls};
use crate::text::{CallParser, Decoder, Reader, Stops, Text};
use crate::{Chat, Model, Prompt, Refusal, Request, Shape, ToolChoice};

/// What the choices of one prompt have in common.
pub struct Prepared {
    pub prompt: Prompt,
    pub tokens: Arc<[Token]>,
    pub brief: Option<Arc<Brief>>,
    /// Present if there is a grammar, once [`try_grammars`] has passed it.
    pub lexicon: Option<Arc<Lexicon>>,
    /// The field that asks for a grammar, and the grammar. Prompts that share the first one's don't repeat it.
    pub untried: Option<(&'static str, String)>,
    thinking: Option<Thinking>,
}

pub fn prepare(
    model: &Model,
    request: &Request,
    prompts: Vec<Prompt>,
    context: usize,
) -> Result<Vec<Prepared>, Refusal> {
    let (text, mut prepared) = (&model.text, Vec::<Prepared>::new());
    for prompt in prompts {
        let (tokens, mut thinking) = tokenize(model, &prompt, context)?;
        let tokens = tokens.into();
        let chat = if let Prompt::Chat(chat) = &prompt { Some(chat) } else { None };
        if let Some(first) = prepared.first().filter(|_| chat.is_none()) {
            prepared.push(Prepared {
                prompt,
                tokens,
                brief: first.brief.clone(),
                lexicon: None,
                untried: None,
                thinking,
            });
            continue;
        }
        let untried = grammar(text, request, chat, thinking)?;
        let grammar = untried.as_ref().map(|(_, grammar)| grammar.clone());
        if let Some(thinking) = &mut thinking {
            thinking.budget = request.thinking_budget;
            // Any later, and the mark might be part of what the grammar matches.
            if let (Phase::Before(chances), Some(_)) = (&mut thinking.phase, &grammar) {
                *chances = 1;
            }
        }
        let steered = thinking.filter(|it| it.phase != Phase::After && (it.budget.is_some() || grammar.is_some()));
        let mut steering = Steering { grammar, thinking: steered, ..request.sampler.steering(text) };
        // The model isn't shown the tools then, but it may know them from earlier calls.
        let forbids_calls = chat.is_some_and(|chat| chat.tool_choice == ToolChoice::None && !chat.tools.is_empty());
        let opener = text.token(text.tool_format.marks()[0]).filter(|_| forbids_calls);
        // The last stage takes this bias to rule the token out.
        steering.bias.extend(opener.map(|opener| (opener, f32::MIN)));
        let steering = (steering != Steering::default() && request.max_tokens != Some(0))
            .then(|| Steering { stop_tokens: request.sampler.stop_tokens(text), ..steering });
        let brief = Brief { labels: request.caller.labels.clone(), steering, readout: request.readout.clone() };
        prepared.push(Prepared {
            prompt,
            tokens,
            brief: (brief != Brief::default()).then(|| brief.into()),
            lexicon: None,
            untried,
            thinking,
        });
    }
    Ok(prepared)
}

/// Blocks, for seconds if a grammar is slow.
pub fn try_grammars(model: &Model, mut prompts: Vec<Prepared>) -> Result<Vec<Prepared>, Refusal> {
    let mut lexicon = None;
    for prepared in &mut prompts {
        if let Some((param, grammar)) = prepared.untried.take() {
            lexicon = Some(model.text.try_grammar(param, &grammar)?);
        }
        prepared.lexicon = lexicon.clone();
    }
    Ok(prompts)
}

/// The prompt's tokens, and how reasoning stands after them.
pub fn tokenize(model: &Model, prompt: &Prompt, context: usize) -> Result<(Vec<Token>, Option<Thinking>), Refusal> {
    let (tokens, thinking) = match prompt {
        Prompt::Tokens(tokens) => (tokens.clone(), None),
        Prompt::Text(text) => (model.text.encode(text, true, context)?, None),
        Prompt::Exact(text) => (model.text.encode(text, false, context)?, None),
        Prompt::Chat(chat) => {
            chat.check()?;
            // A template writes the special tokens itself.
            let rendered = model.text.render(chat)?;
            (model.text.encode(&rendered, false, context)?, model.text.thinking(chat, &rendered))
        }
    };
    let vocab = model.config.vocab;
    match tokens.iter().find(|token| token.0 as usize >= vocab) {
        Some(token) => {
            Err(Refusal::invalid("prompt", format!("token {} is outside the vocabulary of {vocab}", token.0)))
        }
        None => Ok((tokens, thinking)),
    }
}

fn grammar(
    text: &Text,
    request: &Request,
    chat: Option<&Chat>,
    thinking: Option<Thinking>,
) -> Result<Option<(&'static str, String)>, Refusal> {
    let calls = chat.filter(|chat| !chat.offered_tools().is_empty()).map(|chat| {
        let named = if let ToolChoice::Named(name) = &chat.tool_choice { Some(name) } else { None };
        Calls {
            format: text.tool_format,
            tools: chat.tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name)).collect(),
            is_required: chat.tool_choice != ToolChoice::Auto,
            is_parallel: !chat.single_call && named.is_none(),
        }
    });
    let (param, shape) = request.shape.as_ref().map_or(("tools", None), |(param, shape)| (*param, Some(shape)));
    match shape {
        Some(Shape::Lark(_)) if calls.is_some() => return Err(Refusal::invalid(param, "can't be used with tools")),
        Some(Shape::Choice(choices)) if choices.is_empty() => return Err(Refusal::invalid(param, "has no choices")),
        _ => {}
    }
    let may_reason = thinking.is_some_and(|thinking| thinking.phase != Phase::After);
    let Some(grammar) = grammar::write(text, shape, calls.as_ref(), may_reason) else { return Ok(None) };
    if request.sampler.ignore_eos {
        return Err(Refusal::invalid("ignore_eos", "a structured answer can't go on past its end"));
    }
    Ok(Some((param, grammar)))
}

impl Prepared {
    pub fn reader(&self, text: &Text, request: &Request) -> Reader {
        let chat = if let Prompt::Chat(chat) = &self.prompt { Some(chat) } else { None };
        // A chat reply is a text of its own, while a completion carries on from its prompt. A grammar sees every byte.
        let decoder = Decoder::new(chat.is_some_and(|chat| !chat.continues) && self.lexicon.is_none());
        let mut reader = Reader::new(decoder, Stops::new(request.stop.clone(), request.include_stop), self.thinking);
        if let Some(chat) = chat.filter(|chat| !chat.offered_tools().is_empty()) {
            reader.calls = Some(CallParser::new(text.tool_format, chat.tools.clone(), !chat.single_call));
            reader.kept = Some(text.tool_format.marks().iter().filter_map(|mark| text.special(mark)).collect());
        }
        reader.kept.take_if(|_| request.keep_special_tokens);
        reader
    }
}

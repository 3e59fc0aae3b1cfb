//! Anthropic's `POST /v1/messages` and `POST /v1/messages/count_tokens`.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use axum::response::sse::Event;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Shared;
use super::body::{Body, TextOr};
use super::error::ApiError;
use super::options::{self, ResponseFormat};
use super::reply::{self, Blocks, Dialect, Kind, data, new_id};
use super::turns::{self, Effort, Function, ONLY_TEXT, Role, TextPart};
use super::usage::Timing;
use crate::answer::{Confidence, Totals};
use crate::trace::Report;
use crate::{Chat, Ending, Piece, Prompt, Refusal, ToolChoice};

#[derive(Deserialize, JsonSchema)]
pub struct MessagesRequest {
    messages: Vec<InputMessage>,
    system: Option<TextOr<TextPart>>,
    #[serde(default)]
    stop_sequences: Vec<String>,
    #[serde(default)]
    tools: Vec<AnthropicTool>,
    tool_choice: Option<AnthropicToolChoice>,
    thinking: Option<Thinking>,
    #[serde(default)]
    output_config: OutputConfig,
    output_format: Option<ResponseFormat>,
    /// `output_config.effort` wins.
    reasoning_effort: Option<Effort>,
}

#[derive(Deserialize, JsonSchema)]
struct InputMessage {
    role: Role,
    content: TextOr<InputBlock>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum InputBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    RedactedThinking {},
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<TextOr<TextPart>>,
        is_error: Option<bool>,
    },
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

#[derive(Deserialize, JsonSchema)]
struct AnthropicTool {
    /// Only `custom`: the server runs no tools itself.
    r#type: Option<String>,
    #[serde(flatten)]
    function: Function,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum AnthropicToolChoice {
    Auto { disable_parallel_tool_use: Option<bool> },
    Any { disable_parallel_tool_use: Option<bool> },
    Tool { name: String },
    None {},
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Thinking {
    Enabled { budget_tokens: u32 },
    Adaptive {},
    Disabled {},
}

#[derive(Default, Deserialize, JsonSchema)]
struct OutputConfig {
    format: Option<ResponseFormat>,
    effort: Option<Effort>,
}

impl MessagesRequest {
    /// And the budget for reasoning.
    fn chat(&mut self, body: &Body) -> Result<(Chat, Option<u32>), Refusal> {
        let mut chat = turns::chat(body)?;
        let system =
            self.system.take().map(TextOr::joined).transpose().map_err(|why| Refusal::invalid("system", why))?;
        chat.messages.extend(system.filter(|text| !text.is_empty()).map(|text| turns::turn(Role::System, text)));
        for (index, message) in self.messages.drain(..).enumerate() {
            let added = message.add_to(&mut chat.messages);
            added.map_err(|problem| Refusal::invalid(&format!("messages[{index}]"), problem))?;
        }
        chat.continues |=
            chat.messages.last().is_some_and(|last| last["role"] == "assistant" && last["tool_calls"].is_null());
        if let Some(kind) = self.tools.iter().find_map(|tool| tool.r#type.as_ref().filter(|kind| *kind != "custom")) {
            return Err(Refusal::invalid("tools", format!("the type {kind:?} is not supported, only custom tools")));
        }
        chat.tools = self.tools.drain(..).map(|tool| tool.function.into()).collect();
        let single_call;
        (chat.tool_choice, single_call) = match self.tool_choice.take() {
            None => (ToolChoice::Auto, None),
            Some(AnthropicToolChoice::Auto { disable_parallel_tool_use }) => {
                (ToolChoice::Auto, disable_parallel_tool_use)
            }
            Some(AnthropicToolChoice::Any { disable_parallel_tool_use }) => {
                (ToolChoice::Required, disable_parallel_tool_use)
            }
            Some(AnthropicToolChoice::Tool { name }) => (ToolChoice::Named(name), None),
            Some(AnthropicToolChoice::None {}) => (ToolChoice::None, None),
        };
        chat.single_call |= single_call == Some(true);
        // The first to set it wins.
        if let Some(thinking) = &self.thinking {
            turns::set_thinking(&mut chat, !matches!(thinking, Thinking::Disabled {}));
        }
        let budget = match self.thinking {
            Some(Thinking::Enabled { budget_tokens }) => Some(budget_tokens),
            Some(Thinking::Disabled {}) => Some(0),
            _ => self.output_config.effort.or(self.reasoning_effort).and_then(|effort| effort.apply(&mut chat)),
        };
        // These clients expect no reasoning unless they ask for it.
        turns::set_thinking(&mut chat, false);
        Ok((chat, budget))
    }
}

impl InputMessage {
    /// The results of tools become messages of their own, ahead of the rest.
    fn add_to(self, messages: &mut Vec<Value>) -> Result<(), &'static str> {
        let blocks = match self.content {
            TextOr::Text(text) => vec![InputBlock::Text { text }],
            TextOr::List(blocks) => blocks,
        };
        let (mut turn, mut texts, before) = (turns::turn(self.role, String::new()), Vec::new(), messages.len());
        for block in blocks {
            match block {
                InputBlock::Text { text } => texts.push(text),
                InputBlock::Thinking { thinking } => turns::add_reasoning(&mut turn, thinking),
                InputBlock::RedactedThinking {} => {}
                InputBlock::ToolUse { id, name, input } => turns::add_call(&mut turn, Some(id), name, input)?,
                InputBlock::ToolResult { tool_use_id, content, is_error } => {
                    let content = content.map(TextOr::joined).transpose()?.unwrap_or_default();
                    let mark = if is_error == Some(true) { "Error: " } else { "" };
                    messages.push(turns::tool_result(tool_use_id, format!("{mark}{content}")));
                }
                InputBlock::Other => return Err(ONLY_TEXT),
            }
        }
        turn["content"] = texts.join("\n").into();
        messages.extend((!texts.is_empty() || messages.len() == before).then_some(turn));
        Ok(())
    }
}

pub async fn create(State(api): Shared, body: Body) -> Result<Response, ApiError> {
    let mut fields: MessagesRequest = body.read()?;
    let (chat, budget) = fields.chat(&body)?;
    let (mut request, streams) = options::read_single(&body, Prompt::Chat(chat))?;
    request.thinking_budget = request.thinking_budget.or(budget);
    request.stop = request.stop.iter().cloned().chain(fields.stop_sequences).collect();
    for (param, format) in
        [("output_config.format", fields.output_config.format), ("output_format", fields.output_format)]
    {
        format.into_iter().try_for_each(|format| format.apply(param, &mut request))?;
    }
    let writer = Writer { id: new_id("msg_"), model: api.name.clone(), blocks: Blocks::default(), answer: None };
    Ok(reply::send(&api, request, streams, writer)
        .await
        .map_err(|refusal| refusal.renamed("stop", "stop_sequences"))?)
}

#[derive(Serialize, JsonSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

pub async fn count_tokens(State(api): Shared, body: Body) -> Result<Json<TokenCount>, ApiError> {
    let (chat, _) = body.read::<MessagesRequest>()?.chat(&body)?;
    Ok(Json(TokenCount { input_tokens: api.engine()?.tokenize(Prompt::Chat(chat)).await?.len() }))
}

#[derive(Serialize, JsonSchema)]
pub struct MessageReply {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Vec<OutputBlock>,
    /// `end_turn`, `max_tokens`, `stop_sequence` or `tool_use`.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    usage: MessageUsage,
    #[serde(skip_serializing_if = "Option::is_none")]
    confidence: Option<Confidence>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace: Option<Report>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputBlock {
    Text { text: String },
    Thinking { thinking: String, signature: &'static str },
    ToolUse { id: String, name: String, input: Value },
}

#[derive(Serialize, JsonSchema)]
struct MessageUsage {
    /// Those that were not read from the cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: ThinkingTokens,
    #[serde(flatten)]
    timing: Timing,
}

#[derive(Serialize, JsonSchema)]
struct ThinkingTokens {
    thinking_tokens: usize,
}

struct Writer {
    id: String,
    model: String,
    blocks: Blocks,
    /// The pieces so far, once a stream has begun.
    answer: Option<Piece>,
}

fn block(kind: &Kind, text: &str) -> OutputBlock {
    match kind.clone() {
        Kind::Text => OutputBlock::Text { text: text.into() },
        Kind::Reasoning => OutputBlock::Thinking { thinking: text.into(), signature: "" },
        // Arguments that were cut off can't be given as an object. `stop_reason` says so.
        Kind::Call { id, name } => {
            OutputBlock::ToolUse { id, name, input: serde_json::from_str(text).unwrap_or(json!({})) }
        }
    }
}

fn event(kind: &str, mut fields: Value) -> Event {
    fields["type"] = kind.into();
    data(&fields).event(kind)
}

impl Writer {
    fn message(&self, answer: &Piece, totals: &Totals) -> MessageReply {
        let usage = totals.usage();
        let reason = |ending: &Ending| match ending {
            Ending::Token(_) | Ending::Repetition => "end_turn",
            Ending::Text(_) => "stop_sequence",
            Ending::Length => "max_tokens",
            Ending::ToolCalls => "tool_use",
        };
        MessageReply {
            id: self.id.clone(),
            r#type: "message",
            role: "assistant",
            model: self.model.clone(),
            content: self.blocks.0.iter().map(|(kind, text)| block(kind, text)).collect(),
            stop_reason: answer.ending.as_ref().map(reason),
            stop_sequence: if let Some(Ending::Text(stop)) = &answer.ending { Some(stop.clone()) } else { None },
            usage: MessageUsage {
                input_tokens: usage.prompt_tokens - usage.cached_tokens,
                cache_read_input_tokens: usage.cached_tokens,
                cache_creation_input_tokens: 0,
                output_tokens: usage.completion_tokens,
                output_tokens_details: ThinkingTokens { thinking_tokens: usage.reasoning_tokens },
                timing: usage.into(),
            },
            confidence: Confidence::of(answer),
            trace: answer.ending.as_ref().and_then(|_| totals.trace()),
        }
    }
}

impl Dialect for Writer {
    fn whole(mut self, answers: Vec<Piece>, totals: &Totals) -> impl Serialize {
        answers[0].parts.iter().for_each(|part| _ = self.blocks.add(part));
        if !matches!(answers[0].ending, Some(Ending::ToolCalls)) {
            return self.message(&answers[0], totals);
        }
        // A client would run such a call with no arguments.
        for (kind, text) in &mut self.blocks.0 {
            if let Kind::Call { name, .. } = kind
                && !text.trim().is_empty()
                && !serde_json::from_str::<Value>(text).is_ok_and(|input| input.is_object())
            {
                *text = format!("{{\"name\": {}, \"arguments\": {text}}}", json!(name));
                *kind = Kind::Text;
            }
        }
        let calls = self.blocks.0.iter().any(|(kind, _)| matches!(kind, Kind::Call { .. }));
        let stop_reason = Some(if calls { "tool_use" } else { "end_turn" });
        MessageReply { stop_reason, ..self.message(&answers[0], totals) }
    }

    fn piece(&mut self, _: usize, piece: Piece, totals: &Totals) -> Vec<Event> {
        let start = || event("message_start", json!({"message": self.message(&Piece::default(), totals)}));
        let mut events: Vec<_> = self.answer.is_none().then(start).into_iter().collect();
        for part in piece.parts.iter() {
            let (begins, text) = self.blocks.add(part);
            let (index, kind) = (self.blocks.0.len() - 1, &self.blocks.0[self.blocks.0.len() - 1].0);
            if begins {
                events.extend(index.checked_sub(1).map(|index| event("content_block_stop", json!({"index": index}))));
                events.push(event("content_block_start", json!({"index": index, "content_block": block(kind, "")})));
            }
            let delta = match kind {
                Kind::Text => json!({"type": "text_delta", "text": text}),
                Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
            };
            events.push(event("content_block_delta", json!({"index": index, "delta": delta})));
        }
        self.answer.get_or_insert_default().append(piece);
        events
    }

    fn end(mut self, totals: &Totals) -> Vec<Event> {
        let answer = self.answer.take().unwrap_or_default();
        let MessageReply { content, stop_reason, stop_sequence, usage, confidence, trace, .. } =
            self.message(&answer, totals);
        let mut last = json!({"delta": {"stop_reason": stop_reason, "stop_sequence": stop_sequence}, "usage": usage});
        confidence.into_iter().for_each(|confidence| last["confidence"] = json!(confidence));
        trace.into_iter().for_each(|trace| last["trace"] = json!(trace));
        let stop = content.len().checked_sub(1).map(|index| event("content_block_stop", json!({"index": index})));
        stop.into_iter().chain([event("message_delta", last), event("message_stop", json!({}))]).collect()
    }

    fn failure(self, error: ApiError) -> Event {
        event("error", error.anthropic_body())
    }
}

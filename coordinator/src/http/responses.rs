//! OpenAI's `POST /v1/responses`. Nothing is stored, so a client sends the whole conversation each time.

use axum::extract::State;
use axum::response::Response;
use axum::response::sse::Event;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Shared;
use super::body::{Body, TextOr, unsupported};
use super::chat::OpenAiToolChoice;
use super::error::ApiError;
use super::options::{self, ResponseFormat};
use super::reply::{self, Blocks, Dialect, Kind, data, new_id};
use super::turns::{self, Effort, Function, Role, TextPart};
use super::usage::Timing;
use crate::answer::{Confidence, Totals};
use crate::trace::Report;
use crate::{Chat, Ending, Piece, Prompt, Refusal};

#[derive(Deserialize, JsonSchema)]
pub struct ResponsesRequest {
    input: TextOr<InputItem>,
    instructions: Option<String>,
    max_output_tokens: Option<usize>,
    #[serde(default)]
    tools: Vec<ResponsesTool>,
    tool_choice: Option<OpenAiToolChoice>,
    #[serde(default)]
    text: TextOptions,
    #[serde(default)]
    reasoning: ReasoningOptions,
    /// `reasoning.effort` wins.
    reasoning_effort: Option<Effort>,
    /// Reasoning always comes in the clear, so `reasoning.encrypted_content` asks for nothing more.
    #[serde(default)]
    include: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
struct InputItem {
    #[serde(default)]
    r#type: ItemType,
    role: Option<Role>,
    content: Option<TextOr<TextPart>>,
    call_id: Option<String>,
    name: Option<String>,
    #[serde(default)]
    arguments: Value,
    output: Option<TextOr<TextPart>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ItemType {
    #[default]
    Message,
    Reasoning,
    FunctionCall,
    FunctionCallOutput,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponsesTool {
    Function(Function),
}

#[derive(Default, Deserialize, JsonSchema)]
struct TextOptions {
    format: Option<ResponseFormat>,
    verbosity: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct ReasoningOptions {
    effort: Option<Effort>,
}

/// The message of `role` that an item adds to. Reasoning, text and calls are items here, and one message to a template.
fn open_turn(messages: &mut Vec<Value>, role: Role) -> &mut Value {
    let turn = turns::turn(role, String::new());
    if role == Role::User || messages.last().is_none_or(|last| last["role"] != turn["role"]) {
        messages.push(turn);
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

impl InputItem {
    fn add_to(self, messages: &mut Vec<Value>) -> Result<(), &'static str> {
        let content = self.content.map(TextOr::joined).transpose()?;
        match self.r#type {
            ItemType::Message => {
                let (role, content) = self.role.zip(content).ok_or("a message needs a role and content")?;
                let all = &mut open_turn(messages, role)["content"];
                *all = all
                    .as_str()
                    .filter(|all| !all.is_empty())
                    .map_or(content.clone(), |all| format!("{all}\n\n{content}"))
                    .into();
            }
            ItemType::Reasoning => {
                content.into_iter().for_each(|text| turns::add_reasoning(open_turn(messages, Role::Assistant), text))
            }
            ItemType::FunctionCall => {
                let name = self.name.ok_or("a function call needs a name")?;
                turns::add_call(open_turn(messages, Role::Assistant), self.call_id, name, self.arguments)?;
            }
            ItemType::FunctionCallOutput => {
                let (id, output) = self.call_id.zip(self.output).ok_or("an output needs a call_id and output")?;
                messages.push(turns::tool_result(id, output.joined()?));
            }
        }
        Ok(())
    }
}

pub async fn create(State(api): Shared, body: Body) -> Result<Response, ApiError> {
    body.refuse(&["store", "prompt", "context_management"])?;
    let fields: ResponsesRequest = body.read()?;
    if fields.include.iter().any(|wanted| wanted != "reasoning.encrypted_content") {
        return Err(unsupported("include").into());
    } else if fields.text.verbosity.is_some_and(|verbosity| verbosity != "medium") {
        return Err(unsupported("text.verbosity").into());
    }
    let mut messages = Vec::from_iter(fields.instructions.map(|text| turns::turn(Role::System, text)));
    match fields.input {
        TextOr::Text(text) => messages.push(turns::turn(Role::User, text)),
        TextOr::List(items) => items.into_iter().enumerate().try_for_each(|(index, item)| {
            item.add_to(&mut messages).map_err(|problem| Refusal::invalid(&format!("input[{index}]"), problem))
        })?,
    }
    let mut chat = Chat {
        messages,
        tools: fields.tools.into_iter().map(|ResponsesTool::Function(function)| function.into()).collect(),
        tool_choice: fields.tool_choice.map(Into::into).unwrap_or_default(),
        ..turns::chat(&body)?
    };
    let budget = fields.reasoning.effort.or(fields.reasoning_effort).and_then(|effort| effort.apply(&mut chat));
    let (mut request, streams) = options::read_single(&body, Prompt::Chat(chat))?;
    (request.max_tokens, request.thinking_budget) =
        (fields.max_output_tokens.or(request.max_tokens), request.thinking_budget.or(budget));
    fields.text.format.into_iter().try_for_each(|format| format.apply("text.format", &mut request))?;

    let mut asked = json!({"tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "store": false});
    for name in ECHOED {
        body.get(name).into_iter().for_each(|value| asked[name] = value);
    }
    let (id, created_at, model) = (new_id(""), chrono::Utc::now().timestamp(), api.name.clone());
    let writer =
        Writer { id, created_at, model, asked, blocks: Blocks::default(), answer: Piece::default(), events: 0 };
    let sent = reply::send(&api, request, streams, writer).await;
    Ok(sent.map_err(|refusal| refusal.renamed("messages", "input").renamed("max_tokens", "max_output_tokens"))?)
}

const ECHOED: [&str; 10] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
];

/// It also repeats the request's settings.
#[derive(Serialize, JsonSchema)]
pub struct ResponseReply {
    id: String,
    object: &'static str,
    created_at: i64,
    model: String,
    status: &'static str,
    error: Option<Value>,
    incomplete_details: Option<Value>,
    output: Vec<OutputItem>,
    usage: Option<ResponseUsage>,
    #[serde(flatten)]
    #[schemars(skip)]
    asked: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    confidence: Option<Confidence>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace: Option<Report>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputItem {
    Message { id: String, status: &'static str, role: &'static str, content: Vec<OutputPart> },
    Reasoning { id: String, status: &'static str, summary: Vec<Value>, content: Vec<OutputPart> },
    FunctionCall { id: String, status: &'static str, call_id: String, name: String, arguments: String },
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputPart {
    OutputText { text: String, annotations: Vec<Value> },
    ReasoningText { text: String },
}

#[derive(Serialize, JsonSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
    #[serde(flatten)]
    timing: Timing,
}

#[derive(Serialize, JsonSchema)]
struct InputDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct OutputDetails {
    reasoning_tokens: usize,
}

const IN_PROGRESS: &str = "in_progress";

struct Writer {
    id: String,
    created_at: i64,
    model: String,
    asked: Value,
    blocks: Blocks,
    answer: Piece,
    events: usize,
}

/// What a block's events are called, and its content as a part if it has one.
fn content(kind: &Kind, text: &str) -> (&'static str, Option<OutputPart>) {
    match kind {
        Kind::Text => ("output_text", Some(OutputPart::OutputText { text: text.into(), annotations: Vec::new() })),
        Kind::Reasoning => ("reasoning_text", Some(OutputPart::ReasoningText { text: text.into() })),
        Kind::Call { .. } => ("function_call_arguments", None),
    }
}

impl Writer {
    fn status(&self) -> &'static str {
        match self.answer.ending {
            None => IN_PROGRESS,
            Some(Ending::Length | Ending::Repetition) => "incomplete",
            Some(_) => "completed",
        }
    }

    fn item_id(&self, index: usize) -> String {
        format!("item_{}_{index}", self.id)
    }

    /// An item that is in progress is given as it began, with nothing in it.
    fn item(&self, index: usize) -> OutputItem {
        let ((kind, text), id) = (&self.blocks.0[index], self.item_id(index));
        let status = if index + 1 < self.blocks.0.len() { "completed" } else { self.status() };
        let content = content(kind, text).1.filter(|_| status != IN_PROGRESS).into_iter().collect();
        match kind.clone() {
            Kind::Text => OutputItem::Message { id, status, role: "assistant", content },
            Kind::Reasoning => OutputItem::Reasoning { id, status, summary: Vec::new(), content },
            Kind::Call { id: call_id, name } => {
                OutputItem::FunctionCall { id, status, call_id, name, arguments: text.clone() }
            }
        }
    }

    fn response(&self, totals: Option<&Totals>) -> ResponseReply {
        let usage = |usage: crate::Usage| ResponseUsage {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputDetails { cached_tokens: usage.cached_tokens, cache_write_tokens: 0 },
            output_tokens: usage.completion_tokens,
            output_tokens_details: OutputDetails { reasoning_tokens: usage.reasoning_tokens },
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
            timing: usage.into(),
        };
        ResponseReply {
            id: format!("resp_{}", self.id),
            object: "response",
            created_at: self.created_at,
            model: self.model.clone(),
            status: self.status(),
            error: None,
            incomplete_details: (self.answer.ending == Some(Ending::Length))
                .then(|| json!({"reason": "max_output_tokens"})),
            output: (0..self.blocks.0.len()).map(|index| self.item(index)).collect(),
            usage: totals.map(Totals::usage).map(usage),
            asked: self.asked.clone(),
            confidence: Confidence::of(&self.answer),
            trace: totals.and_then(Totals::trace),
        }
    }

    fn event(&mut self, kind: &str, mut fields: Value) -> Event {
        let kind = format!("response.{kind}");
        (fields["type"], fields["sequence_number"]) = (kind.clone().into(), self.events.into());
        self.events += 1;
        data(&fields).event(kind)
    }

    fn item_event(&mut self, kind: &str, index: usize, mut fields: Value) -> Event {
        fields["output_index"] = index.into();
        if !kind.starts_with("output_item") {
            (fields["item_id"], fields["content_index"]) = (self.item_id(index).into(), 0.into());
        }
        if kind.starts_with("output_text") {
            fields["logprobs"] = json!([]);
        }
        self.event(kind, fields)
    }

    fn close(&mut self, index: usize, events: &mut Vec<Event>) {
        let (kind, text) = &self.blocks.0[index];
        let (name, part) = content(kind, text);
        let done = if let Kind::Call { name, .. } = kind {
            json!({"name": name, "arguments": text})
        } else {
            json!({"text": text})
        };
        events.push(self.item_event(&format!("{name}.done"), index, done));
        events.extend(part.map(|part| self.item_event("content_part.done", index, json!({"part": part}))));
        events.push(self.item_event("output_item.done", index, json!({"item": self.item(index)})));
    }
}

impl Dialect for Writer {
    fn whole(mut self, mut answers: Vec<Piece>, totals: &Totals) -> impl Serialize {
        self.answer = answers.remove(0);
        self.answer.parts.iter().for_each(|part| _ = self.blocks.add(part));
        self.response(Some(totals))
    }

    fn piece(&mut self, _: usize, piece: Piece, _: &Totals) -> Vec<Event> {
        let mut events = Vec::new();
        if self.events == 0 {
            events.extend(
                ["created", IN_PROGRESS].map(|kind| self.event(kind, json!({"response": self.response(None)}))),
            );
        }
        for part in piece.parts.iter() {
            let ((begins, text), index) = (self.blocks.add(part), self.blocks.0.len() - 1);
            let (name, empty) = content(&self.blocks.0[index].0, "");
            if begins {
                index.checked_sub(1).into_iter().for_each(|previous| self.close(previous, &mut events));
                events.push(self.item_event("output_item.added", index, json!({"item": self.item(index)})));
                events.extend(empty.map(|part| self.item_event("content_part.added", index, json!({"part": part}))));
            }
            events.extend(
                (!text.is_empty()).then(|| self.item_event(&format!("{name}.delta"), index, json!({"delta": text}))),
            );
        }
        self.answer.append(piece);
        events
    }

    fn end(mut self, totals: &Totals) -> Vec<Event> {
        let mut events = Vec::new();
        self.blocks.0.len().checked_sub(1).into_iter().for_each(|last| self.close(last, &mut events));
        events.push(self.event(self.status(), json!({"response": self.response(Some(totals))})));
        events
    }

    /// OpenAI's clients raise an error for any event that has an `error`.
    fn failure(mut self, error: ApiError) -> Event {
        let error = error.body()["error"].take();
        let reason = json!({"code": "server_error", "message": error["message"]});
        let response = ResponseReply { status: "failed", error: Some(reason), ..self.response(None) };
        self.event("failed", json!({"response": response, "error": error}))
    }
}

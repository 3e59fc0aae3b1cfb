//! `POST /v1/chat/completions`.

use std::collections::HashMap;

use axum::extract::State;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::body::{Body, TextOr};
use super::choices::{Choices, Content};
use super::error::ApiError;
use super::reply::{self, new_call_id, token_name};
use super::turns::{self, Effort, Function, OpenAiToolChoice, Role, TextPart};
use super::{Shared, options};
use crate::text::Tool;
use crate::{Chat, Part, Piece, Prompt, Refusal, Request, TokenScore};

#[derive(Deserialize, JsonSchema)]
pub struct ChatRequest {
    messages: Vec<Message>,
    #[serde(default)]
    tools: Vec<ChatTool>,
    tool_choice: Option<OpenAiToolChoice>,
    reasoning_effort: Option<Effort>,
    #[serde(default)]
    logprobs: bool,
    #[serde(default)]
    top_logprobs: u32,
}

#[derive(Deserialize, JsonSchema)]
struct Message {
    role: Role,
    content: Option<TextOr<TextPart>>,
    name: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<EarlierCall>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct EarlierCall {
    id: Option<String>,
    function: Invocation,
}

#[derive(Deserialize, JsonSchema)]
struct Invocation {
    name: String,
    #[serde(default)]
    arguments: Value,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ChatTool {
    Function { function: Function },
}

pub async fn create(State(api): Shared, body: Body) -> Result<Response, ApiError> {
    body.refuse(&["echo", "add_special_tokens"])?;
    let fields: ChatRequest = body.read()?;
    let logprobs = match (fields.logprobs, fields.top_logprobs) {
        (false, 1..) => return Err(Refusal::invalid("top_logprobs", "needs logprobs to be true").into()),
        (wanted, alternatives) => wanted.then_some(alternatives),
    };
    let (chat, budget) = fields.chat(&body)?;
    let (request, stream) = options::read(&body, vec![Prompt::Chat(chat)])?;
    let request = Request { logprobs, thinking_budget: request.thinking_budget.or(budget), ..request };
    let dialect = Choices::new(&api, stream, Writer { logprobs: logprobs.is_some(), calls: HashMap::new() });
    drop(body);
    Ok(reply::send(&api, request, stream.is_some(), dialect).await?)
}

impl ChatRequest {
    /// And the budget for reasoning that its effort stands for.
    pub fn chat(self, body: &Body) -> Result<(Chat, Option<u32>), Refusal> {
        let read = |(index, message): (usize, Message)| {
            message.turn().map_err(|problem| Refusal::invalid(&format!("messages[{index}]"), problem))
        };
        // A template may print a tool whole, so it gets the client's own keys in their order.
        let mut sent = body.get("tools").unwrap_or_default();
        let tool = |(index, ChatTool::Function { function }): (usize, ChatTool)| {
            let (tool, definition): (Tool, Value) = (function.into(), sent[index].take());
            // It differs if the schema came as `input_schema`.
            let has_schema = definition["function"]["parameters"] == tool.definition["function"]["parameters"];
            if has_schema { Tool { definition, ..tool } } else { tool }
        };
        let mut chat = Chat {
            messages: self.messages.into_iter().enumerate().map(read).collect::<Result<_, _>>()?,
            tools: self.tools.into_iter().enumerate().map(tool).collect(),
            tool_choice: self.tool_choice.map(Into::into).unwrap_or_default(),
            ..turns::chat(body)?
        };
        let budget = self.reasoning_effort.and_then(|effort| effort.apply(&mut chat));
        Ok((chat, budget))
    }
}

impl Message {
    fn turn(self) -> Result<Value, &'static str> {
        let content = self.content.or((self.role == Role::Assistant).then(|| TextOr::Text(String::new())));
        let mut turn = turns::turn(self.role, content.ok_or("content is required")?.joined()?);
        for (field, value) in [("name", self.name), ("tool_call_id", self.tool_call_id)] {
            value.into_iter().for_each(|value| turn[field] = value.into());
        }
        self.reasoning_content.or(self.reasoning).into_iter().for_each(|text| turns::add_reasoning(&mut turn, text));
        for EarlierCall { id, function } in self.tool_calls.unwrap_or_default() {
            turns::add_call(&mut turn, id, function.name, function.arguments)?;
        }
        Ok(turn)
    }
}

struct Writer {
    logprobs: bool,
    /// How many each choice that has begun has made.
    calls: HashMap<usize, usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatCompletion {
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Said>,
    /// In a stream, instead of `message`.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Said>,
    logprobs: Option<Scores>,
}

#[derive(Default, Serialize, JsonSchema)]
struct Said {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    /// The same, under the name that other clients look for.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<Call>>,
}

/// In a stream, only a call's first delta has `id`, `type` and `name`.
#[derive(Default, Serialize, JsonSchema)]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: Called,
}

#[derive(Default, Serialize, JsonSchema)]
struct Called {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

#[derive(Serialize, JsonSchema)]
struct Scores {
    content: Vec<Score>,
}

#[derive(Serialize, JsonSchema)]
struct Score {
    token: String,
    logprob: Option<f64>,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Score>>,
}

impl Content for Writer {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];
    type Fields = ChatCompletion;

    fn fields(&mut self, choice: usize, piece: &Piece, is_chunk: bool) -> ChatCompletion {
        // The role comes with the first token, since benchmarks take any chunk for one.
        let mut said = Said { role: (!self.calls.contains_key(&choice)).then_some("assistant"), ..Said::default() };
        let (count, mut calls) = (self.calls.entry(choice).or_default(), Vec::<Call>::new());
        for part in piece.parts.iter() {
            match part {
                Part::Text(text) => *said.content.get_or_insert_default() += text,
                Part::Reasoning(text) => *said.reasoning.get_or_insert_default() += text,
                Part::Call(name) => {
                    let function = Called { name: Some(name.clone()), arguments: String::new() };
                    let (index, id) = (is_chunk.then_some(*count), Some(new_call_id()));
                    calls.push(Call { index, id, r#type: Some("function"), function });
                    *count += 1;
                }
                Part::Arguments(json) => match calls.last_mut() {
                    Some(call) => call.function.arguments += json,
                    None => {
                        let function = Called { name: None, arguments: json.clone() };
                        calls.push(Call { index: count.checked_sub(1), function, ..Call::default() });
                    }
                },
            }
        }
        said.content = said.content.or(calls.is_empty().then(String::new));
        (said.reasoning_content, said.tool_calls) = (said.reasoning.clone(), (!calls.is_empty()).then_some(calls));
        let (message, delta) = if is_chunk { (None, Some(said)) } else { (Some(said), None) };
        let logprobs = self.logprobs.then(|| Scores { content: piece.scores.iter().map(score).collect() });
        ChatCompletion { message, delta, logprobs }
    }
}

fn score(score: &TokenScore) -> Score {
    let entry = |bytes: &[u8], logprob: Option<f32>, top_logprobs| Score {
        token: token_name(bytes),
        logprob: logprob.map(f64::from),
        bytes: bytes.into(),
        top_logprobs,
    };
    let top = score.top.iter().map(|(_, bytes, logprob)| entry(bytes, Some(*logprob), None)).collect();
    entry(&score.bytes, score.logprob, Some(top))
}

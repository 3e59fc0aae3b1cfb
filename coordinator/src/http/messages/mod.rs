//! Anthropic's `POST /v1/messages` and `POST /v1/messages/count_tokens`.

mod writer;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use writer::Writer;
pub use writer::{MessageEvent, MessageReply};

use super::body::{Body, TextOr};
use super::error::ApiError;
use super::options::{self, ResponseFormat};
use super::turns::{self, Effort, Function, ONLY_TEXT, Role, TextPart};
use super::{Shared, reply};
use crate::{Chat, Prompt, Refusal, ToolChoice};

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
    drop(body);
    let sent = reply::send(&api, request, streams, Writer::new(api.name.clone())).await;
    Ok(sent.map_err(|refusal| refusal.renamed("stop", "stop_sequences"))?)
}

#[derive(Serialize, JsonSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

pub async fn count_tokens(State(api): Shared, body: Body) -> Result<Json<TokenCount>, ApiError> {
    let (chat, _) = body.read::<MessagesRequest>()?.chat(&body)?;
    Ok(Json(TokenCount { input_tokens: api.engine()?.tokenize(&body.caller, Prompt::Chat(chat)).await?.len() }))
}

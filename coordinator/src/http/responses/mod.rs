//! OpenAI's `POST /v1/responses`. Nothing is stored, so a client sends the whole conversation each time.

mod input;
mod shapes;
mod writer;

use axum::extract::State;
use axum::response::Response;
use input::{InputItem, InputSettings, ReasoningOptions};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
pub use shapes::{ResponseEvent, ResponseReply};
use writer::ResponseWriter;

use super::body::{Body, TextOr, unsupported};
use super::error::ApiError;
use super::history::{History, Role};
use super::options::{self, Ceiling, ResponseFormat};
use super::toolbox::{OpenAiToolChoice, ToolSpec, Toolbox};
use super::turns::{self, Effort};
use super::{Shared, reply};
use crate::engine::request::Prompt;
use crate::text::Chat;

#[derive(Deserialize, JsonSchema)]
pub struct ResponsesRequest {
    input: TextOr<InputItem>,
    instructions: Option<String>,
    max_output_tokens: Option<Ceiling>,
    #[serde(default)]
    tools: Vec<ToolSpec>,
    tool_choice: Option<OpenAiToolChoice>,
    #[serde(default)]
    text: TextOptions,
    #[serde(default)]
    reasoning: ReasoningOptions,
    /// `reasoning.effort` wins.
    reasoning_effort: Option<Effort>,
    /// Reasoning always comes in the clear and no hosted tool runs, so these ask for nothing more.
    #[serde(default)]
    include: Vec<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct TextOptions {
    format: Option<ResponseFormat>,
}

pub async fn create(State(api): Shared, body: Body) -> Result<Response, ApiError> {
    body.refuse(&["prompt"])?;
    let fields: ResponsesRequest = body.read()?;
    if fields.include.iter().any(|wanted| wanted == "message.output_text.logprobs") {
        return Err(unsupported("include").into());
    }
    let effort = fields.reasoning.effort.or(fields.reasoning_effort);
    let mut history = History::default();
    let mut settings = InputSettings { toolbox: Toolbox::default(), effort };
    settings.toolbox.offer(fields.tools, Value::Null)?;
    fields.instructions.into_iter().for_each(|text| history.say(Role::System, "", text.into()));
    match fields.input {
        TextOr::Text(text) => history.say(Role::User, "", text.into()),
        TextOr::List(items) => history.read("input", items, |item, history| item.add_to(history, &mut settings))?,
    }
    let mut chat = Chat { messages: history.finish()?, ..turns::chat(&body)? };
    settings.toolbox.choose(fields.tool_choice, &mut chat)?;
    let budget = settings.effort.and_then(|effort| effort.apply(&mut chat));
    let (mut request, streams) = options::read_single(&body, Prompt::Chat(chat))?;
    request.max_tokens = fields.max_output_tokens.map(|most| most.0).or(request.max_tokens);
    request.thinking_budget = request.thinking_budget.or(budget);
    fields.text.format.into_iter().try_for_each(|format| format.apply("text.format", &mut request))?;

    let mut asked = shapes::default_settings();
    for name in ECHOED {
        body.get(name).into_iter().for_each(|value| asked[name] = value);
    }
    drop(body);
    let sent =
        reply::send(&api, request, streams, ResponseWriter::new(api.name.clone(), asked, settings.toolbox)).await;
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

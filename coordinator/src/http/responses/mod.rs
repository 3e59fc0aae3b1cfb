//! OpenAI's `POST /v1/responses`. Nothing is stored, so a client sends the whole conversation each time.

mod shapes;
mod writer;

use axum::extract::State;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
pub use shapes::{ResponseEvent, ResponseReply};
use writer::Writer;

use super::body::{Body, TextOr, unsupported};
use super::error::ApiError;
use super::options::{self, ResponseFormat};
use super::turns::{self, Effort, Function, OpenAiToolChoice, Role, TextPart};
use super::{Shared, reply};
use crate::{Chat, Prompt, Refusal};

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
                if let Value::String(all) = &mut open_turn(messages, role)["content"] {
                    all.extend([if all.is_empty() { "" } else { "\n\n" }, &content]);
                }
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
    drop(body);
    let sent = reply::send(&api, request, streams, Writer::new(api.name.clone(), asked)).await;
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

#[cfg(test)]
mod tests {
    use super::*;

    /// It takes minutes if each item copies the text before it.
    #[test]
    fn many_items_of_one_role_are_joined_in_linear_time() {
        let (mut messages, text, start) = (Vec::new(), "x".repeat(100), std::time::Instant::now());
        for _ in 0..100_000 {
            let item: InputItem = serde_json::from_value(json!({"role": "system", "content": text})).unwrap();
            item.add_to(&mut messages).unwrap();
        }
        assert!(messages == [turns::turn(Role::System, vec![text; 100_000].join("\n\n"))]);
        assert!(start.elapsed().as_secs() < 30);
    }
}

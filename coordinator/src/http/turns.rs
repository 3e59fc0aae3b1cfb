//! What the chat dialects share on the way in: messages and tools as templates expect them, and the wish to reason.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::body::{Body, TextOr};
use crate::text::Tool;
use crate::{Chat, Refusal, ToolChoice};

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum TextPart {
    #[serde(alias = "input_text", alias = "output_text", alias = "reasoning_text", alias = "refusal")]
    Text {
        #[serde(alias = "refusal")]
        text: String,
    },
    #[serde(other)]
    #[schemars(skip)]
    Other,
}

pub const ONLY_TEXT: &str = "only text parts are supported, not images, audio or files";

impl TextOr<TextPart> {
    pub fn joined(self) -> Result<String, &'static str> {
        let text = |part| if let TextPart::Text { text } = part { Ok(text) } else { Err(ONLY_TEXT) };
        match self {
            Self::Text(text) => Ok(text),
            Self::List(parts) => Ok(parts.into_iter().map(text).collect::<Result<Vec<_>, _>>()?.join("\n")),
        }
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Templating {
    /// Further variables for the chat template, such as `enable_thinking`.
    chat_template_kwargs: Map<String, Value>,
    /// For templates that take them.
    documents: Option<Vec<Value>>,
    add_generation_prompt: Option<bool>,
    /// Carry on from the last message, instead of answering it.
    continue_final_message: bool,
    parallel_tool_calls: Option<bool>,
}

/// A chat with no messages yet.
pub fn chat(body: &Body) -> Result<Chat, Refusal> {
    let Templating {
        chat_template_kwargs: mut variables,
        documents,
        add_generation_prompt,
        continue_final_message,
        parallel_tool_calls,
    } = body.read()?;
    if continue_final_message && add_generation_prompt == Some(true) {
        return Err(Refusal::invalid("continue_final_message", "can't be used with add_generation_prompt"));
    }
    variables.extend(documents.map(|documents| ("documents".into(), documents.into())));
    variables.extend(add_generation_prompt.map(|wanted| ("add_generation_prompt".into(), wanted.into())));
    Ok(Chat {
        variables,
        continues: continue_final_message,
        single_call: parallel_tool_calls == Some(false),
        ..Chat::default()
    })
}

pub fn turn(role: Role, content: String) -> Value {
    let role = match role {
        Role::System | Role::Developer => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    json!({"role": role, "content": content})
}

pub fn tool_result(id: String, content: String) -> Value {
    json!({"role": "tool", "content": content, "tool_call_id": id})
}

/// Templates know it by either name.
pub fn add_reasoning(turn: &mut Value, reasoning: String) {
    (turn["thinking"], turn["reasoning_content"]) = (reasoning.clone().into(), reasoning.into());
}

/// Clients hold arguments as JSON text, and templates want them parsed.
pub fn add_call(turn: &mut Value, id: Option<String>, name: String, arguments: Value) -> Result<(), &'static str> {
    let arguments = match arguments {
        Value::String(json) if !json.trim().is_empty() => serde_json::from_str(&json).unwrap_or_default(),
        Value::String(_) | Value::Null => json!({}),
        parsed => parsed,
    };
    if !arguments.is_object() {
        return Err("a tool call's arguments must be a JSON object");
    }
    let mut call = json!({"type": "function", "function": {"name": name, "arguments": arguments}});
    id.into_iter().for_each(|id| call["id"] = id.into());
    match &mut turn["tool_calls"] {
        Value::Array(calls) => calls.push(call),
        none => *none = json!([call]),
    }
    Ok(())
}

#[derive(Deserialize, JsonSchema)]
pub struct Function {
    name: String,
    description: Option<String>,
    /// A JSON schema.
    #[serde(alias = "input_schema")]
    parameters: Option<Map<String, Value>>,
    /// Enforce the schema even when the model is free not to call.
    strict: Option<bool>,
}

impl From<Function> for Tool {
    fn from(Function { name, description, parameters, strict }: Function) -> Self {
        // Some templates join the description to a string, and fail without one.
        let mut function = json!({"name": name, "description": description.unwrap_or_default()});
        parameters.into_iter().for_each(|parameters| function["parameters"] = parameters.into());
        Self { name, definition: json!({"type": "function", "function": function}), strict: strict == Some(true) }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be auto, none, required, or name a function")]
pub enum OpenAiToolChoice {
    Mode(Mode),
    Nested { function: Name },
    Flat(Name),
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Auto,
    None,
    Required,
}

#[derive(Deserialize, JsonSchema)]
pub struct Name {
    name: String,
}

impl From<OpenAiToolChoice> for ToolChoice {
    fn from(choice: OpenAiToolChoice) -> Self {
        match choice {
            OpenAiToolChoice::Mode(Mode::Auto) => Self::Auto,
            OpenAiToolChoice::Mode(Mode::None) => Self::None,
            OpenAiToolChoice::Mode(Mode::Required) => Self::Required,
            OpenAiToolChoice::Nested { function } | OpenAiToolChoice::Flat(function) => Self::Named(function.name),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl Effort {
    /// Tells the template whether to have the model reason, and gives the most tokens for it.
    pub fn apply(self, chat: &mut Chat) -> Option<u32> {
        set_thinking(chat, self != Self::None);
        match self {
            Self::None => Some(0),
            Self::Minimal => Some(256),
            Self::Low => Some(1024),
            Self::Medium => Some(8192),
            Self::High | Self::Xhigh | Self::Max => None,
        }
    }
}

/// `chat_template_kwargs` wins.
pub fn set_thinking(chat: &mut Chat, wanted: bool) {
    let wanted = chat.variables.entry("enable_thinking").or_insert(wanted.into()).clone();
    chat.variables.entry("thinking").or_insert(wanted);
}

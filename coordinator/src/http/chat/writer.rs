//! An answer as a chat completion's message, or as the deltas that build one.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Serialize;

use crate::engine::answer::{Piece, TokenScore};
use crate::http::choices::Content;
use crate::http::reply::{new_call_id, token_name};
use crate::http::toolbox::{ToolKind, Toolbox, custom_input};
use crate::text::Part;

pub struct ChatWriter {
    logprobs: bool,
    toolbox: Toolbox,
    /// Of each choice that has begun.
    choices: HashMap<usize, CallProgress>,
}

#[derive(Default)]
struct CallProgress {
    calls: usize,
    /// A custom tool's name and arguments so far. Its text goes out once they are whole.
    custom: Option<(String, String)>,
}

impl ChatWriter {
    pub fn new(logprobs: bool, toolbox: Toolbox) -> Self {
        Self { logprobs, toolbox, choices: HashMap::new() }
    }
}

impl CallProgress {
    fn begin(&mut self, kind: &'static str, is_chunk: bool) -> Call {
        self.calls += 1;
        Call {
            index: is_chunk.then_some(self.calls - 1),
            id: Some(new_call_id()),
            r#type: Some(kind),
            ..Call::default()
        }
    }

    fn finish_custom(&mut self, is_chunk: bool) -> Option<Call> {
        let (name, arguments) = self.custom.take()?;
        Some(Call {
            custom: Some(CustomCall { name, input: custom_input(&arguments) }),
            ..self.begin("custom", is_chunk)
        })
    }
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
    #[serde(skip_serializing_if = "Option::is_none")]
    function: Option<Called>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom: Option<CustomCall>,
}

#[derive(Serialize, JsonSchema)]
struct CustomCall {
    name: String,
    input: String,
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

impl Content for ChatWriter {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];
    type Fields = ChatCompletion;

    fn fields(&mut self, choice: usize, piece: &Piece, is_chunk: bool) -> ChatCompletion {
        // The role comes with the first token, since benchmarks take any chunk for one.
        let mut said = Said { role: (!self.choices.contains_key(&choice)).then_some("assistant"), ..Said::default() };
        let progress = self.choices.entry(choice).or_default();
        let mut calls = Vec::<Call>::new();
        for part in piece.parts.iter() {
            match part {
                Part::Text(text) => *said.content.get_or_insert_default() += text,
                Part::Reasoning(text) => *said.reasoning.get_or_insert_default() += text,
                Part::Call(name) => {
                    calls.extend(progress.finish_custom(is_chunk));
                    if self.toolbox.origin(name).kind == ToolKind::Custom {
                        progress.custom = Some((name.clone(), String::new()));
                    } else {
                        let function = Some(Called { name: Some(name.clone()), arguments: String::new() });
                        calls.push(Call { function, ..progress.begin("function", is_chunk) });
                    }
                }
                Part::Arguments(json) => {
                    let begun = calls.last_mut().and_then(|call| call.function.as_mut()).map(|it| &mut it.arguments);
                    match progress.custom.as_mut().map(|(_, arguments)| arguments).or(begun) {
                        Some(arguments) => *arguments += json,
                        None => {
                            let function = Some(Called { name: None, arguments: json.clone() });
                            calls.push(Call { index: progress.calls.checked_sub(1), function, ..Call::default() });
                        }
                    }
                }
            }
        }
        calls.extend(piece.ending.as_ref().and_then(|_| progress.finish_custom(is_chunk)));
        said.content = said.content.or(calls.is_empty().then(String::new));
        said.reasoning_content = said.reasoning.clone();
        said.tool_calls = (!calls.is_empty()).then_some(calls);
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

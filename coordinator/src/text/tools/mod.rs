//! Tool calls: how each family of models writes one.

mod mend;
mod pairs;
mod parser;
mod prompt;
mod schema;
mod syntax;
#[cfg(test)]
mod tests;

use std::str::FromStr;

pub use mend::mend_json;
pub use parser::CallParser;
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// As the template gets it: `{"type": "function", "function": {"name", "description", "parameters"}}`.
    pub definition: Value,
    /// Its arguments must fit its schema even when the model is free not to call it.
    pub strict: bool,
}

impl Tool {
    /// The schema of its arguments, which are always an object.
    pub fn schema(&self) -> Value {
        let mut schema = match &self.definition["function"]["parameters"] {
            schema @ Value::Object(_) if self.strict => schema.clone(),
            schema @ Value::Object(_) => schema::without_circular_refs(schema, schema),
            _ => json!({"additionalProperties": false}),
        };
        schema["type"] = "object".into();
        schema
    }

    /// That schema without the keywords that a grammar may fail on.
    pub fn outline(&self) -> Value {
        let schema = self.schema();
        schema::outline(&schema, &schema)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolFormat {
    /// `<tool_call>`, then JSON (Qwen2, Qwen3) or a tag for each argument (Qwen3.5, GLM).
    Hermes,
    /// `<tool_call>`, then a JSON list. It is also for any model whose template knows nothing of tools.
    SmolLm2,
    Llama,
    /// A JSON list.
    Mistral,
    /// The name, `[ARGS]`, and JSON.
    MistralArgs,
    DeepSeek,
    DeepSeek31,
}

const DEEPSEEK_CALLS: [&str; 2] = ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"];
const DEEPSEEK_CALL: [&str; 2] = ["<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"];
const DEEPSEEK_SEPARATOR: &str = "<｜tool▁sep｜>";

/// The text around calls, when a grammar writes them.
pub struct Frame {
    /// What tells calls from other text, and what follows it once.
    pub opener: &'static str,
    pub lead: &'static str,
    /// `None` if the format has room for only one.
    pub separator: Option<&'static str>,
    pub closer: &'static str,
}

impl ToolFormat {
    const NAMES: [(&str, Self); 7] = [
        ("hermes", Self::Hermes),
        ("smollm2", Self::SmolLm2),
        ("llama3_json", Self::Llama),
        ("mistral", Self::Mistral),
        ("mistral_args", Self::MistralArgs),
        ("deepseek_v3", Self::DeepSeek),
        ("deepseek_v31", Self::DeepSeek31),
    ];

    /// The one that a template writes earlier calls in.
    pub fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        Some(match () {
            () if has("<tool_call>") => Self::Hermes,
            () if has("[TOOL_CALLS]") && has("[ARGS]") => Self::MistralArgs,
            () if has("[TOOL_CALLS]") => Self::Mistral,
            () if has(DEEPSEEK_SEPARATOR) && has("```json") => Self::DeepSeek,
            () if has(DEEPSEEK_SEPARATOR) => Self::DeepSeek31,
            () if has("ipython") => Self::Llama,
            () => return None,
        })
    }

    /// These may be special tokens, whose text is otherwise left out of an answer. The first opens a call.
    pub fn marks(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::SmolLm2 => {
                &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
            }
            Self::Llama => &["<|python_tag|>"],
            Self::Mistral | Self::MistralArgs => &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
            Self::DeepSeek | Self::DeepSeek31 => {
                &[DEEPSEEK_CALLS[0], DEEPSEEK_CALLS[1], DEEPSEEK_CALL[0], DEEPSEEK_CALL[1], DEEPSEEK_SEPARATOR]
            }
        }
    }

    pub fn frame(self) -> Frame {
        let (opener, lead, separator, closer) = match self {
            Self::Hermes => ("<tool_call>", "", Some("\n<tool_call>"), ""),
            Self::SmolLm2 => ("<tool_call>", "[", Some(", "), "]</tool_call>"),
            Self::Llama => ("", "", None, ""),
            Self::Mistral => ("[TOOL_CALLS]", "[", Some(", "), "]"),
            Self::MistralArgs => ("[TOOL_CALLS]", "", Some("[TOOL_CALLS]"), ""),
            Self::DeepSeek => (DEEPSEEK_CALLS[0], "", Some("\n"), DEEPSEEK_CALLS[1]),
            Self::DeepSeek31 => (DEEPSEEK_CALLS[0], "", Some(""), DEEPSEEK_CALLS[1]),
        };
        Frame { opener, lead, separator, closer }
    }

    /// What comes before and after the JSON arguments of a call to `name`.
    pub fn around_arguments(self, name: &str) -> (String, String) {
        let [begin, end] = DEEPSEEK_CALL;
        match self {
            Self::Hermes => (format!("\n{{\"name\": \"{name}\", \"arguments\": "), "}\n</tool_call>".into()),
            Self::Llama => (format!("{{\"name\": \"{name}\", \"parameters\": "), "}".into()),
            Self::Mistral | Self::SmolLm2 => (format!("{{\"name\": \"{name}\", \"arguments\": "), "}".into()),
            Self::MistralArgs => (format!("{name}[ARGS]"), String::new()),
            Self::DeepSeek => (format!("{begin}function{DEEPSEEK_SEPARATOR}{name}\n```json\n"), format!("\n```{end}")),
            Self::DeepSeek31 => (format!("{begin}{name}{DEEPSEEK_SEPARATOR}"), end.into()),
        }
    }
}

impl FromStr for ToolFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::NAMES.iter().find(|(known, _)| *known == name).map(|(_, format)| *format);
        found.ok_or_else(|| format!("must be one of {}", Self::NAMES.map(|(name, _)| name).join(", ")))
    }
}

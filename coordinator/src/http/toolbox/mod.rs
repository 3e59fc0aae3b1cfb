//! The tools of a request in any dialect. A model knows only functions, so every other kind is shown to it as one, and
//! its calls are turned back.

mod choice;
mod standard;

use std::collections::HashMap;

pub use choice::OpenAiToolChoice;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
pub use standard::Standard;

use crate::monitor::count;
use crate::refusal::Refusal;
use crate::text::Tool;

/// The one argument of a custom tool.
const INPUT: &str = "input";

/// A function, a custom tool, a namespace of those, or one of the API's own tools.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ToolSpec {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    /// A JSON schema.
    #[serde(alias = "input_schema")]
    parameters: Value,
    /// Enforce the schema even when the model is free not to call.
    strict: Option<bool>,
    /// Of a custom tool's text.
    format: Value,
    /// Of a namespace.
    tools: Option<Vec<ToolSpec>>,
    /// `client` for a tool search that the client runs.
    execution: Option<String>,
    environment: Value,
    /// Chat completions have the other fields in here.
    #[serde(alias = "custom")]
    function: Option<Box<ToolSpec>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolKind {
    Function,
    /// It takes text, not JSON.
    Custom,
    Standard(&'static Standard),
}

/// A tool as its client knows it.
#[derive(Clone)]
pub struct ToolOrigin {
    pub namespace: Option<String>,
    pub name: String,
    pub kind: ToolKind,
}

#[derive(Default)]
pub struct Toolbox {
    /// `None` where one was taken away.
    tools: Vec<Option<Tool>>,
    /// By the name that the model knows, with the place in `tools`.
    origins: HashMap<String, (usize, ToolOrigin)>,
}

/// OpenAI's names have no dots, so this is no other tool's name.
pub fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.filter(|namespace| !namespace.is_empty()).map_or(name.into(), |namespace| format!("{namespace}.{name}"))
}

pub fn custom_arguments(input: Value) -> Value {
    json!({INPUT: input})
}

/// Arguments that were cut off are left as they are, so that no tool takes half of a text for all of it.
pub fn custom_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    let only = parsed.as_object().filter(|map| map.len() == 1).and_then(|map| map.values().next());
    parsed.get(INPUT).or(only).and_then(Value::as_str).unwrap_or(arguments).into()
}

impl ToolSpec {
    /// Anthropic calls a function a custom tool.
    pub fn anthropic(self) -> Self {
        Self { r#type: self.r#type.filter(|kind| kind != "custom"), ..self }
    }
}

impl Toolbox {
    /// Those that the request lists. A template may print a tool whole, so it gets what was `sent`, with the client's
    /// own keys in their order, if that has the usual form.
    pub fn offer(&mut self, specs: Vec<ToolSpec>, mut sent: Value) -> Result<(), Refusal> {
        for (index, spec) in specs.into_iter().enumerate() {
            let count = self.tools.len();
            let sent = sent.get_mut(index).map(Value::take).unwrap_or_default();
            self.add(spec, None, false).map_err(|problem| Refusal::invalid(&format!("tools[{index}]"), problem))?;
            let is_usual = sent["type"] == "function" && sent["function"].is_object();
            if let Some(Some(tool)) = self.tools.get_mut(count).filter(|_| is_usual)
                && sent["function"]["parameters"] == tool.definition["function"]["parameters"]
            {
                tool.definition = sent;
            }
        }
        Ok(())
    }

    /// Those that a history brings in. Each replaces any of its name.
    pub fn load(&mut self, specs: impl IntoIterator<Item = ToolSpec>) -> Result<(), String> {
        specs.into_iter().try_for_each(|spec| self.add(spec, None, true))
    }

    pub fn remove(&mut self, name: &str) {
        self.origins.remove(name).into_iter().for_each(|(index, _)| self.tools[index] = None);
    }

    fn add(&mut self, mut spec: ToolSpec, namespace: Option<&str>, replaces: bool) -> Result<(), String> {
        let kind = spec.r#type.take().unwrap_or("function".into());
        let spec = spec.function.take().map_or(spec, |inner| *inner);
        let ToolSpec { name, description, parameters, strict, format, tools, execution, environment, .. } = spec;
        let mut description = description.unwrap_or_default();
        let strict = strict == Some(true);
        let is_hosted = match kind.as_str() {
            "tool_search" => execution.as_deref() != Some("client"),
            _ => environment["type"].as_str().is_some_and(|place| place != "local"),
        };
        let (kind, parameters, strict) = match (kind.as_str(), Standard::named(&kind).filter(|_| !is_hosted)) {
            ("function", _) => (ToolKind::Function, parameters, strict),
            ("custom", _) => {
                let (schema, strict) = custom_schema(format.get("grammar").unwrap_or(&format));
                (ToolKind::Custom, schema, strict)
            }
            ("namespace", _) if namespace.is_none() => {
                let name = name.filter(|name| name.len() < 128).ok_or("a namespace needs a short name")?;
                let mut tools = tools.unwrap_or_default();
                // Once is enough, and some run to pages.
                if let Some(first) = tools.first_mut().filter(|_| !description.is_empty()) {
                    *first.description.get_or_insert_default() += &format!("\n\nAbout all {name} tools: {description}");
                }
                return tools.into_iter().try_for_each(|tool| self.add(tool, Some(&name), replaces));
            }
            (_, Some(standard)) => {
                description = if description.is_empty() { standard.description.into() } else { description };
                let parameters = if parameters.is_null() { standard.schema() } else { parameters };
                (ToolKind::Standard(standard), parameters, false)
            }
            _ if parameters.is_null() || is_hosted => {
                count::adjustment("tool_left_out");
                return Ok(());
            }
            _ => return Err(format!("the type {kind:?} is not one that has parameters; use \"function\"")),
        };
        let usual_name = if let ToolKind::Standard(standard) = kind { Some(standard.name.into()) } else { None };
        let origin =
            ToolOrigin { namespace: namespace.map(Into::into), name: name.or(usual_name).ok_or("needs a name")?, kind };
        let name = full_name(namespace, &origin.name);
        // Some templates join the description to a string, and fail without one.
        let mut function = json!({"name": name, "description": description});
        if !parameters.is_null() {
            function["parameters"] = parameters;
        }
        let known = self.origins.get(&name).map(|(index, _)| *index).filter(|_| replaces);
        self.origins.insert(name.clone(), (known.unwrap_or(self.tools.len()), origin));
        let tool = Some(Tool { name, definition: json!({"type": "function", "function": function}), strict });
        match known {
            Some(index) => self.tools[index] = tool,
            None => self.tools.push(tool),
        }
        Ok(())
    }

    /// Leaves what is needed to turn calls back.
    pub fn take_tools(&mut self) -> impl Iterator<Item = Tool> + use<> {
        std::mem::take(&mut self.tools).into_iter().flatten()
    }

    /// Of the tool that the model calls `name`. It may leave out a namespace that isn't needed to tell which.
    pub fn origin(&self, name: &str) -> ToolOrigin {
        let mut alike = self.origins.values().filter(|(_, origin)| origin.name == name);
        let found = self.origins.get(name).or_else(|| alike.next().filter(|_| alike.next().is_none()));
        found.map_or(ToolOrigin { namespace: None, name: name.into(), kind: ToolKind::Function }, |(_, origin)| {
            origin.clone()
        })
    }
}

/// And whether it is to be enforced. A Lark grammar can't be, within a JSON string, nor can every regex, so the model is
/// told of those.
fn custom_schema(grammar: &Value) -> (Value, bool) {
    let mut input = json!({"type": "string", "description": "All of the tool's text, as one JSON string"});
    match (grammar["syntax"].as_str(), grammar["definition"].as_str()) {
        (Some("regex"), Some(regex)) if is_regular(regex) => input["pattern"] = format!("^(?:{regex})$").into(),
        (_, Some(definition)) => {
            input["description"] =
                format!("All of the tool's text, as one JSON string, in this grammar:\n{definition}").into()
        }
        _ => {}
    }
    let strict = input.get("pattern").is_some();
    (
        json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT], "additionalProperties": false}),
        strict,
    )
}

/// Whether it does without look-around, back-references and word boundaries, which no grammar can enforce.
fn is_regular(regex: &str) -> bool {
    regex_syntax::parse(regex).is_ok_and(|parsed| !parsed.properties().look_set().contains_word())
}

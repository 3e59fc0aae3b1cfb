//! OpenAI's `tool_choice`, as chat completions and responses have it.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Toolbox, full_name};
use crate::refusal::Refusal;
use crate::text::{Chat, ToolChoice};

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be auto, none, required, a tool, or allowed_tools")]
pub enum OpenAiToolChoice {
    Mode(Mode),
    Selection(Selection),
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Auto,
    None,
    #[serde(alias = "any")]
    Required,
}

/// One tool, or with the type `allowed_tools` several.
#[derive(Deserialize, JsonSchema)]
pub struct Selection {
    r#type: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    mode: Option<Mode>,
    tools: Option<Vec<Selection>>,
    /// Chat completions have the other fields in here.
    #[serde(alias = "custom", alias = "allowed_tools")]
    function: Option<Box<Selection>>,
}

impl From<Mode> for ToolChoice {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Auto => Self::Auto,
            Mode::None => Self::None,
            Mode::Required => Self::Required,
        }
    }
}

impl Selection {
    fn flattened(mut self) -> Self {
        match self.function.take() {
            Some(inner) => Self { r#type: self.r#type, ..*inner },
            None => self,
        }
    }

    /// The API's own tools go by their type.
    fn name(self) -> String {
        full_name(self.namespace.as_deref(), &self.name.or(self.r#type).unwrap_or_default())
    }
}

impl Toolbox {
    /// Gives `chat` those of the tools that `choice` allows.
    pub fn choose(&mut self, choice: Option<OpenAiToolChoice>, chat: &mut Chat) -> Result<(), Refusal> {
        let mut tools = Vec::from_iter(self.take_tools());
        chat.tool_choice = match choice {
            None => ToolChoice::Auto,
            Some(OpenAiToolChoice::Mode(mode)) => mode.into(),
            Some(OpenAiToolChoice::Selection(selection)) => match selection.flattened() {
                Selection { mode, tools: Some(allowed), .. } => {
                    let mut names = HashSet::new();
                    for selection in allowed.into_iter().map(Selection::flattened) {
                        let is_own = matches!(selection.r#type.as_deref(), None | Some("function" | "custom"));
                        names.insert((selection.name(), is_own));
                    }
                    let mut known = HashSet::new();
                    tools.retain(|tool| {
                        let origin = self.origin(&tool.name);
                        let own_names = [tool.name.clone(), origin.name].map(|name| (name, true));
                        let others = [Some(tool.name.clone()), origin.namespace].into_iter().flatten();
                        let all = Vec::from_iter(own_names.into_iter().chain(others.map(|name| (name, false))));
                        let is_allowed = all.iter().any(|name| names.contains(name));
                        known.extend(all);
                        is_allowed
                    });
                    if let Some((name, _)) = names.difference(&known).find(|(_, is_own)| *is_own) {
                        return Err(Refusal::invalid("tool_choice", format!("there is no tool {name:?}")));
                    }
                    chat.is_restricted = true;
                    mode.map_or(ToolChoice::Auto, Into::into)
                }
                one => {
                    let origin = self.origin(&one.name());
                    ToolChoice::Named(full_name(origin.namespace.as_deref(), &origin.name))
                }
            },
        };
        chat.tools = tools.into();
        Ok(())
    }
}

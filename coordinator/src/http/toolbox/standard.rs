//! Tools that a client runs but doesn't describe, since OpenAI's or Anthropic's own models know them.

use serde_json::{Map, Value, json};

#[derive(PartialEq)]
pub struct Standard {
    /// Its type, without the date that Anthropic's have.
    pub name: &'static str,
    pub description: &'static str,
    /// Each one's name, and its type or else its choices. Those that are required come first.
    arguments: &'static [(&'static str, &'static str)],
    required: usize,
    /// The field of OpenAI's item that holds a call's arguments.
    pub field: &'static str,
}

static ALL: [Standard; 5] = [
    Standard {
        name: "tool_search",
        description: "Searches for more tools.",
        arguments: &[("query", "string")],
        required: 1,
        field: "arguments",
    },
    Standard {
        name: "shell",
        description: "Runs shell commands, one after another.",
        arguments: &[("commands", "[string]"), ("timeout_ms", "integer")],
        required: 1,
        field: "action",
    },
    Standard {
        name: "apply_patch",
        description: "Creates, changes or deletes a file. Each line of `diff` begins with `+` to add it, `-` to remove it \
                      or a space to keep it, and a line `@@` begins each change to a file that exists.",
        arguments: &[("type", "create_file|update_file|delete_file"), ("path", "string"), ("diff", "string")],
        required: 2,
        field: "operation",
    },
    Standard {
        name: "bash",
        description: "Runs a command in a shell that stays open, or restarts that shell.",
        arguments: &[("command", "string"), ("restart", "boolean")],
        required: 0,
        field: "action",
    },
    Standard {
        name: "text_editor",
        description: "Views a file or folder, creates a file from `file_text`, replaces the one `old_str` in a file by \
                      `new_str`, or inserts `insert_text` after `insert_line`.",
        arguments: &[
            ("command", "view|create|str_replace|insert"),
            ("path", "string"),
            ("view_range", "[integer]"),
            ("file_text", "string"),
            ("old_str", "string"),
            ("new_str", "string"),
            ("insert_line", "integer"),
            ("insert_text", "string"),
        ],
        required: 2,
        field: "action",
    },
];

impl Standard {
    pub fn named(kind: &str) -> Option<&'static Self> {
        let undated = kind.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '_');
        ALL.iter().find(|standard| standard.name == undated)
    }

    /// Arguments that have the form that clients require, and ask for nothing.
    pub fn blank(&self) -> Value {
        let blank = |&(name, kind): &(&str, &str)| match kind.split_once('|') {
            Some((first, _)) => (name.to_owned(), first.into()),
            None => (name.to_owned(), if kind.starts_with('[') { json!([]) } else { json!("") }),
        };
        self.arguments[..self.required].iter().map(blank).collect()
    }

    pub fn schema(&self) -> Value {
        let property = |&(name, kind): &(&str, &str)| {
            let schema = match kind.strip_prefix('[') {
                Some(item) => json!({"type": "array", "items": {"type": item.trim_end_matches(']')}}),
                None if kind.contains('|') => json!({"type": "string", "enum": Vec::from_iter(kind.split('|'))}),
                None => json!({"type": kind}),
            };
            (name.to_owned(), schema)
        };
        let required = Vec::from_iter(self.arguments[..self.required].iter().map(|(name, _)| name));
        let properties = Map::from_iter(self.arguments.iter().map(property));
        json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
    }
}

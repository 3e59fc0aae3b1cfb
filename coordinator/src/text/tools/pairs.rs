//! Arguments that are written as a tag for each, turned into JSON as they arrive.

use serde_json::Value;

use crate::text::stops::unfinished;
use crate::text::{Part, Parts};

pub struct Tags {
    /// Around a key, and then before its value.
    key: [&'static str; 3],
    value_ends: &'static [&'static str],
    /// A value stands on lines of its own.
    is_padded: bool,
}

pub static QWEN: Tags =
    Tags { key: ["<parameter=", ">", ""], value_ends: &["\n</parameter>", "</parameter>"], is_padded: true };
pub static GLM: Tags =
    Tags { key: ["<arg_key>", "</arg_key>", "<arg_value>"], value_ends: &["</arg_value>"], is_padded: false };
const CALL_END: &str = "</tool_call>";

pub struct Pairs {
    tags: &'static Tags,
    schema: Value,
    count: usize,
    /// The types that the value in hand may have, or none if the schema doesn't say.
    types: Option<Vec<String>>,
    is_fresh: bool,
}

impl Pairs {
    pub fn new(tags: &'static Tags, schema: Value) -> Self {
        Self { tags, schema, count: 0, types: None, is_fresh: false }
    }

    /// Takes what it can from `held`. Returns whether the call is over.
    pub fn read(&mut self, held: &mut String, parts: &mut Parts) -> bool {
        loop {
            if self.types.is_some() && !self.value(held, parts) {
                return false;
            }
            let [open, close, before_value] = self.tags.key;
            if let Some(end) = held.find(CALL_END).filter(|&end| !held[..end].contains(open)) {
                held.drain(..end + CALL_END.len());
                self.close("", parts);
                return true;
            }
            let key = held.split_once(open).and_then(|(_, rest)| rest.split_once(close));
            let Some((key, value)) = key.and_then(|(key, rest)| Some((key.trim(), rest.split_once(before_value)?.1)))
            else {
                return false;
            };
            let types = types(&self.schema["properties"][key]);
            let (lead, quote) = (if self.count == 0 { "{" } else { ", " }, if types == ["string"] { "\"" } else { "" });
            parts.add(Part::Arguments(format!("{lead}{}: {quote}", Value::from(key))));
            (self.count, self.types, self.is_fresh) = (self.count + 1, Some(types), self.tags.is_padded);
            held.drain(..held.len() - value.len());
        }
    }

    /// Ends the arguments. `rest` is the end of the value in hand, if there is one.
    pub fn close(&mut self, rest: &str, parts: &mut Parts) {
        self.end_value(rest, parts);
        parts.add(Part::Arguments(if self.count == 0 { "{}" } else { "}" }.into()));
    }

    /// A string goes out as it comes, and any other value once it is whole. Returns whether it is.
    fn value(&mut self, held: &mut String, parts: &mut Parts) -> bool {
        if !held.is_empty() && std::mem::take(&mut self.is_fresh) && held.starts_with('\n') {
            held.remove(0);
        }
        let ends = self.tags.value_ends;
        if let Some((start, end)) = ends.iter().filter_map(|end| Some((held.find(end)?, end))).min() {
            self.end_value(&held[..start], parts);
            held.drain(..start + end.len());
            return true;
        }
        if self.types.as_ref().is_some_and(|types| types == &["string"]) {
            parts.add(Part::Arguments(escaped(held.drain(..unfinished(held, ends)).as_str())));
        }
        false
    }

    fn end_value(&mut self, text: &str, parts: &mut Parts) {
        parts.add(Part::Arguments(match self.types.take() {
            None => return,
            Some(types) if types == ["string"] => escaped(text) + "\"",
            Some(types) => typed(text, &types).to_string(),
        }));
    }
}

fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

fn types(schema: &Value) -> Vec<String> {
    let list = |name: &str| schema[name].as_array().into_iter().flatten();
    let named = list("type").chain([&schema["type"]]).filter_map(Value::as_str);
    let mut all: Vec<_> = named.chain(list("enum").map(|value| type_of(value))).map(String::from).collect();
    all.extend(list("anyOf").chain(list("oneOf")).flat_map(types));
    all.dedup();
    all
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn typed(text: &str, types: &[String]) -> Value {
    let parsed = match text.trim() {
        // Templates show earlier calls' values as Python prints them.
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    };
    let may_be = |kind: &str| types.iter().any(|name| name == kind || (name == "integer" && kind == "number"));
    parsed.filter(|value| !may_be("string") || (may_be(type_of(value)) && !value.is_string())).unwrap_or(text.into())
}

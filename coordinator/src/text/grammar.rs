//! Writing what a request demands of its answer as one grammar, in llguidance's Lark.

use std::fmt::Write;

use serde_json::{Value, json};

use super::Text;
use super::tools::{Frame, Tool, ToolFormat};

/// What an answer must match.
#[derive(Clone, Debug)]
pub enum Constraint {
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    Lark(String),
}

/// A model that may pad its JSON without end sometimes does.
const JSON_SPACE: &str = r"[ \t\n]{1,24}";

/// What templates put between reasoning and an answer.
const BLANK_LINE: &str = r"/\n{1,2}/?";

/// Calls that an answer may or must consist of.
pub struct Calls<'a> {
    pub format: ToolFormat,
    pub tools: Vec<&'a Tool>,
    pub is_required: bool,
    pub is_parallel: bool,
    pub strictness: Strictness,
}

/// How much of its schema binds a call that is required, to a tool that isn't strict.
#[derive(Clone, Copy)]
pub enum Strictness {
    /// All but the keywords that llguidance doesn't know.
    Schema,
    Outline,
    AnyObject,
}

/// `None` if the answer is free.
pub fn write(text: &Text, constraint: Option<&Constraint>, calls: Option<&Calls>, may_reason: bool) -> Option<String> {
    let lead = if may_reason { BLANK_LINE } else { "" };
    let shaped = match constraint {
        Some(Constraint::Lark(grammar)) => return Some(grammar.clone()),
        Some(Constraint::Json(schema)) => Some(format!("{lead} {}", json_rule(schema.clone()))),
        Some(Constraint::Regex(regex)) => Some(format!("/{}/", llguidance::regex_to_lark(regex, ""))),
        Some(Constraint::Choice(choices)) => {
            // As one lexeme. The parser allows only 2,000 alternatives at a point.
            let regex = choices.iter().map(|choice| regex::escape(choice)).collect::<Vec<_>>().join("|");
            Some(format!("/({})/", llguidance::regex_to_lark(&regex, "")))
        }
        None => None,
    };
    let Some(calls) = calls else { return shaped.map(|shaped| format!("start: {shaped}")) };
    let Frame { opener, .. } = calls.format.frame();
    let mark = literal(text, calls.format, opener);
    let start = match shaped {
        _ if calls.is_required => format!("start: {lead} {mark} calls"),
        Some(shaped) => format!("start: {lead} {mark} calls | shaped\nshaped: {shaped}"),
        None if calls.tools.iter().all(|tool| !tool.strict) => return None,
        None if opener.is_empty() => {
            let tag = text.special("<|python_tag|>").map_or(String::new(), |tag| format!("<[{}]>?", tag.0));
            format!("start: {tag} calls | /\\s*[^{{\\s](.|\\n)*/")
        }
        None if text.special(opener).is_some() => format!("start: /(.|\\n)+/? ({mark} calls)?"),
        None => format!("start: TEXT | opened calls\nopened[lazy]: TEXT {mark}\nTEXT: /(.|\\n)*/"),
    };
    Some(format!("{start}\n{}", call_rules(text, calls)))
}

fn call_rules(text: &Text, Calls { format, tools, is_required, is_parallel, strictness }: &Calls) -> String {
    let Frame { lead, separator, closer, .. } = format.frame();
    let literal = |part: &str| literal(text, *format, part);
    let more =
        separator.filter(|_| *is_parallel).map_or(String::new(), |between| format!("({} call)*", literal(between)));
    let names: Vec<_> = (0..tools.len()).map(|index| format!("call_{index}")).collect();
    let mut rules = format!("calls: {} call {more} {}\ncall: {}\n", literal(lead), literal(closer), names.join(" | "));
    for (name, tool) in names.iter().zip(tools) {
        let (before, after) = format.around_arguments(&tool.name);
        let schema = match strictness {
            _ if tool.strict => tool.schema(),
            Strictness::Schema if *is_required => {
                let mut schema = tool.schema();
                schema["x-guidance"] = json!({"whitespace_pattern": JSON_SPACE, "lenient": true});
                schema
            }
            Strictness::Outline if *is_required => tool.outline(),
            _ => json!({"type": "object"}),
        };
        _ = writeln!(rules, "{name}: {} {} {}", literal(&before), json_rule(schema), literal(&after));
    }
    rules
}

fn json_rule(mut schema: Value) -> String {
    if let Some(schema) = schema.as_object_mut() {
        schema.entry("x-guidance").or_insert(json!({"whitespace_pattern": JSON_SPACE}));
    }
    format!("%json {schema}")
}

/// `part`, with those of the format's marks that are special tokens as such.
fn literal(text: &Text, format: ToolFormat, part: &str) -> String {
    let special = format.marks().iter().find_map(|mark| Some((part.split_once(mark)?, text.special(mark)?)));
    match special {
        Some(((before, after), token)) => {
            format!("{} <[{}]> {}", literal(text, format, before), token.0, literal(text, format, after))
        }
        None if part.is_empty() => String::new(),
        None => quoted(part),
    }
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

//! Values as Python writes them, for chat templates: `json.dumps`, which is the `tojson` of transformers, and `str`.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use super::controls::{letters, stand_ins};

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    between_items: String,
    after_key: String,
}

/// Jinja's own filter escapes for HTML, which would change the prompt.
pub fn to_json(value: minijinja::Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(16));
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let [between_items, after_key] = separators.and_then(|pair| pair.try_into().ok()).unwrap_or(usual);
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    let mut text = String::new();
    Style { ensure_ascii, sort_keys, indent, between_items, after_key }.write(
        &serde_json::to_value(value).map_err(invalid)?,
        0,
        &mut text,
    );
    Ok(text)
}

/// `json.dumps`, with letters beyond ASCII as they are.
pub fn dumps(value: &Value) -> String {
    let between_items = ", ".into();
    let after_key = ": ".into();
    let mut text = String::new();
    Style { ensure_ascii: false, sort_keys: false, indent: None, between_items, after_key }.write(value, 0, &mut text);
    text
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        let (mut items, [open, close]): (Vec<_>, _) = match value {
            Value::Array(items) if !items.is_empty() => (items.iter().map(|item| (None, item)).collect(), ['[', ']']),
            Value::Object(map) if !map.is_empty() => {
                (map.iter().map(|(key, item)| (Some(key), item)).collect(), ['{', '}'])
            }
            Value::Number(number) if number.is_f64() => return *out += &float(number.as_f64().unwrap_or_default()),
            plain => return self.plain(plain, out),
        };
        if self.sort_keys {
            items.sort_by_key(|(key, _)| *key);
        }
        let line =
            |depth: usize| self.indent.map_or(String::new(), |indent| format!("\n{}", " ".repeat(indent * depth)));
        out.push(open);
        for (index, (key, item)) in items.into_iter().enumerate() {
            *out += if index > 0 { &self.between_items } else { "" };
            *out += &line(depth + 1);
            if let Some(key) = key {
                self.plain(&key.as_str().into(), out);
                *out += &self.after_key;
            }
            self.write(item, depth + 1, out);
        }
        *out += &line(depth);
        out.push(close);
    }

    fn plain(&self, value: &Value, out: &mut String) {
        for (letter, stand_in_count) in letters(&value.to_string()) {
            if self.ensure_ascii && letter > '~' {
                letter.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
            } else if stand_in_count > 0 {
                out.extend(stand_ins(letter));
            } else {
                out.push(letter);
            }
        }
    }
}

/// minijinja differs only in its floats, which may be anywhere in a value.
pub fn to_text(value: &minijinja::Value) -> String {
    let inner = |value: &minijinja::Value| {
        if value.kind() == ValueKind::String { format!("{value:?}") } else { to_text(value) }
    };
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone()).unwrap_or_default()),
        ValueKind::Seq => format!("[{}]", Vec::from_iter(items().map(|item| inner(&item))).join(", ")),
        ValueKind::Map => {
            let entry = |key| format!("{}: {}", inner(&key), inner(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", Vec::from_iter(items().map(entry)).join(", "))
        }
        _ => value.to_string(),
    }
}

/// Rust turns to exponents where Python does, but gives them no sign and no second digit.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

pub fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

//! A model's Jinja chat template, rendered as transformers would.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use serde_json::{Map, Value};

pub struct Template {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
}

/// A special token in `tokenizer_config.json` is a string, or an object that holds one.
pub fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

impl Template {
    /// From the text of `chat_template.jinja` if there is one, and `tokenizer_config.json`. `None` if neither has one.
    pub fn find(file: Option<String>, settings: &Value) -> Option<Result<Self, String>> {
        let listed =
            settings["chat_template"].as_array().into_iter().flatten().find(|entry| entry["name"] == "default");
        let inline = listed.map_or(&settings["chat_template"], |entry| &entry["template"]).as_str();
        Some(Self::new(file.as_deref().or(inline)?, settings))
    }

    fn new(source: &str, settings: &Value) -> Result<Self, String> {
        // Jinja reads every kind of line end as a newline.
        let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
        let broken = |error: Error| format!("this model's chat template can't be read: {error}");
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(broken)?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", |format: String| {
            let mut text = String::new();
            write!(text, "{}", chrono::Local::now().format(&format)).map(|()| text).map_err(invalid)
        });
        environment.add_template_owned("chat", source).map_err(broken)?;

        let tokens = settings.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
        let special_tokens =
            tokens.filter_map(|(name, token)| Some((name.clone(), token_text(token)?.into()))).collect();
        Ok(Self { environment, special_tokens })
    }

    pub fn render(&self, messages: &[Value], variables: &Map<String, Value>) -> Result<String, String> {
        let mut context = self.special_tokens.clone();
        context.extend(
            [("tools", Value::Null), ("documents", Value::Null), ("add_generation_prompt", true.into())]
                .map(|(name, value)| (name.to_owned(), value)),
        );
        context.extend(variables.clone());
        context.insert("messages".into(), messages.into());
        let rendered = self
            .environment
            .get_template("chat")
            .and_then(|template| template.render(minijinja::Value::from(Serde(&context))));
        rendered.map_err(|error| format!("the model's chat template refused them: {error}"))
    }
}

/// `{% generation %}` only marks the assistant's text for training, so it becomes a block that does nothing.
fn without_generation_tags(source: &str) -> String {
    let rename = |text: &str| {
        let tag =
            text.split_once("%}").map(|(tag, _)| tag.trim_matches(|c: char| c.is_whitespace() || "-+".contains(c)));
        if matches!(tag, Some("generation" | "endgeneration")) {
            text.replacen("generation", "with", 1)
        } else {
            text.into()
        }
    };
    source.split("{%").map(rename).collect::<Vec<_>>().join("{%")
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// Python's `json.dumps`. Jinja's own filter escapes for HTML, which would change the prompt.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut bytes = Vec::new();
    match options.get::<Option<usize>>("indent")?.map(|indent| vec![b' '; indent.min(16)]) {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut bytes, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    }
    .map_err(invalid)?;
    String::from_utf8(bytes).map_err(invalid)
}

/// A space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + std::io::Write>(&mut self, writer: &mut W, first: bool) -> std::io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + std::io::Write>(&mut self, writer: &mut W, first: bool) -> std::io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + std::io::Write>(&mut self, writer: &mut W) -> std::io::Result<()> {
        writer.write_all(b": ")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(source: &str) -> Result<String, String> {
        let settings =
            json!({"bos_token": {"content": "<s>"}, "chat_template": [{"name": "default", "template": source}]});
        Template::find(None, &settings)
            .unwrap()?
            .render(&[json!({"role": "user", "content": " <é> {{ 1 }}"})], &Map::new())
    }

    #[test]
    fn templates_get_the_dialect_of_transformers() {
        let source = "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}{{ m.content.strip() }}{% endgeneration %}\n  {% endfor %}";
        assert_eq!(render(source).unwrap(), "<s>\n<é> {{ 1 }}");
        assert_eq!(render("a\r\n{%-generation%}b\rc{%endgeneration-%}\r\n").unwrap(), "ab\nc");
        assert_eq!(render("{{ messages | tojson }}").unwrap(), r#"[{"role": "user", "content": " <é> {{ 1 }}"}]"#);
        assert_eq!(render("{{ strftime_now('%Y') | length }}{% if tools is none %}!{% endif %}").unwrap(), "4!");
    }

    #[test]
    fn failures_say_why() {
        assert!(render("{{ raise_exception('roles must alternate') }}").unwrap_err().contains("roles must alternate"));
        assert!(render("{% if").unwrap_err().contains("can't be read"));
        assert!(Template::find(None, &Value::Null).is_none());
    }
}

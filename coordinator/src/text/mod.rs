//! Text in and out: the tokenizer, the chat template, decoding as tokens arrive, and stop strings.

mod stops;
mod template;
mod vocabulary;

use baton_topology::{Error, ModelFiles};
use baton_wire::Token;
use serde_json::{Map, Value};
pub use stops::Stops;
use template::Template;
use tokenizers::Tokenizer;
use vocabulary::Vocabulary;

use crate::Refusal;

pub struct Text {
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    /// A model without a usable template still serves completions.
    template: Option<Result<Template, String>>,
    end_tokens: Vec<Token>,
}

impl Text {
    pub fn load(files: &ModelFiles, config: &str) -> Result<Self, Error> {
        let damaged = |file: &str, reason: String| Error::Damaged { file: file.into(), reason };
        let json = |file: &str| match files.optional_text(file)? {
            Some(text) => serde_json::from_str(&text).map_err(|error| damaged(file, error.to_string())),
            None => Ok::<Value, Error>(Value::Null),
        };
        let broken = |error: tokenizers::Error| damaged("tokenizer.json", error.to_string());
        let mut tokenizer = Tokenizer::from_bytes(files.text("tokenizer.json")?).map_err(broken)?;
        // Some files keep these from training. They would cut or pad a prompt without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(broken)?;

        let settings = json("tokenizer_config.json")?;
        let config: Value = serde_json::from_str(config).unwrap_or_default();
        let configs = [json("generation_config.json")?, config["text_config"].clone(), config];
        let listed = configs.iter().map(|config| &config["eos_token_id"]);
        let listed = listed.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let named = template::token_text(&settings["eos_token"]).and_then(|text| tokenizer.token_to_id(text));
        let template = Template::find(files.optional_text("chat_template.jinja")?, &settings);
        if let Some(Err(reason)) = &template {
            tracing::warn!("chat requests will be refused: {reason}");
        }
        Ok(Self {
            end_tokens: listed.filter_map(|id| id.as_u64()?.try_into().ok()).chain(named).map(Token).collect(),
            template,
            vocabulary: Vocabulary::new(&tokenizer)?,
            tokenizer,
        })
    }

    /// Text that couldn't fit `context` even in the longest tokens is refused without being tokenized.
    pub fn encode(&self, text: &str, add_special_tokens: bool, context: usize) -> Result<Vec<Token>, Refusal> {
        if text.len() / self.vocabulary.longest() > context {
            let size = text.len();
            return Err(Refusal::TooLong(format!(
                "this model's maximum context length is {context} tokens, and a prompt of {size} bytes has more"
            )));
        }
        let encoding =
            self.tokenizer.encode_fast(text, add_special_tokens).map_err(|error| Refusal::invalid("prompt", error))?;
        Ok(encoding.get_ids().iter().copied().map(Token).collect())
    }

    /// The prompt for the assistant's next turn.
    pub fn render(&self, messages: &[Value], variables: &Map<String, Value>) -> Result<String, Refusal> {
        let refusal = |reason: &str| Refusal::invalid("messages", format!("{reason}; use /v1/completions"));
        let template = self.template.as_ref().ok_or_else(|| refusal("this model has no chat template"))?;
        let template = template.as_ref().map_err(|reason| refusal(reason))?;
        template.render(messages, variables).map_err(|reason| Refusal::invalid("messages", reason))
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    pub fn end_tokens(&self) -> &[Token] {
        &self.end_tokens
    }

    pub fn bytes(&self, token: Token) -> &[u8] {
        self.vocabulary.bytes(token)
    }
}

/// Turns tokens into text one at a time, holding back the bytes of a character until it is whole.
pub struct Decoder {
    pending: Vec<u8>,
    at_start: bool,
}

impl Decoder {
    /// At the start of a text, the space that SentencePiece puts before every first word is dropped.
    pub fn new(at_start: bool) -> Self {
        Self { pending: Vec::new(), at_start }
    }

    pub fn push(&mut self, text: &Text, token: Token, keep_special: bool) -> String {
        let vocabulary = &text.vocabulary;
        let (mut bytes, special) = (vocabulary.bytes(token), vocabulary.is_special(token));
        if !special && std::mem::take(&mut self.at_start) && vocabulary.pads_first_word() {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.push_bytes(if special && !keep_special { &[] } else { bytes })
    }

    fn push_bytes(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let rest = self.pending.split_off(self.pending.len() - if unfinished { tail.len() } else { 0 });
        String::from_utf8_lossy(&std::mem::replace(&mut self.pending, rest)).into_owned()
    }

    /// A replacement character if the text ends within a character.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn bytes_decode_alike_however_they_are_cut(text in ".{0,12}", junk: [u8; 3], at: usize, size in 1..5usize) {
            let mut bytes = text.into_bytes();
            let at = at % (bytes.len() + 1);
            bytes.splice(at..at, junk);
            let mut decoder = Decoder::new(false);
            let pieces: String = bytes.chunks(size).map(|chunk| decoder.push_bytes(chunk)).collect();
            prop_assert_eq!(pieces + &decoder.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}

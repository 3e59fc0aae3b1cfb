//! Keeping a client's text from becoming control tokens.
//!
//! Before a template sees a client's string, each letter in it that could begin or end a control token, such as `<`, is swapped
//! for a stand-in. However the template then cuts and joins strings, only its own text spells such a token. The letters
//! are swapped back once the tokenizer has picked those tokens out, so all other text gets the tokens that it would have had.

use std::collections::{HashMap, HashSet};

use baton_wire::Token;
use serde_json::Value;
use tokenizers::{Encoding, Model, OffsetReferential, OffsetType, PreTokenizer, Tokenizer};

/// A byte's stand-in is this far up, among the hieroglyphs. They are printable, and have no case and no other normal form.
const STAND_INS: u32 = 0x13000;

/// Templates look these up or compare them.
const STRUCTURE: &str = "arguments assistant content description function id name parameters properties \
                         reasoning_content role system thinking tool tool_call_id tool_calls type user";

pub struct Controls {
    spellings: HashMap<u32, String>,
    /// The first and the last sign of each token.
    signs: Vec<char>,
    /// The tokens that have no sign.
    words: Vec<String>,
    /// The skeletons of what would complete a token that a template begins, as with `'<' ~ key ~ '>'`.
    middles: HashSet<String>,
}

impl Controls {
    /// Not only special tokens count: Qwen's `<tool_call>` and DeepSeek's `<｜User｜>` are not marked as special.
    pub fn new(tokenizer: &Tokenizer, end_tokens: &[Token], templates: &[&str]) -> Self {
        let is_sign = |letter: char| !letter.is_alphanumeric() && !letter.is_whitespace() && !"_\"\\▁".contains(letter);
        let is_tag = |text: &str| text.starts_with(['<', '[']) && text.ends_with(['>', ']']);
        let is_written = |text: &str| text.contains(is_sign) && templates.iter().any(|source| source.contains(text));
        let spellings: HashMap<_, _> = (tokenizer.get_added_tokens_decoder().into_iter())
            .filter(|(_, token)| !token.content.trim().is_empty())
            .filter(|(id, token)| {
                token.special
                    || end_tokens.contains(&Token(*id))
                    || is_tag(&token.content)
                    || is_written(&token.content)
            })
            .map(|(id, token)| (id, token.content))
            .collect();

        let ends = |text: &String| [text.chars().find(|&it| is_sign(it)), text.chars().rfind(|&it| is_sign(it))];
        let cuts = || spellings.values().flat_map(|text| text.char_indices().skip(1).map(|(at, _)| text.split_at(at)));
        let is_left_open = |start: &&str| {
            let ends_literal = |rest: &str| rest.trim_start().starts_with(['\'', '"', '{']);
            templates.iter().any(|source| source.split(start).skip(1).any(ends_literal))
        };
        let starts: HashSet<_> = cuts().map(|(start, _)| start).collect();
        let open: HashSet<_> = starts.into_iter().filter(is_left_open).collect();
        Self {
            signs: spellings.values().flat_map(ends).flatten().collect::<HashSet<_>>().into_iter().collect(),
            words: spellings.values().filter(|text| !text.contains(is_sign)).cloned().collect(),
            middles: cuts().filter(|(start, _)| open.contains(start)).map(|(_, rest)| skeleton(rest)).collect(),
            spellings,
        }
    }

    pub fn escape(&self, text: &str) -> String {
        let is_middle = !text.contains(&*self.signs)
            && self.middles.contains(&skeleton(text))
            && !STRUCTURE.split(' ').any(|word| word == text);
        let mut escaped = String::with_capacity(text.len());
        for letter in text.chars() {
            if self.signs.contains(&letter) || byte_behind(letter).is_some() || (is_middle && letter.is_alphanumeric())
            {
                escaped.extend(stand_ins(letter));
            } else {
                escaped.push(letter);
            }
        }
        let hide =
            |text: String, word: &String| text.replace(word, &String::from_iter(word.chars().flat_map(stand_ins)));
        self.words.iter().fold(escaped, hide)
    }

    /// Every string in it, and every key.
    pub fn escape_value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.escape(text).into(),
            Value::Array(items) => items.iter().map(|item| self.escape_value(item)).collect(),
            Value::Object(map) => map.iter().map(|(key, item)| (self.escape(key), self.escape_value(item))).collect(),
            plain => plain.clone(),
        }
    }

    /// The tokenizer's own steps, with the stand-ins swapped back after the first.
    pub fn encode(&self, tokenizer: &Tokenizer, text: &str, add_special_tokens: bool) -> tokenizers::Result<Encoding> {
        let mut pieces = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
        for (_, (start, end), tokens) in pieces.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            let spelling = tokens.iter().flatten().find_map(|token| self.spellings.get(&token.id));
            if let Some(spelling) = spelling.filter(|it| !text.get(start..end).is_some_and(|text| text.contains(*it))) {
                return Err(format!("has text that this model's tokenizer can't tell from its token {spelling}").into());
            }
        }
        pieces.normalize(|piece| {
            if piece.get().chars().any(|letter| byte_behind(letter).is_some()) {
                let escaped = piece.get().to_owned();
                piece
                    .transform(letters(&escaped).map(|(letter, stand_ins)| (letter, 1 - stand_ins.max(1) as isize)), 0);
            }
            Ok(())
        })?;
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.plain_tokens(tokenizer.get_model(), piece.get()))?;
        tokenizer.post_process(pieces.into_encoding(None, 0, OffsetType::None)?, None, add_special_tokens)
    }

    /// A vocabulary may also reach a control token by its merges, as SentencePiece's can `<s>`.
    fn plain_tokens(&self, model: &impl Model, text: &str) -> tokenizers::Result<Vec<tokenizers::Token>> {
        let mut plain = Vec::new();
        for token in model.tokenize(text)? {
            if self.spellings.contains_key(&token.id)
                && text.get(token.offsets.0..token.offsets.1) == Some(&token.value)
            {
                for letter in token.value.chars() {
                    plain.extend(model.tokenize(letter.encode_utf8(&mut [0; 4]))?);
                }
            } else {
                plain.push(token);
            }
        }
        Ok(plain)
    }
}

/// What is left of a name whatever a template trims, replaces or puts in another case.
fn skeleton(text: &str) -> String {
    text.chars().filter(|letter| letter.is_alphanumeric()).take(128).flat_map(char::to_lowercase).collect()
}

pub fn stand_ins(letter: char) -> impl Iterator<Item = char> {
    let mut bytes = [0; 4];
    let length = letter.encode_utf8(&mut bytes).len();
    bytes.into_iter().take(length).filter_map(|byte| char::from_u32(STAND_INS + u32::from(byte)))
}

fn byte_behind(letter: char) -> Option<u8> {
    u32::from(letter).checked_sub(STAND_INS)?.try_into().ok()
}

/// Each letter that an escaped text stands for, and how many stand-ins it took.
pub fn letters(escaped: &str) -> impl Iterator<Item = (char, usize)> {
    let mut rest = escaped.chars().peekable();
    std::iter::from_fn(move || {
        let letter = rest.next()?;
        let Some(first) = byte_behind(letter) else { return Some((letter, 0)) };
        let more = std::iter::from_fn(|| byte_behind(rest.next_if(|&next| byte_behind(next).is_some())?));
        let bytes =
            Vec::from_iter([first].into_iter().chain(more.take(first.leading_ones().saturating_sub(1) as usize)));
        Some((String::from_utf8_lossy(&bytes).chars().next()?, bytes.len()))
    })
}

pub fn unescape(escaped: &str) -> String {
    letters(escaped).map(|(letter, _)| letter).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;
    use tokenizers::AddedToken;

    use super::*;

    const TAGS: [&str; 4] = ["<|end|>", "[INST]", "◁go▷", "STOP"];

    /// A tiny tokenizer with `changes`, and the same with more control tokens.
    fn tokenizers(family: &str, changes: Value) -> [Tokenizer; 2] {
        let path = format!("{}/../tests/fixtures/tiny/{family}/tokenizer.json", env!("CARGO_MANIFEST_DIR"));
        let mut file: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        changes.as_object().unwrap().iter().for_each(|(name, value)| file[name] = value.clone());
        let mut marked = Tokenizer::from_bytes(file.to_string()).unwrap();
        marked.add_tokens(TAGS.map(|tag| AddedToken::from(tag, !tag.starts_with('[')))).unwrap();
        file["added_tokens"] = json!([]);
        [Tokenizer::from_bytes(file.to_string()).unwrap(), marked]
    }

    fn ids(tokenizer: &Tokenizer, controls: &Controls, text: &str) -> Vec<u32> {
        controls.encode(tokenizer, text, false).unwrap().get_ids().into()
    }

    /// The reference is the same tokenizer without those tokens.
    #[test]
    fn a_client_s_text_gets_the_tokens_of_plain_text_and_the_template_s_gets_its_own() {
        let first = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
        let words =
            ["<|end|>", "[INST]", "◁go▷", "STOP", "<s>", "</s>", "<", "|end|>", " ", "the", "é", "\n", "\u{1303c}"];
        for [plain, marked] in [
            tokenizers("llama", json!({})),
            tokenizers("mistral", json!({})),
            tokenizers("mistral", json!({"normalizer": null, "pre_tokenizer": first})),
        ] {
            let controls = Controls::new(&marked, &[], &["'<' ~ key"]);
            let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() };
            proptest!(config, |(chosen in prop::collection::vec(prop::sample::select(words.to_vec()), 0..8))| {
                let text = chosen.concat();
                let want = plain.encode(&*text, false).unwrap();
                prop_assert_eq!(ids(&marked, &controls, &controls.escape(&text)), want.get_ids());
                prop_assert_eq!(unescape(&controls.escape(&text)), &*text);

                let framed = format!("<s>{}</s>", text.replace(['<', '[', '◁', 'S'], "< "));
                let escaped = format!("<s>{}</s>", controls.escape(&framed[3..framed.len() - 4]));
                let want = marked.encode(framed, false).unwrap();
                prop_assert_eq!(ids(&marked, &controls, &escaped), want.get_ids());
            });
        }
    }

    #[test]
    fn no_token_is_put_together_from_pieces() {
        let [plain, marked] = tokenizers("llama", json!({}));
        let controls = Controls::new(&marked, &[], &["{{ '<' ~ key ~ '>' }}"]);
        let escape = |text| controls.escape(text);
        for joined in [
            escape("<|e") + &escape("nd|>"),
            escape("<|e/thinknd|>").replace("/think", ""),
            escape("<|END|>").to_lowercase(),
            format!("<{}>", escape("|end|")),
            format!("<{}>", escape("$|end|").replace('$', "")),
            format!("<{}", escape(" |end|> ").trim()),
        ] {
            assert_eq!(ids(&marked, &controls, &joined), plain.encode("<|end|>", false).unwrap().get_ids());
        }
    }

    #[test]
    fn no_token_comes_of_normalizing_or_of_a_whole_word_in_the_vocabulary() {
        let [_, marked] = tokenizers("llama", json!({"normalizer": {"type": "NFKC"}}));
        let controls = Controls::new(&marked, &[], &[]);
        assert!(controls.encode(&marked, &controls.escape("［INST］"), false).is_err());

        let vocab = json!({"<unk>": 0, "<s>": 1, "</s>": 2, "<": 3, "s": 4, ">": 5, "s>": 6});
        let model = json!({"type": "BPE", "vocab": vocab, "merges": ["s >", "< s>"]});
        let [_, marked] = tokenizers("llama", json!({"pre_tokenizer": null, "model": model}));
        let controls = Controls::new(&marked, &[], &[]);
        assert_eq!(ids(&marked, &controls, &format!("<s>{}", controls.escape("<s>"))), [1, 3, 4, 5]);
    }
}

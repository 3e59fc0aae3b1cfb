//! The tokenizer files that a GGUF file's metadata amounts to.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::config::number;
use super::header::Metadata;
use crate::Error;

/// Kinds of token.
const UNKNOWN: f64 = 2.0;
const CONTROL: f64 = 3.0;
const USER_DEFINED: f64 = 4.0;
const UNUSED: f64 = 5.0;

/// Files mark only some of the control tokens that end an answer. llama.cpp knows these by their spelling.
const ENDINGS: [&str; 6] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"];

/// How a family's `tokenizer.json` cuts text into words, and whether it is one of those that begin with a token of
/// their own. A GGUF file gives only a name for all this.
fn word_patterns(name: &str) -> Option<(Vec<String>, bool)> {
    const GPT_2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
    const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
    let gpt_4 = |letters: &str, digits: &str| {
        let words = format!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+");
        vec![format!(r"{words}|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}")]
    };
    Some(match name {
        "gpt-2" => (vec![GPT_2.into()], false),
        "smollm" | "starcoder" | "refact" => (vec![r"\p{N}".into(), GPT_2.into()], false),
        "llama3" | "llama-v3" | "llama-bpe" | "falcon3" => (gpt_4(r"\p{L}", "{1,3}"), true),
        "glm4" | "chatglm-bpe" | "smaug-bpe" => (gpt_4(r"\p{L}", "{1,3}"), false),
        "qwen2" | "deepseek-r1-qwen" => (gpt_4(r"\p{L}", ""), false),
        "qwen35" => (gpt_4(r"\p{L}\p{M}", ""), false),
        "deepseek-v3" => {
            let words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
            (
                vec![r"\p{N}{1,3}".into(), "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+".into(), format!("{words}|{SPACES}")],
                false,
            )
        }
        "tekken" => {
            let [before, upper, lower] =
                [r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"];
            let words = format!("{before}{upper}*{lower}+|{before}{upper}+{lower}*");
            (vec![format!(r"{words}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")], true)
        }
        _ => return None,
    })
}

/// Apart from the rest of the file, since it is too large to build as a `Value`.
#[derive(Serialize)]
struct Model<'a> {
    r#type: &'static str,
    byte_fallback: bool,
    ignore_merges: bool,
    #[serde(serialize_with = "in_order")]
    vocab: HashMap<&'a str, usize>,
    merges: Vec<(&'a str, &'a str)>,
}

fn in_order<S: serde::Serializer>(vocab: &HashMap<&str, usize>, serializer: S) -> Result<S::Ok, S::Error> {
    let mut entries: Vec<_> = vocab.iter().collect();
    entries.sort_by_key(|(_, id)| **id);
    serializer.collect_map(entries)
}

#[derive(Serialize)]
struct File<'a> {
    #[serde(flatten)]
    rest: Value,
    model: Model<'a>,
}

/// SentencePiece joins the neighbours that make the token with the best score.
fn merges_by_score<'a>(tokens: &'a [String], scores: &[f64]) -> Vec<(&'a str, &'a str)> {
    const LONGEST: usize = 256;
    let mut ranked: Vec<_> = tokens.iter().zip(scores).filter(|(token, _)| token.len() <= LONGEST).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(a.1));
    let cuts = |(token, _): (&'a String, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
    ranked.into_iter().flat_map(cuts).collect()
}

pub(super) fn files(file: &str, metadata: &Metadata) -> Result<[(&'static str, String); 3], Error> {
    let get = |key: &str| metadata.number(&format!("tokenizer.ggml.{key}"));
    let tokens = metadata.texts("tokenizer.ggml.tokens");
    let kinds = metadata.numbers("tokenizer.ggml.token_type");
    let kind_of =
        |id: usize| if ENDINGS.contains(&&*tokens[id]) { CONTROL } else { kinds.get(id).copied().unwrap_or(1.0) };
    // Unused tokens only pad the tables, and stand for no text.
    let vocab: HashMap<_, _> =
        tokens.iter().map(String::as_str).zip(0..).filter(|&(_, id)| kind_of(id) != UNUSED).collect();
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let refuse = |what: String, instead| Error::Unsupported { what: format!("{what} of {file}"), instead };

    let kind = metadata.text("tokenizer.ggml.model").unwrap_or_default();
    let name = metadata.text("tokenizer.ggml.pre").unwrap_or("default");
    let (mut rest, mut merges, adds_bos) = match kind {
        "gpt2" => {
            let instead = "those of Llama 3, Mistral, SmolLM, GPT-2, Qwen, GLM-4 and DeepSeek-V3 are";
            let (patterns, adds_bos) =
                word_patterns(name).ok_or_else(|| refuse(format!("the pre-tokenizer {name:?}"), instead))?;
            let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
            let steps: Vec<_> = patterns.into_iter().map(split).chain([byte_level.clone()]).collect();
            let merges = metadata.texts("tokenizer.ggml.merges").iter().filter_map(|merge| merge.split_once(' '));
            (
                json!({"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": byte_level}),
                merges.collect(),
                adds_bos,
            )
        }
        "llama" => {
            let mut normalizers = vec![replace(" ", "▁")];
            let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
            if get("add_space_prefix") != Some(0.0) {
                normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
                decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
            }
            let rest = json!({
                "normalizer": {"type": "Sequence", "normalizers": normalizers},
                "decoder": {"type": "Sequence", "decoders": decoders},
            });
            (rest, merges_by_score(tokens, metadata.numbers("tokenizer.ggml.scores")), true)
        }
        _ => return Err(refuse(format!("the tokenizer {kind:?}"), "gpt2 and llama are")),
    };
    merges.retain(|(left, right)| {
        [*left, *right, &format!("{left}{right}")].iter().all(|token| vocab.contains_key(token))
    });

    let is_pieces = kind == "llama";
    // These take a word that is in the vocabulary as it is.
    let ignore_merges = !is_pieces && (adds_bos || ["glm4", "chatglm-bpe"].contains(&name));
    let id = |role: &str| {
        let usual = ["unknown", "bos", "eos"].iter().position(|usual| is_pieces && *usual == role);
        get(&format!("{role}_token_id")).map(|id| id as usize).or(usual).filter(|&id| id < tokens.len())
    };
    let endings = ENDINGS.iter().filter_map(|token| vocab.get(token).copied());
    let endings: Vec<_> = ["eos", "eot", "eom"].into_iter().filter_map(id).chain(endings).collect();
    let added = tokens
        .iter()
        .zip((0..tokens.len()).map(kind_of))
        .enumerate()
        .filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    rest["added_tokens"] = added
        .map(|(id, (token, kind))| {
            json!({"id": id, "content": token, "special": kind != USER_DEFINED, "normalized": false,
                   "single_word": false, "lstrip": false, "rstrip": false})
        })
        .collect();
    let around = |role: &'static str, usual: bool| {
        let is_added = get(&format!("add_{role}_token")).map_or(usual, |flag| flag != 0.0);
        id(role).filter(|_| is_added).map(|id| (role, json!({"id": role, "ids": [id], "tokens": [tokens[id]]})))
    };
    let [first, last] = [around("bos", adds_bos), around("eos", false)];
    let piece = |token: &Option<(&str, Value)>| {
        token.as_ref().map(|(role, _)| json!({"SpecialToken": {"id": role, "type_id": 0}}))
    };
    let pieces: Vec<_> = [piece(&first), Some(json!({"Sequence": {"id": "A", "type_id": 0}})), piece(&last)]
        .into_iter()
        .flatten()
        .collect();
    let special: Value = first.into_iter().chain(last).collect();
    rest["post_processor"] =
        json!({"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": special});

    let mut settings = json!({"chat_template": metadata.text("tokenizer.chat_template")});
    if let Some(for_tools) = metadata.text("tokenizer.chat_template.tool_use") {
        let usual = settings["chat_template"].take();
        settings["chat_template"] =
            json!([{"name": "default", "template": usual}, {"name": "tool_use", "template": for_tools}]);
    }
    for (role, key) in [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
    {
        id(role).into_iter().for_each(|id| settings[key] = tokens[id].clone().into());
    }
    let mut generation = json!({"eos_token_id": endings});
    for (key, name) in [
        ("temp", "temperature"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("penalty_repeat", "repetition_penalty"),
    ] {
        metadata
            .number(&format!("general.sampling.{key}"))
            .into_iter()
            .for_each(|value| generation[name] = number(value));
    }
    let model = Model { r#type: "BPE", byte_fallback: is_pieces, ignore_merges, vocab, merges };
    Ok([
        ("tokenizer.json", serde_json::to_string(&File { rest, model }).expect("text and numbers")),
        ("tokenizer_config.json", settings.to_string()),
        ("generation_config.json", generation.to_string()),
    ])
}

//! An MTP head in a GGUF file of its own, named `mtp-*.gguf`, beside its model.

use std::cmp::Reverse;
use std::collections::HashMap;

use baton_wire::TensorEntry;

use super::EXTENSION;
use super::header::{GgufHeader, Metadata, Value};
use crate::Error;

/// Files with the likeliest names, whose headers are worth reading.
const MOST_TRIES: usize = 4;

pub(super) struct SeparateHead {
    pub name: String,
    pub layer: usize,
    /// Under the names that they would have in the model's own file.
    pub tensors: Vec<TensorEntry>,
    /// The keys that count it among the model's layers.
    pub counts: [(String, Value); 2],
}

/// What a tensor of the head's file is called within the model. The file's copies of the tables are left out.
pub(crate) fn tensor_name(stored: &str, layer: usize) -> Option<String> {
    let prefix = format!("blk.{layer}.");
    match stored.starts_with("output_hc_") {
        true => Some(prefix + stored),
        false => stored.starts_with(&prefix).then(|| stored.into()),
    }
}

fn last_part(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or_default()
}

/// Some converters leave the head out, and out of `block_count`, but still say that the last block is one.
pub(super) fn drop_false_claim(metadata: &mut Metadata, tensors: &HashMap<String, TensorEntry>) {
    let architecture = metadata.text("general.architecture").unwrap_or_default().to_owned();
    let last = metadata.number(&format!("{architecture}.block_count")).unwrap_or(0.0) - 1.0;
    let has = |start: String| tensors.keys().any(|name| name.starts_with(&start));
    if has(format!("blk.{last}.")) && !has(format!("blk.{last}.nextn.")) {
        metadata.0.remove(&format!("{architecture}.nextn_predict_layers"));
    }
}

/// The heads among the `neighbours`, first those whose names begin most like the model's.
pub(super) fn candidates<'a>(
    model: &str,
    neighbours: &'a [String],
    header: impl Fn(&str) -> Result<GgufHeader, Error>,
) -> impl Iterator<Item = (&'a String, GgufHeader)> {
    let likeness = |name: &str| {
        let stem = last_part(name).strip_prefix("mtp-").filter(|stem| stem.ends_with(EXTENSION))?;
        Some(
            stem.bytes()
                .zip(last_part(model).bytes())
                .take_while(|(one, other)| one.eq_ignore_ascii_case(other))
                .count(),
        )
    };
    let mut names: Vec<_> = neighbours.iter().filter_map(|name| Some((Reverse(likeness(name)?), name))).collect();
    names.sort();
    names.into_iter().take(MOST_TRIES).filter_map(move |(_, name)| {
        Some((name, header(name).inspect_err(|error| tracing::warn!("passing over an MTP head: {error}")).ok()?))
    })
}

/// The first of those that fits a `model` which has none.
/// A head only drafts, so the wrong one could cost speed but never change an answer.
pub(super) fn find(
    model: &str,
    neighbours: &[String],
    metadata: &Metadata,
    tensors: &HashMap<String, TensorEntry>,
    header: impl Fn(&str) -> Result<GgufHeader, Error>,
) -> Option<SeparateHead> {
    let architecture = metadata.text("general.architecture")?;
    let key = |name: &str| format!("{architecture}.{name}");
    let layers = |metadata: &Metadata| {
        Some(metadata.number(&key("block_count"))? - metadata.number(&key("nextn_predict_layers")).unwrap_or(0.0))
    };
    let layer = layers(metadata)? as usize;
    let mark = format!("blk.{layer}.nextn.hnorm.weight");
    if tensors.contains_key(&mark) {
        return None;
    }
    candidates(model, neighbours, header).find_map(|(name, head)| {
        let shared = ["embedding_length", "attention.head_count", "expert_count", "expert_feed_forward_length"];
        let fits = layers(&head.metadata) == layers(metadata)
            && shared.into_iter().all(|name| head.metadata.0.get(&key(name)) == metadata.0.get(&key(name)));
        if !(fits && head.tensors.contains_key(&mark)) {
            return None;
        }
        let renamed = |entry: TensorEntry| Some(TensorEntry { name: tensor_name(&entry.stored_name, layer)?, ..entry });
        Some(SeparateHead {
            name: name.clone(),
            layer,
            tensors: head.tensors.into_values().filter_map(renamed).collect(),
            counts: [("block_count", layer + 1), ("nextn_predict_layers", 1)]
                .map(|(name, count)| (key(name), Value::Number(count as f64))),
        })
    })
}

//! GGUF models. Their metadata is put in the form of the files that other models have, so only loading tells them apart.

mod architectures;
pub(crate) mod assistant;
mod config;
pub(crate) mod header;
pub(crate) mod mtp;
mod rope;
#[cfg(test)]
mod tests;
mod tokenizer;
mod view;

use std::collections::HashMap;

use baton_wire::TensorEntry;
use header::GgufHeader;
use view::View;

use crate::Error;
use crate::reading::each_in_parallel;

pub(crate) const EXTENSION: &str = ".gguf";
const SEPARATORS: [char; 4] = ['-', '.', '_', '/'];

pub(crate) struct Gguf {
    /// Its files.
    pub parts: Vec<String>,
    /// If the last of those holds only its MTP head, that head's layer.
    pub separate_head: Option<usize>,
    /// The file of a Gemma 4 assistant that was made for it.
    pub assistant: Option<String>,
    /// `config.json` and the like, by name.
    pub texts: HashMap<&'static str, String>,
}

/// A name such as `STEM-00001-of-00003.gguf` has a stem and a count of parts. Any other is a whole model.
fn stem_and_count(name: &str) -> (&str, Option<usize>) {
    let stem = name.strip_suffix(EXTENSION).unwrap_or(name);
    let number = |text: &str| text.parse::<usize>().ok().filter(|&number| text.len() == 5 && number > 0);
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", index, stem] if number(index).and(number(count)).is_some() => (stem, number(count)),
        _ => (stem, None),
    }
}

/// One file of each model among `names`. Vision projectors, importance matrices and drafters are none.
pub(crate) fn models(names: &[String]) -> Vec<&String> {
    let is_model = |name: &&String| {
        let last = name.rsplit('/').next().unwrap_or_default().to_lowercase();
        // A model that was quantised with an importance matrix may say so after its type.
        let is_typed = |part: &str| {
            part.trim_start_matches('i').strip_prefix('q').is_some_and(|rest| rest.starts_with(char::is_numeric))
        };
        let is_matrix = last.contains("imatrix") && !last.split(SEPARATORS).any(is_typed);
        let is_drafter = ["mtp-", "eagle3-", "dflash-", "dspark-"].iter().any(|start| last.starts_with(start));
        name.ends_with(EXTENSION) && !(last.contains("mmproj") || is_matrix || is_drafter)
    };
    let mut models: Vec<_> = names.iter().filter(is_model).collect();
    models.sort();
    models.dedup_by_key(|name| stem_and_count(name).0);
    models
}

/// The model among the files of `id` that `tag` names: its type, such as `Q4_K_M`, or its file.
pub(crate) fn tagged<'a>(id: &str, names: &'a [String], tag: &str) -> Result<&'a String, Error> {
    if let Some(exact) = names.iter().find(|name| *name == tag && name.ends_with(EXTENSION)) {
        return Ok(exact);
    }
    let models = models(names);
    let wanted = stem_and_count(tag).0.to_lowercase();
    let fits = |name: &&&String| {
        let stem = stem_and_count(name).0.to_lowercase();
        stem.strip_suffix(&wanted).is_some_and(|before| before.is_empty() || before.ends_with(SEPARATORS))
    };
    // Some publishers put more after the type.
    let has_within = |name: &&&String| {
        let stem = name.to_lowercase();
        stem.split_once(&format!("{wanted}-")).is_some_and(|(before, _)| before.ends_with(SEPARATORS))
    };
    let length = |name: &&&String| stem_and_count(name).0.len();
    let found = models.iter().filter(fits).min_by_key(length);
    found.or_else(|| models.iter().filter(has_within).min_by_key(length)).copied().ok_or_else(|| {
        let stems: Vec<_> = models.iter().map(|name| stem_and_count(name).0).collect();
        Error::Hub(format!("{id} has no GGUF file for {tag:?}; it has {stems:?}"))
    })
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

impl Gguf {
    /// `name` is any of its files, and an MTP head may be among the `neighbours`.
    /// `header` reads that of a file, and `read` one of its tensors.
    pub fn open(
        name: &str,
        neighbours: &[String],
        header: impl Fn(&str) -> Result<GgufHeader, Error> + Sync,
        read: impl Fn(&str, &TensorEntry, &mut Vec<u8>) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let mut parts: Vec<_> = match stem_and_count(name) {
            (stem, Some(count)) => {
                (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}{EXTENSION}")).collect()
            }
            _ => vec![name.into()],
        };
        let headers = each_in_parallel(&parts, |name| header(name))?;
        let mut tensors = HashMap::new();
        let mut first = None;
        for (file, (name, GgufHeader { metadata, tensors: entries, .. })) in (0..).zip(parts.iter().zip(headers)) {
            let index = metadata.number("split.no").unwrap_or(0.0);
            let count = metadata.number("split.count").unwrap_or(1.0);
            if (index, count.max(1.0)) != (file.into(), parts.len() as f64) {
                let what = format!("{name} is part {} of {count}, and under this name", index + 1.0);
                return Err(Error::Unsupported {
                    what,
                    instead: "keep the names that end as -00001-of-00002.gguf does",
                });
            }
            tensors.extend(entries.into_iter().map(|(name, entry)| (name, TensorEntry { file, ..entry })));
            first.get_or_insert(metadata);
        }
        let name = &parts[0].clone();
        let mut metadata = first.unwrap_or_default();
        if let Some(count) = metadata.number("split.tensors.count").filter(|&count| count != tensors.len() as f64) {
            let reason = format!("its parts have {} tensors, and should have {count}", tensors.len());
            return Err(Error::Damaged { file: name.clone(), reason });
        }
        mtp::drop_false_claim(&mut metadata, &tensors);
        let separate_head = mtp::find(name, neighbours, &metadata, &tensors, &header).map(|head| {
            let file = parts.len() as u32;
            parts.push(head.name);
            tensors.extend(head.tensors.into_iter().map(|entry| (entry.name.clone(), TensorEntry { file, ..entry })));
            metadata.0.extend(head.counts);
            head.layer
        });
        let read_floats = &|entry: &TensorEntry| {
            let mut bytes = Vec::new();
            read(&parts[entry.file as usize], entry, &mut bytes)?;
            Ok(floats(&bytes))
        };
        let config = config::config(&View::new(name, &metadata, &tensors, read_floats))?.to_string();
        // Its faults are this file's.
        baton_model::ModelSpec::parse(&config).map_err(|error| match error {
            baton_model::Error::Config(reason) => {
                Error::Damaged { file: name.clone(), reason: format!("in its metadata, {reason}") }
            }
            other => other.into(),
        })?;
        let texts = tokenizer::files(name, &metadata)?.into_iter().chain([("config.json", config)]).collect();
        Ok(Self { parts, separate_head, assistant: assistant::find(name, neighbours, &metadata, &header), texts })
    }
}

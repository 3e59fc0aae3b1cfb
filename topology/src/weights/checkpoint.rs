//! The coordinator's view of a model's tensors: an index of them all, and their bytes for stages that lack them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use baton_wire::{Manifest, ModelSource, TensorEntry, WeightFile};
use serde::Deserialize;

use super::{Sink, Supplier, digest_of, each_in_parallel, read_range, version_of};
use crate::shapes::{EACH, Shaped};
use crate::tensors::{Index, check_shape};
use crate::{Drafting, Dtype, Error, ModelConfig, ModelFiles, TensorFile};

const SINGLE_FILE: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

pub struct Checkpoint {
    files: ModelFiles,
    /// Each is open if it is on this host.
    shards: Vec<(WeightFile, Option<Arc<File>>)>,
    tensors: BTreeMap<String, TensorEntry>,
    digests: Mutex<HashMap<String, Vec<u8>>>,
}

impl Checkpoint {
    /// Of shards that are only on the hub it fetches just the headers, unless told to `download` them.
    pub fn open(files: ModelFiles, download: bool) -> Result<Self, Error> {
        let names = shard_names(&files)?;
        if download {
            names.iter().try_for_each(|name| files.fetch(name).map(drop))?;
        }
        let open = |name: &String| {
            let (index, file) = match files.on_disk(name) {
                Some(path) => TensorFile::open(&path).map(|opened| (opened.index, Some(opened.file)))?,
                None => (Index::parse(name, &files.header(name)?)?, None),
            };
            let version = match (files.source(), &file) {
                (ModelSource::Hub { commit, .. }, _) => commit.clone(),
                (_, file) => {
                    file.as_deref().map(version_of).transpose().map_err(Error::io(name.as_ref()))?.unwrap_or_default()
                }
            };
            Ok((index, (WeightFile { name: name.clone(), version }, file)))
        };
        let (indices, shards): (Vec<_>, Vec<_>) = each_in_parallel(&names, open)?.into_iter().unzip();
        let entries = (0..)
            .zip(indices)
            .flat_map(|(file, index)| index.tensors.into_values().map(move |entry| TensorEntry { file, ..entry }));
        Ok(Self {
            files,
            shards,
            tensors: entries.map(|entry| (entry.name.clone(), entry)).collect(),
            digests: Mutex::default(),
        })
    }

    /// The same, with every shard on this host.
    pub fn downloaded(self) -> Result<Self, Error> {
        if self.shards.iter().all(|(_, file)| file.is_some()) { Ok(self) } else { Self::open(self.files, true) }
    }

    /// That it has every tensor that `config` calls for, in a shape and a type that will load.
    pub fn check(&self, config: &ModelConfig, drafting: Drafting) -> Result<(), Error> {
        let find = |name: &str| config.stored_names(name).iter().find_map(|name| self.tensors.get(name));
        let experts = config.experts.as_ref().map_or(0, |experts| experts.count);
        let check = |(name, shape): Shaped| {
            let missing = || Error::Mismatch(format!("the checkpoint has no tensor {}", config.stored_names(&name)[0]));
            let entry = find(&name).ok_or_else(missing)?;
            let (file, stored) =
                (&self.shards[entry.file as usize].0.name, entry.shape.iter().map(|&size| size as usize));
            let dtype = Dtype::named(&entry.dtype, &entry.name, file)?;
            check_shape(&format!("{} in {file}", entry.name), dtype, &stored.collect::<Vec<_>>(), &shape)
        };
        let layers = (0..config.layers() + usize::from(drafting == Drafting::Native))
            .flat_map(|layer| config.layer_shapes(layer));
        for forms in layers.chain(config.outer_shapes()) {
            let form = forms.iter().find(|form| find(&form[0].0.replace(EACH, "0")).is_some()).unwrap_or(&forms[0]);
            for (name, shape) in form {
                let copies = if name.contains(EACH) { experts } else { 1 };
                (0..copies).try_for_each(|expert| check((name.replace(EACH, &expert.to_string()), shape.clone())))?;
            }
        }
        Ok(())
    }

    pub fn files(&self) -> &ModelFiles {
        &self.files
    }

    pub fn has_mtp_head(&self, config: &ModelConfig) -> bool {
        self.tensors.contains_key(&config.stored_names("mtp.fc.weight")[0])
    }

    /// What a stage with these layers reads. The terminal one also embeds if it drafts.
    pub fn manifest(&self, config: &ModelConfig, layers: &Range<usize>, drafting: Drafting) -> Manifest {
        let (is_terminal, [embedding, lm_head]) = (layers.end == config.layers(), config.table_names());
        let mut prefixes: Vec<_> = layers.clone().map(|layer| config.layer_prefix(layer)).collect();
        let others = [
            (embedding, layers.start == 0 || (is_terminal && (drafting != Drafting::None || config.tied))),
            (config.stored_names(&format!("{}.norm.weight", config.prefix)).remove(0), is_terminal),
            (lm_head, is_terminal && !config.tied),
            (config.layer_prefix(config.layers()), is_terminal && drafting == Drafting::Native),
        ];
        prefixes.extend(others.into_iter().filter_map(|(prefix, needed)| needed.then_some(prefix)));
        // Some MTP heads come with copies of the tables.
        let is_copy = |name: &str| {
            let is_table =
                [".embed_tokens.", ".shared_head.head.", ".shared_head_head."].iter().any(|table| name.contains(table));
            is_table && name.starts_with(&config.layer_prefix(config.layers()))
        };
        let under = |prefix: String| {
            self.tensors.range(prefix.clone()..).take_while(move |(name, _)| name.starts_with(&prefix))
        };
        Manifest {
            model: self.files.source().clone(),
            files: self.shards.iter().map(|(about, _)| about.clone()).collect(),
            tensors: prefixes
                .into_iter()
                .flat_map(under)
                .filter(|(name, _)| !is_copy(name))
                .map(|(_, entry)| entry.clone())
                .collect(),
        }
    }
}

fn shard_names(files: &ModelFiles) -> Result<Vec<String>, Error> {
    #[derive(Deserialize)]
    struct ShardIndex {
        weight_map: HashMap<String, String>,
    }
    if let Some(parts) = files.gguf_parts() {
        return Ok(parts.to_vec());
    }
    let Some(text) = files.optional_text(SHARD_INDEX)? else { return Ok(vec![SINGLE_FILE.into()]) };
    let damaged = |reason: String| Error::Damaged { file: SHARD_INDEX.into(), reason };
    let index: ShardIndex = serde_json::from_str(&text).map_err(|error| damaged(error.to_string()))?;
    let names: BTreeSet<_> = index.weight_map.into_values().collect();
    match names.iter().find(|name| !crate::files::stays_inside(name)) {
        Some(name) => Err(damaged(format!("the shard {name:?} lies outside the model"))),
        None => Ok(names.into_iter().collect()),
    }
}

impl Supplier for Checkpoint {
    fn read(&self, tensor: &str, from: u64, sink: Sink) -> Result<(), Error> {
        let entry = self.tensors.get(tensor).filter(|entry| from <= entry.bytes);
        let entry = entry.ok_or_else(|| Error::Mismatch(format!("the checkpoint has no tensor {tensor}")))?;
        let ((WeightFile { name, version }, file), start) = (&self.shards[entry.file as usize], entry.start + from);
        let Some(file) = file else { return self.files.read_remote(name, start, entry.bytes - from, sink) };
        // Each piece is checked before it leaves, since a stage keeps whatever reaches it.
        let is_same = || {
            matches!(self.files.source(), ModelSource::Hub { .. }) || version_of(file).is_ok_and(|now| now == *version)
        };
        let changed = || io::Error::other("it has changed since the coordinator started; restart the coordinator");
        let sink = &mut |piece: &[u8]| if is_same() { sink(piece) } else { Err(changed()) };
        read_range(file, start, entry.bytes - from, sink).map_err(Error::io(name.as_ref()))
    }

    fn digest(&self, tensor: &str) -> Result<Vec<u8>, Error> {
        let known = || self.digests.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(digest) = known().get(tensor) {
            return Ok(digest.clone());
        }
        let digest = digest_of(|sink| self.read(tensor, 0, sink))?;
        known().insert(tensor.into(), digest.clone());
        Ok(digest)
    }
}

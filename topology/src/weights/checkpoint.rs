//! The coordinator's view of a model's tensors: an index of them all, and their bytes for stages that lack them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

use baton_wire::{Manifest, ModelSource, TensorEntry, WeightFile};
use serde_json::Value;

use super::Supplier;
use super::shards::ShardList;
use crate::reading::{Sink, digest_of, each_in_parallel, read_range, version_of};
use crate::tensors::Index;
use crate::{Error, ModelFiles, TensorFile, value_names};
use baton_model::{Drafting, ModelSpec};
use baton_model::{EMBEDDING, EMBEDDING_COPIES, LM_HEAD, LOGITS_BIAS};

pub struct Checkpoint {
    files: ModelFiles,
    /// Each is open if it is on this host.
    pub(super) shards: Vec<(WeightFile, Option<Arc<File>>)>,
    pub(super) tensors: BTreeMap<String, TensorEntry>,
    digests: Mutex<HashMap<String, Vec<u8>>>,
}

impl Checkpoint {
    /// Of shards that are only on the hub it fetches just the headers, unless told to `download` them.
    pub fn open(files: ModelFiles, download: bool) -> Result<Self, Error> {
        let text = files.optional_text("config.json")?.unwrap_or_default();
        let config: Value = serde_json::from_str(&text).unwrap_or_default();
        let list = ShardList::find(&files, &config)?;
        let open = |name: &String| {
            let path = files.on_disk(name);
            // After a commit that left the weights alone, the cache has them already and only lacks a link.
            let has_blob = || {
                Ok::<_, Error>(
                    files.copy_on_disk(&WeightFile { name: name.clone(), version: files.version(name, None)? }),
                )
            };
            let path = if path.is_none() && has_blob()?.is_some() { Some(files.fetch(name)?) } else { path };
            let (index, file) = match path {
                Some(path) => TensorFile::open(&path).map(|opened| (opened.index, Some(opened.file)))?,
                None => (Index::parse(name, &files.header(name)?)?, None),
            };
            let version = files.version(name, file.as_deref())?;
            Ok((index, (WeightFile { name: name.clone(), version }, file)))
        };
        if download {
            list.names.iter().try_for_each(|name| files.fetch(name).map(drop))?;
        }
        let (indices, shards): (Vec<_>, Vec<_>) = each_in_parallel(&list.names, open)?.into_iter().unzip();
        let mut checkpoint = Self { files, shards, tensors: list.merge(indices)?, digests: Mutex::default() };
        for copy in EMBEDDING_COPIES.map(|name| checkpoint.tensors.remove(name)).into_iter().flatten() {
            checkpoint.tensors.entry(EMBEDDING.into()).or_insert(TensorEntry { name: EMBEDDING.into(), ..copy });
        }
        let stated = [&config, &config["text_config"]].map(|keys| keys["tie_word_embeddings"].as_bool());
        let by_default = || ModelSpec::parse(&text).is_ok_and(|spec| spec.head.tied && spec.has_decoder());
        if stated[0].max(stated[1]).unwrap_or_else(by_default) {
            checkpoint.tie();
        }
        Ok(checkpoint)
    }

    /// As in transformers, either of the tied tables may be the one that is stored, and two that differ are both used.
    fn tie(&mut self) {
        let Some(head) = self.tensors.remove(LM_HEAD) else { return };
        let name = match self.tensors.get(EMBEDDING) {
            None => EMBEDDING,
            Some(embedding) if self.are_known_equal(embedding, &head) => return,
            Some(_) => LM_HEAD,
        };
        self.tensors.insert(name.into(), TensorEntry { name: name.into(), ..head });
    }

    /// Tensors on the hub are not fetched for this, since taking equal ones to differ only costs memory.
    fn are_known_equal(&self, one: &TensorEntry, other: &TensorEntry) -> bool {
        let [Some(file), Some(others_file)] = [one, other].map(|entry| &self.shards[entry.file as usize].1) else {
            return false;
        };
        let mut position = other.start;
        let mut theirs = Vec::new();
        let compare = &mut |piece: &[u8]| {
            theirs.resize(piece.len(), 0);
            others_file.read_exact_at(&mut theirs, position)?;
            position += piece.len() as u64;
            if theirs == piece { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
        };
        (&one.dtype, &one.shape) == (&other.dtype, &other.shape)
            && read_range(file, one.start, one.bytes, compare).is_ok()
    }

    /// `spec` as these tensors have it: with an LM head of its own, if one is stored.
    pub fn resolve(&self, spec: &ModelSpec) -> ModelSpec {
        let mut spec = spec.clone();
        spec.head.tied &= !spec.has_decoder() || !self.tensors.contains_key(LM_HEAD);
        spec
    }

    /// The same, with every shard on this host.
    pub fn downloaded(self) -> Result<Self, Error> {
        if self.shards.iter().all(|(_, file)| file.is_some()) { Ok(self) } else { Self::open(self.files, true) }
    }

    pub fn files(&self) -> &ModelFiles {
        &self.files
    }

    pub fn has_mtp_head(&self, spec: &ModelSpec) -> bool {
        let weights = spec.mtp_weights();
        self.has(spec, &weights.hidden_norm.weight(&weights.scope).name)
    }

    /// Whether it has the weights called `name`, in any format.
    pub fn has(&self, spec: &ModelSpec, name: &str) -> bool {
        spec.stored_names(name).iter().flat_map(|name| value_names(name)).any(|name| self.tensors.contains_key(&name))
    }

    /// What a stage with these layers reads. The terminal one also embeds if it drafts.
    pub fn manifest(&self, spec: &ModelSpec, layers: &Range<usize>, drafting: Drafting) -> Manifest {
        let is_terminal = layers.end == spec.layers.len();
        let has_lm_head = is_terminal && spec.has_decoder();
        // A quantised table is all the tensors of its module.
        let [embedding, lm_head] = spec.table_names().map(|name| name.trim_end_matches("weight").to_owned());
        let mut prefixes: Vec<_> = layers.clone().map(|layer| spec.layer_prefix(layer)).collect();
        let others = [
            (embedding, spec.embeds(layers) || (has_lm_head && (drafting != Drafting::None || spec.head.tied))),
            (lm_head, has_lm_head && !spec.head.tied),
            // A table may be kept from one plan to the next, so it always comes with its bias.
            (LOGITS_BIAS.into(), spec.embeds(layers) || has_lm_head),
            (spec.layer_prefix(spec.layers.len()), is_terminal && drafting == Drafting::Native),
        ];
        prefixes.extend(others.into_iter().filter_map(|(prefix, needed)| needed.then_some(prefix)));
        let of_head = spec.head_tensors().into_iter().flatten().flatten().filter(|_| is_terminal);
        prefixes.extend(of_head.flat_map(|weight| spec.stored_names(&weight.name)));
        // An encoder-decoder's layers need some tensors that lie outside them, and so do per-layer embeddings.
        let of_layers = layers.clone().filter(|_| spec.encoder.is_some()).flat_map(|layer| spec.layer_tensors(layer));
        let of_layers = of_layers.chain(spec.layer_table_tensors());
        let of_tower = spec.vision.iter().filter(|_| layers.start == 0).map(|it| (&it.tower, it.tensors()));
        for (spec, tensors) in of_tower.chain([(spec, of_layers.collect())]) {
            let names = tensors.into_iter().flatten().flatten().flat_map(|weight| spec.stored_names(&weight.name));
            prefixes.extend(names.map(|name| name.trim_end_matches("weight").to_owned()));
        }
        let mut listed = HashSet::new();
        // Some MTP heads come with copies of the tables.
        let is_copy = |name: &str| {
            let is_table =
                [".embed_tokens.", ".shared_head.head.", ".shared_head_head."].iter().any(|table| name.contains(table));
            is_table && name.starts_with(&spec.layer_prefix(spec.layers.len()))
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
                .filter(|(name, _)| !is_copy(name) && listed.insert(*name))
                .map(|(_, entry)| entry.clone())
                .collect(),
        }
    }
}

impl Supplier for Checkpoint {
    fn read(&self, file: u32, start: u64, bytes: u64, sink: Sink) -> Result<(), Error> {
        let shard = self.shards.get(file as usize).filter(|_| start.checked_add(bytes).is_some());
        let (WeightFile { name, version }, file) =
            shard.ok_or(Error::Fetch("the checkpoint has no such range".into()))?;
        let Some(file) = file else { return self.files.read_remote(name, start, bytes, sink) };
        // Each piece is checked before it leaves, since a stage keeps whatever reaches it.
        let is_same = || {
            matches!(self.files.source(), ModelSource::Hub { .. }) || version_of(file).is_ok_and(|now| now == *version)
        };
        let changed = || io::Error::other("it has changed since the coordinator started; restart the coordinator");
        let sink = &mut |piece: &[u8]| if is_same() { sink(piece) } else { Err(changed()) };
        read_range(file, start, bytes, sink).map_err(Error::io(name.as_ref()))
    }

    fn digest(&self, tensor: &str) -> Result<Option<Vec<u8>>, Error> {
        let entry = self.tensors.get(tensor);
        let entry = entry.ok_or_else(|| Error::Mismatch(format!("the checkpoint has no tensor {tensor}")))?;
        if self.shards[entry.file as usize].1.is_none() {
            return Ok(None);
        }
        let known = || self.digests.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(digest) = known().get(tensor) {
            return Ok(Some(digest.clone()));
        }
        let digest = digest_of(|sink| self.read(entry.file, entry.start, entry.bytes, sink))?;
        known().insert(tensor.into(), digest.clone());
        Ok(Some(digest))
    }
}

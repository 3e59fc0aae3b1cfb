//! A model's files, in a folder or on the hub, and the shards that its tensors are spread over.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};

use baton_wire::ModelSource;
use serde::Deserialize;

use crate::hub::{self, Repository};
use crate::{Error, Tensor, TensorFile};

const SINGLE_FILE: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

pub struct ModelFiles {
    source: ModelSource,
    place: Place,
}

enum Place {
    Folder(PathBuf),
    Hub(Repository),
}

impl ModelFiles {
    /// `model` is a folder or, failing that, a Hugging Face id, whose current commit is looked up.
    pub fn find(model: &str) -> Result<Self, Error> {
        let path = Path::new(model);
        if path.is_dir() {
            let folder = std::path::absolute(path).map_err(Error::io(path))?;
            return Self::at(ModelSource::Folder(folder.to_string_lossy().into_owned()));
        }
        if path.exists() || !hub::is_id(model) {
            return Err(Error::NoSuchModel(model.into()));
        }
        let repository = Repository::latest(hub::Settings::from_environment(), model)?;
        let source = ModelSource::Hub { id: model.into(), commit: repository.commit().into() };
        Ok(Self { source, place: Place::Hub(repository) })
    }

    /// The files that another process found.
    pub fn at(source: ModelSource) -> Result<Self, Error> {
        let place = match &source {
            ModelSource::Folder(path) => {
                std::fs::read_dir(path).map_err(|reason| {
                    let advice = format!("{reason}; a model's folder must be at the same path on every host");
                    Error::Io { path: path.into(), reason: std::io::Error::other(advice) }
                })?;
                Place::Folder(path.into())
            }
            ModelSource::Hub { id, commit } => {
                Place::Hub(Repository::at(hub::Settings::from_environment(), id, commit)?)
            }
        };
        Ok(Self { source, place })
    }

    pub fn source(&self) -> &ModelSource {
        &self.source
    }

    /// The text of a file that the model need not have.
    pub fn optional_text(&self, name: &str) -> Result<Option<String>, Error> {
        self.optional(name)?.map(|path| std::fs::read_to_string(&path).map_err(Error::io(&path))).transpose()
    }

    pub fn text(&self, name: &str) -> Result<String, Error> {
        self.optional_text(name)?.ok_or_else(|| self.missing(name))
    }

    /// Downloads the file if need be.
    fn optional(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        match &self.place {
            Place::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.exists())),
            Place::Hub(repository) => repository.file(name),
        }
    }

    fn missing(&self, file: &str) -> Error {
        match &self.place {
            Place::Hub(repository) if repository.is_offline() => repository.not_cached(file),
            _ => {
                let (ModelSource::Folder(model) | ModelSource::Hub { id: model, .. }) = &self.source;
                Error::MissingFile { model: model.clone(), file: file.into() }
            }
        }
    }
}

/// A model's tensors. A shard is fetched and opened only when one of its tensors is asked for.
pub struct Checkpoint<'a> {
    files: &'a ModelFiles,
    /// Each tensor's shard, unless there is a single file.
    shard_of: Option<HashMap<String, String>>,
    shards: HashMap<String, TensorFile>,
}

impl<'a> Checkpoint<'a> {
    pub fn open(files: &'a ModelFiles) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }
        let damaged = |reason: String| Error::Damaged { file: SHARD_INDEX.into(), reason };
        let index = files.optional_text(SHARD_INDEX)?.map(|text| serde_json::from_str::<Index>(&text));
        let shard_of = index.transpose().map_err(|error| damaged(error.to_string()))?.map(|index| index.weight_map);
        let stays_inside = |shard: &str| Path::new(shard).components().all(|part| matches!(part, Component::Normal(_)));
        if let Some(shard) = shard_of.iter().flat_map(HashMap::values).find(|shard| !stays_inside(shard)) {
            return Err(damaged(format!("the shard {shard:?} lies outside the model")));
        }
        Ok(Self { files, shard_of, shards: HashMap::new() })
    }

    /// Fetches every shard and checks that it is whole.
    pub fn fetch_all(&mut self) -> Result<(), Error> {
        let names: BTreeSet<_> = match &self.shard_of {
            Some(shard_of) => shard_of.values().cloned().collect(),
            None => [SINGLE_FILE.to_owned()].into(),
        };
        names.into_iter().try_for_each(|name| self.shard(name).map(drop))
    }

    /// Whether it holds an MTP head of its own. A checkpoint in one file has to be fetched to tell.
    pub fn has_mtp_head(&mut self) -> Result<bool, Error> {
        let name = "mtp.fc.weight";
        match &self.shard_of {
            Some(shard_of) => Ok(shard_of.contains_key(name)),
            None => Ok(self.shard(SINGLE_FILE.into())?.has(name)),
        }
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let shard = match &self.shard_of {
            Some(shard_of) => {
                shard_of.get(name).ok_or_else(|| Error::Mismatch(format!("{SHARD_INDEX} has no {name}")))?
            }
            None => SINGLE_FILE,
        };
        self.shard(shard.to_owned())?.tensor(name, shape)
    }

    fn shard(&mut self, name: String) -> Result<&TensorFile, Error> {
        Ok(match self.shards.entry(name) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let path = self.files.optional(entry.key())?.ok_or_else(|| self.files.missing(entry.key()))?;
                entry.insert(TensorFile::open(&path)?)
            }
        })
    }
}

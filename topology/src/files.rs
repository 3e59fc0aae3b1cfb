//! A model's files, in a folder or on the hub.

use std::path::{Component, Path, PathBuf};

use baton_wire::ModelSource;

use crate::hub::{self, Repository};
use crate::tensors::Header;
use crate::{Error, Sink};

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
            return Self::at(
                ModelSource::Folder(folder.to_string_lossy().into_owned()),
                hub::Settings::from_environment(),
            );
        }
        if path.exists() || !hub::is_id(model) {
            return Err(Error::NoSuchModel(model.into()));
        }
        let repository = Repository::latest(hub::Settings::from_environment(), model)?;
        let source = ModelSource::Hub { id: model.into(), commit: repository.commit().into() };
        Ok(Self { source, place: Place::Hub(repository) })
    }

    /// The files that another process found. This host need not have them.
    pub(crate) fn at(source: ModelSource, hub: hub::Settings) -> Result<Self, Error> {
        let place = match &source {
            ModelSource::Folder(path) => Place::Folder(path.into()),
            ModelSource::Hub { id, commit } => Place::Hub(Repository::at(hub, id, commit)?),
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

    pub(crate) fn is_online(&self) -> bool {
        matches!(&self.place, Place::Hub(repository) if !repository.is_offline())
    }

    /// Where the file is, if this host has it.
    pub(crate) fn on_disk(&self, name: &str) -> Option<PathBuf> {
        let path = match &self.place {
            Place::Folder(folder) => folder.join(name),
            Place::Hub(repository) => repository.cached(name),
        };
        path.exists().then_some(path)
    }

    /// Downloads the file if need be.
    fn optional(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        match &self.place {
            Place::Folder(_) => Ok(self.on_disk(name)),
            Place::Hub(repository) => repository.file(name),
        }
    }

    pub(crate) fn fetch(&self, name: &str) -> Result<PathBuf, Error> {
        self.optional(name)?.ok_or_else(|| self.missing(name))
    }

    /// Of a safetensors file that is not on this host.
    pub(crate) fn header(&self, name: &str) -> Result<Header, Error> {
        let Place::Hub(repository) = &self.place else { return Err(self.missing(name)) };
        repository.header(name)?.ok_or_else(|| self.missing(name))
    }

    /// Part of a file that is not on this host.
    pub(crate) fn read_remote(&self, name: &str, start: u64, bytes: u64, sink: Sink) -> Result<(), Error> {
        let Place::Hub(repository) = &self.place else { return Err(self.missing(name)) };
        repository.range(name, start, bytes, sink)?.map(drop).ok_or_else(|| self.missing(name))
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

/// Whether a file of this name lies within a model's folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

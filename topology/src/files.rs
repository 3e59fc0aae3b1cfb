//! A model's files, in a folder or on the hub.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use baton_wire::{ModelSource, TensorEntry, WeightFile};
use serde_json::Value;

use crate::gguf::{self, Gguf};
use crate::hub::{self, Repository};
use crate::tensors::Header;
use crate::{Error, Sink};

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
/// Where NVIDIA's ModelOpt says how it quantised a model.
const QUANT_CONFIG: &str = "hf_quant_config.json";

pub struct ModelFiles {
    source: ModelSource,
    location: Location,
    gguf: Option<Gguf>,
}

enum Location {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl ModelFiles {
    /// `model` is a folder, a GGUF file or, failing those, a Hugging Face id, whose current commit is looked up.
    /// An id that is followed by a type, as in `owner/name:Q4_K_M`, stands for that GGUF file.
    pub fn find(model: &str) -> Result<Self, Error> {
        Self::find_at(model, None)
    }

    /// The same at a branch, tag or commit of the hub.
    pub fn find_at(model: &str, revision: Option<&str>) -> Result<Self, Error> {
        Self::find_with(model, revision, hub::Settings::from_environment())
    }

    pub(crate) fn find_with(model: &str, revision: Option<&str>, settings: hub::Settings) -> Result<Self, Error> {
        let path = Path::new(model);
        let unknown = || Error::NoSuchModel(model.into());
        let mut neighbours = Vec::new();
        let (mut files, name) = if path.exists() {
            if revision.is_some() {
                return Err(Error::Revision("is for a model on the hub, and this one is on disk"));
            }
            let path = std::path::absolute(path).map_err(Error::io(path))?;
            let (folder, name) = match (path.parent(), path.file_name()) {
                _ if path.is_dir() => (&*path, lone_gguf(&path)?),
                (Some(folder), Some(name)) => (folder, Some(name.to_string_lossy().into_owned())),
                _ => return Err(unknown()),
            };
            if name.is_some() {
                // A folder that can't be listed has no MTP head to offer.
                neighbours = names_in(folder).unwrap_or_default();
                let apart = names_in(&folder.join("MTP")).unwrap_or_default();
                neighbours.extend(apart.iter().map(|name| format!("MTP/{name}")));
            }
            (Self::at(ModelSource::Folder(folder.to_string_lossy().into_owned()), settings)?, name)
        } else {
            let revision = revision.unwrap_or("main");
            let (repository, id, name) = match model.split_once(':') {
                None if hub::is_id(model) && !model.ends_with(gguf::EXTENSION) => {
                    (Repository::latest(settings, model, revision)?, model, None)
                }
                Some((id, tag)) if hub::is_id(id) && !tag.is_empty() => {
                    let (repository, names) = Repository::listed(settings, id, revision)?;
                    neighbours = names;
                    (repository, id, Some(gguf::tagged(id, &neighbours, tag)?.clone()))
                }
                _ => return Err(unknown()),
            };
            let source = ModelSource::Hub { id: id.into(), commit: repository.commit().into() };
            (Self { source, location: Location::Hub(repository.into()), gguf: None }, name)
        };
        let read = |part: &str, entry: &TensorEntry, bytes: &mut Vec<u8>| {
            files.read_part(part, entry.start, entry.bytes, bytes)
        };
        files.gguf =
            name.map(|name| Gguf::open(&name, &neighbours, |part| files.gguf_header(part), read)).transpose()?;
        Ok(files)
    }

    /// The files that another process found. This host need not have them.
    pub(crate) fn at(source: ModelSource, hub: hub::Settings) -> Result<Self, Error> {
        let location = match &source {
            ModelSource::Folder(path) => Location::Folder(path.into()),
            ModelSource::Hub { id, commit } => Location::Hub(Repository::at(hub, id, commit)?.into()),
        };
        Ok(Self { source, location, gguf: None })
    }

    pub fn source(&self) -> &ModelSource {
        &self.source
    }

    /// The settings of its image processor, if it has those and `config` is of a vision tower that Baton runs.
    pub fn image_processor(&self, config: &str) -> Result<Option<String>, Error> {
        if !baton_model::has_vision_tower(config) {
            return Ok(None);
        }
        // transformers 5 saves them within the processor's config, and earlier releases in a file of their own.
        let whole = self.optional_text("processor_config.json")?.and_then(|it| it.parse::<serde_json::Value>().ok());
        match whole.as_ref().and_then(|whole| whole.get("image_processor")) {
            Some(part) => Ok(Some(part.to_string())),
            None => self.optional_text("preprocessor_config.json"),
        }
    }

    /// The text of `config.json`, with what other files say of the arithmetic.
    pub fn config_text(&self) -> Result<String, Error> {
        if self.has_adapter()? {
            let instead = "serve its base model with --lora-modules NAME=FOLDER, or merge it into the weights";
            return Err(Error::Unsupported { what: format!("the adapter in {ADAPTER_CONFIG}"), instead });
        }
        with_quantisation(self.text("config.json")?, self.optional_text(QUANT_CONFIG)?)
    }

    /// The same for a config at `path`, under any name.
    pub fn config_text_at(path: &Path) -> Result<String, Error> {
        let beside =
            Some(path.with_file_name(QUANT_CONFIG)).filter(|beside| beside.exists() && path.ends_with("config.json"));
        with_quantisation(read_text(path)?, beside.as_deref().map(read_text).transpose()?)
    }

    fn has_adapter(&self) -> Result<bool, Error> {
        Ok(self.gguf.is_none() && self.has(ADAPTER_CONFIG)?)
    }

    /// Downloads nothing.
    pub(crate) fn has(&self, name: &str) -> Result<bool, Error> {
        match &self.location {
            Location::Folder(_) => Ok(self.on_disk(name).is_some()),
            Location::Hub(repository) => repository.has(name),
        }
    }

    /// What identifies the bytes of a file, which is `open` if this host has it.
    pub(crate) fn version(&self, name: &str, open: Option<&File>) -> Result<String, Error> {
        match (&self.location, open) {
            (Location::Hub(repository), _) => repository.version(name),
            (_, Some(file)) => crate::reading::version_of(file).map_err(Error::io(name.as_ref())),
            (_, None) => Err(self.missing(name)),
        }
    }

    /// Where this host has a file of that version, though perhaps from another commit.
    pub(crate) fn copy_on_disk(&self, file: &WeightFile) -> Option<PathBuf> {
        let Location::Hub(repository) = &self.location else { return self.on_disk(&file.name) };
        self.on_disk(&file.name).or_else(|| repository.blob(&file.version))
    }

    /// The text of a file that the model need not have.
    pub fn optional_text(&self, name: &str) -> Result<Option<String>, Error> {
        match &self.gguf {
            Some(gguf) => Ok(gguf.texts.get(name).cloned()),
            None => self.optional(name)?.map(|path| read_text(&path)).transpose(),
        }
    }

    /// The Gemma 4 assistant that lies beside a GGUF model, which it downloads if need be.
    pub fn assistant(&self) -> Result<Option<PathBuf>, Error> {
        self.gguf.iter().flat_map(|gguf| &gguf.assistant).next().map(|name| self.fetch(name)).transpose()
    }

    pub(crate) fn gguf(&self) -> Option<&Gguf> {
        self.gguf.as_ref()
    }

    pub(crate) fn gguf_header(&self, name: &str) -> Result<gguf::header::GgufHeader, Error> {
        let Some(path) = self.on_disk(name) else {
            let Header { bytes, file_bytes } = self.header(name)?;
            return gguf::header::GgufHeader::read(name, &bytes[..], file_bytes);
        };
        let file = File::open(&path).map_err(Error::io(&path))?;
        let file_bytes = file.metadata().map_err(Error::io(&path))?.len();
        gguf::header::GgufHeader::read(&path.display().to_string(), BufReader::new(file), file_bytes)
    }

    /// Part of a file, wherever it is.
    pub(crate) fn read_part(&self, name: &str, start: u64, bytes: u64, out: &mut Vec<u8>) -> Result<(), Error> {
        let sink = &mut |piece: &[u8]| out.write_all(piece);
        let Some(path) = self.on_disk(name) else { return self.read_remote(name, start, bytes, sink) };
        File::open(&path)
            .and_then(|file| crate::reading::read_range(&file, start, bytes, sink))
            .map_err(Error::io(&path))
    }

    pub fn text(&self, name: &str) -> Result<String, Error> {
        match &self.gguf {
            Some(gguf) => gguf.texts.get(name).cloned().ok_or_else(|| self.missing(name)),
            None => read_text(&self.fetch(name)?),
        }
    }

    pub(crate) fn is_online(&self) -> bool {
        matches!(&self.location, Location::Hub(repository) if !repository.is_offline())
    }

    /// Where the file is, if this host has it.
    pub(crate) fn on_disk(&self, name: &str) -> Option<PathBuf> {
        let path = match &self.location {
            Location::Folder(folder) => folder.join(name),
            Location::Hub(repository) => repository.cached(name),
        };
        path.exists().then_some(path)
    }

    /// Downloads the file if need be.
    pub(crate) fn optional(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        match &self.location {
            Location::Folder(_) => Ok(self.on_disk(name)),
            Location::Hub(repository) if repository.is_down() => Ok(self.on_disk(name)),
            Location::Hub(repository) => repository.file(name),
        }
    }

    pub(crate) fn fetch(&self, name: &str) -> Result<PathBuf, Error> {
        let Location::Hub(repository) = &self.location else {
            return self.on_disk(name).ok_or_else(|| self.missing(name));
        };
        repository.file(name)?.ok_or_else(|| self.missing(name))
    }

    /// Of a file that is not on this host.
    pub(crate) fn header(&self, name: &str) -> Result<Header, Error> {
        let Location::Hub(repository) = &self.location else { return Err(self.missing(name)) };
        repository.header(name)?.ok_or_else(|| self.missing(name))
    }

    /// Part of a file that is not on this host.
    pub(crate) fn read_remote(&self, name: &str, start: u64, bytes: u64, sink: Sink) -> Result<(), Error> {
        let Location::Hub(repository) = &self.location else { return Err(self.missing(name)) };
        repository.range(name, start, bytes, sink)?.map(drop).ok_or_else(|| self.missing(name))
    }

    fn missing(&self, file: &str) -> Error {
        match &self.location {
            Location::Hub(repository) if repository.is_offline() => repository.not_cached(file),
            _ => {
                let (ModelSource::Folder(model) | ModelSource::Hub { id: model, .. }) = &self.source;
                Error::MissingFile { model: model.clone(), file: file.into() }
            }
        }
    }
}

/// `config` with the scheme of a [`QUANT_CONFIG`], unless it has its own.
fn with_quantisation(config: String, quant_config: Option<String>) -> Result<String, Error> {
    let (Some(text), Ok(Value::Object(mut keys))) = (quant_config, serde_json::from_str(&config)) else {
        return Ok(config);
    };
    let damaged = |reason: String| Error::Damaged { file: QUANT_CONFIG.into(), reason };
    let file: Value = serde_json::from_str(&text).map_err(|error| damaged(error.to_string()))?;
    let scheme = file.get("quantization").unwrap_or(&file);
    if scheme.get("quant_algo").is_none() {
        return Err(damaged("it has no quant_algo".into()));
    }
    if keys.get("quantization_config").is_some_and(Value::is_object) {
        return Ok(config);
    }
    keys.insert("quantization_config".into(), scheme.clone());
    let config = Value::Object(keys).to_string();
    match baton_model::ModelSpec::parse(&config) {
        Err(baton_model::Error::Unsupported { what, instead }) => {
            Err(Error::Unsupported { what: what.replace("quantization_config", QUANT_CONFIG), instead })
        }
        _ => Ok(config),
    }
}

/// As Python reads it, with any byte order mark and either kind of line end.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let bytes = std::fs::read(path).map_err(Error::io(path))?;
    let file = path.display().to_string();
    if bytes.starts_with(b"version https://") {
        crate::reading::refuse_pointer(&file, &bytes)?;
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => Err(Error::Damaged { file, reason: "it is not Unicode text".into() }),
    }
}

fn names_in(folder: &Path) -> Result<Vec<String>, Error> {
    let entries = std::fs::read_dir(folder).map_err(Error::io(folder))?.flatten();
    Ok(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}

/// The GGUF model in a folder that has no other.
fn lone_gguf(folder: &Path) -> Result<Option<String>, Error> {
    let names = names_in(folder)?;
    let has_others = names.iter().any(|name| name.ends_with(".safetensors"));
    match &gguf::models(&names)[..] {
        [name] if !has_others => Ok(Some((*name).clone())),
        several @ [_, ..] if !has_others => {
            Err(Error::Hub(format!("{} has several models; name one of {several:?}", folder.display())))
        }
        _ => Ok(None),
    }
}

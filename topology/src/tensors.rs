//! One safetensors file: its index, and reads of single tensors.
//!
//! Tensors are read rather than mapped, so that the file's pages never count against a stage's memory and a file that
//! shrinks gives an error instead of a signal.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use baton_wire::TensorEntry;
use safetensors::tensor::Metadata;

use crate::Error;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

/// The JSON at the start of a file, and that file's size.
pub(crate) struct Header {
    pub json: Vec<u8>,
    pub file_bytes: u64,
}

impl Header {
    /// The length of the JSON, from the file's first eight bytes.
    pub fn length(name: &str, start: [u8; 8], file_bytes: u64) -> Result<u64, Error> {
        match u64::from_le_bytes(start) {
            _ if &start == b"version " => {
                Err(Error::Unsupported { what: format!("the Git LFS pointer {name}"), instead: "run `git lfs pull`" })
            }
            length if length <= MAX_HEADER_BYTES && 8 + length <= file_bytes => Ok(length),
            _ => Err(Error::Damaged { file: name.into(), reason: "it has no whole safetensors header".into() }),
        }
    }
}

pub(crate) struct Index {
    pub tensors: HashMap<String, TensorEntry>,
    metadata: HashMap<String, String>,
}

impl Index {
    pub fn parse(name: &str, Header { json, file_bytes }: Header) -> Result<Self, Error> {
        let damaged = |reason: String| Error::Damaged { file: name.into(), reason };
        // Deserialising also checks that the tensors' extents tile the data and match their shapes.
        let index: Metadata = serde_json::from_slice(&json).map_err(|error| damaged(error.to_string()))?;
        let data_start = 8 + json.len() as u64;
        let expected = data_start.saturating_add(index.data_len() as u64);
        if file_bytes != expected {
            return Err(damaged(format!("it has {file_bytes} bytes and its header describes {expected}")));
        }
        let entry = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
            let (start, bytes) =
                (data_start + info.data_offsets.0 as u64, (info.data_offsets.1 - info.data_offsets.0) as u64);
            let shape = info.shape.iter().map(|&size| size as u64).collect();
            (name.clone(), TensorEntry { name, dtype: info.dtype.to_string(), shape, file: 0, start, bytes })
        };
        Ok(Self {
            tensors: index.tensors().into_iter().map(entry).collect(),
            metadata: index.metadata().clone().unwrap_or_default(),
        })
    }
}

pub struct TensorFile {
    name: String,
    pub file: Arc<File>,
    pub(crate) index: Index,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::new(File::open(path).map_err(Error::io(path))?, path.display().to_string())
    }

    /// `name` stands for the file in errors.
    pub fn new(file: File, name: String) -> Result<Self, Error> {
        let unreadable = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::Damaged { file: name.clone(), reason: "it has no header".into() },
            _ => Error::io(name.as_ref())(error),
        };
        let (file_bytes, mut start) = (file.metadata().map_err(unreadable)?.len(), [0; 8]);
        file.read_exact_at(&mut start, 0).map_err(unreadable)?;
        let mut json = vec![0; Header::length(&name, start, file_bytes)? as usize];
        file.read_exact_at(&mut json, 8).map_err(unreadable)?;
        Ok(Self { index: Index::parse(&name, Header { json, file_bytes })?, name, file: Arc::new(file) })
    }

    /// The weights called `name`, which must have `shape`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let entry = self.entry(name)?;
        Tensor::new(self.file.clone(), entry.start, entry, shape)
    }

    /// A list of I32.
    pub(crate) fn integers(&self, name: &str) -> Result<Vec<i32>, Error> {
        let entry = self.entry(name)?;
        if entry.dtype != "I32" {
            return Err(Error::Mismatch(format!("{name} in {} is {}, not I32", self.name, entry.dtype)));
        }
        let mut bytes = vec![0; entry.bytes as usize];
        self.file.read_exact_at(&mut bytes, entry.start).map_err(Error::io(self.name.as_ref()))?;
        Ok(bytes.as_chunks().0.iter().map(|bytes| i32::from_le_bytes(*bytes)).collect())
    }

    pub(crate) fn metadata(&self, key: &str) -> Option<&str> {
        self.index.metadata.get(key).map(String::as_str)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    fn entry(&self, name: &str) -> Result<&TensorEntry, Error> {
        self.index.tensors.get(name).ok_or_else(|| Error::Mismatch(format!("{} has no tensor {name}", self.name)))
    }
}

/// Where a row-major matrix lies. A vector is one row.
pub struct Tensor {
    file: Arc<File>,
    start: u64,
    pub dtype: Dtype,
    pub rows: usize,
    pub columns: usize,
}

impl Tensor {
    /// The weights that `entry` describes, which lie in `file` from `start` and must have `shape`.
    pub(crate) fn new(file: Arc<File>, start: u64, entry: &TensorEntry, shape: &[usize]) -> Result<Self, Error> {
        let name = &entry.name;
        let dtype = match &entry.dtype[..] {
            "BF16" => Dtype::Bf16,
            "F16" => Dtype::F16,
            "F32" => Dtype::F32,
            other => {
                return Err(Error::Unsupported {
                    what: format!("type {other} of {name}"),
                    instead: "BF16, F16 and F32 are",
                });
            }
        };
        if !entry.shape.iter().copied().eq(shape.iter().map(|&size| size as u64)) {
            return Err(Error::Mismatch(format!("{name} has shape {:?}, not {shape:?}", entry.shape)));
        }
        Ok(Self {
            file,
            start,
            dtype,
            rows: shape[..shape.len() - 1].iter().product(),
            columns: shape[shape.len() - 1],
        })
    }

    pub fn value_bytes(&self) -> usize {
        if self.dtype == Dtype::F32 { 4 } else { 2 }
    }

    /// Fills `out` with the bytes of rows `first` and on.
    pub fn read_rows(&self, first: usize, out: &mut [u8]) -> io::Result<()> {
        self.read_from(first, 0, out)
    }

    /// Fills `out` with the bytes from one value on.
    pub fn read_from(&self, row: usize, column: usize, out: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(out, self.start + ((row * self.columns + column) * self.value_bytes()) as u64)
    }
}

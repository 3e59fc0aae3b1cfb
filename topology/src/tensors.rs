//! One safetensors or GGUF file: its index, and reads of single tensors.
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

use crate::reading::refuse_pointer;
use crate::{Dtype, Error, gguf};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The index at the start of a file, and that file's size.
pub(crate) struct Header {
    /// A safetensors file's JSON, or all of a GGUF file before its data.
    pub bytes: Vec<u8>,
    pub file_bytes: u64,
}

impl Header {
    /// The length of a safetensors file's JSON, from its first eight bytes.
    pub fn length(name: &str, start: [u8; 8], file_bytes: u64) -> Result<u64, Error> {
        refuse_pointer(name, &start)?;
        match u64::from_le_bytes(start) {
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
    fn of_gguf(name: &str, source: impl io::Read, file_bytes: u64) -> Result<Self, Error> {
        Ok(Self {
            tensors: gguf::header::GgufHeader::read(name, source, file_bytes)?.tensors,
            metadata: HashMap::new(),
        })
    }

    pub fn parse(name: &str, &Header { bytes: ref json, file_bytes }: &Header) -> Result<Self, Error> {
        if json.starts_with(gguf::header::MAGIC) {
            return Self::of_gguf(name, &json[..], file_bytes);
        }
        let damaged = |reason: String| Error::Damaged { file: name.into(), reason };
        // Deserialising also checks that the tensors' extents tile the data and match their shapes.
        let index: Metadata = serde_json::from_slice(json).map_err(|error| damaged(error.to_string()))?;
        let data_start = 8 + json.len() as u64;
        let expected = data_start.saturating_add(index.data_len() as u64);
        if file_bytes != expected {
            return Err(damaged(format!("it has {file_bytes} bytes and its header describes {expected}")));
        }
        let entry = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
            let start = data_start + info.data_offsets.0 as u64;
            let bytes = (info.data_offsets.1 - info.data_offsets.0) as u64;
            let shape = info.shape.iter().map(|&size| size as u64).collect();
            (
                name.clone(),
                TensorEntry {
                    stored_name: name.clone(),
                    name,
                    dtype: info.dtype.to_string(),
                    shape,
                    file: 0,
                    start,
                    bytes,
                },
            )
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
        let file_bytes = file.metadata().map_err(unreadable)?.len();
        let mut start = [0; 8];
        file.read_exact_at(&mut start, 0).map_err(unreadable)?;
        let index = if start.starts_with(gguf::header::MAGIC) || name.ends_with(gguf::EXTENSION) {
            io::Seek::rewind(&mut &file).map_err(unreadable)?;
            Index::of_gguf(&name, io::BufReader::new(&file), file_bytes)?
        } else {
            let mut bytes = vec![0; Header::length(&name, start, file_bytes)? as usize];
            file.read_exact_at(&mut bytes, 8).map_err(unreadable)?;
            Index::parse(&name, &Header { bytes, file_bytes })?
        };
        Ok(Self { index, name, file: Arc::new(file) })
    }

    /// The weights called `name`, if it has them.
    pub fn find(&self, name: &str) -> Result<Option<Tensor>, Error> {
        self.index
            .tensors
            .get(name)
            .map(|entry| Tensor::new(self.file.clone(), &self.name, entry.start, entry))
            .transpose()
    }

    /// The weights called `name`, which must have `shape`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let entry = self.entry(name)?;
        Tensor::new(self.file.clone(), &self.name, entry.start, entry)?.shaped(shape)
    }

    /// A list of I32 or I64.
    pub(crate) fn integers(&self, name: &str) -> Result<Vec<i64>, Error> {
        let entry = self.entry(name)?;
        let mut bytes = vec![0; entry.bytes as usize];
        self.file.read_exact_at(&mut bytes, entry.start).map_err(Error::io(self.name.as_ref()))?;
        match &entry.dtype[..] {
            "I32" => Ok(bytes.as_chunks().0.iter().map(|bytes| i32::from_le_bytes(*bytes).into()).collect()),
            "I64" => Ok(bytes.as_chunks().0.iter().map(|bytes| i64::from_le_bytes(*bytes)).collect()),
            other => Err(Error::Mismatch(format!("{name} in {} is {other}, not an integer", self.name))),
        }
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

/// Dimensions of 1 don't count, since converters drop them.
pub(crate) fn check_shape(label: &str, dtype: Dtype, stored: &[usize], wanted: &[usize]) -> Result<(), Error> {
    let counts = |size: &&usize| **size != 1;
    match stored.iter().filter(counts).eq(wanted.iter().filter(counts))
        && wanted[wanted.len() - 1].is_multiple_of(dtype.block)
    {
        true => Ok(()),
        false => Err(Error::Mismatch(format!("{label} has shape {stored:?}, not {wanted:?}"))),
    }
}

/// Where a row-major matrix lies. A vector is one row, and a stack of matrices is all their rows.
#[derive(Clone)]
pub struct Tensor {
    file: Arc<File>,
    start: u64,
    /// Its name and its file's.
    pub label: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub rows: usize,
    pub columns: usize,
}

impl Tensor {
    /// The weights that `entry` describes, which lie in `file` from `start`. Errors call that `file_name`.
    pub(crate) fn new(file: Arc<File>, file_name: &str, start: u64, entry: &TensorEntry) -> Result<Self, Error> {
        let dtype = Dtype::named(&entry.dtype, &entry.stored_name, file_name)?;
        let label = format!("{} in {file_name}", entry.stored_name);
        let shape: Vec<_> = entry.shape.iter().map(|&size| size as usize).collect();
        let (columns, above) = shape.split_last().map_or((1, &[][..]), |(columns, above)| (*columns, above));
        Ok(Self {
            file,
            start,
            label,
            dtype,
            rows: above.iter().fold(1, |rows, &size| size.saturating_mul(rows)),
            columns,
            shape,
        })
    }

    /// Checks its shape.
    pub fn shaped(self, shape: &[usize]) -> Result<Self, Error> {
        check_shape(&self.label, self.dtype, &self.shape, shape)?;
        let columns = shape[shape.len() - 1];
        Ok(Self { rows: shape[..shape.len() - 1].iter().product(), columns, ..self })
    }

    /// The same values, in rows of this `width`.
    pub fn in_rows_of(self, width: usize) -> Self {
        let rows = self.rows * self.columns / width;
        Self { rows, columns: width, shape: vec![rows, width], ..self }
    }

    /// Fills `out` with the bytes of rows `first` and on.
    pub fn read_rows(&self, first: usize, out: &mut [u8]) -> io::Result<()> {
        self.read_at(first * self.dtype.bytes(self.columns), out)
    }

    pub fn read_all(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.rows * self.dtype.bytes(self.columns)];
        self.read_at(0, &mut bytes).map(|()| bytes)
    }

    /// Fills `out` with its bytes from `offset` on.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let outcome = self.file.read_exact_at(out, self.start + offset as u64);
        outcome.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", self.label)))
    }
}

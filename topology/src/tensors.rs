//! One safetensors file: its index, and reads of single tensors.
//!
//! Tensors are read rather than mapped, so that the file's pages never count against a stage's memory and a file that
//! shrinks gives an error instead of a signal.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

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

pub struct TensorFile {
    name: String,
    file: Arc<File>,
    data_start: u64,
    index: Metadata,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::new(File::open(path).map_err(Error::io(path))?, path.display().to_string())
    }

    /// `name` stands for the file in errors.
    pub fn new(file: File, name: String) -> Result<Self, Error> {
        let damaged = |reason: String| Error::Damaged { file: name.clone(), reason };
        let size = file.metadata().map_err(Error::io(name.as_ref()))?.len();
        let mut length = [0; 8];
        file.read_exact_at(&mut length, 0).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => damaged("it has no header".into()),
            _ => Error::io(name.as_ref())(error),
        })?;
        if &length == b"version " {
            return Err(Error::Unsupported {
                what: format!("the Git LFS pointer {name}"),
                instead: "run `git lfs pull`",
            });
        }
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER_BYTES || 8 + length > size {
            return Err(damaged("it has no whole safetensors header".into()));
        }
        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, 8).map_err(|error| damaged(error.to_string()))?;
        // Deserialising also checks that the tensors' extents tile the data and match their shapes.
        let index: Metadata = serde_json::from_slice(&header).map_err(|error| damaged(error.to_string()))?;
        let expected = (8 + length).saturating_add(index.data_len() as u64);
        if size != expected {
            return Err(damaged(format!("it has {size} bytes and its header describes {expected}")));
        }
        Ok(Self { name, file: Arc::new(file), data_start: 8 + length, index })
    }

    /// The weights called `name`, which must have `shape`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let info = self.info(name)?;
        let dtype = match info.dtype {
            safetensors::Dtype::BF16 => Dtype::Bf16,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::F32 => Dtype::F32,
            other => {
                let what = format!("type {other} of {name} in {}", self.name);
                return Err(Error::Unsupported { what, instead: "BF16, F16 and F32 are" });
            }
        };
        if info.shape != shape {
            return Err(Error::Mismatch(format!("{name} in {} has shape {:?}, not {shape:?}", self.name, info.shape)));
        }
        let (rows, start) = (shape[..shape.len() - 1].iter().product(), self.data_start + info.data_offsets.0 as u64);
        Ok(Tensor { file: self.file.clone(), start, dtype, rows, columns: shape[shape.len() - 1] })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.index.info(name).is_some()
    }

    /// A list of I32.
    pub(crate) fn integers(&self, name: &str) -> Result<Vec<i32>, Error> {
        let info = self.info(name)?;
        if info.dtype != safetensors::Dtype::I32 {
            return Err(Error::Mismatch(format!("{name} in {} is {}, not I32", self.name, info.dtype)));
        }
        let (start, end) = info.data_offsets;
        let mut bytes = vec![0; end - start];
        self.file.read_exact_at(&mut bytes, self.data_start + start as u64).map_err(Error::io(self.name.as_ref()))?;
        Ok(bytes.as_chunks().0.iter().map(|bytes| i32::from_le_bytes(*bytes)).collect())
    }

    pub(crate) fn metadata(&self, key: &str) -> Option<&str> {
        self.index.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    fn info(&self, name: &str) -> Result<&safetensors::tensor::TensorInfo, Error> {
        self.index.info(name).ok_or_else(|| Error::Mismatch(format!("{} has no tensor {name}", self.name)))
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

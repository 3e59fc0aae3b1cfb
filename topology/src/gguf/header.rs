//! The header of a GGUF file: its metadata and its index of tensors. Nothing in it is trusted.

use std::collections::HashMap;
use std::io::{ErrorKind, Read};

use baton_wire::TensorEntry;

use crate::{Dtype, Error};

pub const MAGIC: &[u8] = b"GGUF";

/// Several times what the largest models have. They bound the time and memory that a damaged header can take.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_ARRAY_ITEMS: u64 = 1 << 22;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Booleans too.
    Number(f64),
    Text(String),
    Numbers(Vec<f64>),
    Texts(Vec<String>),
}

#[derive(Debug, Default)]
pub struct Metadata(pub HashMap<String, Value>);

impl Metadata {
    pub fn number(&self, key: &str) -> Option<f64> {
        if let Some(Value::Number(number)) = self.0.get(key) { Some(*number) } else { None }
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        if let Some(Value::Text(text)) = self.0.get(key) { Some(text) } else { None }
    }

    pub fn numbers(&self, key: &str) -> &[f64] {
        if let Some(Value::Numbers(numbers)) = self.0.get(key) { numbers } else { &[] }
    }

    pub fn texts(&self, key: &str) -> &[String] {
        if let Some(Value::Texts(texts)) = self.0.get(key) { texts } else { &[] }
    }
}

#[derive(Debug)]
pub struct GgufHeader {
    pub metadata: Metadata,
    /// With their shapes in PyTorch's order.
    pub tensors: HashMap<String, TensorEntry>,
    /// Its own length.
    pub bytes: u64,
}

struct Reader<'a, R> {
    name: &'a str,
    source: R,
    position: u64,
    file_bytes: u64,
    items: u64,
}

impl GgufHeader {
    /// `source` gives the file from its start, and `name` stands for it in errors.
    pub fn read(name: &str, source: impl Read, file_bytes: u64) -> Result<Self, Error> {
        let reader = &mut Reader { name, source, position: 0, file_bytes, items: 0 };
        let start: [u8; 8] = reader.bytes()?;
        crate::reading::refuse_pointer(name, &start)?;
        match (start.starts_with(MAGIC), &start[4..]) {
            (true, [2 | 3, 0, 0, 0]) => {}
            (true, version) => {
                let what = match version {
                    [0, 0, 0, 1..=3] => format!("the big-endian GGUF file {name}"),
                    _ => format!("GGUF version {} of {name}", version[0]),
                };
                return Err(Error::Unsupported { what, instead: "little-endian versions 2 and 3 are" });
            }
            _ => return Err(reader.damaged("it is not a GGUF file")),
        }
        let tensor_count = reader.count("tensors", MAX_ENTRIES)?;
        let key_count = reader.count("keys", MAX_ENTRIES)?;
        let pairs = (0..key_count).map(|_| Ok((reader.text()?, reader.value()?)));
        let metadata = Metadata(pairs.collect::<Result<_, Error>>()?);
        let mut entries = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>, _>>()?;

        let alignment = metadata.number("general.alignment").unwrap_or(32.0) as u32;
        if !alignment.is_power_of_two() {
            return Err(reader.damaged(format!("its alignment is {alignment}")));
        }
        let data = reader.position.next_multiple_of(alignment.into());
        let mut end = 0;
        let mut tensors = HashMap::new();
        entries.sort_by_key(|entry| entry.start);
        for mut entry in entries {
            entry.start = entry.start.saturating_add(data);
            if entry.start < end || tensors.contains_key(&entry.name) {
                return Err(reader.damaged(format!("{:?} has the place or name of another tensor", entry.name)));
            }
            end = entry.start.saturating_add(entry.bytes);
            tensors.insert(entry.name.clone(), entry);
        }
        if end > file_bytes {
            return Err(
                reader.damaged(format!("it is cut short: it has {file_bytes} bytes and its header describes {end}"))
            );
        }
        Ok(Self { metadata, tensors, bytes: reader.position })
    }
}

impl<R: Read> Reader<'_, R> {
    fn damaged(&self, reason: impl Into<String>) -> Error {
        Error::Damaged { file: self.name.into(), reason: reason.into() }
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<(), Error> {
        self.position += out.len() as u64;
        if self.position > MAX_HEADER_BYTES {
            return Err(self.damaged(format!("its header is longer than {MAX_HEADER_BYTES} bytes")));
        }
        self.source.read_exact(out).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => self.damaged("it is cut short within its header"),
            _ => Error::io(self.name.as_ref())(error),
        })
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// Of things that each take at least a byte.
    fn count(&mut self, things: &str, most: u64) -> Result<u64, Error> {
        match u64::from_le_bytes(self.bytes()?) {
            count if count > most => Err(self.damaged(format!("its header claims {count} {things}"))),
            count if self.position + count > self.file_bytes => Err(self.damaged("it is cut short within its header")),
            count => Ok(count),
        }
    }

    fn text(&mut self) -> Result<String, Error> {
        let mut bytes = vec![0; self.count("bytes in a string", MAX_HEADER_BYTES)? as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }

    fn number(&mut self, kind: u32) -> Result<f64, Error> {
        Ok(match kind {
            0 | 7 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => u32::from_le_bytes(self.bytes()?).into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            10 => u64::from_le_bytes(self.bytes()?) as f64,
            11 => i64::from_le_bytes(self.bytes()?) as f64,
            12 => f64::from_le_bytes(self.bytes()?),
            _ => return Err(self.damaged(format!("its header has a value of the unknown kind {kind}"))),
        })
    }

    fn value(&mut self) -> Result<Value, Error> {
        const TEXT: u32 = 8;
        const ARRAY: u32 = 9;
        match u32::from_le_bytes(self.bytes()?) {
            TEXT => self.text().map(Value::Text),
            ARRAY => {
                let kind = u32::from_le_bytes(self.bytes()?);
                let count = self.count("items in an array", MAX_ARRAY_ITEMS - self.items)?;
                self.items += count;
                match kind {
                    TEXT => (0..count).map(|_| self.text()).collect::<Result<_, _>>().map(Value::Texts),
                    _ => (0..count).map(|_| self.number(kind)).collect::<Result<_, _>>().map(Value::Numbers),
                }
            }
            kind => self.number(kind).map(Value::Number),
        }
    }

    fn tensor(&mut self) -> Result<TensorEntry, Error> {
        let name = self.text()?;
        let rank = u32::from_le_bytes(self.bytes()?);
        if name.len() > 256 || !(1..=4).contains(&rank) {
            return Err(self.damaged(format!("a tensor has {rank} dimensions and a name of {} bytes", name.len())));
        }
        let mut shape = (0..rank).map(|_| self.bytes().map(u64::from_le_bytes)).collect::<Result<Vec<_>, _>>()?;
        let dtype = Dtype::of_ggml(u32::from_le_bytes(self.bytes()?), &name, self.name)?;
        let block = dtype.block as u64;
        let start = u64::from_le_bytes(self.bytes()?);
        let bytes = shape.iter().try_fold(dtype.block_bytes as u64, |bytes, &size| bytes.checked_mul(size));
        let bytes = bytes.filter(|_| shape[0].is_multiple_of(block));
        shape.reverse();
        let bytes =
            bytes.ok_or_else(|| self.damaged(format!("{name:?} can't have the shape {shape:?} in {}", dtype.name)))?;
        Ok(TensorEntry {
            stored_name: name.clone(),
            name,
            dtype: dtype.name.into(),
            shape,
            file: 0,
            start,
            bytes: bytes / block,
        })
    }
}

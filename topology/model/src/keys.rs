//! Reading the keys of a `config.json`.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Error;

pub struct Keys<'a>(pub &'a Value);

pub fn invalid(reason: impl ToString) -> Error {
    Error::Config(reason.to_string())
}

impl Keys<'_> {
    /// `names` are the spellings of one key, with `|` between them. Null counts as missing.
    pub fn get<T: DeserializeOwned>(&self, names: &str) -> Result<Option<T>, Error> {
        let found = names.split('|').find(|name| !self.0[name].is_null());
        found.map(|name| T::deserialize(&self.0[name]).map_err(|error| invalid(format!("{name}: {error}")))).transpose()
    }

    pub fn or<T: DeserializeOwned>(&self, names: &str, default: T) -> Result<T, Error> {
        Ok(self.get(names)?.unwrap_or(default))
    }

    /// For a key whose null means none, while its absence means `default`.
    pub fn nullable<T: DeserializeOwned>(&self, name: &str, default: T) -> Result<Option<T>, Error> {
        if self.0.get(name).is_none() { Ok(Some(default)) } else { self.get(name) }
    }

    pub fn need<T: DeserializeOwned>(&self, names: &str) -> Result<T, Error> {
        self.get(names)?.ok_or_else(|| invalid(format!("{} is missing", names.replace('|', " or "))))
    }

    /// Refuses any value of the key but `supported`.
    pub fn only(&self, name: &str, supported: impl Into<Value>, instead: &'static str) -> Result<(), Error> {
        match &self.0[name] {
            value if value.is_null() || *value == supported.into() => Ok(()),
            Value::Object(_) => Err(Error::Unsupported { what: name.into(), instead }),
            value => Err(Error::Unsupported { what: format!("{name} = {value}"), instead }),
        }
    }
}

//! Keeping a stage that has two addresses from being used as two stages.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// The address under which each stage process is in use, by its `incarnation`.
#[derive(Default)]
pub struct Aliases(Mutex<HashMap<u64, Weak<str>>>);

impl Aliases {
    /// The process goes by `address` for as long as the result is kept. The error is the address that it has already.
    pub fn reserve(&self, incarnation: u64, address: &str) -> Result<Arc<str>, Arc<str>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, address| address.strong_count() > 0);
        if let Some(other) = all.get(&incarnation).and_then(Weak::upgrade).filter(|other| **other != *address) {
            return Err(other);
        }
        let address = Arc::from(address);
        all.insert(incarnation, Arc::downgrade(&address));
        Ok(address)
    }
}

//! An answer as a list of blocks, which is how the `messages` and `responses` dialects give it.

use super::reply::new_call_id;
use crate::text::Part;

#[derive(Clone, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

/// Each with its text or its arguments.
#[derive(Default)]
pub struct Blocks(pub Vec<(Kind, String)>);

impl Blocks {
    /// Returns whether the part begins a block, and what it adds to the last one.
    pub fn add(&mut self, part: &Part) -> (bool, String) {
        let (kind, text) = match part {
            Part::Reasoning(text) => (Some(Kind::Reasoning), text.clone()),
            Part::Text(text) => (Some(Kind::Text), text.clone()),
            Part::Call(name) => (Some(Kind::Call { id: new_call_id(), name: name.clone() }), String::new()),
            Part::Arguments(json) => (None, json.clone()),
        };
        let begun = kind.filter(|kind| self.0.last().is_none_or(|(last, _)| last != kind));
        let begins = begun.is_some();
        self.0.extend(begun.map(|kind| (kind, String::new())));
        self.0.last_mut().into_iter().for_each(|(_, all)| *all += &text);
        (begins, text)
    }
}

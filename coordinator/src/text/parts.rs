//! What an answer is made of: reasoning, text and tool calls.

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Text(String),
    /// A call to the tool of this name begins.
    Call(String),
    /// More of the latest call's JSON.
    Arguments(String),
}

/// In the order that they were written. None is empty, and neighbours of one kind are joined.
#[derive(Clone, Debug, Default)]
pub struct Parts(Vec<Part>);

impl Parts {
    pub fn add(&mut self, part: Part) {
        match (self.0.last_mut(), part) {
            (_, Part::Reasoning(more) | Part::Text(more) | Part::Arguments(more)) if more.is_empty() => {}
            (Some(Part::Reasoning(text)), Part::Reasoning(more))
            | (Some(Part::Text(text)), Part::Text(more))
            | (Some(Part::Arguments(text)), Part::Arguments(more)) => *text += &more,
            (_, part) => self.0.push(part),
        }
    }

    pub fn text(&self) -> String {
        self.iter().filter_map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None }).collect()
    }
}

impl std::ops::Deref for Parts {
    type Target = [Part];

    fn deref(&self) -> &[Part] {
        &self.0
    }
}

impl IntoIterator for Parts {
    type Item = Part;
    type IntoIter = std::vec::IntoIter<Part>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

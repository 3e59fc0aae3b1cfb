//! Looking for marks, such as stop strings and tags, in text that arrives in pieces.
//!
//! Both tools here let their callers put aside all but a short end of the text, so that no piece is searched twice.

/// How much of `text` is known to come before any of `marks`, and the mark that follows it if that is whole.
pub fn find<'a>(text: &str, marks: &'a [impl AsRef<str>]) -> (usize, Option<&'a str>) {
    let whole = marks.iter().map(AsRef::as_ref).filter_map(|mark| Some((text.find(mark)?, Some(mark)))).min();
    whole.unwrap_or_else(|| (unfinished(text, marks), None))
}

/// Where the longest end of `text` starts that may yet become one of `marks`.
pub fn unfinished(text: &str, marks: &[impl AsRef<str>]) -> usize {
    let may_begin = |&start: &usize| marks.iter().any(|mark| mark.as_ref().starts_with(&text[start..]));
    text.char_indices().map(|(start, _)| start).find(may_begin).unwrap_or(text.len())
}

/// White space at the end of a text, which is held back since it is dropped if a mark follows.
#[derive(Default)]
pub struct Gap(String);

impl Gap {
    /// Returns what is no longer at the end.
    pub fn push(&mut self, text: &str) -> String {
        let (words, space) = text.split_at(text.trim_end().len());
        let ready = if words.is_empty() { String::new() } else { self.take() + words };
        self.0 += space;
        ready
    }

    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.0)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

//! The sizes and options of one pipeline's scheduler.

use super::{Speculate, WindowCache};

#[derive(Clone, Debug)]
pub struct Settings {
    pub kv_pages: usize,
    /// If the model has sliding-window layers. It then has no recurrent ones.
    pub window_cache: Option<WindowCache>,
    /// Zero unless the model has recurrent layers.
    pub state_slots: usize,
    pub max_model_len: usize,
    pub max_sequences: usize,
    pub max_step_tokens: usize,
    pub prefix_cache: bool,
    pub speculate: Speculate,
    /// How far the modes that always draft do so, and the longest chain that `Auto` plans for.
    pub draft_tokens: Option<u8>,
    /// Whether the terminal stage has an MTP head.
    pub mtp_head: bool,
    /// Whether the model's layers allow a window to have alternatives.
    pub verifies_trees: bool,
    pub encoder: Option<EncoderLimits>,
    pub adapter_slots: usize,
}

/// The most tokens of a source, and of what follows it. A model with no decoder has none of those.
#[derive(Clone, Copy, Debug)]
pub struct EncoderLimits {
    pub source: usize,
    pub decoder: usize,
}

impl Settings {
    pub(super) fn max_running(&self) -> usize {
        self.max_sequences.min(self.max_step_tokens)
    }

    pub(super) fn longest_span(&self) -> usize {
        let longest = self.max_model_len.min(self.kv_pages * baton_wire::PAGE_TOKENS);
        // An encoder's steps are filled with many short spans.
        if self.encoder.is_some() { self.max_step_tokens } else { self.max_step_tokens.min(longest) }
    }
}

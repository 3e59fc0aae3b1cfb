//! Turning tokens into text one at a time, holding back the bytes of a character until it is whole.

use baton_wire::Token;

use super::Text;

pub struct Decoder {
    pending: Vec<u8>,
    at_start: bool,
}

impl Decoder {
    /// At the start of a text, the space that SentencePiece puts before every first word is dropped.
    pub fn new(at_start: bool) -> Self {
        Self { pending: Vec::new(), at_start }
    }

    pub fn push(&mut self, text: &Text, token: Token, keep_special: bool) -> String {
        let token_table = &text.token_table;
        let mut bytes = token_table.bytes(token);
        let special = token_table.is_special(token);
        if !special && std::mem::take(&mut self.at_start) && token_table.pads_first_word() {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.push_bytes(if special && !keep_special { &[] } else { bytes })
    }

    fn push_bytes(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let rest = self.pending.split_off(self.pending.len() - if unfinished { tail.len() } else { 0 });
        String::from_utf8_lossy(&std::mem::replace(&mut self.pending, rest)).into_owned()
    }

    /// A replacement character if the text ends within a character.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn bytes_decode_alike_however_they_are_cut(text in ".{0,12}", junk: [u8; 3], at: usize, size in 1..5usize) {
            let mut bytes = text.into_bytes();
            let at = at % (bytes.len() + 1);
            bytes.splice(at..at, junk);
            let mut decoder = Decoder::new(false);
            let pieces: String = bytes.chunks(size).map(|chunk| decoder.push_bytes(chunk)).collect();
            prop_assert_eq!(pieces + &decoder.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}

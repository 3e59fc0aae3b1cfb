//! Drafts from a sequence's own history: what followed the last time that it ended like this.

use std::collections::HashMap;

use baton_wire::Token;

/// Both bound the work for one draft, however long or repetitive the sequence is.
const MAX_CANDIDATES: usize = 16;
const MAX_MATCH: usize = 32;

/// Finds earlier occurrences of a pair of tokens. Position 0 stands for none.
#[derive(Default)]
pub struct SuffixIndex {
    /// The position after the latest occurrence of each pair.
    latest: HashMap<[Token; 2], u32>,
    /// For each position, the previous one that follows the same pair.
    earlier: Vec<u32>,
}

pub struct Match {
    /// How many tokens at the end of the sequence occurred before.
    pub length: usize,
    pub drafts: Vec<Token>,
}

impl SuffixIndex {
    /// The longest earlier match of the end of `tokens` followed by `ahead`, with `count` tokens of what came next.
    /// `tokens` may only grow from call to call.
    pub fn find(&mut self, tokens: &[Token], ahead: &[Token], count: usize) -> Option<Match> {
        for position in self.earlier.len()..tokens.len() {
            let pair = tokens[..position].last_chunk().copied();
            self.earlier.push(pair.and_then(|pair| self.latest.insert(pair, position as u32)).unwrap_or(0));
        }
        let end = tokens.len() + ahead.len();
        let at = |position: usize| *tokens.get(position).unwrap_or_else(|| &ahead[position - tokens.len()]);
        let latest = *self.latest.get(&[at(end.checked_sub(2)?), at(end - 1)])? as usize;
        let candidates =
            std::iter::successors(Some(latest), |&next| Some(self.earlier[next] as usize).filter(|&next| next > 0));
        let length =
            |next: usize| (1..=next.min(MAX_MATCH)).take_while(|back| at(next - back) == at(end - back)).count();
        let (length, next) = candidates.take(MAX_CANDIDATES).map(|next| (length(next), next)).max()?;
        // A continuation that reaches the end goes round again, as a repeating pattern would.
        Some(Match { length, drafts: (next..end).cycle().take(count).map(at).collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(text: &str) -> Vec<Token> {
        text.chars().map(|letter| Token(letter.into())).collect()
    }

    fn find(text: &str, ahead: &str) -> Option<(usize, Vec<Token>)> {
        SuffixIndex::default().find(&tokens(text), &tokens(ahead), 4).map(|found| (found.length, found.drafts))
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(find("xabc1234 ybc5678 zabc", ""), Some((3, tokens("1234"))));
        assert_eq!(find("ab1234,ab5678;ab", ""), Some((2, tokens("5678"))));
    }

    #[test]
    fn patterns_repeat_and_drafts_in_flight_count_as_text() {
        assert_eq!(find("ababa", ""), Some((3, tokens("baba"))));
        assert_eq!(find("abcdefgh ab", "cd"), Some((4, tokens("efgh"))));
    }

    #[test]
    fn one_token_is_no_match() {
        assert_eq!([find("a", ""), find("ab", ""), find("abcb", "")], [None, None, None]);
    }
}

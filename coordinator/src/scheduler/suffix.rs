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
    latest: HashMap<u64, u32>,
    /// For each position up to the end, the previous one that follows the same pair.
    earlier: Vec<u32>,
    /// Of the end.
    found: Option<Match>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Match {
    /// How many tokens at the end of the sequence occurred before.
    pub length: usize,
    /// The position after them.
    next: usize,
}

impl Match {
    /// What came next. A continuation that reaches the end goes round again, as a repeating pattern would.
    pub fn drafts(self, tokens: &[Token], ahead: &[Token]) -> impl Iterator<Item = Token> + Clone {
        (self.next..tokens.len() + ahead.len()).cycle().map(|position| at(tokens, ahead, position))
    }
}

fn at(tokens: &[Token], ahead: &[Token], position: usize) -> Token {
    *tokens.get(position).unwrap_or_else(|| &ahead[position - tokens.len()])
}

fn pair_before(tokens: &[Token], ahead: &[Token], position: usize) -> Option<u64> {
    let token = |position| u64::from(at(tokens, ahead, position).0);
    Some(token(position.checked_sub(2)?) << 32 | token(position - 1))
}

impl SuffixIndex {
    /// The longest earlier match of the end of `tokens` followed by `ahead`. `tokens` may only grow from call to call.
    pub fn find(&mut self, tokens: &[Token], ahead: &[Token]) -> Option<Match> {
        if self.earlier.len() <= tokens.len() {
            for position in self.earlier.len()..=tokens.len() {
                let pair = pair_before(tokens, &[], position);
                self.earlier.push(pair.and_then(|pair| self.latest.insert(pair, position as u32)).unwrap_or(0));
            }
            self.found = self.longest(tokens, &[], self.earlier[tokens.len()]);
        }
        if ahead.is_empty() {
            return self.found;
        }
        self.longest(tokens, ahead, *self.latest.get(&pair_before(tokens, ahead, tokens.len() + ahead.len())?)?)
    }

    fn longest(&self, tokens: &[Token], ahead: &[Token], latest: u32) -> Option<Match> {
        let end = tokens.len() + ahead.len();
        let at = |position| at(tokens, ahead, position);
        let candidates = std::iter::successors(Some(latest as usize), |&next| Some(self.earlier[next] as usize));
        let length =
            |next: usize| (1..=next.min(MAX_MATCH)).take_while(|back| at(next - back) == at(end - back)).count();
        candidates
            .take_while(|&next| next > 0)
            .take(MAX_CANDIDATES)
            .map(|next| Match { length: length(next), next })
            .max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(text: &str) -> Vec<Token> {
        text.chars().map(|letter| Token(letter.into())).collect()
    }

    fn find(text: &str, ahead: &str) -> Option<(usize, Vec<Token>)> {
        let text = tokens(text);
        let ahead = tokens(ahead);
        let mut index = SuffixIndex::default();
        // As a sequence does, which is looked at while it grows.
        (0..text.len()).step_by(3).for_each(|length| _ = index.find(&text[..length], &[]));
        index.find(&text, &ahead).map(|found| (found.length, found.drafts(&text, &ahead).take(4).collect()))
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

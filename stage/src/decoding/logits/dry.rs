//! DRY, "don't repeat yourself": a penalty on each token that would carry on a repeat of earlier text.

use std::collections::BTreeMap;

use baton_wire::{Dry, Token};

/// Longer repeats count as this long, which keeps the search linear. With usual settings the penalty is by then a ban.
const LONGEST_REPEAT: usize = 64;

pub fn penalties(dry: &Dry, tokens: &[Token]) -> impl Iterator<Item = (Token, f32)> {
    let tokens = &tokens[tokens.len().saturating_sub(dry.window as usize)..];
    let joins = |token: &&Token| dry.breakers.binary_search(token).is_err();
    let ending: Vec<_> = tokens.iter().rev().take(LONGEST_REPEAT).take_while(joins).collect();
    let mut longest = BTreeMap::new();
    for (position, next) in tokens.iter().enumerate() {
        let length =
            tokens[..position].iter().rev().zip(&ending).take_while(|(earlier, last)| earlier == *last).count();
        if length >= dry.allowed_length.max(1) as usize && joins(&next) {
            let record = longest.entry(*next).or_insert(length);
            *record = length.max(*record);
        }
    }
    let penalty = |length: usize| dry.multiplier * libm::powf(dry.base, length as f32 - dry.allowed_length as f32);
    longest.into_iter().map(move |(token, length)| (token, penalty(length)))
}

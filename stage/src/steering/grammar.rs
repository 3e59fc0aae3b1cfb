//! Compiling grammars against the model's vocabulary.

use std::sync::Arc;

use baton_wire::Lexicon;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::{Error, require};

pub struct Grammars {
    factory: ParserFactory,
    /// The choices of a request come one after another, all with the same grammar.
    last: Option<(String, Arc<Matcher>)>,
}

impl Grammars {
    pub fn new(Lexicon { tokens, end_tokens }: &Lexicon, vocab: usize) -> Result<Self, Error> {
        let ends: Vec<_> = end_tokens.iter().map(|token| token.0).collect();
        let fits = tokens.len() == vocab && !ends.is_empty() && ends.iter().all(|&end| (end as usize) < vocab);
        require(fits, "a lexicon of another model")?;
        let trie = TokTrie::from(&TokRxInfo::new(vocab as u32, ends[0]), tokens).with_eos_tokens(&ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory =
            ParserFactory::new_simple(&environment).map_err(|_| Error::Protocol("an unusable lexicon"))?;
        // Its own reports quote the answer, which no log may hold.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, last: None })
    }

    /// At the grammar's start. Run only deep clones of it: others share its lexer, with its limits and its errors.
    pub fn matcher(&mut self, grammar: &str) -> Arc<Matcher> {
        self.last.take_if(|(last, _)| last != grammar);
        let compile = || Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(grammar.into())));
        self.last.get_or_insert_with(|| (grammar.into(), compile().into())).1.clone()
    }
}

//! KV pages: who holds them, and the prefix cache that keeps full ones after their holders have gone.

use std::collections::{BTreeMap, HashMap};

use baton_wire::{PAGE_TOKENS, PageId, Token};

/// Stands for a whole cached prefix. It is never reused, so an evicted page's descendants can't be reached by mistake.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Prefix(u64);

impl Prefix {
    /// The empty one of a namespace. The others are counted from 1, and never come to the top bit.
    fn root(namespace: u64) -> Self {
        Self(namespace | 1 << 63)
    }
}

/// A page's tokens, and what came before them. Being the map's key, it is compared in full on a hit.
type Key = (Prefix, [Token; PAGE_TOKENS]);

/// One sequence's pages, in order.
#[derive(Default)]
pub struct PageTable {
    ids: Vec<PageId>,
    /// How many of them the cache knows the contents of, and the prefix that those make.
    published: usize,
    prefix: Prefix,
}

impl PageTable {
    pub fn ids(&self) -> &[PageId] {
        &self.ids
    }

    pub fn published(&self) -> usize {
        self.published
    }

    pub fn prefix(&self) -> Prefix {
        self.prefix
    }
}

#[derive(Clone, Default)]
struct Page {
    holders: u32,
    key: Option<Key>,
    /// Its place in `idle`, while it is there.
    idle_since: u64,
}

pub struct Pages {
    pages: Vec<Page>,
    /// A stack, so that stages touch no more memory than they must.
    free: Vec<PageId>,
    /// Cached pages that nobody holds, least recently used first.
    idle: BTreeMap<u64, PageId>,
    cache: HashMap<Key, (PageId, Prefix)>,
    clock: u64,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        let free = (0..count as u32).rev().map(PageId).collect();
        Self { pages: vec![Page::default(); count], free, idle: BTreeMap::new(), cache: HashMap::new(), clock: 0 }
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    /// The cached pages that `tokens` begin with, each with the prefix that it ends.
    pub fn lookup(&self, namespace: u64, tokens: &[Token]) -> impl Iterator<Item = (PageId, Prefix)> {
        tokens.as_chunks().0.iter().scan(Prefix::root(namespace), |prefix, tokens| {
            self.cache.get(&(*prefix, *tokens)).copied().inspect(|entry| *prefix = entry.1)
        })
    }

    /// Pages for `length` tokens, with as much of `prefix` as the cache has, and how many tokens that is.
    /// `None` if it would leave fewer than `headroom` pages.
    pub fn acquire(
        &mut self,
        namespace: u64,
        prefix: &[Token],
        length: usize,
        headroom: usize,
    ) -> Option<(PageTable, usize)> {
        let mut table = PageTable { prefix: Prefix::root(namespace), ..PageTable::default() };
        for (page, prefix) in self.lookup(namespace, prefix) {
            table.ids.push(page);
            (table.published, table.prefix) = (table.ids.len(), prefix);
        }
        let shared = table.ids.iter().filter(|page| self.pages[page.0 as usize].holders > 0).count();
        if length.div_ceil(PAGE_TOKENS) - shared + headroom > self.available() {
            return None;
        }
        for id in &table.ids {
            let page = &mut self.pages[id.0 as usize];
            if page.holders == 0 {
                self.idle.remove(&page.idle_since);
            }
            page.holders += 1;
        }
        self.grow(&mut table, length);
        let cached = table.published * PAGE_TOKENS;
        Some((table, cached))
    }

    /// Extends `table` towards `length` tokens, as far as pages last. Returns the tokens that it then covers.
    pub fn grow(&mut self, table: &mut PageTable, length: usize) -> usize {
        while table.ids.len() * PAGE_TOKENS < length
            && let Some(id) = self.free.pop().or_else(|| self.idle.pop_first().map(|(_, id)| id))
        {
            let page = &mut self.pages[id.0 as usize];
            if let Some(key) = page.key.take() {
                self.cache.remove(&key);
            }
            page.holders = 1;
            table.ids.push(id);
        }
        table.ids.len() * PAGE_TOKENS
    }

    /// Enters the pages that `computed` fills. Each of those slots must have been computed from a committed token.
    pub fn publish(&mut self, table: &mut PageTable, computed: &[Token]) {
        for (tokens, &id) in computed.as_chunks().0.iter().zip(&table.ids).skip(table.published) {
            let key = (table.prefix, *tokens);
            let entry = self.cache.entry(key).or_insert_with(|| {
                self.pages[id.0 as usize].key = Some(key);
                self.clock += 1;
                (id, Prefix(self.clock))
            });
            table.prefix = entry.1;
            table.published += 1;
        }
    }

    pub fn release(&mut self, table: PageTable) {
        // Last first, so that a prefix is evicted from its end.
        for id in table.ids.into_iter().rev() {
            let page = &mut self.pages[id.0 as usize];
            page.holders -= 1;
            if page.holders == 0 && page.key.is_some() {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            } else if page.holders == 0 {
                self.free.push(id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(pages: &[u32]) -> Vec<Token> {
        pages.iter().flat_map(|&token| [Token(token); PAGE_TOKENS]).collect()
    }

    /// Runs a sequence to its end, and returns how many of its pages were cached.
    fn run(pages: &mut Pages, content: &[u32]) -> usize {
        let tokens = text(content);
        let (mut table, cached) = pages.acquire(0, &tokens, tokens.len(), 0).unwrap();
        pages.publish(&mut table, &tokens);
        pages.release(table);
        cached / PAGE_TOKENS
    }

    #[test]
    fn a_page_is_shared_only_after_the_same_prefix() {
        let mut pages = Pages::new(16);
        assert_eq!([[1, 2, 3], [1, 2, 4], [2, 2, 3], [1, 2, 3]].map(|content| run(&mut pages, &content)), [0, 2, 0, 3]);
        assert_eq!(pages.available(), 16);
    }

    #[test]
    fn the_least_recent_prefix_is_evicted_from_its_end() {
        let mut pages = Pages::new(4);
        for content in [&[1, 2][..], &[3, 4], &[5]] {
            run(&mut pages, content);
        }
        assert_eq!((run(&mut pages, &[3, 4]), run(&mut pages, &[1, 2])), (2, 1));
    }

    #[test]
    fn held_pages_are_never_evicted_and_a_refusal_takes_nothing() {
        let mut pages = Pages::new(3);
        let (mut table, _) = pages.acquire(0, &[], 2 * PAGE_TOKENS, 0).unwrap();
        pages.publish(&mut table, &text(&[1, 2]));
        assert!(pages.acquire(0, &text(&[1]), 3 * PAGE_TOKENS, 0).is_none());
        assert!(pages.acquire(0, &[], 1, 1).is_none());
        let (sharer, _) = pages.acquire(0, &text(&[1, 2]), 3 * PAGE_TOKENS, 0).unwrap();
        assert_eq!(pages.grow(&mut table, 100), 2 * PAGE_TOKENS);
        pages.release(table);
        assert_eq!(pages.available(), 0);
        pages.release(sharer);
        assert_eq!(pages.available(), 3);
    }
}

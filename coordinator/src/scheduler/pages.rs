//! KV pages: who holds them, and the prefix cache that keeps full ones after their holders have gone.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_wire::{Alternative, Block, BlockKind, Command, ContentId, PAGE_TOKENS, PageId, Sealed, Token, WindowPages};
use ring::digest::{Context, SHA256};
use rkyv::{Archive, Deserialize, Serialize};

use super::Settings;
use super::pool::Pool;
use super::sliding::{SlidingPages, WindowCache};

/// A page's tokens, and what came before them. Being the map's key, it is compared in full on a hit.
type PageKey = (ContentId, [Token; PAGE_TOKENS]);

/// The content of an empty prefix. Pipelines have the same `lineage` if they compute the same bits.
fn root(lineage: u64, namespace: u64) -> ContentId {
    ContentId((u128::from(lineage) << 64 | u128::from(namespace)).to_le_bytes())
}

/// Clients choose what is hashed, so the hash is a cryptographic one.
pub fn digest(parts: &[&[u8]]) -> ContentId {
    let mut context = Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    ContentId(context.finish().as_ref().as_chunks().0[0])
}

/// That of the page with this key.
fn content((prefix, tokens): &PageKey) -> ContentId {
    digest(&[&prefix.0, tokens.map(|token| token.0.to_le_bytes()).as_flattened()])
}

/// That of a sequence's page with this `number`, which may lack some of its `tokens`.
fn key(prefix: ContentId, marks: &[Mark], number: usize, tokens: &[Token]) -> PageKey {
    let own = marks.iter().filter(|mark| mark.position / PAGE_TOKENS == number);
    let prefix = own.fold(prefix, |prefix, mark| digest(&[&prefix.0, &mark.position.to_le_bytes(), &mark.content.0]));
    (prefix, std::array::from_fn(|slot| tokens.get(slot).copied().unwrap_or(Token(u32::MAX))))
}

/// Something besides tokens that decides a sequence's pages from a position on.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Mark {
    pub position: usize,
    pub content: ContentId,
}

/// With its tokens, all that a sequence's pages are found by.
#[derive(Default)]
pub struct Identity {
    pub namespace: u64,
    pub marks: Arc<[Mark]>,
    /// So many first tokens come from the cache together or not at all.
    pub indivisible: usize,
}

/// The most pages that are cached though they are not full.
const MAX_TAILS: usize = 512;

/// One sequence's pages, in order.
#[derive(Default)]
pub struct PageTable {
    ids: Vec<PageId>,
    /// How many of them the cache knows the contents of, and the prefix that those make.
    published: usize,
    prefix: ContentId,
    marks: Arc<[Mark]>,
    window: Option<WindowPages>,
}

impl PageTable {
    pub fn ids(&self) -> &[PageId] {
        &self.ids
    }

    pub fn window(&self) -> Option<&WindowPages> {
        self.window.as_ref()
    }

    pub fn published(&self) -> usize {
        self.published
    }

    pub fn prefix(&self) -> ContentId {
        self.prefix
    }
}

pub struct Pages {
    /// For full attention. In a model with none they take no memory, and only give the prefixes their identities.
    full: Pool<PageKey>,
    sliding: Option<SlidingPages>,
    /// The keys of the pages that were left part full, oldest first.
    tails: VecDeque<PageKey>,
    /// As in [`root`].
    pub lineage: u64,
}

impl Pages {
    pub fn new(count: usize, window: Option<WindowCache>) -> Self {
        Self { full: Pool::new(count), sliding: window.map(SlidingPages::new), tails: VecDeque::new(), lineage: 0 }
    }

    pub fn available(&self) -> usize {
        self.full.available()
    }

    /// The pages that sequences hold, of those for full attention and of those for sliding windows.
    pub fn used(&self) -> [usize; 2] {
        [self.full.used(), self.sliding.as_ref().map_or(0, |sliding| sliding.pool.used())]
    }

    /// The share that sequences hold of whichever is fuller.
    pub fn usage(&self) -> f64 {
        let sizes = [self.full.size(), self.sliding.as_ref().map_or(0, |sliding| sliding.pool.size())];
        self.used().into_iter().zip(sizes).map(|(used, size)| used as f64 / size.max(1) as f64).fold(0.0, f64::max)
    }

    /// The cached pages that `tokens` begin with, and the prefix that each ends.
    pub fn lookup(&self, identity: &Identity, tokens: &[Token]) -> (Vec<PageId>, Vec<ContentId>) {
        let pages = tokens.chunks_exact(PAGE_TOKENS).enumerate();
        let entries = pages.scan(root(self.lineage, identity.namespace), |prefix, (number, tokens)| {
            self.full.lookup(&key(*prefix, &identity.marks, number, tokens)).inspect(|entry| *prefix = entry.1)
        });
        let (mut ids, mut prefixes): (Vec<_>, Vec<_>) = entries.unzip();
        if ids.len() * PAGE_TOKENS < identity.indivisible {
            return Default::default();
        }
        if let Some(sliding) = &self.sliding {
            prefixes.truncate(sliding.usable(&prefixes));
            ids.truncate(prefixes.len());
        }
        (ids, prefixes)
    }

    /// Pages for `length` tokens, with as much of `prefix` as the cache has, and how many tokens that is.
    /// `None` if it would leave fewer than `headroom` pages.
    pub fn acquire(
        &mut self,
        identity: &Identity,
        prefix: &[Token],
        length: usize,
        headroom: usize,
    ) -> Option<(PageTable, usize)> {
        let (ids, prefixes) = self.lookup(identity, prefix);
        if !self.full.has_room(length.div_ceil(PAGE_TOKENS), &ids, headroom) {
            return None;
        }
        let window = match &mut self.sliding {
            Some(sliding) => Some(sliding.acquire(&prefixes, length, headroom)?),
            None => None,
        };
        ids.iter().for_each(|&id| self.full.hold(id));
        let mut cached = ids.len() * PAGE_TOKENS;
        let last = prefixes.last().copied().unwrap_or(root(self.lineage, identity.namespace));
        let mut table = PageTable { published: ids.len(), ids, prefix: last, marks: identity.marks.clone(), window };
        if (1..PAGE_TOKENS).contains(&(prefix.len() - cached))
            && let Some(tail) = self.full.take_idle(&key(last, &table.marks, table.published, &prefix[cached..]))
        {
            table.ids.push(tail);
            cached = prefix.len();
        }
        self.grow_full(&mut table, length);
        Some((table, cached))
    }

    /// For a sequence that is about to end, and has published the rest of `computed`: its last page is left to the
    /// first sequence that goes on from just there. Models with sliding windows compute that page again.
    pub fn leave_tail(&mut self, table: &PageTable, computed: &[Token]) {
        let rest = &computed[table.published * PAGE_TOKENS..];
        if rest.is_empty() || self.sliding.is_some() {
            return;
        }
        let key = key(table.prefix, &table.marks, table.published, rest);
        self.full.cache(table.ids[table.published], key, content(&key));
        self.tails.push_back(key);
        self.drop_tails(MAX_TAILS);
    }

    fn drop_tails(&mut self, kept: usize) {
        for key in self.tails.drain(..self.tails.len().saturating_sub(kept)) {
            self.full.lookup(&key).into_iter().for_each(|(id, _)| self.full.forget(id));
        }
    }

    /// Extends `table` towards `length` tokens, as far as pages last. Returns the tokens that it then covers.
    pub fn grow(&mut self, table: &mut PageTable, length: usize) -> usize {
        self.grow_full(table, length).min(self.grow_window(table, length, 0))
    }

    fn grow_full(&mut self, table: &mut PageTable, length: usize) -> usize {
        while table.ids.len() * PAGE_TOKENS < length
            && let Some(id) = self.full.take()
        {
            table.ids.push(id);
        }
        table.ids.len() * PAGE_TOKENS
    }

    /// The same for a prompt, which has had its other pages from the start. It leaves `headroom` pages.
    pub fn grow_window(&mut self, table: &mut PageTable, length: usize, headroom: usize) -> usize {
        let both = self.sliding.as_mut().zip(table.window.as_mut());
        both.map_or(usize::MAX, |(sliding, window)| sliding.grow(window, length, headroom))
    }

    /// A page of each kind for an alternative to a draft, if that leaves `headroom` of them.
    pub fn take_spare(&mut self, headroom: usize) -> Option<(PageId, Option<PageId>)> {
        let pools = [self.full.available()].into_iter().chain(self.sliding.as_ref().map(|it| it.pool.available()));
        if pools.min()? <= headroom {
            return None;
        }
        Some((self.full.take()?, self.sliding.as_mut().and_then(|sliding| sliding.pool.take())))
    }

    /// The alternative at `position` was accepted. Its pages join the table, and it is left with those that they replace.
    pub fn adopt(table: &mut PageTable, position: usize, alternative: &mut Alternative) {
        std::mem::swap(&mut table.ids[position / PAGE_TOKENS], &mut alternative.page);
        if let Some((window, page)) = table.window.as_mut().zip(alternative.window_page.as_mut()) {
            std::mem::swap(window.page_mut(position / PAGE_TOKENS), page);
        }
    }

    pub fn release_spare(&mut self, alternative: &Alternative) {
        self.full.release(alternative.page);
        if let Some((sliding, page)) = self.sliding.as_mut().zip(alternative.window_page) {
            sliding.pool.release(page);
        }
    }

    /// No token before `position` will be computed again.
    pub fn slide(&mut self, table: &mut PageTable, position: usize) {
        if let Some((sliding, window)) = self.sliding.as_mut().zip(table.window.as_mut()) {
            sliding.slide(window, position);
        }
    }

    /// Enters the pages that `computed` fills. Each of those slots must have been computed from a committed token.
    pub fn publish(&mut self, table: &mut PageTable, computed: &[Token]) {
        for (tokens, &id) in computed.chunks_exact(PAGE_TOKENS).zip(&table.ids).skip(table.published) {
            let key = key(table.prefix, &table.marks, table.published, tokens);
            table.prefix = content(&key);
            self.full.publish(id, key, table.prefix);
            if let Some((sliding, window)) = self.sliding.as_mut().zip(table.window.as_ref()) {
                sliding.publish(window, table.published, table.prefix);
            }
            table.published += 1;
        }
    }

    /// For a sequence that shares none of its pages, and has ended.
    pub fn unpublish(&mut self, table: &PageTable) {
        table.ids.iter().for_each(|&id| self.full.unpublish(id));
        if let Some((sliding, window)) = self.sliding.as_mut().zip(table.window.as_ref()) {
            window.ids.iter().for_each(|&id| sliding.pool.unpublish(id));
        }
    }

    /// Changes to the caches of a new pipeline. Returns the pages of each that it inherits, latest first.
    pub fn succeed(&mut self, settings: &Settings) -> [Vec<Sealed>; 2] {
        self.drop_tails(0);
        let (full, inherited) = self.full.successor(BlockKind::Page, settings.kv_pages);
        self.full = full;
        let mut lists = [inherited, Vec::new()];
        let old = self.sliding.take().map_or(Pool::new(0), |sliding| sliding.pool);
        self.sliding = settings.window_cache.map(|WindowCache { window, pages }| {
            let (pool, inherited) = old.successor(BlockKind::WindowPage, pages);
            lists[1] = inherited;
            SlidingPages { window, pool }
        });
        lists
    }

    /// Caches these tokens as if a sequence had just computed them, if there is room.
    pub fn expect(&mut self, identity: &Identity, tokens: &[Token]) {
        let Some((mut table, cached)) = self.acquire(identity, tokens, tokens.len(), 0) else { return };
        for end in (cached + PAGE_TOKENS..=tokens.len()).step_by(PAGE_TOKENS) {
            if self.grow(&mut table, end) < end {
                break;
            }
            self.publish(&mut table, &tokens[..end]);
            self.slide(&mut table, end);
        }
        self.release(table);
    }

    pub fn forget(&mut self, Block { kind, index }: Block) {
        match &mut self.sliding {
            Some(sliding) if kind == BlockKind::WindowPage => sliding.pool.forget(PageId(index)),
            _ => self.full.forget(PageId(index)),
        }
    }

    pub fn set_mirror_share(&mut self, share: f64) {
        self.full.set_mirror_share(share);
        self.sliding.iter_mut().for_each(|sliding| sliding.pool.set_mirror_share(share));
    }

    /// Adds what the stages have yet to be told about the pages.
    pub fn give_commands(&mut self, commands: &mut Vec<Command>) {
        commands.append(&mut self.full.commands);
        self.sliding.iter_mut().for_each(|sliding| commands.append(&mut sliding.pool.commands));
    }

    pub fn release(&mut self, table: PageTable) {
        // Last first, so that a prefix is evicted from its end.
        table.ids.into_iter().rev().for_each(|id| self.full.release(id));
        if let Some((sliding, window)) = self.sliding.as_mut().zip(table.window) {
            sliding.release(window);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(namespace: u64) -> Identity {
        Identity { namespace, ..Identity::default() }
    }

    fn text(pages: &[u32]) -> Vec<Token> {
        pages.iter().flat_map(|&token| [Token(token); PAGE_TOKENS]).collect()
    }

    /// Runs a sequence to its end, and returns how many of its pages were cached.
    fn run(pages: &mut Pages, content: &[u32]) -> usize {
        let tokens = text(content);
        let (mut table, cached) = pages.acquire(&named(0), &tokens, tokens.len(), 0).unwrap();
        pages.publish(&mut table, &tokens);
        pages.release(table);
        cached / PAGE_TOKENS
    }

    #[test]
    fn a_page_is_shared_only_after_the_same_prefix() {
        let mut pages = Pages::new(16, None);
        assert_eq!([[1, 2, 3], [1, 2, 4], [2, 2, 3], [1, 2, 3]].map(|content| run(&mut pages, &content)), [0, 2, 0, 3]);
        assert_eq!(pages.available(), 16);
    }

    #[test]
    fn the_least_recent_prefix_is_evicted_from_its_end() {
        let mut pages = Pages::new(4, None);
        for content in [&[1, 2][..], &[3, 4], &[5]] {
            run(&mut pages, content);
        }
        assert_eq!((run(&mut pages, &[3, 4]), run(&mut pages, &[1, 2])), (2, 1));
    }

    #[test]
    fn a_prefix_is_used_only_as_far_as_its_window_is_still_cached() {
        let mut pages = Pages::new(64, Some(WindowCache { window: 2 * PAGE_TOKENS, pages: 4 }));
        let tokens = text(&[1, 2, 3, 4, 5, 6]);
        let (mut table, _) = pages.acquire(&named(0), &[], tokens.len(), 0).unwrap();
        for end in (1..=6).map(|count| count * PAGE_TOKENS) {
            assert!(pages.grow(&mut table, end) >= end);
            pages.publish(&mut table, &tokens[..end]);
            pages.slide(&mut table, end);
        }
        assert_eq!(pages.used(), [6, 2]);
        pages.release(table);
        // The first two pages have been written over.
        let usable = [1, 2, 3, 4, 5, 6].map(|count| pages.lookup(&named(0), &tokens[..count * PAGE_TOKENS]).0.len());
        assert_eq!(usable, [0, 0, 0, 4, 5, 6]);
    }

    #[test]
    fn held_pages_are_never_evicted_and_a_refusal_takes_nothing() {
        let mut pages = Pages::new(3, None);
        let (mut table, _) = pages.acquire(&named(0), &[], 2 * PAGE_TOKENS, 0).unwrap();
        pages.publish(&mut table, &text(&[1, 2]));
        assert!(pages.acquire(&named(0), &text(&[1]), 3 * PAGE_TOKENS, 0).is_none());
        assert!(pages.acquire(&named(0), &[], 1, 1).is_none());
        let (sharer, _) = pages.acquire(&named(0), &text(&[1, 2]), 3 * PAGE_TOKENS, 0).unwrap();
        assert_eq!(pages.grow(&mut table, 100), 2 * PAGE_TOKENS);
        pages.release(table);
        assert_eq!(pages.available(), 0);
        pages.release(sharer);
        assert_eq!(pages.available(), 3);
    }
}

//! A pool of pages with counted holders. A page that has a key stays cached after they have gone, until it is needed.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use baton_wire::PageId;

/// Stands for a whole cached prefix. It is never reused, so an evicted page's descendants can't be reached by mistake.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Prefix(u64);

impl Prefix {
    /// The empty one of a namespace. The others are counted from 1, and never come to the top bit.
    pub fn root(namespace: u64) -> Self {
        Self(namespace | 1 << 63)
    }
}

#[derive(Clone)]
struct Page<K> {
    holders: u32,
    key: Option<K>,
    /// Its place in `idle`, while it is there.
    idle_since: u64,
}

pub struct Pool<K> {
    pages: Vec<Page<K>>,
    /// A stack, so that stages touch no more memory than they must.
    free: Vec<PageId>,
    /// Cached pages that nobody holds, least recently used first.
    idle: BTreeMap<u64, PageId>,
    cache: HashMap<K, (PageId, Prefix)>,
    clock: u64,
}

impl<K: Copy + Eq + Hash> Pool<K> {
    pub fn new(count: usize) -> Self {
        Self {
            pages: vec![Page { holders: 0, key: None, idle_since: 0 }; count],
            free: (0..count as u32).rev().map(PageId).collect(),
            idle: BTreeMap::new(),
            cache: HashMap::new(),
            clock: 0,
        }
    }

    pub fn size(&self) -> usize {
        self.pages.len()
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn used(&self) -> usize {
        self.size() - self.available()
    }

    /// Whether a sequence could hold `count` pages, with the `cached` ones among them, and leave `headroom`.
    pub fn has_room(&self, count: usize, cached: &[PageId], headroom: usize) -> bool {
        let shared = cached.iter().filter(|id| self.pages[id.0 as usize].holders > 0).count();
        count - shared + headroom <= self.available()
    }

    /// The page with that key, and the prefix that it ends.
    pub fn lookup(&self, key: &K) -> Option<(PageId, Prefix)> {
        self.cache.get(key).copied()
    }

    /// One more holder for a cached page.
    pub fn hold(&mut self, id: PageId) {
        let page = &mut self.pages[id.0 as usize];
        if page.holders == 0 {
            self.idle.remove(&page.idle_since);
        }
        page.holders += 1;
    }

    /// A page to write to.
    pub fn take(&mut self) -> Option<PageId> {
        let id = self.free.pop().or_else(|| self.idle.pop_first().map(|(_, id)| id))?;
        let page = &mut self.pages[id.0 as usize];
        if let Some(key) = page.key.take() {
            self.cache.remove(&key);
        }
        page.holders = 1;
        Some(id)
    }

    /// Caches a page, unless another has that key already. Returns the prefix that the key ends.
    pub fn publish(&mut self, id: PageId, key: K) -> Prefix {
        let entry = self.cache.entry(key).or_insert_with(|| {
            self.pages[id.0 as usize].key = Some(key);
            self.clock += 1;
            (id, Prefix(self.clock))
        });
        entry.1
    }

    pub fn release(&mut self, id: PageId) {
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

//! The KV pages of sliding-window layers. A sequence gives each one up when its window has moved past it.
//!
//! Such a page stays cached under the prefix that it ends. A cached prefix is of use only if the window before its end is.

use baton_wire::{ContentId, PAGE_TOKENS, PageId, WindowPages};

use super::pool::Pool;

/// The cache of a model's sliding-window layers.
#[derive(Clone, Copy, Debug)]
pub struct WindowCache {
    /// How many tokens a token sees, itself included.
    pub window: usize,
    /// Enough for a window and one more page, or for the longest context.
    pub pages: usize,
}

pub struct SlidingPages {
    pub window: usize,
    pub pool: Pool<ContentId>,
}

/// The tokens up to which `table` has pages.
fn end(table: &WindowPages) -> usize {
    (table.first as usize + table.ids.len()) * PAGE_TOKENS
}

impl SlidingPages {
    pub fn new(WindowCache { window, pages }: WindowCache) -> Self {
        Self { window, pool: Pool::new(pages) }
    }

    /// The first page that the token at `position` sees.
    fn first_page(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window) / PAGE_TOKENS
    }

    /// The most of the pages that `prefixes` end after which a sequence could go on.
    pub fn usable(&self, prefixes: &[ContentId]) -> usize {
        let mut cached_from = 0;
        let mut usable = 0;
        for (count, prefix) in (1..).zip(prefixes) {
            if self.pool.lookup(prefix).is_none() {
                cached_from = count;
            }
            if cached_from <= self.first_page(count * PAGE_TOKENS) {
                usable = count;
            }
        }
        usable
    }

    /// The window after the [`usable`](Self::usable) pages of `prefixes`, and pages for what follows: up to `length`
    /// tokens, or a window's worth. `None` if it would leave fewer than `headroom` pages.
    pub fn acquire(&mut self, prefixes: &[ContentId], length: usize, headroom: usize) -> Option<WindowPages> {
        let first = self.first_page(prefixes.len() * PAGE_TOKENS);
        let ids: Vec<PageId> =
            prefixes[first..].iter().map(|it| Some(self.pool.lookup(it)?.0)).collect::<Option<_>>()?;
        let count = (length.div_ceil(PAGE_TOKENS) - first).min((self.window - 1).div_ceil(PAGE_TOKENS) + 1);
        if !self.pool.has_room(count, &ids, headroom) {
            return None;
        }
        ids.iter().for_each(|&id| self.pool.hold(id));
        let mut table = WindowPages { first: first as u32, ids };
        self.grow(&mut table, (first + count) * PAGE_TOKENS, 0);
        Some(table)
    }

    /// Extends `table` towards `length` tokens, while over `headroom` pages are left. Returns the tokens that it covers.
    pub fn grow(&mut self, table: &mut WindowPages, length: usize, headroom: usize) -> usize {
        while end(table) < length
            && self.pool.available() > headroom
            && let Some(id) = self.pool.take()
        {
            table.ids.push(id);
        }
        end(table)
    }

    /// Caches the table's page number `page`, which ends `prefix`.
    pub fn publish(&mut self, table: &WindowPages, page: usize, prefix: ContentId) {
        self.pool.publish(table.page(page), prefix, prefix);
    }

    /// Gives up the pages that no token from `position` on sees.
    pub fn slide(&mut self, table: &mut WindowPages, position: usize) {
        let passed = self.first_page(position).saturating_sub(table.first as usize);
        table.ids.drain(..passed).for_each(|id| self.pool.release(id));
        table.first += passed as u32;
    }

    pub fn release(&mut self, table: WindowPages) {
        table.ids.into_iter().rev().for_each(|id| self.pool.release(id));
    }
}

//! Where a panel's blocks lie in memory, and how they are fetched ahead of their use.
//!
//! Many a core reads several distant streams much faster than one, since its prefetchers follow each only so far. For
//! those, a section's blocks are dealt out in turn to a few planes, and a pass reads and prefetches all the planes at
//! once. For the others they lie in order. A process times each way to find out.

use super::pool::Disjoint;
use super::simd::{Words, prefetch, prefetch_to_l1};

const PLANES: usize = 4;
const CACHE_LINE: usize = 64;
/// How far a lone pass prefetches ahead of itself through blocks that lie in order.
const BYTES_AHEAD: usize = 10 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    InOrder,
    /// The same, but a single row prefetches into the first-level cache.
    InOrderToL1,
    Planes,
}

impl Layout {
    pub const ALL: [Self; 3] = [Self::InOrder, Self::InOrderToL1, Self::Planes];
}

/// The room that `blocks` blocks take, in blocks.
pub fn room(blocks: usize) -> usize {
    blocks.next_multiple_of(PLANES)
}

/// Where block number `index` lies in that `room`.
#[inline(always)]
fn place(index: usize, room: usize, is_dealt: bool) -> usize {
    if is_dealt { index % PLANES * (room / PLANES) + index / PLANES } else { index }
}

/// All the weights of 32 outputs.
#[derive(Clone, Copy)]
pub struct Panel<'a, B> {
    /// Those of its whole section; or if they are transient, only its own.
    pub blocks: &'a [B],
    pub layout: Layout,
    /// The number of its first block, and how many it has.
    pub first: usize,
    pub depth: usize,
    /// The scales that each `1 << shift` blocks have in common.
    pub scales: &'a [Words],
    pub shift: u32,
}

impl<'a, B> Panel<'a, B> {
    #[inline(always)]
    pub fn block(&self, index: usize) -> &'a B {
        &self.blocks[place(self.first + index, self.blocks.len(), self.layout == Layout::Planes)]
    }

    /// The same weights in another form.
    #[inline(always)]
    pub fn with<U>(&self, blocks: &'a [U]) -> Panel<'a, U> {
        Panel { blocks, layout: Layout::InOrder, first: 0, depth: self.depth, scales: self.scales, shift: self.shift }
    }

    /// A lone pass runs just ahead of itself. Several share out the next panel, so that memory is never left idle.
    #[inline(always)]
    pub fn lookahead(&self, pass: usize, passes: usize, is_unfolded: bool) -> Lookahead {
        let share = size_of::<B>() / PLANES;
        let stride = share.div_ceil(passes);
        // Without planes, what would be each one's bytes follow one another.
        let (plane, spread, near) = if self.layout == Layout::Planes {
            (size_of_val(self.blocks) / PLANES, 1, size_of::<B>())
        } else {
            (stride, PLANES, BYTES_AHEAD)
        };
        let is_lone = passes == 1 && !is_unfolded;
        let ahead = if is_lone { near } else { (share + pass * stride) * self.depth * spread };
        let next = self.blocks.as_ptr().cast::<u8>().wrapping_add(self.first * share * spread + ahead);
        Lookahead {
            next,
            stride,
            plane,
            step: stride * spread,
            is_to_l1: is_lone && self.layout == Layout::InOrderToL1,
        }
    }
}

/// The addresses that one pass prefetches: for each block that it reads, `stride` more bytes of every plane.
#[derive(Clone, Copy)]
pub struct Lookahead {
    next: *const u8,
    stride: usize,
    plane: usize,
    step: usize,
    pub is_to_l1: bool,
}

impl Lookahead {
    /// One of a few equal parts of a block's prefetches.
    #[inline(always)]
    pub fn fetch_lines(&self, part: usize, parts: usize) {
        let lines = self.stride.div_ceil(CACHE_LINE);
        for line in lines * part / parts..lines * (part + 1) / parts {
            (0..PLANES).for_each(|plane| prefetch(self.next.wrapping_add(plane * self.plane + line * CACHE_LINE)));
        }
    }

    /// The part of them that is due at one of the 16 paces through a `B`.
    #[inline(always)]
    pub fn fetch_pace<B>(&self, pace: usize) {
        let each = turns_at_pace::<B>();
        if pace < turns::<B>() {
            (0..each).for_each(|turn| self.fetch::<B>(pace * each + turn));
        }
    }

    /// What the paces leave over.
    #[inline(always)]
    pub fn fetch_rest<B>(&self) {
        (turns_at_pace::<B>() * 16..turns::<B>()).for_each(|turn| self.fetch::<B>(turn));
    }

    #[inline(always)]
    fn fetch<B>(&self, turn: usize) {
        let gap = self.stride / (turns::<B>() / PLANES);
        let address = self.next.wrapping_add(turn % PLANES * self.plane + turn / PLANES * gap);
        if self.is_to_l1 { prefetch_to_l1(address) } else { prefetch(address) }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.next = self.next.wrapping_add(self.step);
    }
}

/// Enough prefetches for each block to reach every line.
const fn turns<B>() -> usize {
    PLANES * size_of::<B>().div_ceil(PLANES * CACHE_LINE)
}

#[inline(always)]
fn turns_at_pace<B>() -> usize {
    (turns::<B>() / 16).max(1)
}

/// The blocks of a section that is being packed.
pub struct Dealer<'a, B> {
    blocks: Disjoint<'a, B>,
    room: usize,
    depth: usize,
    is_dealt: bool,
}

impl<'a, B> Dealer<'a, B> {
    pub fn new(blocks: &'a mut [B], depth: usize, is_dealt: bool) -> Self {
        Self { room: blocks.len(), blocks: Disjoint::new(blocks), depth, is_dealt }
    }

    /// # Safety
    /// No two borrows of one panel may be alive at once.
    #[inline(always)]
    pub unsafe fn panel(&self, index: usize) -> impl Iterator<Item = &'a mut B> {
        let places = (index * self.depth..(index + 1) * self.depth).map(|block| place(block, self.room, self.is_dealt));
        // SAFETY: each block has a place of its own, and belongs to one panel.
        places.map(|place| &mut unsafe { self.blocks.slice(place..place + 1) }[0])
    }
}

//! The kernels that multiply by a matrix, and the choice among them. All of them give the same bits.

use super::arguments::{HOPPER_SHARED_BYTES, HOPPER_THREADS, STREAM_THREADS, Vector};
use super::compile::{Format, Unit, Weights};
use super::driver::Kernel;
use super::libraries::Card;
use super::matrix::{GROUP, STEP, step_vectors};
use super::modules::Modules;
use crate::Error;

/// The rows of one member that a block of a bank's kernels may take.
pub const SHARE_ROWS: [usize; 3] = [8, 32, 128];

const STREAM_WARPS: usize = STREAM_THREADS / 32;
const WGMMA_TILES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Method {
    /// few_rows.cu, with so many tiles for each warp.
    Stream { tiles: usize },
    /// many_rows.cu, with so many for each block, and so many buffers.
    Tiled { tiles: usize, stages: usize },
    /// hopper_many_rows.cu, where a step of an item takes about so many cycles.
    Wgmma { cycles: usize },
}

/// One kernel, of which a block takes `rows` rows at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub rows: usize,
    method: Method,
}

/// How much there is to multiply by: one member's tiles, and the slices of each.
#[derive(Clone, Copy)]
pub struct Extent {
    pub tiles: usize,
    pub slices: usize,
}

const fn stream(rows: usize, tiles: usize) -> Tiling {
    Tiling { rows, method: Method::Stream { tiles } }
}

const fn tiled(rows: usize, tiles: usize, stages: usize) -> Tiling {
    Tiling { rows, method: Method::Tiled { tiles, stages } }
}

const fn wgmma(rows: usize, cycles: usize) -> Tiling {
    Tiling { rows, method: Method::Wgmma { cycles } }
}

const TILINGS: [Tiling; 6] =
    [stream(8, 1), stream(16, 1), stream(32, 2), stream(64, 2), tiled(64, 4, 4), tiled(128, 8, 3)];
const HOPPER_TILINGS: [Tiling; 7] =
    [stream(8, 1), stream(16, 1), stream(32, 2), wgmma(64, 400), wgmma(128, 590), wgmma(192, 830), wgmma(256, 1070)];

/// The slices for a matrix of which a row uses so many tiles. Few rows need a warp for each slice of each tile to keep
/// memory busy, and many rows run fastest with one slice. It must not depend on the card, or the rows.
pub fn slices(tiles: usize, steps: usize) -> usize {
    const ENOUGH_WARPS: usize = 1400;
    const LEAST_STEPS: usize = 4;
    let wanted = ENOUGH_WARPS.div_ceil(tiles.max(1)).next_power_of_two();
    wanted.min(1 << (steps / LEAST_STEPS).max(1).ilog2()).min(STREAM_WARPS)
}

impl Tiling {
    fn all(card: &Card, is_bank: bool) -> impl DoubleEndedIterator<Item = Self> + Clone {
        let all = if card.is_hopper() { &HOPPER_TILINGS[..] } else { &TILINGS };
        all.iter().copied().filter(move |tiling| !is_bank || SHARE_ROWS.contains(&tiling.rows))
    }

    pub fn for_matrix(card: &Card, rows: usize, extent: Extent) -> Self {
        let all = Self::all(card, false);
        let blocks = |tiling: &Self| rows.div_ceil(tiling.rows) * tiling.across(extent);
        let streams = all.clone().filter(|tiling| matches!(tiling.method, Method::Stream { .. }));
        let one_pass = streams.clone().find(|tiling| rows <= tiling.rows);
        // Larger blocks are more efficient, once there are enough of them to occupy the card.
        let fills_card = |tiling: &Self| match tiling.method {
            Method::Tiled { .. } => 4 * blocks(tiling) >= 3 * card.processors,
            _ => false,
        };
        let cycles = |tiling: Self| match tiling.method {
            Method::Wgmma { cycles } if tiling.rows < 256 || extent.slices == 1 => {
                Some((blocks(&tiling).div_ceil(card.processors) * cycles, tiling))
            }
            _ => None,
        };
        let quickest = || all.clone().filter_map(cycles).min_by_key(|(cycles, _)| *cycles).map(|(_, tiling)| tiling);
        let choice = one_pass.or_else(quickest).or_else(|| all.clone().rfind(fills_card));
        choice.or_else(|| streams.clone().next_back()).expect("every card has kernels for few rows")
    }

    /// For one of [`SHARE_ROWS`].
    pub fn for_bank(card: &Card, share_rows: usize) -> Self {
        Self::all(card, true).find(|tiling| tiling.rows == share_rows).expect("a kernel for each size of share")
    }

    pub fn is_swizzled(self) -> bool {
        matches!(self.method, Method::Wgmma { .. })
    }

    /// The blocks that one run of rows takes.
    fn across(self, Extent { tiles, slices }: Extent) -> usize {
        tiles.div_ceil(match self.method {
            Method::Stream { tiles } => tiles * STREAM_WARPS / slices,
            Method::Tiled { tiles, .. } => tiles,
            Method::Wgmma { .. } => WGMMA_TILES,
        })
    }

    /// For so many runs of rows, or shares.
    pub fn grid(self, card: &Card, runs: usize, extent: Extent) -> [usize; 3] {
        match self.method {
            Method::Wgmma { .. } => [(runs * self.across(extent)).min(card.processors), 1, 1],
            _ => [runs, self.across(extent), 1],
        }
    }

    /// How many blocks of 32 inputs a streaming warp asks the L2 cache for, before its input is ready.
    pub fn prefetch_blocks(format: Format) -> usize {
        const WARP_BYTES: usize = 8 << 10;
        2 * (WARP_BYTES / size_of::<Vector>() / step_vectors(format))
    }

    fn load(self, modules: &mut Modules, weights: Weights) -> Result<Kernel, Error> {
        let (unit, name, threads, vectors) = match self.method {
            Method::Stream { tiles } => {
                (Unit::FewRows(weights), "stream", STREAM_THREADS, tiles * self.rows / GROUP * STREAM_THREADS)
            }
            Method::Tiled { tiles, stages } => {
                let buffer = tiles * step_vectors(weights.format) + self.rows * STEP / 8;
                (Unit::ManyRows(weights), "tiled", 2 * self.rows, stages * buffer)
            }
            Method::Wgmma { .. } => {
                (Unit::ManyRows(weights), "wgmma", HOPPER_THREADS, HOPPER_SHARED_BYTES / size_of::<Vector>())
            }
        };
        let name = format!("{name}{}_{}", if weights.is_bank { "_each" } else { "" }, self.rows);
        modules.get(unit)?.kernel(&name, threads, vectors * size_of::<Vector>())
    }

    /// Every kernel that the card has for such weights.
    pub fn load_all(card: &Card, modules: &mut Modules, weights: Weights) -> Result<Vec<(Self, Kernel)>, Error> {
        Self::all(card, weights.is_bank).map(|tiling| Ok((tiling, tiling.load(modules, weights)?))).collect()
    }
}

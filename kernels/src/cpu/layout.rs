//! Finding the layout in which this processor reads weights fastest. It changes no bit of a result.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::format::DEPTH;
use super::matrix::Blocks;
use super::panel::Layout;
use super::{Cpu, Matrix};
use crate::{Backend, Error, MatrixSpec, Write};

/// Matrices of ordinary sizes, since each starts its planes cold, and the distance between those matters too.
const TRIAL_INPUTS: usize = 32 * DEPTH;
const TRIAL_OUTPUTS: [usize; 8] = [1024, 1600, 2048, 3072, 4096, 5120, 6144, 8192];
/// By one task.
const EVICTED_WORDS: usize = 1 << 14;
const TRIALS: usize = 9;

/// A processor that is this slow doesn't wait for memory.
const TRIAL_TIMEOUT: Duration = Duration::from_millis(150);

/// Planes must win clearly. On Zen 5 they come close in a trial, and are a fifth slower in a model.
const PLANES_HANDICAP: f64 = 1.1;

/// The layout of fewer is not worth a trial.
const FEW_WEIGHTS: usize = 1 << 19;

/// The layout for a matrix. The first large one in a process waits for the trial.
pub fn suiting(cpu: &mut Cpu, spec: &MatrixSpec<'_>) -> Result<Layout, Error> {
    static FASTEST: OnceLock<Layout> = OnceLock::new();
    match (cpu.layout, FASTEST.get()) {
        (Some(layout), _) | (_, Some(&layout)) => Ok(layout),
        _ if spec.inputs() * spec.outputs() < FEW_WEIGHTS => Ok(Layout::InOrder),
        _ => fastest(cpu).map(|layout| *FASTEST.get_or_init(|| layout)),
    }
}

/// The layouts take turns, and each is judged by its median time relative to the first, so that a slow spell hits all.
fn fastest(cpu: &mut Cpu) -> Result<Layout, Error> {
    // Their memory goes back whole.
    let own = std::mem::take(&mut cpu.arena);
    let make = |outputs| Ok((Matrix::blank(cpu, TRIAL_INPUTS, outputs)?, cpu.rows(1, outputs)?));
    let products: Result<Vec<_>, Error> = TRIAL_OUTPUTS.into_iter().map(make).collect();
    let input = cpu.rows(1, TRIAL_INPUTS);
    cpu.arena = own;
    let (mut products, input) = (products?, input?);
    let begun = Instant::now();
    let mut ratios = Layout::ALL.map(|_| Vec::new());
    for _ in (0..TRIALS).take_while(|&trial| trial == 0 || begun.elapsed() < TRIAL_TIMEOUT) {
        let seconds = Layout::ALL.map(|layout| {
            for section in products.iter_mut().flat_map(|(matrix, _)| &mut matrix.sections) {
                section.layout = layout;
                // Whatever a cache kept would favour the layout that reads in another order than the one before.
                if let Blocks::Q8_0(blocks) = &mut section.blocks {
                    cpu.pool.for_chunks(bytemuck::cast_slice_mut(blocks), EVICTED_WORDS, |_, words| evict_zeros(words));
                }
            }
            let start = Instant::now();
            products.iter_mut().for_each(|(matrix, out)| cpu.project(&input, matrix, Write::Replace, out));
            start.elapsed().as_secs_f64()
        });
        ratios.iter_mut().zip(seconds).for_each(|(ratios, own)| ratios.push(own / seconds[0]));
    }
    let medians = ratios.map(|mut ratios| {
        ratios.sort_by(f64::total_cmp);
        ratios[ratios.len() / 2]
    });
    let handicap = |(layout, time)| (layout, if layout == Layout::Planes { PLANES_HANDICAP * time } else { time });
    let best = Layout::ALL.into_iter().zip(medians).map(handicap).min_by(|one, other| one.1.total_cmp(&other.1));
    Ok(best.map_or(Layout::InOrder, |(layout, _)| layout))
}

/// Takes `words`, which are zeros, out of all caches.
fn evict_zeros(words: &mut [u128]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is part of x86-64, each word is aligned and borrowed, and the fence comes before any other access.
    unsafe {
        use std::arch::x86_64::{_mm_setzero_si128, _mm_sfence, _mm_stream_si128};
        words.iter_mut().for_each(|word| _mm_stream_si128(std::ptr::from_mut(word).cast(), _mm_setzero_si128()));
        _mm_sfence();
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it changes no value, and any process may do so with its own memory.
    unsafe {
        for line in words.chunks(4) {
            std::arch::asm!("dc civac, {}", in(reg) line.as_ptr(), options(nostack, preserves_flags));
        }
        std::arch::asm!("dsb ish", options(nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = words;
}

//! The paged F16 cache of keys and values, and how a step's rows enter it.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::isa::dispatch;
use super::math::rms_norm;
use super::memory::Buffer;
use super::pool::Disjoint;
use super::simd::LANES;
use super::{Cpu, Rows};
use crate::{Attention, Error, Heads, MAX_HEAD_DIM, PAGE_TOKENS, SpanLayout};

const _: () = assert!(PAGE_TOKENS == LANES, "a page's keys fill one vector for each column");

pub type Halves = [f16; LANES];

/// By page, then head. A head's keys are stored column by column, so that a lane owns a token's score; its values
/// follow token by token, so that a lane owns an output column. Latent keys are held once, as values.
pub struct KvCache {
    vectors: Buffer<Halves>,
    pub(super) heads: Heads,
}

impl KvCache {
    pub(super) fn new(cpu: &mut Cpu, pages: usize, heads: Heads) -> Result<Self, Error> {
        heads.check();
        Ok(Self { vectors: cpu.arena.allocate(start(heads, pages, 0))?, heads })
    }

    #[inline(always)]
    pub(super) fn keys(&self, page: u32, head: usize) -> &[Halves] {
        &self.vectors[start(self.heads, page as usize, head)..][..key_vectors(self.heads)]
    }

    #[inline(always)]
    pub(super) fn values(&self, page: u32, head: usize) -> &[Halves] {
        let heads = self.heads;
        &self.vectors[start(heads, page as usize, head) + key_vectors(heads)..][..heads.dim.next_multiple_of(LANES)]
    }

    /// Latent keys laid out as keys, for these pages. Empty if the cache holds them so itself.
    pub(super) fn transposed(&self, pages: &[u32], head: usize) -> Vec<Halves> {
        let dim = self.heads.dim;
        let pages = if self.heads.latent == 0 { &[] } else { pages };
        let mut columns = vec![[f16::ZERO; LANES]; pages.len() * dim];
        for (columns, &page) in columns.chunks_mut(dim).zip(pages) {
            for (slot, key) in self.values(page, head).chunks(dim.div_ceil(LANES)).enumerate() {
                columns.iter_mut().zip(key.as_flattened()).for_each(|(column, half)| column[slot] = *half);
            }
        }
        columns
    }
}

#[inline(always)]
fn key_vectors(heads: Heads) -> usize {
    if heads.latent == 0 { heads.dim } else { 0 }
}

#[inline(always)]
fn start(heads: Heads, page: usize, head: usize) -> usize {
    (page * heads.kv + head) * (key_vectors(heads) + heads.dim.next_multiple_of(LANES))
}

pub struct Batch {
    frequencies: Vec<f32>,
    pub(super) spans: Vec<SpanLayout>,
    /// Each row's page, and its slot there.
    slots: Vec<(u32, usize)>,
    /// Each row's sines, then its cosines. Every layer uses them.
    rotations: Vec<f32>,
}

impl Batch {
    pub(super) fn new(frequencies: Vec<f32>) -> Self {
        Self { frequencies, spans: Vec::new(), slots: Vec::new(), rotations: Vec::new() }
    }

    pub(super) fn arrange(&mut self, spans: &[SpanLayout]) {
        self.spans = spans.to_vec();
        self.slots.clear();
        self.rotations.clear();
        for span in spans {
            for position in span.positions.clone() {
                self.slots.push((span.pages[position / PAGE_TOKENS], position % PAGE_TOKENS));
                // The angle is rounded to f32, as it was when these models were trained.
                let angles = self.frequencies.iter().map(|frequency| position as f32 * frequency);
                self.rotations.extend(angles.clone().map(libm::sinf).chain(angles.map(libm::cosf)));
            }
        }
    }
}

/// Norms and rotates the queries and keys in place, scales the queries, and writes keys and values to the cache.
pub fn enter(cpu: &mut Cpu, qkv: &mut Rows, layer: &mut Attention<Cpu>, batch: &Batch) {
    let heads = layer.cache.heads;
    let width = qkv.width;
    let isa = cpu.isa;
    assert!(width == heads.inputs(layer.gated) && qkv.length == batch.slots.len());

    let norms = &layer.norms;
    let query_scale = layer.scale;
    let amplitude = layer.amplitude;
    let rotary = 2 * batch.frequencies.len();
    cpu.pool.for_chunks(qkv.values_mut(), super::ROWS_PER_TASK * width, |task, rows| {
        dispatch!(isa, _simd => for (number, row) in (task * super::ROWS_PER_TASK..).zip(rows.chunks_mut(width)) {
            let rotation = &batch.rotations[number * rotary..][..rotary];
            for (index, head) in row.chunks_mut(heads.dim).take(heads.query + heads.kv).enumerate() {
                let is_key = index >= heads.query;
                if let Some(norm) = norms.as_ref().map(|norms| &norms[usize::from(is_key)]) {
                    rms_norm(head, &norm.weight, norm.epsilon);
                }
                rotate(head, rotation, if is_key { 1.0 } else { query_scale }, amplitude);
            }
        });
    });

    let qkv = &*qkv;
    let vectors = Disjoint::new(&mut layer.cache.vectors);
    let write_head = |head: usize| {
        let mut halves = [f16::ZERO; MAX_HEAD_DIM];
        for (row, &(page, slot)) in batch.slots.iter().enumerate() {
            let columns = |head: usize| &qkv.row(row)[(heads.query + head) * heads.dim..][..heads.dim];
            let range = start(heads, page as usize, head)..start(heads, page as usize, head + 1);
            // SAFETY: only this task writes this head, one page at a time.
            let (keys, values) = unsafe { vectors.slice(range) }.split_at_mut(key_vectors(heads));
            halves[..keys.len()].convert_from_f32_slice(&columns(head)[..keys.len()]);
            keys.iter_mut().zip(&halves).for_each(|(column, half)| column[slot] = *half);
            let values = &mut values[slot * heads.dim.div_ceil(LANES)..];
            let source = if heads.latent == 0 { heads.kv + head } else { head };
            values.as_flattened_mut()[..heads.dim].convert_from_f32_slice(columns(source));
        }
    };
    if qkv.length > super::ROWS_PER_TASK {
        cpu.pool.run(heads.kv, write_head)
    } else {
        (0..heads.kv).for_each(write_head)
    }
}

/// Among the leading columns that turn, column i of the first half pairs with column i of the second.
#[inline(always)]
fn rotate(head: &mut [f32], rotation: &[f32], scale: f32, amplitude: f32) {
    let (sines, cosines) = rotation.split_at(rotation.len() / 2);
    let (head, still) = head.split_at_mut(rotation.len());
    still.iter_mut().for_each(|value| *value *= scale);
    let (first, second) = head.split_at_mut(sines.len());
    let scale = scale * amplitude;
    for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(sines.iter().zip(cosines)) {
        (*a, *b) = ((*a * cos - *b * sin) * scale, (*b * cos + *a * sin) * scale);
    }
}

//! The paged cache of keys and values, and how a step's rows enter it.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::isa::{Isa, dispatch};
use super::math::rms_norm;
use super::memory::Buffer;
use super::paged::{Array, Order};
use super::pool::Disjoint;
use super::segment::{Fp8Codes, Halves, Held, Page, Q8Codes, Query, SEGMENT_PAGES, Segment, transpose};
use super::simd::LANES;
use super::{Cpu, Rows};
use crate::{Attention, CacheDtype, Entering, Error, Heads, MAX_LATENT_DIM, PAGE_TOKENS, SpanLayout};

const _: () = assert!(PAGE_TOKENS == LANES, "a page's keys fill one vector for each column");

/// Each head's share of each page, as a [`Page`] has it. Latent keys are held once, as values.
pub struct KvCache {
    bytes: Buffer<u8>,
    /// Those of the keys, then those of the values.
    scales: Buffer<[f16; LANES]>,
    order: Order,
    pub(super) heads: Heads,
}

/// What one head has in one page, in vectors: keys, values, and the scales of each.
#[derive(Clone, Copy)]
struct Extent {
    keys: usize,
    values: usize,
    key_scales: usize,
    value_scales: usize,
    vector_bytes: usize,
}

impl Extent {
    fn of(heads: Heads) -> Self {
        let apart = usize::from(heads.latent == 0);
        let scales = heads.dtype.scales(heads.dim);
        Self {
            keys: apart * heads.dim,
            values: heads.dim.next_multiple_of(LANES),
            key_scales: apart * scales,
            value_scales: scales,
            vector_bytes: LANES * heads.dtype.value_bytes(),
        }
    }

    fn bytes(self) -> usize {
        (self.keys + self.values) * self.vector_bytes
    }

    fn scales(self) -> usize {
        self.key_scales + self.value_scales
    }

    /// Copies the first so many `tokens`. A key has one element in each vector, and a value's lie together.
    fn copy(self, (from, from_scales): Share, (to, to_scales): Share, tokens: usize) {
        let run = tokens * self.vector_bytes / LANES;
        let first_value = self.keys * self.vector_bytes;
        let keys = (0..first_value).step_by(self.vector_bytes).map(|start| start..start + run);
        for bytes in keys.chain(std::iter::once(first_value..first_value + run * self.values)) {
            to[bytes.clone()].copy_from_slice(&from[bytes]);
        }
        to_scales.iter_mut().zip(from_scales).for_each(|(to, from)| to[..tokens].copy_from_slice(&from[..tokens]));
    }
}

/// The bytes and the scales of one head in one page.
type Share<'a> = (&'a mut [u8], &'a mut [[f16; LANES]]);

impl KvCache {
    pub(super) fn new(cpu: &mut Cpu, pages: usize, heads: Heads) -> Result<Self, Error> {
        heads.check();
        let extent = Extent::of(heads);
        let bytes = cpu.arena.allocate(pages * heads.kv * extent.bytes())?;
        let scales = cpu.arena.allocate(pages * heads.kv * extent.scales())?;
        Ok(Self { bytes, scales, order: Order { pages, heads: heads.kv }, heads })
    }

    pub(super) fn arrays(&mut self) -> [Array<'_>; 2] {
        let extent = Extent::of(self.heads);
        let scale_bytes = extent.scales() * size_of::<[f16; LANES]>();
        [
            Array { bytes: &mut self.bytes, size: extent.bytes(), order: self.order },
            Array { bytes: bytemuck::cast_slice_mut(&mut self.scales), size: scale_bytes, order: self.order },
        ]
    }

    /// Attends to one `segment` of a head. `pages` are the sequence's, from its start to the last one that will be read.
    pub(super) fn attend(
        &self,
        isa: Isa,
        pages: &[u32],
        head: usize,
        segment: usize,
        queries: &[Query],
        partials: &mut [f32],
    ) {
        let attend = match self.heads.dtype {
            CacheDtype::F16 => Self::attend_as::<Halves>,
            CacheDtype::Fp8 => Self::attend_as::<Fp8Codes>,
            CacheDtype::Q8_0 => Self::attend_as::<Q8Codes>,
        };
        attend(self, isa, &pages[segment * SEGMENT_PAGES..], head, segment, queries, partials);
    }

    /// `pages` begin with the segment's.
    fn attend_as<H: Held>(
        &self,
        isa: Isa,
        pages: &[u32],
        head: usize,
        index: usize,
        queries: &[Query],
        partials: &mut [f32],
    ) {
        let Heads { dim, latent, .. } = self.heads;
        let extent = Extent::of(self.heads);
        let all: &[[H::Element; LANES]] = bytemuck::cast_slice(&self.bytes);
        let vectors = |page: u32| &all[self.order.place(page, head) * (extent.keys + extent.values)..];
        let page = |number: usize| {
            let Some(&page) = pages.get(number) else { return Page::default() };
            let scales = &self.scales[self.order.place(page, head) * extent.scales()..];
            Page {
                keys: &vectors(page)[..extent.keys],
                values: &vectors(page)[extent.keys..][..extent.values],
                key_scales: &scales[..extent.value_scales],
                value_scales: &scales[extent.key_scales..][..extent.value_scales],
            }
        };
        let later = pages.get(SEGMENT_PAGES..).unwrap_or_default();
        let next = std::array::from_fn(|number| {
            let page = later.get(number).or(later.last());
            page.map_or(&[][..], |&page| &self.bytes[self.order.place(page, head) * extent.bytes()..][..extent.bytes()])
        });
        let mut segment = Segment::<H> { pages: std::array::from_fn(page), dim, index, next };
        let latent_pages = if latent == 0 { 0 } else { pages.len() };
        let columns = transpose(segment.pages.iter().take(latent_pages).map(|page| page.values), dim);
        segment.pages.iter_mut().zip(columns.chunks(dim)).for_each(|(page, columns)| page.keys = columns);
        segment.attend(isa, queries, partials);
    }
}

pub struct Batch {
    frequencies: Vec<f32>,
    pub(super) axes: Vec<u8>,
    pub(super) spans: Vec<SpanLayout>,
    /// Each row's span, and its position.
    pub(super) rows: Vec<(usize, usize)>,
    /// Each row's sines, then its cosines. Every layer uses them.
    rotations: Vec<f32>,
}

impl Batch {
    pub(super) fn new(frequencies: Vec<f32>) -> Self {
        Self { frequencies, axes: Vec::new(), spans: Vec::new(), rows: Vec::new(), rotations: Vec::new() }
    }

    pub(super) fn arrange(&mut self, spans: &[SpanLayout]) {
        self.spans = spans.to_vec();
        self.rows.clear();
        let mut rotations = std::mem::take(&mut self.rotations);
        rotations.clear();
        for (index, span) in spans.iter().enumerate() {
            for position in span.positions.clone() {
                self.rows.push((index, position));
                rotations.extend(self.rotation_by(span.coordinates_at(position, !self.axes.is_empty())));
            }
        }
        self.rotations = rotations;
    }

    /// A row's position, and its sequence's pages.
    #[inline(always)]
    pub(super) fn place(&self, row: usize) -> (usize, &[u32]) {
        let (span, position) = self.rows[row];
        (position, &self.spans[span].pages)
    }

    #[inline(always)]
    pub(super) fn rotation(&self, row: usize) -> &[f32] {
        let length = 2 * self.frequencies.len();
        &self.rotations[row * length..][..length]
    }

    pub(super) fn rotation_at(&self, position: usize) -> impl Iterator<Item = f32> {
        self.rotation_by([position as u32; 3])
    }

    fn rotation_by(&self, coordinates: [u32; 3]) -> impl Iterator<Item = f32> {
        let coordinate = move |pair: usize| coordinates[self.axes.get(pair).map_or(0, |&axis| usize::from(axis))];
        // The angle is rounded to f32, as it was when these models were trained.
        let angles =
            self.frequencies.iter().enumerate().map(move |(pair, frequency)| coordinate(pair) as f32 * frequency);
        angles.clone().map(libm::sinf).chain(angles.map(libm::cosf))
    }
}

/// Norms and rotates the queries and keys in place, scales the queries, and writes keys and values to the cache.
pub fn enter(cpu: &mut Cpu, qkv: &mut Rows, entering: Entering, layer: &mut Attention<Cpu>, batch: &Batch) {
    let heads = layer.cache.heads.reading(entering, qkv.width).only(entering);
    let width = qkv.width;
    let isa = cpu.isa;
    assert!(width == heads.inputs(layer.gated) && qkv.length == batch.rows.len());

    let norms = layer.norms.as_ref().filter(|_| entering != Entering::Queries);
    let query_scale = layer.scale;
    let amplitude = layer.amplitude;
    cpu.pool.for_chunks(qkv.values_mut(), super::ROWS_PER_TASK * width, |task, rows| {
        dispatch!(isa, _simd => for (number, row) in (task * super::ROWS_PER_TASK..).zip(rows.chunks_mut(width)) {
            let rotation = batch.rotation(number);
            for (index, head) in row.chunks_mut(heads.dim).take(heads.query + heads.kv).enumerate() {
                let is_key = index >= heads.query;
                if let Some(norm) = norms.map(|norms| &norms[usize::from(is_key)]) {
                    rms_norm(head, &norm.weight, norm.epsilon);
                }
                rotate(head, rotation, if is_key { 1.0 } else { query_scale }, amplitude);
            }
        });
    });

    let qkv = &*qkv;
    let extent = Extent::of(heads);
    let order = layer.cache.order;
    let bytes = Disjoint::new(&mut layer.cache.bytes);
    let scales = Disjoint::new(&mut layer.cache.scales);
    let write_head = |head: usize| {
        let mut halves = [f16::ZERO; MAX_LATENT_DIM];
        let mut codes = [0; MAX_LATENT_DIM];
        let share = |page: u32| {
            let own = |size: usize| order.place(page, head) * size..(order.place(page, head) + 1) * size;
            // SAFETY: only this task uses this head, and it never holds one page twice.
            unsafe { (bytes.slice(own(extent.bytes())), scales.slice(own(extent.scales()))) }
        };
        for row in 0..qkv.length {
            let (position, pages) = batch.place(row);
            let slot = position % PAGE_TOKENS;
            let (bytes, scales) = share(pages[position / PAGE_TOKENS]);
            let (keys, values) = bytes.split_at_mut(extent.keys * extent.vector_bytes);
            let values = &mut values[slot * extent.values * heads.dtype.value_bytes()..];
            let columns = |head: usize| &qkv.row(row)[(heads.query + head) * heads.dim..][..heads.dim];
            let value = columns(if heads.latent == 0 { heads.kv + head } else { head });
            if heads.dtype == CacheDtype::F16 {
                halves[..extent.keys].convert_from_f32_slice(&columns(head)[..extent.keys]);
                let keys: &mut [[f16; LANES]] = bytemuck::cast_slice_mut(keys);
                keys.iter_mut().zip(&halves).for_each(|(column, half)| column[slot] = *half);
                bytemuck::cast_slice_mut::<_, f16>(values)[..heads.dim].convert_from_f32_slice(value);
                continue;
            }
            dispatch!(isa, _simd => {
                if heads.latent == 0 {
                    heads.dtype.quantize(columns(head), &mut codes, |block, scale| scales[block][slot] = scale);
                    keys.chunks_mut(LANES).zip(&codes).for_each(|(column, code)| column[slot] = *code);
                }
                heads.dtype.quantize(value, values, |block, scale| scales[extent.key_scales + block][slot] = scale);
            });
        }
        for (from, to, tokens) in batch.spans.iter().filter_map(SpanLayout::fork) {
            extent.copy(share(from), share(to), tokens);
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

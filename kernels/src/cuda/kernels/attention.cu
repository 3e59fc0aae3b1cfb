// Paged attention: `rope_and_cache` fills the cache, a kernel that suits the heads attends, and `merge` folds what that
// left in parts.
#include "attention.cuh"
#if WIDE
#include "wide_attention.cuh"
#else
#include "narrow_attention.cuh"
#endif

// A lane takes pairs of columns, which it rounds to one word.
constexpr int LANE_PAIRS = (DIM + 63) / 64;

// Writes a warp's key, or its value, to a slot of a page in an 8-bit cache.
INLINE void quantize(uint4* page, int slot, int values, const float (&columns)[2 * LANE_PAIRS]) {
  unsigned largest = 0;
#pragma unroll
  for (int i = 0; i < 2 * LANE_PAIRS; i++) largest = Max()(largest, magnitude_bits(columns[i]));
  if (CACHE == CACHE_FP8) largest = warp_reduce(largest, Max());
#pragma unroll
  for (int i = 0; i < 2 * LANE_PAIRS; i += 2) {
    if (CACHE == CACHE_Q8)
      largest = warp_reduce<16>(Max()(magnitude_bits(columns[i]), magnitude_bits(columns[i + 1])), Max());
    int column = i * 32 + 2 * lane_index();
    u16 scale = scale_for(CACHE, largest);
    if (column >= DIM) continue;
    uint2* vector = (uint2*)page + values * KEY_VECTORS + slot / 8 * DIM + column / 8 * 8 + slot % 8;
    ((u16*)vector)[column % 8 / 2] =
        (u16)(code_for(CACHE, columns[i], scale) | code_for(CACHE, columns[i + 1], scale) << 8);
    if (CACHE == CACHE_Q8 ? column % 32 == 0 : column == 0) *scale_of(page, values, column, slot) = scale;
  }
}

// Norms and rotates some of a row's heads with one warp. A query is written back in F16; a key goes to the cache with
// its value.
KERNEL(rope_and_cache, Attend, ATTEND_THREADS) {
  constexpr int WARPS = ATTEND_THREADS / 32, COLUMNS = 2 * LANE_PAIRS;
  RowPlace row = a.rows[blockIdx.x];
  auto column_of = [](int i) { return i / 2 * 64 + 2 * lane_index() + i % 2; };
  auto partner_of = [&](int column) {
    return column < a.pairs ? column + a.pairs : column < 2 * a.pairs ? column - a.pairs : column;
  };
  float sines[COLUMNS], cosines[COLUMNS];
#pragma unroll
  for (int i = 0; i < COLUMNS; i++) {
    int column = column_of(i);
    int pair = min(column, partner_of(column));
    float axis = a.axes && column < 2 * a.pairs ? a.axes[pair] : 0.0f;
    int coordinate = axis == 0.0f ? row.time : axis == 1.0f ? row.height : row.width;
    sincosf(column < 2 * a.pairs ? coordinate * a.frequencies[pair] : 0.0f, sines + i, cosines + i);
    if (column < a.pairs) sines[i] = -sines[i];
  }

  for (int head = blockIdx.y * WARPS + warp_index(); head < a.entering; head += gridDim.y * WARPS) {
    bool is_key = head >= a.heads;
    float* raw = head_of(a, blockIdx.x, head);
    const float* weight = is_key ? a.key_norm : a.query_norm;
    float turned[COLUMNS], partners[COLUMNS], values[COLUMNS], squares = 0.0f;
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) {
      int column = column_of(i);
      turned[i] = column < a.dim ? raw[column] : 0.0f;
      partners[i] = column < a.dim ? raw[partner_of(column)] : 0.0f;
      values[i] = !LATENT && is_key && column < a.dim ? raw[a.kv_heads * a.dim + column] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) squares = fmaf(turned[i], turned[i], squares);
    float scale =
        weight ? 1.0f / sqrtf(warp_reduce(squares, Sum()) / a.dim + (is_key ? a.key_epsilon : a.query_epsilon)) : 1.0f;
    bool overflows = false;
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) {
      int column = column_of(i);
      if (weight && column < a.dim) {
        turned[i] = turned[i] * scale * weight[column];
        partners[i] = partners[i] * scale * weight[partner_of(column)];
      }
      if (column < 2 * a.pairs) turned[i] = (turned[i] * cosines[i] + partners[i] * sines[i]) * a.amplitude;
      overflows |= !(fabsf(LATENT ? turned[i] : values[i]) <= (CACHE == CACHE_F16 ? 65504.0f : 65000.0f));
    }
    // A weight of zero can't hide a value that is not finite, but a mask can hide a key. So the key takes the blame.
    overflows = __any_sync(ALL_LANES, overflows);
    __syncwarp();
    if (CACHE != CACHE_F16 && is_key) {
#pragma unroll
      for (int i = 0; i < COLUMNS; i++)
        if (overflows) {
          turned[i] = __uint_as_float(0x7fffffff);
          values[i] = 0.0f;
        }
      uint4* page = page_of(a, row.page, head - a.heads);
      quantize(page, row.position % PAGE_TOKENS, 0, turned);
      if (!LATENT) quantize(page, row.position % PAGE_TOKENS, 1, values);
      continue;
    }
#pragma unroll
    for (int i = 0; i < COLUMNS; i += 2) {
      int column = column_of(i), slot = row.position % PAGE_TOKENS;
      if (column >= a.dim) break;
      if (!is_key) {
        ((unsigned*)raw)[column / 2] = pack_f16(turned[i], turned[i + 1]);
        continue;
      }
      unsigned* key = (unsigned*)(page_of(a, row.page, head - a.heads) + slot / 8 * DIM + column / 8 * 8 + slot % 8) +
                      column % 8 / 2;
      *key = overflows ? 0x7fff7fff : pack_f16(turned[i], turned[i + 1]);
      if (!LATENT) key[KEY_VECTORS * 4] = overflows ? 0 : pack_f16(values[i], values[i + 1]);
    }
  }
}

// Copies one head's first tokens from one page to another.
KERNEL(fork_pages, Attend, ATTEND_THREADS) {
  PageFork fork = a.forks[blockIdx.x];
  if (fork.tokens == 0) return;
  const uint4* from = page_of(a, fork.from, blockIdx.y);
  uint4* to = page_of(a, fork.to, blockIdx.y);
  for (int at = threadIdx.x; at < PAGE_VECTORS; at += ATTEND_THREADS) {
    if (at / DIM % 2 * 8 + at % 8 >= fork.tokens) continue;
    if (CACHE == CACHE_F16)
      to[at] = from[at];
    else
      ((uint2*)to)[at] = ((const uint2*)from)[at];
  }
  if (CACHE != CACHE_F16) {
    for (int at = threadIdx.x; at < (2 - LATENT) * SCALES * PAGE_TOKENS; at += ATTEND_THREADS)
      if (at % PAGE_TOKENS < fork.tokens) scale_of(to, 0, 0, 0)[at] = scale_of(from, 0, 0, 0)[at];
  }
}

// Folds one query's partial results, a thread to each column, and applies its gate.
KERNEL(merge, Attend, ATTEND_THREADS) {
  RowPlace row = a.rows[blockIdx.x];
  int index = blockIdx.y * ATTEND_THREADS + threadIdx.x, head = index / a.value_dim, column = index % a.value_dim;
  int first = row.split ? first_key_of(a, row.position) / SEGMENT_KEYS : 0,
      last = row.split ? row.last_key / SEGMENT_KEYS : 0;
  if (head >= a.heads || !(row.split || WIDE)) return;
  // Loads come in batches, so that they wait together.
  constexpr int BATCH = 12;
  OnlineSoftmax fold;
  float sum = 0.0f;
  for (; first <= last; first += BATCH) {
    float2 weights[BATCH];
    float sums[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const float* partial = partial_of(a, row.first_partial + first + i, head);
      if (first + i <= last) {
        weights[i] = *(const float2*)(partial + DIM);
        sums[i] = partial[a.dim - a.value_dim + column];
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (first + i > last) break;
      fold.add(weights[i].x, weights[i].y);
      sum = fold.blend(sum, sums[i]);
    }
  }
  float value = sum * fold.inverse(a, head) * gate_of(a, blockIdx.x, head, column);
  if (a.out) a.out[(u64)blockIdx.x * a.heads * a.value_dim + index] = value;
  emit(a.operand, blockIdx.x, index, value);
}

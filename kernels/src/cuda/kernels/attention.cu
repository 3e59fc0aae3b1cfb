// Paged causal attention, for heads whose width rounds up to DIM, a multiple of 16.
//
// Keys are taken in segments, and within those in chunks, both fixed by absolute position. A segment gives a query a
// partial result, and those are folded in order: by `attend` as it goes, or by `merge` when blocks shared them out.
// Keys that a query can't see leave its bits as they are, so decoding and prefill agree.
//
// With LATENT, a key is its own value and is held once. Such heads are too wide for one warp's sums, so two warps take
// the same queries and half of the columns each.
#include "common.cuh"

constexpr int TILES = DIM / 16;
// One head of one page: keys, then values, each in the order of `mma`'s registers.
constexpr int PAGE_VECTORS = (2 - LATENT) * TILES * 32;
constexpr int CHUNK_PAGES = 2 - LATENT, CHUNK_KEYS = CHUNK_PAGES * PAGE_TOKENS;
constexpr int COLUMN_WARPS = 1 + LATENT, WARP_TILES = TILES / COLUMN_WARPS;
// A partial result is DIM weighted sums, then their peak score and total weight.
constexpr int PARTIAL = DIM + 2;
// Lower than any score, yet finite, so that differences of peaks are never NaN.
constexpr float NO_PEAK = -1e30f;
constexpr int LANE_COLUMNS = (DIM + 31) / 32;

INLINE uint4* page_of(const Attend& a, unsigned page, int head) { return a.cache + ((u64)page * a.kv_heads + head) * PAGE_VECTORS; }
INLINE int first_key_of(const Attend& a, int position) { return max(a.first_key, position + 1 - a.window); }
INLINE float* head_of(const Attend& a, int row, int head) { return a.qkv + (u64)row * a.width + head * a.dim; }
INLINE float* partial_of(const Attend& a, int slot, int head) { return a.partials + ((u64)slot * a.heads + head) * PARTIAL; }

// Norms and rotates one head with one warp. A query is written back; a key goes to the cache with its value.
KERNEL(enter, Attend, ATTEND_THREADS) {
  int lane = lane_index(), head = blockIdx.y * (ATTEND_THREADS / 32) + warp_index();
  if (head >= a.heads + a.kv_heads) return;
  RowPlace row = a.rows[blockIdx.x];
  float* raw = head_of(a, blockIdx.x, head);
  const float* weight = head < a.heads ? a.query_norm : a.key_norm;
  float scale = 1.0f;
  if (weight) {
    float squares = 0.0f;
    for (int column = lane; column < a.dim; column += 32) squares = fmaf(raw[column], raw[column], squares);
    scale = 1.0f / sqrtf(warp_reduce(squares, Sum()) / a.dim + (head < a.heads ? a.query_epsilon : a.key_epsilon));
  }
  auto normed = [&](int column) { return weight ? raw[column] * scale * weight[column] : raw[column]; };

  float turned[LANE_COLUMNS], values[LANE_COLUMNS];
  bool overflows = false;
#pragma unroll
  for (int i = 0; i < LANE_COLUMNS; i++) {
    int column = lane + 32 * i;
    turned[i] = column < a.dim ? normed(column) : 0.0f;
    if (column < 2 * a.pairs) {
      float sine, cosine;
      sincosf(row.position * a.frequencies[column % a.pairs], &sine, &cosine);
      turned[i] = (turned[i] * cosine + (column < a.pairs ? -normed(column + a.pairs) : normed(column - a.pairs)) * sine) * a.amplitude;
    }
    values[i] = head < a.heads || column >= a.dim ? 0.0f : LATENT ? turned[i] : raw[a.kv_heads * a.dim + column];
    overflows |= !(fabsf(values[i]) <= 65504.0f);
  }
  // A weight of zero can't hide a value that is not finite, but a mask can hide a key. So the key takes the blame.
  overflows = __any_sync(ALL_LANES, overflows);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < LANE_COLUMNS; i++) {
    int column = lane + 32 * i, slot = row.position % PAGE_TOKENS;
    if (column >= a.dim) break;
    if (head < a.heads) {
      raw[column] = turned[i];
      continue;
    }
    u16* keys = (u16*)(page_of(a, row.page, head - a.heads) + column / 16 * 32);
    unsigned pair = overflows ? 0x7fff : pack_f16(turned[i], values[i]);
    keys[(slot % 8 * 4 + column % 16 / 4) * 8 + slot / 8 * 4 + column % 4] = (u16)pair;
    if (!LATENT) keys[(TILES * 32 + column % 8 * 4 + slot % 8 / 2) * 8 + column % 16 / 8 * 4 + slot / 8 * 2 + slot % 2] = (u16)(pair >> 16);
  }
}

// Latent keys as values. Their columns come out in the order of `column_pair`. What is not finite becomes zero, so that
// it shows only in the scores, where a mask can hide it.
INLINE uint4 as_values(uint4 keys) {
  auto finite = [](unsigned pair) { return transpose(pair & ~((((pair & 0x7c007c00) + 0x04000400) >> 15 & 0x10001) * 0xffff)); };
  return uint4{finite(keys.x), finite(keys.z), finite(keys.y), finite(keys.w)};
}

INLINE int first_tile() { return warp_index() % COLUMN_WARPS * WARP_TILES; }
INLINE int column_pair(int sum) { return LATENT ? (first_tile() + sum / 2) * 8 + lane_index() % 4 * 2 + sum % 2 : sum * 4 + lane_index() % 4; }

// The peak and total weight of the segments folded so far, and the factors that brought the last one in.
struct Fold {
  float peak = NO_PEAK, total = 0.0f, kept = 0.0f, taken = 0.0f;

  INLINE void add(float its_peak, float its_total) {
    float highest = fmaxf(peak, its_peak);
    kept = fast_exp2(peak - highest), taken = fast_exp2(its_peak - highest);
    peak = highest, total = blend(total, its_total);
  }

  INLINE float blend(float so_far, float its) const { return fmaf(its, taken, so_far * kept); }
};

// A warp's 16 queries within one segment. A lane has a share of queries g and g + 8.
struct Softmax {
  float sums[2 * WARP_TILES][4] = {}, peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {};

  template <class Queries>
  INLINE void add_chunk(const uint4* chunk, int first_key, Queries queries, const int (&low)[2], const int (&high)[2], float scale) {
    int lane = lane_index();
    float scores[2 * CHUNK_PAGES][4] = {};
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      uint4 query = queries(tile);
#pragma unroll
      for (int page = 0; page < CHUNK_PAGES; page++) {
        uint4 keys = chunk[page * PAGE_VECTORS + tile * 32 + lane];
        mma_f16(scores[2 * page], query, keys.x, keys.y);
        mma_f16(scores[2 * page + 1], query, keys.z, keys.w);
      }
    }
#pragma unroll
    for (int q = 0; q < 2; q++) {
      float highest = peak[q];
#pragma unroll
      for (int i = 0; i < 4 * CHUNK_PAGES; i++) {
        int key = first_key + i / 2 * 8 + lane % 4 * 2 + i % 2;
        float& score = scores[i / 2][2 * q + i % 2];
        score = key >= low[q] && key <= high[q] ? score * scale : minus_infinity();
        highest = fmaxf(highest, score);
      }
      highest = warp_reduce<4>(highest, Max());
      float kept = fast_exp2(peak[q] - highest);
      peak[q] = highest, total[q] *= kept;
#pragma unroll
      for (int i = 0; i < 4 * CHUNK_PAGES; i++) {
        float& score = scores[i / 2][2 * q + i % 2];
        score = fast_exp2(score - highest);
        total[q] += score;
      }
#pragma unroll
      for (int i = 0; i < 4 * WARP_TILES; i++) sums[i / 2][2 * q + i % 2] *= kept;
    }
#pragma unroll
    for (int page = 0; page < CHUNK_PAGES; page++) {
      const float(&early)[4] = scores[2 * page], (&late)[4] = scores[2 * page + 1];
      uint4 weights{pack_f16(early[0], early[1]), pack_f16(early[2], early[3]), pack_f16(late[0], late[1]), pack_f16(late[2], late[3])};
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++) {
        uint4 values = LATENT ? as_values(chunk[(first_tile() + tile) * 32 + lane]) : chunk[page * PAGE_VECTORS + (TILES + tile) * 32 + lane];
        mma_f16(sums[2 * tile], weights, values.x, values.y);
        mma_f16(sums[2 * tile + 1], weights, values.z, values.w);
      }
    }
  }
};

// A block takes one task's queries of one KV head. Warps with no queries still help to fetch.
KERNEL(attend, Attend, ATTEND_THREADS) {
  Task task = a.tasks[blockIdx.x];
  int lane = lane_index(), kv_head = blockIdx.y, group = a.heads / a.kv_heads;
  int first_key = first_key_of(a, task.start + task.first_query / group);
  int end_key = task.start + (task.end_query - 1) / group + 1, first_segment = first_key / SEGMENT_KEYS + blockIdx.z;
  if (task.end_query == 0 || (!task.split && blockIdx.z > 0) || first_segment * SEGMENT_KEYS >= end_key) return;

  int warp_query = task.first_query + warp_index() / COLUMN_WARPS * 16, query[2], low[2], high[2];
#pragma unroll
  for (int q = 0; q < 2; q++) {
    query[q] = min(warp_query + q * 8 + lane / 4, task.end_query - 1);
    high[q] = task.start + query[q] / group, low[q] = first_key_of(a, high[q]);
  }
  // Wide heads leave no registers for the queries, which then follow the buffers in shared memory.
  constexpr bool IN_REGISTERS = DIM <= WIDEST_QUERY_IN_REGISTERS;
  constexpr int STAGES = IN_REGISTERS || LATENT ? 3 : 2, QUERY_THREADS = ATTEND_THREADS / COLUMN_WARPS;
  uint4 held[IN_REGISTERS ? TILES : 1];
  uint4* kept_queries = shared<uint4>() + STAGES * CHUNK_PAGES * PAGE_VECTORS + warp_index() / COLUMN_WARPS * 32 + lane;
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    auto pair = [&](int q, int offset) {
      const float* head = head_of(a, task.first_row + query[q] / group, kv_head * group + query[q] % group);
      int column = tile * 16 + lane % 4 * 4 + offset;
      return column < a.dim ? pack_f16(head[column], head[column + 1]) : 0;
    };
    if (!IN_REGISTERS && warp_index() % COLUMN_WARPS > 0) break;
    (IN_REGISTERS ? held[IN_REGISTERS ? tile : 0] : kept_queries[tile * QUERY_THREADS]) = uint4{pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
  }
  auto queries = [&](int tile) { return IN_REGISTERS ? held[IN_REGISTERS ? tile : 0] : kept_queries[tile * QUERY_THREADS]; };

  Fold folds[2];
  for (int segment = first_segment; segment * SEGMENT_KEYS < end_key; segment += task.split ? gridDim.z : 1) {
    int first_chunk = max(first_key, segment * SEGMENT_KEYS) / CHUNK_KEYS;
    int end_chunk = (min(end_key, (segment + 1) * SEGMENT_KEYS) - 1) / CHUNK_KEYS + 1;
    auto buffer = [&](int chunk) { return shared<uint4>() + chunk % STAGES * CHUNK_PAGES * PAGE_VECTORS; };
    auto fetch = [&](int chunk) {
      for (int page = 0; page < CHUNK_PAGES && chunk < end_chunk; page++) {
        int index = min(chunk * CHUNK_PAGES + page, (end_key - 1) / PAGE_TOKENS);
        const uint4* from = page_of(a, a.pages[task.first_page + index], kv_head);
        for (int i = threadIdx.x; i < PAGE_VECTORS; i += ATTEND_THREADS) copy_async(buffer(chunk) + page * PAGE_VECTORS + i, from + i);
      }
      commit_copies();
    };

    Softmax softmax;
    for (int i = 0; i < STAGES - 1; i++) fetch(first_chunk + i);
#pragma unroll 1
    for (int chunk = first_chunk; chunk < end_chunk; chunk++) {
      await_copies<STAGES - 2>();
      __syncthreads();
      fetch(chunk + STAGES - 1);
      if (warp_query < task.end_query) softmax.add_chunk(buffer(chunk), chunk * CHUNK_KEYS, queries, low, high, a.scale);
    }
    __syncthreads();

    bool fresh = task.split || segment == first_segment;
#pragma unroll
    for (int q = 0; q < 2; q++) {
      if (fresh) folds[q] = Fold();
      folds[q].add(softmax.peak[q], warp_reduce<4>(softmax.total[q], Sum()));
      if (warp_query + q * 8 + lane / 4 >= task.end_query) continue;
      int slot = a.rows[task.first_row + query[q] / group].first_partial + (task.split ? segment : 0);
      float2* partial = (float2*)partial_of(a, slot, kv_head * group + query[q] % group);
      if (lane % 4 == 0 && first_tile() == 0) partial[DIM / 2] = float2{folds[q].peak, folds[q].total};
#pragma unroll
      for (int i = 0; i < 2 * WARP_TILES; i++) {
        float2& sums = partial[column_pair(i)];
        float2 before = fresh ? float2{0.0f, 0.0f} : sums;
        sums = float2{folds[q].blend(before.x, softmax.sums[i][2 * q]), folds[q].blend(before.y, softmax.sums[i][2 * q + 1])};
      }
    }
  }
}

// Folds one query's partial results with one warp, and applies its gate.
KERNEL(merge, Attend, ATTEND_THREADS) {
  int lane = lane_index(), head = blockIdx.y * (ATTEND_THREADS / 32) + warp_index();
  if (head >= a.heads) return;
  RowPlace row = a.rows[blockIdx.x];
  int first = row.split ? first_key_of(a, row.position) / SEGMENT_KEYS : 0, last = row.split ? row.position / SEGMENT_KEYS : 0;
  Fold fold;
  float sums[LANE_COLUMNS] = {};
#pragma unroll 4
  for (int segment = first; segment <= last; segment++) {
    const float* partial = partial_of(a, row.first_partial + segment, head);
    fold.add(partial[DIM], partial[DIM + 1]);
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++)
      if (lane + 32 * i < DIM) sums[i] = fold.blend(sums[i], partial[lane + 32 * i]);
  }
#pragma unroll
  for (int i = 0; i < LANE_COLUMNS; i++) {
    int column = lane + 32 * i - (a.dim - a.value_dim);
    if (column < 0 || column >= a.value_dim) continue;
    float value = sums[i] / fold.total;
    if (a.gated) value *= sigmoid(head_of(a, blockIdx.x, a.heads + 2 * a.kv_heads + head)[column]);
    a.out[((u64)blockIdx.x * a.heads + head) * a.value_dim + column] = value;
    emit(a.operand, blockIdx.x, head * a.value_dim + column, value);
  }
}

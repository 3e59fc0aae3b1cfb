// Packing, reading and multiplying a matrix whose weights are in FORMAT.
//
// Every product has one order of additions, whatever the number of rows: the inputs are cut into SLICES runs that
// depend only on the matrix, each run is a chain of `mma`s from zero, and the runs are added in order.
#include "coded.cuh"

using Weights = FORMAT;
constexpr int STEP_VECTORS = Weights::STEP_VECTORS;

INLINE const uint4* step_of(const Packed& matrix, int tile, int step) {
  return matrix.vectors + ((u64)tile * matrix.steps + step) * STEP_VECTORS;
}

INLINE const unsigned* shared_of(const Packed& matrix, int tile, int block) {
  return matrix.scales + ((u64)tile * matrix.spans + (block >> matrix.shift)) * Weights::SHARED_WORDS;
}

template <class Format> INLINE void pack_floats(const Pack& a, int row, int block, uint4* step, int row_of_tile) {
  float weights[32];
#pragma unroll
  for (int i = 0; i < 32; i++) {
    u64 at = (u64)row * a.inputs + block * 32 + i;
    if (block * 32 + i >= a.inputs) weights[i] = 0.0f;
    else if (a.dtype == DTYPE_F32) weights[i] = ((const float*)a.source)[at];
    else if (a.dtype == DTYPE_F16) weights[i] = widen_f16(((const u16*)a.source)[at]);
    else weights[i] = __uint_as_float((unsigned)((const u16*)a.source)[at] << 16);
  }
  if constexpr (Format::FROM_FLOATS) Format::set(step, block % 2, row_of_tile, weights);
}

// A thread packs one block of one row.
KERNEL(pack, Pack, PACK_THREADS) {
  int index = blockIdx.x * PACK_THREADS + threadIdx.x, blocks = (a.inputs + 31) / 32;
  int row = index / blocks, block = index % blocks, of_part = a.first_row + row;
  if (row >= a.rows) return;
  int place = a.offset + (a.gated ? of_part / 8 * 16 + of_part % 8 : of_part);
  uint4* step = (uint4*)step_of(a.matrix, place / 16, block / 2);
  if (a.dtype != DTYPE_RUNS) return pack_floats<Weights>(a, row, block, step, place % 16);
  Weights::set(step, block % 2, (unsigned*)shared_of(a.matrix, place / 16, block), place % 16, ((const CodedRun*)a.source)[index]);
}

KERNEL(embed, Embed, ROW_THREADS) {
  unsigned token = a.samples ? a.samples[a.indices[blockIdx.x]] : a.indices[blockIdx.x];
  for (int input = threadIdx.x; input < a.width; input += ROW_THREADS) {
    const uint4* step = step_of(a.matrix, token / 16, input / 64);
    a.out[(u64)blockIdx.x * a.width + input] = Weights::get(step, input / 32 % 2, shared_of(a.matrix, token / 16, input / 32), token % 16, input % 32);
  }
}

// The rows of the output that a block gives: `count` from a list, or without one every `stride`-th.
struct Places {
  const int* list;
  int first, count, stride;
  INLINE int operator[](int i) const { return i >= count ? -1 : list ? list[first + i] : first + i * stride; }
};

// Adds one block's products for TILES tiles of weights and GROUPS groups of 8 rows.
template <int TILES, int GROUPS>
INLINE void accumulate(float (&sums)[TILES][GROUPS][4], const Weights (&weights)[TILES], const uint4 (&inputs)[GROUPS]) {
#pragma unroll
  for (int mma = 0; mma < 2; mma++) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      uint4 fragment = weights[tile].fragment(mma);
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        unsigned b0 = mma ? inputs[group].z : inputs[group].x, b1 = mma ? inputs[group].w : inputs[group].y;
        if (Weights::F16_OPERAND) mma_f16(sums[tile][group], fragment, b0, b1);
        else mma_bf16(sums[tile][group], fragment, b0, b1);
      }
    }
  }
}

// Where a lane's sum `i` of a tile and group goes. A gated tile holds 8 gates above the 8 values that they gate.
struct Target {
  int row, output;
  bool exists;
  INLINE Target(const Project& a, const Places& places, int tile, int group, int i)
      : row(places[group * 8 + lane_index() % 4 * 2 + i % 2]),
        output((a.gated ? tile * 8 : tile * 16 + i / 2 * 8) + lane_index() / 4),
        exists(row >= 0 && output < a.outputs && !(a.gated && i >= 2)) {}
};

// Bias, gate and residual, for a lane's sums. All the loads come before any store, so that they wait together.
template <int TILES, int GROUPS>
INLINE void finish(const Project& a, const Places& places, int first_tile, int first_group, float (&sums)[TILES][GROUPS][4]) {
  constexpr float SCALE = Weights::F16_OPERAND ? F16_HEADROOM : 1.0f;
  float biases[TILES][2], before[TILES][GROUPS][4];
#pragma unroll
  for (int i = 0; i < TILES * 2; i++)
    biases[i / 2][i % 2] = a.bias && first_tile + i / 2 < a.matrix.tiles ? a.bias[first_tile * 16 + i * 8 + lane_index() / 4] : 0.0f;
#pragma unroll
  for (int i = 0; i < TILES * GROUPS * 4; i++) {
    Target at(a, places, first_tile + i / 4 / GROUPS, first_group + i / 4 % GROUPS, i % 4);
    before[i / 4 / GROUPS][i / 4 % GROUPS][i % 4] = a.add && at.exists ? a.out[(u64)at.row * a.stride + at.output] : 0.0f;
  }
#pragma unroll
  for (int i = 0; i < TILES * GROUPS * 4; i++) {
    int tile = i / 4 / GROUPS, group = i / 4 % GROUPS;
    Target at(a, places, first_tile + tile, first_group + group, i % 4);
    if (!at.exists) continue;
    float value = sums[tile][group][i % 4] * SCALE + biases[tile][i % 4 / 2];
    if (a.gated) value = silu(value) * (sums[tile][group][2 + i % 2] * SCALE + biases[tile][1]);
    a.out[(u64)at.row * a.stride + at.output] = value += before[tile][group][i % 4];
    emit(a.operand, at.row, at.output, value);
  }
}

INLINE int slice_steps(const Packed& matrix) { return (matrix.steps + SLICES - 1) / SLICES; }

// For a few rows, where only bandwidth counts. Each warp streams one slice from memory straight into registers, AHEAD
// blocks at a time. Place i of the output takes row i / sharing of the input.
template <int TILES, int GROUPS, int AHEAD> INLINE void stream(const Project& a, int member, const Places& places, int sharing) {
  int lane = lane_index(), warp = warp_index(), blocks = 2 * a.matrix.steps, length = 2 * slice_steps(a.matrix);
  int end = min((warp + 1) * length, blocks), sources[GROUPS];
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    int place = places[group * 8 + lane / 4], row = place / sharing;
    sources[group] = place < 0 ? -1 : row / 8 * blocks * 32 + row % 8 * 4 + lane % 4;
  }
  float sums[TILES][GROUPS][4] = {};
  for (int first = warp * length; first < end; first += AHEAD) {
    Weights weights[AHEAD][TILES];
    uint4 inputs[AHEAD][GROUPS];
#pragma unroll
    for (int i = 0; i < AHEAD; i++) {
      int block = min(first + i, end - 1);
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        int index = member * a.matrix.tiles + min((int)blockIdx.y * TILES + tile, a.matrix.tiles - 1);
        weights[i][tile].load(step_of(a.matrix, index, block / 2), i % 2, shared_of(a.matrix, index, block), [](const uint4* from) { return load_once(from); });
      }
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        inputs[i][group] = uint4{0, 0, 0, 0};
        if (sources[group] >= 0) inputs[i][group] = a.input[sources[group] + block * 32];
      }
    }
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
      if (first + i < end) accumulate(sums, weights[i], inputs[i]);
  }

  float4* slices = shared<float4>();
#pragma unroll
  for (int i = 0; i < TILES * GROUPS; i++) {
    const float(&mine)[4] = sums[i / GROUPS][i % GROUPS];
    slices[(i * SLICES + warp) * 32 + lane] = float4{mine[0], mine[1], mine[2], mine[3]};
  }
  __syncthreads();
  static_assert(TILES * GROUPS <= SLICES && AHEAD % 2 == 0, "a warp finishes one tile and group");
  if (warp >= TILES * GROUPS) return;
  float totals[1][1][4] = {}, (&total)[4] = totals[0][0];
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) {
    float4 part = slices[(warp * SLICES + slice) * 32 + lane];
    total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
  }
  finish(a, places, blockIdx.y * TILES + warp / GROUPS, warp % GROUPS, totals);
}

template <int TILES, int GROUPS, int AHEAD> INLINE void few_rows(const Project& a) {
  int first = blockIdx.x * GROUPS * 8;
  stream<TILES, GROUPS, AHEAD>(a, 0, Places{nullptr, first, a.rows - first, 1}, 1);
}

// For a bank. A block takes a share of the places that chose one member, or without routes a run of rows in one slot.
template <int TILES, int GROUPS, int AHEAD> INLINE void each(const Project& a) {
  int slot = blockIdx.x % a.slots, row = blockIdx.x / a.slots * GROUPS * 8;
  Share share = a.shares ? a.shares[blockIdx.x] : Share{slot, row * a.slots + slot, a.rows - row};
  if (share.count > 0) stream<TILES, GROUPS, AHEAD>(a, share.member, Places{a.order, share.first, share.count, a.slots}, a.sharing);
}

// For many rows. Steps of weights and activations pass through STAGES buffers of shared memory, and each of
// 2 x ACROSS warps multiplies TILES tiles by 32 rows.
template <int TILES, int ACROSS, int STAGES> INLINE void many_rows(const Project& a) {
  constexpr int GROUPS = 4, THREADS = 64 * ACROSS, BLOCK_TILES = 2 * TILES, BLOCK_GROUPS = ACROSS * GROUPS;
  constexpr int WEIGHT_VECTORS = BLOCK_TILES * STEP_VECTORS, STAGE_VECTORS = WEIGHT_VECTORS + BLOCK_GROUPS * 64;
  int steps = a.matrix.steps, first_tile = blockIdx.y * BLOCK_TILES, first_group = blockIdx.x * BLOCK_GROUPS;
  int my_tile = warp_index() / ACROSS * TILES, my_group = warp_index() % ACROSS * GROUPS;

  // A thread copies from one tile and one group throughout.
  constexpr int TILE_THREADS = THREADS / BLOCK_TILES, GROUP_THREADS = THREADS / BLOCK_GROUPS;
  int tile = threadIdx.x / TILE_THREADS, group = threadIdx.x / GROUP_THREADS;
  int in_tile = threadIdx.x % TILE_THREADS, in_group = threadIdx.x % GROUP_THREADS;
  const uint4* tile_source = step_of(a.matrix, min(first_tile + tile, a.matrix.tiles - 1), 0) + in_tile;
  const uint4* group_source = a.input + (u64)min(first_group + group, (a.rows - 1) / 8) * steps * 64 + in_group;
  auto fetch = [&](int step) {
    if (step < steps) {
      uint4* stage = shared<uint4>() + step % STAGES * STAGE_VECTORS;
#pragma unroll
      for (int i = 0; i < STEP_VECTORS; i += TILE_THREADS)
        if (i + in_tile < STEP_VECTORS) copy_async(stage + tile * STEP_VECTORS + in_tile + i, tile_source + step * STEP_VECTORS + i);
#pragma unroll
      for (int i = 0; i < 64; i += GROUP_THREADS) copy_async(stage + WEIGHT_VECTORS + group * 64 + in_group + i, group_source + step * 64 + i);
    }
    commit_copies();
  };

  for (int step = 0; step < STAGES - 1; step++) fetch(step);
  float totals[TILES][GROUPS][4] = {};
  for (int step = 0; step < steps;) {
    float sums[TILES][GROUPS][4] = {};
#pragma unroll 1
    for (int end = min(step + slice_steps(a.matrix), steps); step < end; step++) {
      await_copies<STAGES - 2>();
      // This step is whole, and every warp has left the buffer that the next fetch fills.
      __syncthreads();
      fetch(step + STAGES - 1);
      const uint4* stage = shared<uint4>() + step % STAGES * STAGE_VECTORS;
#pragma unroll
      for (int block = 0; block < 2; block++) {
        Weights weights[TILES];
        uint4 inputs[GROUPS];
#pragma unroll
        for (int i = 0; i < TILES; i++) {
          const unsigned* scales = shared_of(a.matrix, min(first_tile + my_tile + i, a.matrix.tiles - 1), 2 * step + block);
          weights[i].load(stage + (my_tile + i) * STEP_VECTORS, block, scales, [](const uint4* from) { return *from; });
        }
#pragma unroll
        for (int i = 0; i < GROUPS; i++) inputs[i] = stage[WEIGHT_VECTORS + (my_group + i) * 64 + block * 32 + lane_index()];
        accumulate(sums, weights, inputs);
      }
    }
#pragma unroll
    for (int i = 0; i < TILES * GROUPS * 4; i++) totals[i / 16][i / 4 % 4][i % 4] += sums[i / 16][i / 4 % 4][i % 4];
  }
  finish(a, Places{nullptr, 0, a.rows, 1}, first_tile + my_tile, first_group + my_group, totals);
}

// Named for the rows that a block takes. `TILINGS` in matrix.rs has the launch that goes with each.
KERNEL(project_8, Project, 32 * SLICES) { few_rows<1, 1, 8>(a); }
KERNEL(project_16, Project, 32 * SLICES) { few_rows<2, 2, 4>(a); }
KERNEL(project_32, Project, 32 * SLICES) { few_rows<2, 4, 2>(a); }
KERNEL(project_64, Project, 128) { many_rows<2, 2, 4>(a); }
KERNEL(project_128, Project, 256) { many_rows<4, 4, 3>(a); }
KERNEL(project_each_8, Project, 32 * SLICES) { each<1, 1, 8>(a); }
KERNEL(project_each_32, Project, 32 * SLICES) { each<2, 4, 2>(a); }

// What several kernels share. `arguments.cuh` is generated from arguments.rs, which describes each field.
//
// Contraction is off: a product and a sum fuse only where `fmaf` says so, so shared code gives one result everywhere.
#pragma once
#include "ptx.cuh"

#include "arguments.cuh"

constexpr unsigned ALL_LANES = 0xffffffff;

// F16 operands are stored this many times smaller, which takes their range to a million.
constexpr float F16_HEADROOM = 16.0f;

INLINE int lane_index() { return threadIdx.x % 32; }
INLINE int warp_index() { return threadIdx.x / 32; }
INLINE float minus_infinity() { return __uint_as_float(0xff800000); }
INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
INLINE float silu(float x) { return x / (1.0f + expf(-x)); }

struct Sum {
  template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};

struct Max {
  template <class T> INLINE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Each run of LANES lanes gets the result for its own values.
template <int LANES = 32, class T, class Fold> INLINE T warp_reduce(T value, Fold fold) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) value = fold(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// Every thread gets the result. `room` holds a value for each warp, and is free again on return.
template <int THREADS, class T, class Fold> INLINE T block_reduce(T value, Fold fold, T* room) {
  value = warp_reduce(value, fold);
  if (lane_index() == 0) room[warp_index()] = value;
  __syncthreads();
  value = room[lane_index() % (THREADS / 32)];
  __syncthreads();
  return warp_reduce<THREADS / 32>(value, fold);
}

// Writes a value where the next matrix kernel will read it, if there is one: in tiles of 8 rows by 32 columns.
INLINE void emit(const Operand& operand, int row, int column, float value) {
  if (!operand.values) return;
  u64 tile = (u64)(row / 8) * operand.steps * 2 + column / 32;
  unsigned bits = operand.is_f16 ? pack_f16(value * (1.0f / F16_HEADROOM), 0.0f) : pack_bf16(value, 0.0f);
  operand.values[tile * 256 + row % 8 * 32 + column % 32] = (u16)bits;
}

// What Hopper's kernels share. A block is three warpgroups of 128 threads: a producer, which fills a ring of buffers in
// shared memory, and two consumers, which multiply.
#pragma once
#include "common.cuh"
#include "hopper_ptx.cuh"

constexpr int CONSUMER_WARPS = 8;
static_assert(HOPPER_THREADS == 128 + 32 * CONSUMER_WARPS, "one producer and two consumers");

// Through a shuffle, so that the compiler knows that all lanes have the same.
INLINE int uniform_warp() { return __shfl_sync(ALL_LANES, warp_index(), 0); }

// A thread's place in a ring of STAGES buffers. Their barriers follow them.
template <int STAGES, int STAGE_VECTORS> struct Ring {
  static_assert(STAGES * (STAGE_VECTORS * 16 + 2 * sizeof(Barrier)) <= HOPPER_SHARED_BYTES, "the launch gives too little shared memory");
  int stage = 0;
  unsigned parity = 0;

  static INLINE Barrier* barriers() { return (Barrier*)(shared<uint4>() + STAGES * STAGE_VECTORS); }

  // The whole block calls it. A buffer is full after so many arrivals of the producer's.
  static INLINE void start(int arrivals) {
    if (threadIdx.x < 2 * STAGES) barriers()[threadIdx.x].start(threadIdx.x < STAGES ? arrivals : CONSUMER_WARPS);
    fence_async_proxy();
    __syncthreads();
  }

  INLINE uint4* buffer() const { return shared<uint4>() + stage * STAGE_VECTORS; }
  INLINE Barrier& full() const { return barriers()[stage]; }
  INLINE void await_full() const { full().wait(parity); }
  INLINE void await_empty() const { barriers()[STAGES + stage].wait(parity ^ 1); }

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  // A consumer's warp has done with the buffer before this one.
  INLINE void release_previous() const {
    __syncwarp();
    if (lane_index() == 0) barriers()[STAGES + (stage == 0 ? STAGES : stage) - 1].arrive();
  }
};

// The descriptor of a matrix made of 8 x 8 pieces of 128 bytes, which are so many vectors apart along k and along its
// columns. Adding to a descriptor moves it by vectors.
INLINE u64 descriptor(const uint4* start, int along_k, int along_columns) {
  return (shared_address(start) & 0x3ffff) / 16 | (u64)along_k << 16 | (u64)along_columns << 32;
}

// The same for an operand's swizzled rows, which begin at a multiple of 1,024 bytes.
INLINE u64 swizzled_descriptor(const uint4* start) { return descriptor(start, 1, 64) | 1ull << 62; }

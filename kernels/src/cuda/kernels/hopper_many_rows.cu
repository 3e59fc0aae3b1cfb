// Products of many rows on Hopper. A block stays on its SM and takes one item after another: 8 tiles by ROWS rows.
// Each consumer warp widens one tile's weights in its registers, and `wgmma` reads the rows from shared memory.
#include "hopper.cuh"
#include "matrix.cuh"

// Items go down a band of so many rows before they go across, so that those in hand share what is in the L2 cache.
constexpr int BAND_ROWS = 2048;

// A buffer holds a step of the rows, of each tile, and of each tile's scales for its two blocks.
template <int ROWS> struct Pipeline {
  static constexpr int SET_VECTORS = Weights::SHARED_WORDS / 4;
  static constexpr int WEIGHTS = ROWS * 8, SCALES = WEIGHTS + CONSUMER_WARPS * STEP_VECTORS;
  static constexpr int STAGE_VECTORS = (SCALES + CONSUMER_WARPS * 2 * SET_VECTORS + 63) / 64 * 64;
  using Buffers = Ring<HOPPER_SHARED_BYTES / (STAGE_VECTORS * 16 + 2 * sizeof(Barrier)), STAGE_VECTORS>;

  const Project& a;
  Buffers ring;

  // Calls `take(work, first_tile)` for each of this block's items.
  template <class Take> INLINE void each_item(Take take) {
    int across = (a.matrix.tiles + CONSUMER_WARPS - 1) / CONSUMER_WARPS;
    for (int item = blockIdx.x; item < a.runs * across; item += gridDim.x) {
      int band = BANK ? 1 : BAND_ROWS / ROWS, first = item / (band * across) * band, height = min(band, a.runs - first), within = item - first * across;
      Work work = BANK ? share_at<ROWS>(a, first) : rows_at<ROWS>(a, first + within % height);
      if (work.places.count > 0) take(work, within / height * CONSUMER_WARPS);
    }
  }

  INLINE int scale_sets() const { return a.matrix.shift == 0 ? 2 : 1; }

  // A bank's rows lie anywhere, so all 128 threads gather them. Otherwise they come 64 at a time, a piece from each warp.
  // Each warp fetches two tiles.
  INLINE void produce(const Work& work, int first_tile) {
    int warp = uniform_warp(), sources[ROWS / 16], pieces = BANK ? 0 : (min(work.places.count, ROWS) + 63) / 64;
#pragma unroll
    for (int i = 0; i < (BANK ? ROWS / 16 : 0); i++) {
      int place = work.places[i * 16 + threadIdx.x / 8], row = place / work.sharing;
      sources[i] = place < 0 ? -1 : row / 64 * a.matrix.steps * 512 + row % 64 * 8 + (int)(threadIdx.x ^ threadIdx.x / 8 ^ row) % 8;
    }
    const uint4* rows = a.input + (u64)(work.places.first / 64 + warp) * a.matrix.steps * 512;
    unsigned scale_bytes = scale_sets() * SET_VECTORS * 16, bytes = 2 * (STEP_VECTORS * 16 + scale_bytes) + (warp < pieces ? 8192 : 0);
    for (int step = 0; step < a.matrix.steps; step++, ring.advance()) {
      ring.await_empty();
      uint4* buffer = ring.buffer();
      if (lane_index() == 0) {
        ring.full().arrive_expecting(bytes);
        if (warp < pieces) copy_bulk(buffer + warp * 512, rows + step * 512, 8192, ring.full());
#pragma unroll
        for (int i = 0; i < 2; i++) {
          int slot = 2 * warp + i, tile = tile_of(a, work, first_tile + slot);
          copy_bulk(buffer + WEIGHTS + slot * STEP_VECTORS, step_of(a.matrix, tile, step), STEP_VECTORS * 16, ring.full());
          if (SET_VECTORS > 0) copy_bulk(buffer + SCALES + slot * 2 * SET_VECTORS, shared_of(a.matrix, tile, 2 * step), scale_bytes, ring.full());
        }
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < (BANK ? ROWS / 16 : 0); i++)
        if (sources[i] >= 0) copy_async(buffer + i * 128 + threadIdx.x, a.input + sources[i] + step * 512);
      if (BANK) ring.full().arrive_after_copies();
    }
  }

  // One slice's chain. A block's weights are widened while the last block's are multiplied.
  template <int GROUPS> INLINE void multiply(float (&sums)[GROUPS][4], int warp, int steps) {
    uint4 fragments[2][2];
#pragma unroll 1
    for (int step = 0; step < steps; step++, ring.advance()) {
      ring.await_full();
      if (BANK) fence_async_proxy();
      const uint4* buffer = ring.buffer();
#pragma unroll
      for (int block = 0; block < 2; block++) {
        Weights weights;
        const uint4* scales = buffer + SCALES + (warp * 2 + block * (scale_sets() - 1)) * SET_VECTORS;
        weights.load(buffer + WEIGHTS + warp * STEP_VECTORS, block, (const unsigned*)scales, [](const uint4* from) { return *from; });
        fragments[block][0] = weights.fragment(0), fragments[block][1] = weights.fragment(1);
        fence_wgmma();
#pragma unroll
        for (int mma = 0; mma < 2; mma++)
          wgmma<Weights::F16_OPERAND, false>(sums, fragments[block][mma], swizzled_descriptor(buffer) + block * 4 + mma * 2, step + block + mma > 0);
        commit_wgmma();
        await_wgmma<1>();
        if (block == 0 && step > 0) ring.release_previous();
      }
    }
    await_wgmma<0>();
    pin(sums);
    ring.release_previous();
  }

  // The first GROUPS groups of an item's rows. The widest leave no registers for totals, so their matrices have one slice.
  template <int GROUPS> INLINE void consume(const Work& work, int first_tile) {
    int warp = uniform_warp() - 4, places[GROUPS / 4];
#pragma unroll
    for (int i = 0; i < (BANK ? GROUPS / 4 : 0); i++) places[i] = work.places[i * 32 + lane_index()];
    float totals[GROUPS][4] = {};
    if constexpr (GROUPS == 32) {
      multiply(totals, warp, a.matrix.steps);
    } else {
      float sums[GROUPS][4] = {};
      for (int left = a.matrix.steps; left > 0; left -= slice_steps(a.matrix)) {
        multiply(sums, warp, min(left, slice_steps(a.matrix)));
#pragma unroll
        for (int i = 0; i < GROUPS * 4; i++) totals[i / 4][i % 4] += sums[i / 4][i % 4];
      }
    }
    Finish(a, first_tile + warp).write(totals, [&](int row) {
      if constexpr (BANK) return __shfl_sync(ALL_LANES, places[(unsigned)row / 32], row % 32);
      else return work.places[row];
    });
  }

  INLINE void run() {
    Buffers::start(BANK ? 4 + 128 : 4);
    await_earlier_kernels();
    if (uniform_warp() < 4) {
      keep_only_registers<BANK ? 56 : 40>();
      each_item([&](const Work& work, int first_tile) { produce(work, first_tile); });
    } else {
      claim_registers<BANK ? 224 : 232>();
      each_item([&](const Work& work, int first_tile) {
        if (BANK && work.places.count <= 64) consume<8>(work, first_tile);
        else consume<ROWS / 8>(work, first_tile);
      });
    }
  }
};

// Named for the rows of an item. tilings.rs has the launch that goes with each.
#if BANK
EARLY_KERNEL(wgmma_each_128, Project, HOPPER_THREADS) { Pipeline<128>{a}.run(); }
#else
EARLY_KERNEL(wgmma_64, Project, HOPPER_THREADS) { Pipeline<64>{a}.run(); }
EARLY_KERNEL(wgmma_128, Project, HOPPER_THREADS) { Pipeline<128>{a}.run(); }
EARLY_KERNEL(wgmma_192, Project, HOPPER_THREADS) { Pipeline<192>{a}.run(); }
EARLY_KERNEL(wgmma_256, Project, HOPPER_THREADS) { Pipeline<256>{a}.run(); }
#endif

// Attention for many rows of heads of 64 or 128 columns on Hopper, with the bits of narrow_attention.cuh. A task has up
// to 128 queries and is never split.
#pragma once
#include "attention.cuh"
#include "hopper.cuh"

// A buffer holds a segment's keys and then its values.
constexpr int VALUES_START = SEGMENT_PAGES * KEY_VECTORS;
using Segments = Ring<3, 2 * VALUES_START>;

// Half of the lanes of one warp fetch a page's keys or values each.
INLINE void produce(const Attend& a, const Job& job) {
  int page = lane_index() % SEGMENT_PAGES, values = lane_index() / SEGMENT_PAGES;
  Segments ring;
  for (int segment = job.first_segment(); job.has(segment); segment++, ring.advance()) {
    const uint4* from = job.page(a, segment * SEGMENT_PAGES + page) + values % 2 * KEY_VECTORS;
    ring.await_empty();
    if (lane_index() == 0) ring.full().arrive_expecting(2 * VALUES_START * 16);
    __syncwarp();
    if (values < 2) copy_bulk(ring.buffer() + lane_index() * KEY_VECTORS, from, KEY_VECTORS * 16, ring.full());
  }
}

// Values are weighed 64 columns at a time, and each piece is folded while the tensor cores do what follows it.
INLINE void consume(const Attend& a, const Job& job) {
  constexpr int PIECES = DIM / 64;
  Results results(a, job, job.task.first_query + (uniform_warp() - 4) * 16);
  uint4 queries[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) queries[tile] = load_queries(a, results.queries, tile);
  Segments ring;
  float scores[2 * SEGMENT_PAGES][4];
  auto start_scoring = [&] {
    ring.await_full();
#pragma unroll
    for (int i = 0; i < 8 * SEGMENT_PAGES; i++) scores[i / 4][i % 4] = unset_float();
    fence_wgmma();
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) wgmma<true, false>(scores, queries[tile], descriptor(ring.buffer(), 8, DIM) + tile * 16, tile > 0);
    commit_wgmma();
  };
  start_scoring();
  await_wgmma<0>();
  pin(scores);
#pragma unroll 1
  for (int segment = job.first_segment();; segment++) {
    uint4 weights[SEGMENT_PAGES];
    float sums[PIECES][8][4];
    results.begin(scores, segment, a.scale, weights);
#pragma unroll
    for (int i = 0; i < 32 * PIECES; i++) sums[i / 32][i / 4 % 8][i % 4] = unset_float();
    fence_wgmma();
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
#pragma unroll
      for (int page = 0; page < SEGMENT_PAGES; page++)
        wgmma<true, true>(sums[piece], weights[page], descriptor(ring.buffer() + VALUES_START, DIM, 8) + page * KEY_VECTORS + piece * 64, page > 0);
      commit_wgmma();
    }
    if (PIECES == 2) {
      await_wgmma<1>();
      pin(sums[0]);
      results.fold(0, sums[0]);
      pin(results.sums);
    }
    await_wgmma<0>();
    pin(sums[PIECES - 1]);
    ring.advance();
    ring.release_previous();
    if (!job.has(segment + 1)) {
      results.fold(8 * (PIECES - 1), sums[PIECES - 1]);
      break;
    }
    start_scoring();
    pin(sums[PIECES - 1]);
    results.fold(8 * (PIECES - 1), sums[PIECES - 1]);
    pin(results.sums);
    await_wgmma<0>();
    pin(scores);
  }
  results.finish(a);
}

EARLY_KERNEL(attend_wgmma, Attend, HOPPER_THREADS) {
  Job job(a);
  if (job.is_empty()) return;
  Segments::start(1);
  await_earlier_kernels();
  if (uniform_warp() < 4) {
    keep_only_registers<24>();
    if (uniform_warp() == 0) produce(a, job);
  } else {
    claim_registers<240>();
    consume(a, job);
  }
}

// Operations on single rows, a block to each.
#include "common.cuh"

KERNEL(copy_rows, CopyRows, ROW_THREADS) {
  const float* from = a.from + (u64)a.pairs[2 * blockIdx.x] * a.width;
  float* to = a.to + (u64)a.pairs[2 * blockIdx.x + 1] * a.width;
  for (int column = 4 * threadIdx.x; column < a.width; column += 4 * ROW_THREADS) store_four(to, column, a.width, load_four(from, column, a.width));
}

KERNEL(scatter, Scatter, ROW_THREADS) {
  u64 row = blockIdx.x;
  const float* from = a.from + (row * gridDim.y + blockIdx.y) * a.piece;
  float* to = a.to + row * a.width + blockIdx.y * a.stride;
  for (int column = threadIdx.x; column < a.piece; column += ROW_THREADS) to[column] = from[column];
}

// With no right half and no output, this only rounds rows for a matrix kernel.
KERNEL(concat, Concat, ROW_THREADS) {
  u64 row = blockIdx.x;
  int width = a.left_width + a.right_width;
  for (int column = threadIdx.x; column < width; column += ROW_THREADS) {
    int beyond = column - a.left_width;
    float value = beyond < 0 ? a.left[row * a.left_width + column] : a.right[row * a.right_width + beyond];
    if (a.out) a.out[row * width + column] = value;
    emit(a.operand, row, column, value);
  }
}

KERNEL(scale, Scale, ROW_THREADS) {
  const float* from = a.from + (u64)blockIdx.x * a.width;
  float* to = a.to + (u64)blockIdx.x * a.width;
  for (int column = threadIdx.x; column < a.width; column += ROW_THREADS) to[column] = fmaf(from[column], a.factor, a.add ? to[column] : 0.0f);
}

// Adds the shards' parts to the residual stream in rank order, and norms it. Either half may be left out.
KERNEL(add_norm, AddNorm, ROW_THREADS) {
  u64 row = blockIdx.x;
  float* values = a.residual + row * a.width;
  if (a.parts) {
    for (int column = threadIdx.x; column < a.width; column += ROW_THREADS) {
      float value = values[column];
      for (u64 rank = 0; rank < (u64)a.shards; rank++) value += a.parts[(rank * a.rows + row) * a.width + column];
      values[column] = value;
    }
    __syncthreads();
  }
  if (!a.weight) return;
  // Loads come in batches, so that they wait together. The first batch, which is all of most rows, stays in registers.
  constexpr int BATCH = 4, STRIDE = 4 * ROW_THREADS;
  float4 held[BATCH], weights[BATCH];
  auto load = [&](float4(&to)[BATCH], const float* from, int first) {
#pragma unroll
    for (int i = 0; i < BATCH; i++) to[i] = load_four(from, first + i * STRIDE, a.width);
  };
  int own = 4 * threadIdx.x;
  float squares = 0.0f;
  load(weights, a.weight, own);
  for (int first = (a.width - 1) / (BATCH * STRIDE) * (BATCH * STRIDE) + own; first >= 0; first -= BATCH * STRIDE) {
    load(held, values, first);
#pragma unroll
    for (float4 v : held) squares = fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, fmaf(v.w, v.w, squares))));
  }
  float scale = 1.0f / sqrtf(block_reduce<ROW_THREADS>(squares, Sum(), shared<float>()) / a.width + a.epsilon);
  for (int first = own; first < a.width; first += BATCH * STRIDE) {
    if (first > own) load(held, values, first), load(weights, a.weight, first);
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      int column = first + i * STRIDE;
      if (column >= a.width) break;
      float4 v = held[i], w = weights[i], normed{v.x * scale * w.x, v.y * scale * w.y, v.z * scale * w.z, v.w * scale * w.w};
      store_four(a.out + row * a.width, column, a.width, normed);
      emit(a.operand, row, column, normed.x, column + 1 < a.width ? normed.y : 0.0f);
      if (column + 2 < a.width) emit(a.operand, row, column + 2, normed.z, column + 3 < a.width ? normed.w : 0.0f);
    }
  }
}

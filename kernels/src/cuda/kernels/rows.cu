// Operations on single rows, a block to each.
#include "common.cuh"

KERNEL(copy_rows, CopyRows, ROW_THREADS) {
  const float* from = a.from + (u64)a.pairs[2 * blockIdx.x] * a.width;
  float* to = a.to + (u64)a.pairs[2 * blockIdx.x + 1] * a.width;
  for (int column = threadIdx.x; column < a.width; column += ROW_THREADS) to[column] = from[column];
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
  }
  if (!a.weight) return;
  float squares = 0.0f;
#pragma unroll 8
  for (int column = threadIdx.x; column < a.width; column += ROW_THREADS) squares = fmaf(values[column], values[column], squares);
  float scale = 1.0f / sqrtf(block_reduce<ROW_THREADS>(squares, Sum(), shared<float>()) / a.width + a.epsilon);
  // Loads come in batches, since the compiler won't move one past a store.
  constexpr int BATCH = 8;
  for (int first = threadIdx.x; first < a.width; first += BATCH * ROW_THREADS) {
    float normed[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      int column = first + i * ROW_THREADS;
      normed[i] = column < a.width ? values[column] * scale * a.weight[column] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      int column = first + i * ROW_THREADS;
      if (column >= a.width) break;
      a.out[row * a.width + column] = normed[i];
      emit(a.operand, row, column, normed[i]);
    }
  }
}

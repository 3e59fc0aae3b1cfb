// Choosing each row's experts, grouping the rows by expert, and mixing what the experts give.
#include "common.cuh"

constexpr float LARGEST = 3.4028234e38f;

// A warp takes a row. A key that is out of the running is minus infinity.
KERNEL(route, Route, 32) {
  int lane = lane_index(), size = a.experts / a.groups;
  const float* logits = a.logits + (u64)blockIdx.x * a.width;
  float *scores = shared<float>(), *keys = scores + MAX_EXPERTS, *ranks = keys + MAX_EXPERTS;
  float peak = minus_infinity(), total = 0.0f;
  for (int i = lane; i < a.experts; i += 32) peak = fmaxf(peak, logits[i]);
  peak = warp_reduce(peak, Max());
  for (int i = lane; i < a.experts; i += 32) total += scores[i] = a.sigmoid ? sigmoid(logits[i]) : expf(logits[i] - peak);
  total = a.sigmoid ? 1.0f : warp_reduce(total, Sum());
  // A score that is NaN is chosen first, so that it shows.
  for (int i = lane; i < a.experts; i += 32) keys[i] = fmaxf(fminf((scores[i] /= total) + (a.bias ? a.bias[i] : 0.0f), LARGEST), -LARGEST);
  __syncwarp();

  if (a.chosen_groups < a.groups) {
    for (int group = lane; group < a.groups; group += 32) {
      float first = minus_infinity(), second = first;
      for (int i = group * size; i < (group + 1) * size; i++) second = fmaxf(second, fminf(first, keys[i])), first = fmaxf(first, keys[i]);
      ranks[group] = first + second;
    }
    __syncwarp();
    for (int i = lane; i < a.experts; i += 32) {
      int mine = i / size, better = 0;
      for (int group = 0; group < a.groups; group++) better += ranks[group] > ranks[mine] || (ranks[group] == ranks[mine] && group < mine);
      if (better >= a.chosen_groups) keys[i] = minus_infinity();
    }
  }

  float* weights = a.weights + (u64)blockIdx.x * (a.slots + 1);
  total = 0.0f;
  for (int slot = 0; slot < a.slots; slot++) {
    // Ordered as the keys are, and then by the lower index.
    u64 best = 0;
    for (int i = lane; i < a.experts; i += 32) {
      unsigned bits = __float_as_uint(keys[i]);
      best = Max()(best, (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | (unsigned)~i);
    }
    int expert = ~(int)warp_reduce(best, Max());
    total += scores[expert];
    if (expert % 32 == lane) keys[expert] = minus_infinity();
    if (slot % 32 != lane) continue;
    weights[slot] = scores[expert];
    a.choices[(u64)blockIdx.x * a.slots + slot] = expert >= a.first_held && expert < a.first_held + a.held ? expert - a.first_held : -1;
  }
  for (int slot = lane; slot < a.slots; slot += 32) weights[slot] = weights[slot] / (a.normalize ? total + 1e-20f : 1.0f) * a.scale;
  if (lane == 0) weights[a.slots] = a.width > a.experts ? sigmoid(logits[a.experts]) : 1.0f;
}

// One block sorts the places by expert and cuts them into shares. Their order is left to chance, and changes no bit.
KERNEL(group, Group, ROW_THREADS) {
  // Each expert's count, and later its next place. Then the places and the shares that have been handed out.
  int *counts = shared<int>(), *taken = counts + a.held;
  for (int i = threadIdx.x; i < a.held + 2; i += ROW_THREADS) counts[i] = 0;
  __syncthreads();
  for (int place = threadIdx.x; place < a.places; place += ROW_THREADS)
    if (a.choices[place] >= 0) atomicAdd(counts + a.choices[place], 1);
  __syncthreads();
  for (int expert = threadIdx.x; expert < a.held; expert += ROW_THREADS) {
    int count = counts[expert];
    if (count == 0) continue;
    int first = counts[expert] = atomicAdd(taken, count), share = atomicAdd(taken + 1, (count + a.share_rows - 1) / a.share_rows);
    for (int done = 0; done < count; done += a.share_rows) a.shares[share++] = Share{expert, first + done, min(a.share_rows, count - done)};
  }
  __syncthreads();
  for (int share = taken[1] + threadIdx.x; share < a.share_count; share += ROW_THREADS) a.shares[share].count = 0;
  for (int place = threadIdx.x; place < a.places; place += ROW_THREADS)
    if (a.choices[place] >= 0) a.order[atomicAdd(counts + a.choices[place], 1)] = place;
}

KERNEL(mix, Mix, ROW_THREADS) {
  u64 row = blockIdx.x;
  int column = blockIdx.y * ROW_THREADS + threadIdx.x;
  if (column >= a.width) return;
  const float* weights = a.weights + row * (a.slots + 1);
  float sum = 0.0f;
  for (int slot = 0; slot < a.slots; slot++)
    if (a.choices[row * a.slots + slot] >= 0) sum = fmaf(a.parts[(row * a.slots + slot) * a.width + column], weights[slot], sum);
  if (a.shared) sum = fmaf(a.shared[row * a.width + column], weights[a.slots], sum);
  float& out = a.out[row * a.width + column];
  out = a.add ? out + sum : sum;
}

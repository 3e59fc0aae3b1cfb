// Hopper's barriers, bulk copies and `wgmma`, after NVIDIA's PTX manual. A copy or a product happens only when something
// waits for it, so a wait that is missing gives a wrong result.
#include <array>
#include <cstring>

#include "threads.h"

namespace standin {
namespace {

struct Barrier {
  int arrivals, missing;
  long bytes = 0;
  unsigned parity = 0;
  // Bulk copies count by their bytes, and each thread's `cp.async`s as one arrival.
  std::vector<Copy> bulk_copies, copies;
  int copiers = 0;
  std::vector<unsigned> waiting;

  void changed() {
    if (missing < 0) fail(LAUNCH_FAILED, "more arrivals than a barrier expects");
    if (missing == 0 && bytes == 0) parity ^= 1, missing = arrivals;
    for (; !waiting.empty(); waiting.pop_back()) resume(waiting.back());
  }

  void finish_copies() {
    if (bulk_copies.empty() && copiers == 0) return;
    for (const Copy& copy : bulk_copies) memcpy(copy.to, copy.from, copy.bytes), bytes -= copy.bytes;
    for (const Copy& copy : copies) memcpy(copy.to, copy.from, copy.bytes);
    missing -= copiers, copiers = 0;
    bulk_copies.clear(), copies.clear();
    changed();
  }
};

struct Product {
  std::array<Wgmma, 32> lanes;
  int group;
};

struct Products {
  std::deque<Product> started;
  int groups = 0;
};

std::map<void*, Barrier> barriers;
std::map<unsigned, Products> products;

Barrier& barrier_at(void* address) {
  if (!barriers.count(address)) fail(LAUNCH_FAILED, "a barrier that was not started");
  return barriers[address];
}

// The element at (k, column) of the matrix that a descriptor gives: without a swizzle, or with one of 128 bytes.
unsigned element(const Wgmma& product, unsigned k, unsigned column) {
  unsigned start = (product.b & 0x3fff) * 16, along_k = (product.b >> 16 & 0x3fff) * 16, along_columns = (product.b >> 32 & 0x3fff) * 16;
  unsigned address = start + column / 8 * along_columns;
  if (product.b >> 62 == 0) {
    address += k / 8 * along_k + (product.transposed ? k % 8 * 16 + column % 8 * 2 : column % 8 * 16 + k % 8 * 2);
  } else {
    address += column % 8 * 128 + k * 2;
    address ^= (address >> 7 & 7) << 4;
  }
  return *(unsigned short*)((char*)shared_memory + address);
}

void multiply(const std::array<Wgmma, 32>& lanes) {
  const Wgmma& first = lanes[0];
  if (first.b >> 62 > 1 || (first.b >> 62 && first.transposed)) fail(LAUNCH_FAILED, "a layout that the stand-in lacks");
  check_shared((char*)shared_memory + (first.b & 0x3fff) * 16, (first.groups - 1) * (first.b >> 32 & 0x3fff) * 16 + 128);
  for (int group = 0; group < first.groups; group++) {
    Mma parts[32];
    void* pointers[32];
    for (int lane = 0; lane < 32; lane++) {
      const Wgmma& its = lanes[lane];
      auto pair = [&](unsigned k) { return element(first, k, group * 8 + lane / 4) | element(first, k + 1, group * 8 + lane / 4) << 16; };
      parts[lane] = {its.sums + 4 * group, {its.a[0], its.a[1], its.a[2], its.a[3]}, {pair(lane % 4 * 2), pair(lane % 4 * 2 + 8)}};
      if (!its.adds) std::fill_n(parts[lane].sums, 4, 0.0f);
      pointers[lane] = parts + lane;
    }
    first.is_f16 ? mma_f16(pointers) : mma_bf16(pointers);
  }
}

}

void forget_hopper_state() { barriers.clear(), products.clear(); }

void start_barrier(void* address, int arrivals) { barriers[address] = {arrivals, arrivals}; }

void arrive(void* address, unsigned expected_bytes) {
  Barrier& barrier = barrier_at(address);
  barrier.bytes += expected_bytes, barrier.missing--;
  barrier.changed();
}

void arrive_after_copies(void* address) {
  Barrier& barrier = barrier_at(address);
  for (const Copy& copy : take_copies()) barrier.copies.push_back(copy);
  barrier.copiers++;
  barrier.changed();
}

void copy_bulk(void* to, const void* from, unsigned bytes, void* address) {
  Barrier& barrier = barrier_at(address);
  barrier.bulk_copies.push_back(start_copy(to, from, bytes));
  barrier.changed();
}

void await_phase(void* address, unsigned parity) {
  Barrier& barrier = barrier_at(address);
  while (barrier.parity == parity) {
    barrier.finish_copies();
    if (barrier.parity == parity) barrier.waiting.push_back(thread_index.x), suspend();
  }
}

void start_wgmma(void* const* lanes) {
  Products& own = products[thread_index.x / 32];
  Product& product = own.started.emplace_back();
  product.group = own.groups;
  for (int lane = 0; lane < 32; lane++) product.lanes[lane] = *(Wgmma*)lanes[lane];
}

void commit_wgmma(void* const*) { products[thread_index.x / 32].groups++; }

void await_wgmma(void* const* lanes) {
  Products& own = products[thread_index.x / 32];
  for (; !own.started.empty() && own.started.front().group < own.groups - *(int*)lanes[0]; own.started.pop_front()) multiply(own.started.front().lanes);
}

}

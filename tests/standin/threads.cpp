// Runs a grid: one block at a time, with a fibre for each thread, and a check of every load and store.
//
// A warp runs as far ahead of the others as its barriers let it, and so does a lane, which exposes races.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "threads.h"

extern "C" void switch_stacks(void** save, void* resume);
asm(".pushsection .text\n"
    ".hidden switch_stacks\n"
    "switch_stacks:\n"
    "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "  mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "  ret\n"
    ".popsection\n");

namespace standin {

Index thread_index, block_index, grid_size;
void* shared_memory;

namespace {

// The odd part spreads the stacks' tops over the cache.
constexpr size_t STACK_BYTES = (64 << 10) + 320, MOST_THREADS = 1024;

struct GroupedCopy : Copy { int group; };

struct Thread {
  void* stack;
  int groups;
  std::vector<GroupedCopy> copies;
  // Whether kernels before this one may still be running, for all that it knows.
  bool is_early;
};

struct Warp {
  int arrived;
  void (*combine)(void* const*);
  void* data[32];
};

struct Span {
  uintptr_t start = 0, end = 0;
  bool holds(uintptr_t address, size_t bytes) const { return address >= start && address + bytes <= end; }
};

char* const stacks = (char*)mmap(nullptr, STACK_BYTES * MOST_THREADS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
alignas(1024) char shared_bytes[228 << 10];
std::vector<Thread> threads(MOST_THREADS);
Warp warps[MOST_THREADS / 32];
std::vector<unsigned> ready;
std::minstd_rand order;
bool shuffles;
void* scheduler;
unsigned at_barrier, finished;

Card* card;
const KernelInfo* kernel;
const char* kernel_name;
const void* arguments;
Status status;
Span shared_span;
// Blocks of memory that were lately loaded from, and the card's record of those lately stored to.
Span recent[4];
std::pair<Span, Ranges::iterator> recent_stores[2];
bool overlaps, has_awaited;

// Lanes come off the stack of ready threads from a random one on, upwards or downwards.
void wake(unsigned warp) {
  unsigned draw = shuffles ? order() >> 8 : 31 + 32, first = draw % 32, step = draw & 32 ? 31 : 1;
  for (unsigned i = 0; i < 32; i++) ready.push_back(warp * 32 + (first + i * step) % 32);
}

void wake_block() {
  unsigned all[MOST_THREADS / 32], count = kernel->threads / 32;
  for (unsigned i = 0; i < count; i++) all[i] = count - 1 - i;
  if (shuffles) std::shuffle(all, all + count, order);
  for (unsigned i = 0; i < count; i++) wake(all[i]);
}

void resume_next(void** save) {
  void* next = scheduler;
  if (!ready.empty() && status == SUCCESS) {
    thread_index.x = ready.back();
    ready.pop_back();
    if (&threads[thread_index.x].stack == save) return;
    next = threads[thread_index.x].stack;
  }
  switch_stacks(save, next);
}

void yield() { resume_next(&threads[thread_index.x].stack); }

void report(Status fault, const char* why) {
  fprintf(stderr, "stand-in: %s in %s, block (%u, %u, %u), thread %u\n", why, kernel_name, block_index.x, block_index.y, block_index.z, thread_index.x);
  status = fault;
}

void thread_main() {
  kernel->run(arguments);
  finished++;
  yield();
}

// Widens the bytes of a block that count as written.
inline void note_store(Ranges::iterator& written, uintptr_t address, size_t bytes) {
  if (address >= written->first) return void(written->second = std::max(written->second, address + bytes - written->first));
  auto range = card->written.extract(written);
  range.mapped() += range.key() - address, range.key() = address;
  written = card->written.insert(std::move(range)).position;
}

void check_global(uintptr_t address, size_t bytes, bool is_store) {
  Span found;
  Dl_info image, own;
  if (!(found.end = card->memory.end_of(address, bytes, &found.start))) {
    if (!is_store && dladdr((void*)address, &image) && dladdr(kernel, &own) && image.dli_fbase == own.dli_fbase) return;
    fail(ILLEGAL_ADDRESS, is_store ? "a store out of bounds" : "a load out of bounds");
  }
  if (threads[thread_index.x].is_early && (is_store || card->written.end_of(address, 1))) fail(LAUNCH_FAILED, "an access that races with an earlier kernel");
  if (!is_store) return void(recent[order() >> 8 & 3] = found);
  auto written = card->written.lower_bound(found.start);
  if (written == card->written.end() || written->first >= found.end) written = card->written.emplace(address, bytes).first;
  note_store(written, address, bytes);
  recent_stores[1] = std::exchange(recent_stores[0], {found, written});
}

inline void check(uintptr_t address, size_t bytes, bool is_store) {
  if (address - (uintptr_t)stacks < STACK_BYTES * MOST_THREADS || shared_span.holds(address, bytes)) return;
  if (!threads[thread_index.x].is_early) {
    for (const Span& span : recent)
      if (!is_store && span.holds(address, bytes)) return;
    for (auto& [span, written] : recent_stores)
      if (is_store && span.holds(address, bytes)) return note_store(written, address, bytes);
  }
  for (const Index* index : {&thread_index, &block_index, &grid_size})
    if (address - (uintptr_t)index < sizeof(Index)) return;
  if (address == (uintptr_t)&shared_memory || (!is_store && address - (uintptr_t)arguments < kernel->argument_bytes)) return;
  check_global(address, bytes, is_store);
}

void run_block() {
  memset(shared_bytes, 0xff, shared_span.end - shared_span.start);
  memset(warps, 0, sizeof(Warp) * (kernel->threads / 32));
  for (unsigned i = 0; i < kernel->threads; i++) {
    // As if thread_main had been called, under the six registers that a switch restores.
    void** top = (void**)(stacks + (i + 1) * STACK_BYTES) - 2;
    *top = (void*)thread_main;
    threads[i].stack = top - 6, threads[i].groups = 0, threads[i].is_early = overlaps;
    threads[i].copies.clear();
  }
  forget_hopper_state();
  at_barrier = finished = 0;
  ready.clear();
  wake_block();
  resume_next(&scheduler);
  if (status == SUCCESS && finished < kernel->threads) report(LAUNCH_FAILED, "a barrier that not all threads reach");
}

}

void fail(Status fault, const char* why) {
  report(fault, why);
  yield();
}

void suspend() { yield(); }
void resume(unsigned thread) { ready.insert(shuffles && order() & 256 ? ready.begin() : ready.end(), thread); }
void await_earlier_kernels() { threads[thread_index.x].is_early = false, has_awaited = true; }

void block_barrier() {
  if (++at_barrier == kernel->threads) at_barrier = 0, wake_block();
  yield();
}

void warp_meet(void (*combine)(void* const*), void* data) {
  Warp& warp = warps[thread_index.x / 32];
  if (warp.arrived > 0 && warp.combine != combine) fail(LAUNCH_FAILED, "lanes at different warp-wide instructions");
  warp.combine = combine, warp.data[thread_index.x % 32] = data;
  if (++warp.arrived == 32) warp.arrived = 0, combine(warp.data), wake(thread_index.x / 32);
  yield();
}

void check_shared(const void* address, size_t bytes) {
  if (!shared_span.holds((uintptr_t)address, bytes)) fail(ILLEGAL_ADDRESS, "shared memory out of bounds");
}

void prefetch(const void* from, unsigned bytes) {
  if (((uintptr_t)from | bytes) % 16) fail(MISALIGNED_ADDRESS, "a misaligned prefetch");
  if (bytes == 0 || !card->memory.end_of((uintptr_t)from, bytes)) fail(ILLEGAL_ADDRESS, "a prefetch out of bounds");
}

// The target holds poison from now until the copy is waited for.
Copy start_copy(void* to, const void* from, unsigned bytes) {
  if (((uintptr_t)to | (uintptr_t)from | bytes) % 16) fail(MISALIGNED_ADDRESS, "a misaligned copy");
  check_shared(to, bytes), check_global((uintptr_t)from, bytes, false);
  memset(to, 0xff, bytes);
  return {to, from, bytes};
}

void copy_async(void* to, const void* from) {
  Thread& thread = threads[thread_index.x];
  thread.copies.push_back({start_copy(to, from, 16), thread.groups});
}

std::vector<Copy> take_copies() {
  auto copies = std::exchange(threads[thread_index.x].copies, {});
  return {copies.begin(), copies.end()};
}

void commit_copies() { threads[thread_index.x].groups++; }

void await_copies(int pending) {
  Thread& thread = threads[thread_index.x];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.groups - pending; ++copy) memcpy(copy->to, copy->from, 16);
  thread.copies.erase(thread.copies.begin(), copy);
}

Status run_grid(Card& on, const std::string& name, const KernelInfo& info, Index grid, unsigned bytes, const void* values, bool starts_early) {
  static const bool seeded = (order.seed(setting("STANDIN_ORDER", 1)), setting("STANDIN_ORDER", 1) != 0);
  card = &on, kernel = &info, kernel_name = name.c_str(), arguments = values, grid_size = grid, status = SUCCESS;
  shuffles = seeded, shared_memory = shared_bytes;
  shared_span = {(uintptr_t)shared_bytes, (uintptr_t)shared_bytes + bytes};
  std::fill(std::begin(recent), std::end(recent), Span());
  for (auto& [span, written] : recent_stores) span = Span();
  overlaps = starts_early, has_awaited = false;
  if (!overlaps) card->written.clear();
  std::vector<unsigned> blocks((size_t)grid.x * grid.y * grid.z);
  std::iota(blocks.begin(), blocks.end(), 0);
  if (shuffles) std::shuffle(blocks.begin(), blocks.end(), order);
  for (size_t i = 0; i < blocks.size() && status == SUCCESS; i++) {
    block_index = {blocks[i] % grid.x, blocks[i] / grid.x % grid.y, blocks[i] / grid.x / grid.y};
    run_block();
  }
  if (status == SUCCESS && overlaps && !has_awaited) report(LAUNCH_FAILED, "an end that may come before an earlier kernel's");
  return status;
}

// The compiler calls these before each access of a kernel's.
extern "C" {
#define ACCESSES(bytes)                                                                 \
  void __asan_load##bytes##_noabort(uintptr_t address) { check(address, bytes, false); } \
  void __asan_store##bytes##_noabort(uintptr_t address) { check(address, bytes, true); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
void __asan_loadN_noabort(uintptr_t address, size_t bytes) { check(address, bytes, false); }
void __asan_storeN_noabort(uintptr_t address, size_t bytes) { check(address, bytes, true); }
void __asan_handle_no_return() {}
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail(MISALIGNED_ADDRESS, "a misaligned access"); }
}

}

// Hopper's own instructions: barriers in shared memory, the bulk copy engine, and `wgmma`.
// Like ptx.cuh, it has a twin in the tests' stand-in.
#pragma once
#include "ptx.cuh"

INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// An `mbarrier`. A phase ends when its number of arrivals have come, and all the bytes that they announced.
struct Barrier {
  unsigned long long state;

  INLINE void start(int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory"); }
  INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

  INLINE void arrive_expecting(unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Arrives once this thread's `copy_async`s so far have ended.
  INLINE void arrive_after_copies() { asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory"); }

  // Returns once the phase under way is of the other parity.
  INLINE void wait(unsigned parity) {
    asm volatile("{\n.reg .pred done;\nAGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra AGAIN;\n}" ::"r"(shared_address(this)), "r"(parity)
                 : "memory");
  }
};

// Copies a multiple of 16 bytes from global to shared memory, and counts them at the barrier.
INLINE void copy_bulk(void* to, const void* from, unsigned bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// Shows the copy engine and `wgmma` what ordinary instructions have written to shared memory.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Moves registers between the warpgroups of a block.
template <int COUNT> INLINE void keep_only_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Comes between other instructions' use of registers and a `wgmma`'s.
INLINE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the newest PENDING groups are unfinished.
template <int PENDING> INLINE void await_wgmma() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of the sums across a fence or a wait.
template <int GROUPS> INLINE void pin(float (&sums)[GROUPS][4]) {
#pragma unroll
  for (int i = 0; i < GROUPS * 4; i++) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// For sums that the first `wgmma` replaces. It costs no instruction, and frees the register until then.
INLINE float unset_float() {
  float value;
  asm volatile("" : "=f"(value));
  return value;
}

#define SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_32(i) SUMS_4(i), SUMS_4(i + 1), SUMS_4(i + 2), SUMS_4(i + 3), SUMS_4(i + 4), SUMS_4(i + 5), SUMS_4(i + 6), SUMS_4(i + 7)
#define TEN(tens) ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens "8,%" #tens "9"
#define FIRST_30 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define FIRST_90 FIRST_60 TEN(6) TEN(7) TEN(8)
#define WGMMA_OF(type, n, registers, adds_at, transposed_at, ...)                                                                           \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, %" #adds_at ", 0;\nwgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" registers ", adds, 1, 1, %" #transposed_at ";\n}"                                                                       \
               : __VA_ARGS__                                                                                                                \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((int)adds), "n"((int)TRANSPOSED))
#define WGMMA(n, ...)                                           \
  if constexpr (GROUPS * 8 == n) {                              \
    if constexpr (IS_F16) WGMMA_OF("f16", n, __VA_ARGS__);      \
    else WGMMA_OF("bf16", n, __VA_ARGS__);                      \
  }

// Starts sums (64 x 8 GROUPS) = a (64 x 16) * b (16 x 8 GROUPS), plus the sums so far if it `adds`, across four warps.
// Each warp has 16 rows of `a` and of the sums, as for `mma`. `b` is a descriptor of a matrix in shared memory, whose
// pieces of 16 bytes run along k, or if TRANSPOSED along its columns.
template <bool IS_F16, bool TRANSPOSED, int GROUPS> INLINE void wgmma(float (&sums)[GROUPS][4], uint4 a, unsigned long long b, bool adds) {
  static_assert(GROUPS % 8 == 0 && GROUPS <= 32, "a width that is not listed here");
  WGMMA(64, FIRST_30 ",%30,%31}, {%32,%33,%34,%35}, %36", 37, 38, SUMS_32(0))
  WGMMA(128, FIRST_60 ",%60,%61,%62,%63}, {%64,%65,%66,%67}, %68", 69, 70, SUMS_32(0), SUMS_32(8))
  WGMMA(192, FIRST_90 ",%90,%91,%92,%93,%94,%95}, {%96,%97,%98,%99}, %100", 101, 102, SUMS_32(0), SUMS_32(8), SUMS_32(16))
  WGMMA(256, FIRST_90 TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127}, {%128,%129,%130,%131}, %132", 133, 134, SUMS_32(0), SUMS_32(8),
        SUMS_32(16), SUMS_32(24))
}

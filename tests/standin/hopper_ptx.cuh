// The host's twin of the kernels' hopper_ptx.cuh.
#pragma once
#include "ptx.cuh"

INLINE unsigned shared_address(const void* pointer) { return (const char*)pointer - shared<char>(); }

struct Barrier {
  unsigned long long state;

  INLINE void start(int arrivals) { state = 0, standin::start_barrier(this, arrivals); }
  INLINE void arrive() { standin::arrive(this, 0); }
  INLINE void arrive_expecting(unsigned bytes) { standin::arrive(this, bytes); }
  INLINE void arrive_after_copies() { standin::arrive_after_copies(this); }
  INLINE void wait(unsigned parity) { standin::await_phase(this, parity); }
};

INLINE void copy_bulk(void* to, const void* from, unsigned bytes, Barrier& barrier) { standin::copy_bulk(to, from, bytes, &barrier); }
INLINE void fence_async_proxy() {}
template <int COUNT> INLINE void keep_only_registers() {}
template <int COUNT> INLINE void claim_registers() {}
INLINE void fence_wgmma() {}
INLINE void commit_wgmma() { standin::warp_meet(standin::commit_wgmma, nullptr); }

template <int PENDING> INLINE void await_wgmma() {
  int pending = PENDING;
  standin::warp_meet(standin::await_wgmma, &pending);
}

template <int GROUPS> INLINE void pin(float (&)[GROUPS][4]) {}
INLINE float unset_float() { return __uint_as_float(~0u); }

template <bool IS_F16, bool TRANSPOSED, int GROUPS> INLINE void wgmma(float (&sums)[GROUPS][4], uint4 a, unsigned long long b, bool adds) {
  standin::Wgmma mine{sums[0], {a.x, a.y, a.z, a.w}, b, GROUPS, IS_F16, TRANSPOSED, adds};
  standin::warp_meet(standin::start_wgmma, &mine);
}

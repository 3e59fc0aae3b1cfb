// What threads.cpp, which runs a block, shares with hopper.cpp.
#pragma once
#include "standin.h"

namespace standin {

struct Copy { void* to; const void* from; unsigned bytes; };

// Never returns to the kernel.
void fail(Status fault, const char* why);
// This thread stands still until another resumes it.
void suspend();
void resume(unsigned thread);

void check_shared(const void* address, size_t bytes);
// Checks a copy from global to shared memory, and poisons its target.
Copy start_copy(void* to, const void* from, unsigned bytes);
// This thread's unfinished `cp.async`s, which the caller must then finish.
std::vector<Copy> take_copies();

void forget_hopper_state();

}

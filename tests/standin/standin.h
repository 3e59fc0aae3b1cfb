// A stand-in for NVIDIA's driver, NVRTC, NCCL and cuBLASLt, for tests on machines without a GPU. It is never shipped.
//
// It is stricter than the real ones wherever a mistake could otherwise go unseen. It reads these variables:
//   STANDIN_CARDS       each card's compute capability; "80,90,120,80" by default
//   STANDIN_MEMORY_MIB  of each card; 4096 by default
//   STANDIN_LARGEST_MIB a larger allocation fails, as if another process had taken the memory
//   STANDIN_DRIVER      the CUDA version that the driver reports, such as 12080
//   STANDIN_NCCL        the version that NCCL reports, such as 21805
//   STANDIN_ORDER       seeds the order of blocks, warps and lanes; 0 keeps them in order
//   STANDIN_EAGER       if 1, work runs as soon as it can, which shows up a write that overtakes another stream's read
//   STANDIN_ONE_GROUP   if 1, a card may be in only one NCCL group, and must then be idle while a graph is made for it
//   STANDIN_TROUBLE     what goes wrong with every NCCL group, of the troubles that nccl.cpp lists
//   STANDIN_FAULT_FILE  while it has a word in it, kernels on card 1 never end if that is "hang", and fault otherwise.
//                       A second word names the only kernel that does so
#pragma once
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime.h"

namespace standin {

// The driver's own numbers.
enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NO_DEVICE = 100,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  MISALIGNED_ADDRESS = 716,
  LAUNCH_FAILED = 719,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
};

// Each block's start and size.
struct Ranges : std::map<uintptr_t, size_t> {
  // The end of the block that holds these bytes, or 0.
  uintptr_t end_of(uintptr_t address, size_t bytes, uintptr_t* start = nullptr) const;
};

struct Stream;

struct Card {
  int index, capability, references = 0;
  size_t used = 0;
  Ranges memory;
  // By its start, a number that no other block has had, though one may have had its address.
  std::map<uintptr_t, uint64_t> serials;
  // Once set, every call fails until the process ends.
  Status fault = SUCCESS;
  // Its streams that any thread is capturing, each with whether a forbidden call has spoiled the capture.
  std::map<Stream*, bool> captures;
  // Under STANDIN_ONE_GROUP, while it is in a group: NCCL's rule for all its graphs.
  std::function<Status()> on_instantiate;
};

// Returns false if it must wait for another stream.
using Work = std::function<bool()>;

// A graph, or the capture of one.
struct Recording {
  std::vector<Work> work;
  // The start and serial of each block that the work points into.
  std::map<uintptr_t, uint64_t> blocks;
  // NCCL's rules, if it has collectives.
  std::function<Status()> on_instantiate, on_launch;

  // Ignores a number that is no address.
  void uses(const Card& card, uintptr_t address);
};

// Unless it is eager, work runs only when something waits for it, which shows up any wait that is missing.
struct Stream {
  Card* card;
  std::deque<Work> queue;
  uint64_t queued = 0, done = 0;
  bool advancing = false;
  // NCCL has yet to put a collective on it, and other work would overtake that.
  bool is_promised = false;
  std::unique_ptr<Recording> capture;

  // Runs work until `goal` items are done, and says whether it got there.
  bool advance(uint64_t goal);
};

extern std::mutex lock;
extern thread_local Card* current;
extern thread_local std::map<std::string, uint64_t> calls;

Card* card_at(int index);
long setting(const char* name, long otherwise);
// Lets other threads have the lock meanwhile.
void pause(int microseconds);
Status refuse(Status status, const char* why);
std::shared_ptr<Stream> find_stream(Stream* handle);
// Queues or captures work, if the stream is the current context's.
Status put(Stream* stream, Work work);

Status run_grid(Card& card, const std::string& name, const KernelInfo& kernel, Index grid, unsigned shared_bytes,
                const void* arguments);

// What the compiler puts before a shared library to make a "cubin".
struct Image {
  char magic[8] = "standin";
  uint64_t capability, bytes;
};

}  // namespace standin

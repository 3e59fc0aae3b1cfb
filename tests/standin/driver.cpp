// The driver's API: cards, memory, streams, events, modules and graphs.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>
#include <utility>

#include "standin.h"

namespace standin {

std::mutex lock;
thread_local Card* current;
thread_local std::map<std::string, uint64_t> calls;

long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

void pause(int microseconds) {
  lock.unlock();
  usleep(microseconds);
  lock.lock();
}

Status refuse(Status status, const char* why) {
  fprintf(stderr, "stand-in: %s\n", why);
  return status;
}

uintptr_t Ranges::end_of(uintptr_t address, size_t bytes, uintptr_t* start) const {
  auto block = upper_bound(address);
  if (block == begin()) return 0;
  --block;
  if (start) *start = block->first;
  return address + bytes <= block->first + block->second ? block->first + block->second : 0;
}

void Recording::uses(const Card& card, uintptr_t address) {
  uintptr_t start;
  if (address + 1 > address && card.memory.end_of(address, 1, &start)) blocks[start] = card.serials.at(start);
}

bool Stream::advance(uint64_t goal) {
  if (!advancing) {
    advancing = true;
    while (done < goal && (card->fault || queue.front()())) {
      queue.pop_front();
      done++;
    }
    advancing = false;
  }
  return done >= goal;
}

namespace {

// So few that small matrices fill a card.
constexpr int PROCESSORS = 4;
// Unowned bytes around each block of device memory.
constexpr size_t MARGIN = 4096;

struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t count = 0;
  bool passed() const { return !stream || stream->advance(count); }
};

struct Event {
  Card* card;
  Mark mark;
  bool polled = false;
};
struct Function {
  Card* card;
  std::string name;
  const KernelInfo* info;
  unsigned most_shared = 48 << 10;
};
struct Module {
  Card* card;
  void* library;
  std::deque<Function> functions;
};
struct Graph : Recording {
  Card* card;
};
// The block that a thread freed last. As with the real driver, an allocation of the same size gets its address.
struct Spare {
  char* block = nullptr;
  size_t bytes = 0;
  void replace(char* other, size_t size) {
    free(block ? block - MARGIN : nullptr);
    block = other;
    bytes = size;
  }
  ~Spare() { replace(nullptr, 0); }
};

// These outlive main, since other threads may still be calling.
auto& streams = *new std::map<Stream*, std::shared_ptr<Stream>>;
auto& pinned = *new Ranges;
auto& launches = *new std::map<std::string, uint64_t>;
thread_local Stream* capturing;
thread_local Spare spare;
uint64_t allocations;

std::deque<Card>& cards() {
  static auto& all = *[] {
    auto* all = new std::deque<Card>;
    std::stringstream list(getenv("STANDIN_CARDS") ? getenv("STANDIN_CARDS") : "80,90,120,80");
    for (std::string item; getline(list, item, ',');) all->push_back({(int)all->size(), stoi(item)});
    return all;
  }();
  return all;
}

size_t capacity() { return setting("STANDIN_MEMORY_MIB", 4096) << 20; }

Status not_while_capturing() {
  if (!capturing) return SUCCESS;
  capturing->card->captures[capturing] = true;
  return refuse(CAPTURE_UNSUPPORTED, "a call that is not allowed during a capture");
}

Status drain(std::shared_ptr<Stream> stream) {
  while (!stream->advance(stream->queued)) pause(100);
  return stream->card->fault;
}

Status copy(Stream* stream, uintptr_t to, const Ranges& to_kind, uintptr_t from, const Ranges& from_kind,
            size_t bytes) {
  auto is_valid = [=, &to_kind, &from_kind] { return to_kind.end_of(to, bytes) && from_kind.end_of(from, bytes); };
  if (!is_valid()) return refuse(INVALID_VALUE, "a copy out of bounds, or with host memory that is not pinned");
  return put(stream, [=] {
    if (is_valid())
      memcpy((void*)to, (void*)from, bytes);
    else
      stream->card->fault = refuse(ILLEGAL_ADDRESS, "a copy of memory that has been freed");
    return true;
  });
}

}  // namespace

Card* card_at(int index) { return index >= 0 && index < (int)cards().size() ? &cards()[index] : nullptr; }

std::shared_ptr<Stream> find_stream(Stream* handle) { return streams.count(handle) ? streams[handle] : nullptr; }

Status put(Stream* stream, Work work) {
  if (!streams.count(stream) || stream->card != current) return refuse(INVALID_HANDLE, "a stream of another context");
  if (stream->is_promised) return refuse(INVALID_VALUE, "work on a stream while an NCCL call on it is in progress");
  if (stream->capture)
    stream->capture->work.push_back(std::move(work));
  else {
    stream->queue.push_back(std::move(work));
    stream->queued++;
  }
  if (!stream->capture && setting("STANDIN_EAGER", 0)) stream->advance(stream->queued);
  return SUCCESS;
}

#define LOCKED                             \
  std::lock_guard<std::mutex> guard(lock); \
  calls[__func__]++;
#define IN_CONTEXT \
  LOCKED           \
  if (!current || !current->references) return refuse(INVALID_CONTEXT, __func__);
#define HEALTHY \
  IN_CONTEXT    \
  if (current->fault) return current->fault;
#define NOT_CAPTURING \
  if (Status status = not_while_capturing()) return status;

extern "C" {

// For tests: this thread's calls of a function, and the process's launches of a kernel.
uint64_t standin_calls(const char* name) { return calls[name]; }
uint64_t standin_launches(const char* name) {
  LOCKED
  return launches[name];
}

Status cuDriverGetVersion(int* version) {
  *version = setting("STANDIN_DRIVER", 13000);
  return SUCCESS;
}
Status cuInit(unsigned) {
  LOCKED
  return cards().empty() ? NO_DEVICE : SUCCESS;
}
Status cuDeviceGetCount(int* count) {
  *count = cards().size();
  return SUCCESS;
}
Status cuDeviceGet(int* device, int index) {
  *device = index;
  return card_at(index) ? SUCCESS : INVALID_VALUE;
}
Status cuDeviceGetName(char* name, int room, int) {
  snprintf(name, room, "Stand-in");
  return SUCCESS;
}
Status cuDeviceTotalMem_v2(size_t* bytes, int) {
  *bytes = capacity();
  return SUCCESS;
}

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  int capability = card_at(device)->capability;
  *value = attribute == 16 ? PROCESSORS : attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : -1;
  if (attribute == 18) *value = capability == 121;  // Whether it is integrated, as a GB10 is.
  return *value < 0 ? INVALID_VALUE : SUCCESS;
}

Status cuDevicePrimaryCtxRetain(Card** context, int device) {
  LOCKED
  *context = card_at(device);
  (*context)->references++;
  return SUCCESS;
}

Status cuDevicePrimaryCtxRelease_v2(int device) {
  LOCKED
  Card* card = card_at(device);
  if (--card->references > 0) return SUCCESS;
  if (card->used) {
    refuse(INVALID_VALUE, "device memory was leaked");
    abort();
  }
  return SUCCESS;
}

Status cuCtxSetCurrent(Card* context) {
  current = context;
  return SUCCESS;
}

// It is forbidden while any thread captures a stream of the context, and spoils every such capture.
Status cuCtxSynchronize() {
  IN_CONTEXT
  NOT_CAPTURING
  for (auto& [stream, is_spoiled] : current->captures) is_spoiled = true;
  if (!current->captures.empty()) return refuse(CAPTURE_UNSUPPORTED, "a wait for a context that is being captured");
  for (auto copy = streams; auto& [handle, stream] : copy)
    if (stream->card == current) drain(stream);
  return current->fault;
}

Status cuMemGetInfo_v2(size_t* free, size_t* total) {
  HEALTHY
  *total = capacity();
  *free = *total - current->used;
  return SUCCESS;
}

Status cuMemAlloc_v2(uintptr_t* address, size_t bytes) {
  HEALTHY
  NOT_CAPTURING
  if (bytes == 0) return refuse(INVALID_VALUE, "an empty allocation");
  if (bytes > capacity() - current->used || (long)(bytes >> 20) > setting("STANDIN_LARGEST_MIB", 4096))
    return OUT_OF_MEMORY;
  char* block = spare.block && spare.bytes == bytes
                    ? std::exchange(spare.block, nullptr)
                    : (char*)aligned_alloc(256, (bytes + 2 * MARGIN) / 256 * 256) + MARGIN;
  current->serials[(uintptr_t)block] = ++allocations;
  calls["bytes allocated"] += bytes;
  memset(block, 0xff, bytes);
  current->used += current->memory[*address = (uintptr_t)block] = bytes;
  return SUCCESS;
}

Status cuMemFree_v2(uintptr_t address) {
  IN_CONTEXT
  NOT_CAPTURING
  if (!current->memory.count(address)) return refuse(INVALID_VALUE, "freeing what was not allocated");
  size_t bytes = current->memory.extract(address).mapped();
  current->used -= bytes;
  current->serials.erase(address);
  spare.replace((char*)address, bytes);
  return SUCCESS;
}

Status cuMemHostAlloc(void** start, size_t bytes, unsigned) {
  HEALTHY
  NOT_CAPTURING
  pinned[(uintptr_t)(*start = malloc(bytes))] = bytes;
  return SUCCESS;
}

Status cuMemFreeHost(void* start) {
  IN_CONTEXT
  NOT_CAPTURING
  pinned.erase((uintptr_t)start);
  free(start);
  return SUCCESS;
}

Status cuMemsetD8Async(uintptr_t address, unsigned char value, size_t bytes, Stream* stream) {
  HEALTHY
  if (!current->memory.end_of(address, bytes)) return refuse(INVALID_VALUE, "a memset out of bounds");
  return put(stream, [=] {
    if (stream->card->memory.end_of(address, bytes))
      memset((void*)address, value, bytes);
    else
      stream->card->fault = refuse(ILLEGAL_ADDRESS, "a memset of memory that has been freed");
    return true;
  });
}

Status cuMemcpyHtoDAsync_v2(uintptr_t to, uintptr_t from, size_t bytes, Stream* stream) {
  HEALTHY
  return copy(stream, to, current->memory, from, pinned, bytes);
}
Status cuMemcpyDtoHAsync_v2(uintptr_t to, uintptr_t from, size_t bytes, Stream* stream) {
  HEALTHY
  return copy(stream, to, pinned, from, current->memory, bytes);
}
Status cuMemcpyDtoDAsync_v2(uintptr_t to, uintptr_t from, size_t bytes, Stream* stream) {
  HEALTHY
  return copy(stream, to, current->memory, from, current->memory, bytes);
}

Status cuStreamCreate(Stream** handle, unsigned) {
  HEALTHY
  auto stream = std::make_shared<Stream>();
  stream->card = current;
  streams[*handle = stream.get()] = stream;
  return SUCCESS;
}

Status cuStreamSynchronize(Stream* stream) {
  IN_CONTEXT
  NOT_CAPTURING
  if (!streams.count(stream) || stream->card != current) return refuse(INVALID_HANDLE, "a stream of another context");
  if (!stream->capture) return drain(streams[stream]);
  current->captures[stream] = true;
  return refuse(CAPTURE_UNSUPPORTED, "a wait for a stream that is being captured");
}

// Work that is held up outlives its stream, and the context still waits for it.
Status cuStreamDestroy_v2(Stream* stream) {
  IN_CONTEXT
  if (stream->advance(stream->queued)) streams.erase(stream);
  return SUCCESS;
}

Status cuEventCreate(Event** event, unsigned) {
  HEALTHY
  *event = new Event{current};
  return SUCCESS;
}
Status cuEventDestroy_v2(Event* event) {
  IN_CONTEXT
  delete event;
  return SUCCESS;
}

Status cuEventRecord(Event* event, Stream* stream) {
  HEALTHY
  NOT_CAPTURING
  if (event->card != stream->card) return refuse(INVALID_HANDLE, "an event of another context");
  if (stream->is_promised) return refuse(INVALID_VALUE, "an event on a stream while an NCCL call on it is in progress");
  *event = {event->card, {streams[stream], stream->queued}};
  return SUCCESS;
}

// The first look always finds unfinished work unfinished.
Status cuEventQuery(Event* event) {
  HEALTHY
  NOT_CAPTURING
  const Mark& mark = event->mark;
  if (mark.stream && mark.stream->done < mark.count && !event->polled) {
    event->polled = true;
    return NOT_READY;
  }
  if (mark.passed()) return current->fault;
  pause(50);
  return NOT_READY;
}

Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  HEALTHY
  NOT_CAPTURING
  return put(stream, [mark = event->mark] { return mark.passed(); });
}

Status cuModuleLoadData(Module** module, const char* data) {
  HEALTHY
  NOT_CAPTURING
  Image image;
  if (memcmp(data, image.magic, sizeof(image.magic))) return refuse(INVALID_IMAGE, "not a cubin of the stand-in's");
  memcpy(&image, data, sizeof(image));
  if ((int)image.capability != current->capability) return refuse(NO_BINARY_FOR_GPU, "a cubin for another card");
  static auto& libraries = *new std::map<std::string, void*>;
  std::string bytes(data + sizeof(image), image.bytes), path = std::string(STANDIN_FOLDER) + "/module-XXXXXX";
  if (!libraries[bytes]) {
    int file = mkstemp(path.data());
    if (write(file, bytes.data(), bytes.size()) == (ssize_t)bytes.size())
      libraries[bytes] = dlopen(path.c_str(), RTLD_NOW);
    close(file);
    unlink(path.c_str());
  }
  if (!libraries[bytes]) return refuse(INVALID_IMAGE, dlerror());
  *module = new Module{current, libraries[bytes]};
  return SUCCESS;
}

Status cuModuleUnload(Module* module) {
  IN_CONTEXT
  delete module;
  return SUCCESS;
}

Status cuModuleGetFunction(Function** function, Module* module, const char* name) {
  HEALTHY
  auto* info = (const KernelInfo*)dlsym(module->library, (std::string("kernel_") + name).c_str());
  if (!info) return refuse(NOT_FOUND, name);
  for (Function& known : module->functions)
    if (known.info == info) {
      *function = &known;
      return SUCCESS;
    }
  *function = &module->functions.emplace_back(Function{module->card, name, info});
  return SUCCESS;
}

// Only the most dynamic shared memory, of which the smallest cards give a block 99 KiB.
Status cuFuncSetAttribute(Function* function, int attribute, int value) {
  HEALTHY
  if (attribute != 8 || value > 99 << 10) return refuse(INVALID_VALUE, "more shared memory than every card has");
  function->most_shared = value;
  return SUCCESS;
}

Status cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                      unsigned threads_z, unsigned shared_bytes, Stream* stream, void** parameters, void** extra) {
  HEALTHY
  if (function->card != current) return refuse(INVALID_HANDLE, "a kernel of another context");
  if (!x || !y || !z || x > INT32_MAX || y > 65535 || z > 65535)
    return refuse(INVALID_VALUE, "a grid beyond the limits");
  if (threads != function->info->threads || threads > 1024 || threads_y * threads_z != 1)
    return refuse(INVALID_VALUE, "a block unlike the kernel's");
  if (shared_bytes > function->most_shared || extra)
    return refuse(INVALID_VALUE, "more shared memory than was asked for");
  std::vector<uint64_t> arguments((function->info->argument_bytes + 7) / 8);
  memcpy(arguments.data(), parameters[0], function->info->argument_bytes);
  if (stream->capture)
    for (uint64_t word : arguments) stream->capture->uses(*current, word);
  return put(stream, [=, function = *function] {
    Card& card = *function.card;
    std::string trouble, kernel;
    if (getenv("STANDIN_FAULT_FILE") && card.index == 1)
      std::ifstream(getenv("STANDIN_FAULT_FILE")) >> trouble >> kernel;
    if (!kernel.empty() && kernel != function.name) trouble.clear();
    if (trouble == "hang") return false;
    launches[function.name]++;
    if (!trouble.empty())
      card.fault = LAUNCH_FAILED;
    else
      card.fault = run_grid(card, function.name, *function.info, {x, y, z}, shared_bytes, arguments.data());
    return true;
  });
}

Status cuStreamBeginCapture_v2(Stream* stream, int mode) {
  HEALTHY
  NOT_CAPTURING
  if (mode != 1) return refuse(INVALID_VALUE, "a capture that other threads' calls could spoil");
  stream->capture = std::make_unique<Recording>();
  capturing = stream;
  stream->card->captures[stream] = false;
  return SUCCESS;
}

Status cuStreamEndCapture(Stream* stream, Graph** graph) {
  IN_CONTEXT
  if (capturing != stream) return refuse(INVALID_VALUE, "the end of a capture that this thread did not begin");
  auto work = std::move(stream->capture);
  capturing = nullptr;
  bool is_spoiled = stream->card->captures.extract(stream).mapped();
  if (stream->is_promised)
    return refuse(CAPTURE_INVALIDATED, "the end of a capture while an NCCL call in it is in progress");
  if (is_spoiled) return CAPTURE_INVALIDATED;
  *graph = new Graph{std::move(*work), current};
  return SUCCESS;
}

Status cuGraphInstantiateWithFlags(Graph** made, Graph* graph, unsigned long long) {
  HEALTHY
  NOT_CAPTURING
  if (Status status = graph->on_instantiate ? graph->on_instantiate() : SUCCESS) return status;
  if (Status status = current->on_instantiate ? current->on_instantiate() : SUCCESS) return status;
  *made = new Graph(*graph);
  return SUCCESS;
}

Status cuGraphDestroy(Graph* graph) {
  LOCKED
  delete graph;
  return SUCCESS;
}
Status cuGraphExecDestroy(Graph* graph) {
  LOCKED
  delete graph;
  return SUCCESS;
}

Status cuGraphLaunch(Graph* graph, Stream* stream) {
  HEALTHY
  NOT_CAPTURING
  if (graph->card != stream->card) return refuse(INVALID_HANDLE, "a graph of another context");
  for (auto [start, serial] : graph->blocks)
    if (!current->serials.count(start) || current->serials[start] != serial)
      return refuse(ILLEGAL_ADDRESS, "a graph that has outlived memory that it uses");
  if (Status status = graph->on_launch ? graph->on_launch() : SUCCESS) return status;
  for (const Work& work : graph->work)
    if (Status status = put(stream, work)) return status;
  return SUCCESS;
}
}

}  // namespace standin

// NCCL's collectives. Each holds up its stream until every rank's has come to it, and all must agree on what it is.
#include <cstring>

#include "standin.h"

namespace standin {
namespace {

enum { INVALID_USAGE = 5, FLOAT32 = 7 };

struct Call {
  bool gathers;
  uintptr_t from, to;
  size_t bytes;
  // Which of the rank's captured calls it is, or 0. A graph must meet the graphs that were captured with it.
  uint64_t captured;
};

struct Rank {
  Card* card;
  std::shared_ptr<Stream> stream;
  uint64_t captures = 0;
  enum { FREE, WAITING, SERVED, ABORTED } state = FREE;
  Call call;
};

struct Group : std::vector<Rank> {
  int fault = 0;

  void exchange() {
    const Call& first = front().call;
    for (Rank& rank : *this) {
      const Call& call = rank.call;
      rank.state = Rank::SERVED;
      if (call.gathers != first.gathers || call.bytes != first.bytes || call.captured != first.captured) fault = INVALID_USAGE;
    }
    if (fault) return (void)refuse(INVALID_VALUE, "ranks that disagree on a collective, or on its capture");
    for (Rank& rank : *this)
      for (size_t source = 0; source < (first.gathers ? size() : 1); source++)
        memmove((char*)rank.call.to + source * first.bytes, (void*)at(source).call.from, first.bytes);
  }
};

struct Communicator {
  std::shared_ptr<Group> group;
  int index;
};

bool attempt(Group& group, Rank& me, const Call& call) {
  if (me.state == Rank::FREE) me.state = Rank::WAITING, me.call = call;
  for (Rank& other : group)
    if (me.state == Rank::WAITING && other.stream) other.stream->advance(other.stream->queued);
  size_t waiting = 0;
  for (Rank& rank : group) waiting += rank.state == Rank::WAITING && !rank.card->fault;
  if (waiting == group.size()) group.exchange();
  if (me.state == Rank::SERVED) return me.state = Rank::FREE, true;
  return me.state == Rank::ABORTED;
}

int collective(Call call, int type, Communicator* communicator, Stream* stream) {
  std::lock_guard<std::mutex> guard(lock);
  auto group = communicator->group;
  Rank& me = group->at(communicator->index);
  bool fits = me.card->memory.end_of(call.from, call.bytes) && me.card->memory.end_of(call.to, call.bytes * (call.gathers ? group->size() : 1));
  if (!fits || type != FLOAT32 || stream->card != me.card) return refuse(INVALID_VALUE, "a collective out of bounds or on another card"), INVALID_USAGE;
  if (stream->capture) call.captured = ++me.captures;
  else me.stream = find_stream(stream);
  return put(stream, [group, &me, call] { return attempt(*group, me, call); }) ? INVALID_USAGE : 0;
}

}

extern "C" {

int ncclGetVersion(int* version) { return *version = 29900, 0; }

int ncclCommInitAll(Communicator** communicators, int count, const int* devices) {
  auto group = std::make_shared<Group>();
  for (int i = 0; i < count; i++) group->push_back({card_at(devices[i])}), communicators[i] = new Communicator{group, i};
  return 0;
}

int ncclCommAbort(Communicator* communicator) {
  std::lock_guard<std::mutex> guard(lock);
  Rank& me = communicator->group->at(communicator->index);
  me.state = Rank::ABORTED, me.stream = nullptr;
  return delete communicator, 0;
}

int ncclCommGetAsyncError(Communicator* communicator, int* fault) {
  std::lock_guard<std::mutex> guard(lock);
  return *fault = communicator->group->fault, 0;
}

int ncclAllGather(uintptr_t from, uintptr_t to, size_t count, int type, Communicator* communicator, Stream* stream) {
  return collective({true, from, to, 4 * count, 0}, type, communicator, stream);
}

int ncclBroadcast(uintptr_t from, uintptr_t to, size_t count, int type, int root, Communicator* communicator, Stream* stream) {
  return root ? INVALID_USAGE : collective({false, from, to, 4 * count, 0}, type, communicator, stream);
}

}

}

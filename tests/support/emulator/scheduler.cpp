// Runs a kernel's threads as fibers, one cluster at a time. A fiber runs until it must wait.
//
// By default the fiber woken last runs next, so one warp races as far ahead of the others as the
// barriers allow. With a seed, the next fiber is drawn at random.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "scheduler.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <vector>

Place emulated;

namespace {

constexpr size_t kStackBytes = 256 << 10;

struct Fiber {
  jmp_buf resume;
  bool started = false, may_access;
  int thread, rank;
};

using Waiters = std::vector<Fiber*>;

struct Barrier {
  int arrived = 0;
  Waiters waiters;
};

struct Warp {
  Barrier barrier;
  unsigned long long values[2][32];
  float factors[2][24][16];  // of a product on tensor cores: the 16 rows of a, then the 8 of b
  int turn = 0;
};

struct Mailbox {
  bool open = false, expecting = false;
  int bytes_due = 0;
  unsigned phase = 0;
  Waiters waiters;
};

struct Block {
  Barrier barrier;
  std::vector<Warp> warps;
  std::map<const void*, std::vector<char>> shared;
  std::map<void*, Mailbox> mailboxes;
};

std::deque<Fiber> fibers;  // kept from launch to launch, with their stacks
std::vector<Block> blocks;
Waiters ready;
Barrier cluster;
Fiber* current;
jmp_buf scheduler;
void (*kernel)(const void*);
const void* arguments;
const char* fault;
int threads, finished;

void suspend() {
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void fail(const char* message) {
  fault = message;
  current->started = false;
  _longjmp(scheduler, 1);
}

void wait_among(Waiters& waiters) {
  waiters.push_back(current);
  suspend();
}

void wake(Waiters& waiters) {
  ready.insert(ready.end(), waiters.rbegin(), waiters.rend());
  waiters.clear();
}

void fiber_main() {
  for (;;) {
    kernel(arguments);
    finished++;
    suspend();
  }
}

void resume(Fiber* fiber) {
  static std::map<Fiber*, char*> stacks;
  current = fiber;
  if (_setjmp(scheduler)) return;
  if (fiber->started) _longjmp(fiber->resume, 1);
  char*& stack = stacks[fiber];
  if (!stack) stack = static_cast<char*>(malloc(kStackBytes));
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  fiber->started = true;
  setcontext(&context);
}

std::vector<char>& shared_object(int rank, const void* key, size_t bytes) {
  std::vector<char>& object = blocks[rank].shared[key];
  if (!object.empty()) return object;
  object.assign(bytes, char(0xff));  // NaN in every format
  size_t total = 0;
  for (auto& [_, each] : blocks[rank].shared) total += each.size();
  if (total > 48 << 10) fail("more than 48 KB of shared memory");
  return object;
}

void* in_block(int rank, void* address) {
  for (auto& [key, object] : blocks[current->rank].shared) {
    const size_t offset = static_cast<char*>(address) - object.data();
    if (offset < object.size()) return shared_object(rank, key, object.size()).data() + offset;
  }
  fail("mail to an address outside shared memory");
  return nullptr;
}

void settle(Mailbox& mailbox) {
  if (!mailbox.open) fail("a mailbox was used before it was opened");
  if (!mailbox.expecting || mailbox.bytes_due) return;
  mailbox.expecting = false;
  mailbox.phase++;
  wake(mailbox.waiters);
}

float value_of(unsigned short bits, bool is_bfloat16) {
  const int fraction_bits = is_bfloat16 ? 7 : 10, bias = is_bfloat16 ? 127 : 15;
  const int exponent = (bits & 0x7fff) >> fraction_bits, fraction = bits % (1 << fraction_bits);
  float size = ldexpf(fraction + (exponent ? 1 << fraction_bits : 0), (exponent ? exponent : 1) - bias - fraction_bits);
  if (exponent == 2 * bias + 1) size = fraction ? NAN : INFINITY;
  return bits & 0x8000 ? -size : size;
}

}  // namespace

extern "C" {

void emulate_barrier() {
  Barrier& barrier = blocks[current->rank].barrier;
  if (++barrier.arrived < threads) return wait_among(barrier.waiters);
  barrier.arrived = 0;
  wake(barrier.waiters);
}

const unsigned long long* emulate_exchange(unsigned long long value) {
  Warp& warp = blocks[current->rank].warps[current->thread / 32];
  unsigned long long* const values = warp.values[warp.turn];
  values[current->thread % 32] = value;
  if (++warp.barrier.arrived < 32) {
    wait_among(warp.barrier.waiters);
  } else {
    warp.barrier.arrived = 0;
    warp.turn ^= 1;
    wake(warp.barrier.waiters);
  }
  return values;
}

void emulate_tensor_cores(float* sums, const unsigned* a, const unsigned* b, bool is_bfloat16) {
  Warp& warp = blocks[current->rank].warps[current->thread / 32];
  auto& factors = warp.factors[warp.turn];
  const int row = current->thread % 32 / 4, pair = current->thread % 4;
  const auto put = [&](int in_row, int half, unsigned word) {
    for (int i = 0; i < 2; i++) factors[in_row][8 * half + 2 * pair + i] = value_of(word >> 16 * i, is_bfloat16);
  };
  for (int half = 0; half < 2; half++) {
    put(row, half, a[2 * half]);
    put(row + 8, half, a[2 * half + 1]);
    put(row + 16, half, b[half]);
  }
  emulate_exchange(0);
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++) sums[i] += factors[row + i / 2 * 8][k] * factors[16 + 2 * pair + i % 2][k];
}

void* emulate_shared(const void* key, unsigned long bytes) {
  return shared_object(current->rank, key, bytes).data();
}

void emulate_cluster_arrive() {
  if (++cluster.arrived == threads * int(blocks.size())) wake(cluster.waiters);
}
void emulate_cluster_wait() {
  if (cluster.arrived < threads * int(blocks.size())) wait_among(cluster.waiters);
}

void emulate_open_mailbox(void* address) { blocks[current->rank].mailboxes[address].open = true; }
void emulate_expect_mail(void* address, int bytes) {
  Mailbox& mailbox = blocks[current->rank].mailboxes[address];
  mailbox.expecting = true;
  mailbox.bytes_due += bytes;
  settle(mailbox);
}
void emulate_send_mail(void* to, unsigned word, void* address, int rank) {
  memcpy(in_block(rank, to), &word, sizeof word);
  Mailbox& mailbox = blocks[rank].mailboxes[in_block(rank, address)];
  mailbox.bytes_due -= sizeof word;
  settle(mailbox);
}
void emulate_wait_for_mail(void* address, unsigned parity) {
  Mailbox& mailbox = blocks[current->rank].mailboxes[address];
  while (mailbox.phase % 2 == parity) wait_among(mailbox.waiters);
}

void emulate_wait_for_previous() { current->may_access = true; }
void emulate_access(const void* address, int bytes) {
  if (!current->may_access) fail("global memory was touched before waiting for the previous kernel");
  if (reinterpret_cast<uintptr_t>(address) % bytes) fail("misaligned address");
}

// Returns null, or what went wrong.
const char* emulate_launch(void (*entry)(const void*), const void* entry_arguments, unsigned block_count,
                           int block_threads, int cluster_size, unsigned seed) {
  kernel = entry, arguments = entry_arguments, threads = block_threads, fault = nullptr;
  const int count = threads * cluster_size;
  if (int(fibers.size()) < count) fibers.resize(count);
  std::minstd_rand random(seed);
  for (unsigned first = 0; first < block_count && !fault; first += cluster_size) {
    blocks.assign(cluster_size, Block{{}, std::vector<Warp>(threads / 32), {}, {}});
    cluster = {}, finished = 0;
    for (int i = count - 1; i >= 0; i--) {
      Fiber& fiber = fibers[i];
      fiber.thread = i % threads, fiber.rank = i / threads, fiber.may_access = false;
      ready.push_back(&fiber);
    }
    while (!ready.empty() && !fault) {
      if (seed) std::swap(ready.back(), ready[random() % ready.size()]);
      Fiber* const fiber = ready.back();
      ready.pop_back();
      emulated = {fiber->thread, first + fiber->rank, block_count};
      resume(fiber);
    }
    if (!fault && finished < count) fault = "deadlock: some threads never reached a barrier or a shuffle";
  }
  if (fault) {
    ready.clear();
    for (Fiber& fiber : fibers) fiber.started = false;
  }
  return fault;
}
}

// Runs one kernel launch that it reads from stdin, and writes the memory regions back to stdout.
// Each region is an allocation of its own, so that AddressSanitizer sees any access outside it.
// A thread runs until it must wait, which is as far from lockstep as the barriers allow.
// A kernel that uses peer memory also maps the arenas' files, and each cluster is a process.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

struct Coordinates { unsigned x, y; };
Coordinates threadIdx, blockIdx, blockDim, gridDim;
void enter_kernel(const char* words);

namespace {
struct Copy { void* to; const void* from; int bytes, group; };
struct Meeting { int expected, arrived; long round; };
struct Warp { Meeting barrier; unsigned long long words[2][32]; };
struct Fiber {
  void* resume[5];
  bool started, done, met;
  bool (*may_go_on)(void* subject, long value);  // what it waits for, if anything
  void* subject;
  long value;
  int groups;
  std::vector<Copy> copies;
};

constexpr size_t STACK = 256 << 10;
void* scheduler[5];
std::vector<Fiber> fibers;
std::vector<Warp> warps;
std::vector<Meeting> blocks;  // 16 for each, of which the first is __syncthreads
std::vector<char*> shared;
std::vector<long long> words;
Meeting cluster, announced;
int current, threads;
bool has_paused;  // whether the fiber that ran last only polls
long shared_size;

__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}
__attribute__((noipa)) void begin(ucontext_t* context) {
  if (!__builtin_setjmp(scheduler)) setcontext(context);
}

void release(Meeting& barrier) {
  if (barrier.arrived && barrier.arrived >= barrier.expected) barrier.arrived = 0, ++barrier.round;
}

void wait_until(bool (*may_go_on)(void*, long), void* subject, long value) {
  Fiber& fiber = fibers[current];
  fiber.may_go_on = may_go_on, fiber.subject = subject, fiber.value = value;
  if (!may_go_on(subject, value)) switch_to(fiber.resume, scheduler);
  fiber.may_go_on = nullptr;
}

void await(Meeting& barrier, long round) {
  wait_until([](void* own, long round) { return ((Meeting*)own)->round >= round; }, &barrier, round);
}

void pass(Meeting& barrier) {
  const long round = barrier.round + 1;
  ++barrier.arrived;
  release(barrier);
  await(barrier, round);
}

void live() {
  for (;;) {
    enter_kernel((const char*)words.data());
    fibers[current].done = true;
    switch_to(fibers[current].resume, scheduler);
  }
}

// A block's last warp may lack threads. It then never gets past a shuffle.
Warp& own_warp() { return warps[current / threads * ((threads + 31) / 32) + current % threads / 32]; }

Meeting& numbered(int number, int expected) {
  Meeting& barrier = blocks.at(current / threads * 16 + number);
  barrier.expected = expected;
  return barrier;
}

long long next_number() {
  long long number;
  if (fread(&number, sizeof number, 1, stdin) != 1) abort();
  return number;
}
}  // namespace

[[noreturn]] void fail(const char* why) {
  fprintf(stderr, "%s in block %u, thread (%u, %u)\n", why, blockIdx.x, threadIdx.x, threadIdx.y);
  _Exit(1);
}
char* shared_memory() { return shared[current / threads]; }
char* shared_memory_of(int block) {
  if (!fibers[current].met) fail("another block is reached before the cluster has met");
  return shared.at(block);
}
void __syncthreads() { pass(numbered(0, threads)); }
void sync_some(int number, int count) { pass(numbered(number, count)); }
void signal_some(int number, int count) { ++numbered(number, count).arrived, release(numbered(number, count)); }
void __syncwarp() { pass(own_warp().barrier); }
void sync_cluster() { pass(cluster), fibers[current].met = true; }
void announce_to_cluster() { ++announced.arrived, release(announced); }
void meet_cluster() { await(announced, 1), fibers[current].met = true; }

const unsigned long long* share_in_warp(unsigned long long word) {
  Warp& warp = own_warp();
  unsigned long long* shared_words = warp.words[warp.barrier.round % 2];
  shared_words[current % threads % 32] = word;
  pass(warp.barrier);
  return shared_words;
}

unsigned long long clock_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}
void pause_fiber() { has_paused = true, switch_to(fibers[current].resume, scheduler); }

void queue_copy(void* to, const void* from, int bytes) {
  fibers[current].copies.push_back({to, from, bytes, fibers[current].groups});
}
void close_copies() { ++fibers[current].groups; }
void finish_copies(int left) {
  Fiber& fiber = fibers[current];
  std::erase_if(fiber.copies, [&](const Copy& copy) {
    return copy.group < fiber.groups - left && memcpy(copy.to, copy.from, copy.bytes);
  });
}

static void run_cluster(unsigned first, int size, size_t shared_bytes, char* stacks) {
  cluster = announced = {size * threads};
  blocks.assign(size * 16, {});
  warps.assign(size * ((threads + 31) / 32), {{32}});
  for (char* memory : shared) memset(memory, 0xff, shared_bytes);
  for (Fiber& fiber : fibers) fiber.done = fiber.met = false;
  const int count = fibers.size();
  for (int left = count; left;) {
    bool moved = false, worked = false;
    for (int turn = 0; turn < count; ++turn) {
      current = first / size % 2 ? turn : count - 1 - turn;
      Fiber& fiber = fibers[current];
      if (fiber.done || (fiber.may_go_on && !fiber.may_go_on(fiber.subject, fiber.value))) continue;
      blockIdx.x = first + current / threads;
      threadIdx = {current % threads % blockDim.x, current % threads / blockDim.x};
      if (fiber.started) {
        switch_to(scheduler, fiber.resume);
      } else {
        static ucontext_t context;
        if (!context.uc_stack.ss_sp) getcontext(&context);
        context.uc_stack = {stacks + current * STACK, 0, STACK};
        makecontext(&context, live, 0);
        fiber.started = true;
        begin(&context);
      }
      moved = true, worked |= !std::exchange(has_paused, false), left -= fiber.done;
    }
    if (!moved) fail("a barrier that not all threads reach");
    if (!worked) usleep(2000);
  }
}

static char* shared_pages(size_t bytes, int file) {
  return (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);
}

static void run_clusters_at_once(int size, size_t shared_bytes, char* stacks) {
  constexpr int PATIENCE = 100;  // seconds
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
    for (unsigned first = 0; first < gridDim.x; first += size)
      if (!fork()) prctl(PR_SET_PDEATHSIG, SIGKILL), alarm(PATIENCE), run_cluster(first, size, shared_bytes, stacks), _Exit(0);
  for (int status; wait(&status) > 0;)
    if (status) fail(WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM ? "a wait for peers that never ends" : "a cluster failed");
}

int main(int count, char** arenas) {
  gridDim = {unsigned(next_number()), unsigned(next_number())};
  blockDim = {unsigned(next_number()), unsigned(next_number())};
  const long long size = next_number(), shared_bytes = next_number();
  threads = blockDim.x * blockDim.y, shared_size = shared_bytes;
  if (threads > 1024 || gridDim.y > 65535) fail("a launch that no GPU takes");

  struct Region { char* start; size_t bytes; };
  std::vector<Region> regions(next_number());
  for (Region& region : regions) {
    const size_t past = next_number();  // its distance from a 16-byte boundary
    region.bytes = next_number();
    region.start = (count > 1 ? shared_pages(past + region.bytes, -1) : (char*)malloc(past + region.bytes)) + past;
    if (fread(region.start, 1, region.bytes, stdin) != region.bytes) abort();
  }
  for (int i = 1; i < count; ++i) {
    const int file = open(arenas[i], O_RDWR);
    regions.push_back({shared_pages(lseek(file, 0, SEEK_END), file), 0});
  }
  words.resize(next_number());
  for (long long& word : words) {
    const long long region = next_number();
    word = next_number() + (region < 0 ? 0 : (long long)regions[region].start);
  }

  fibers.resize(size * threads);
  for (int block = 0; block < size; ++block) shared.push_back((char*)malloc(shared_bytes));
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* stacks = (char*)mmap(nullptr, fibers.size() * STACK, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (count > 1) run_clusters_at_once(size, shared_bytes, stacks);
  else
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (unsigned first = 0; first < gridDim.x; first += size) run_cluster(first, size, shared_bytes, stacks);
  for (Region& region : regions) fwrite(region.start, 1, region.bytes, stdout);
  fflush(stdout);
  _Exit(0);
}

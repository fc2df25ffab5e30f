// Runs kernels on several ranks at once, with fibers for threads, and finds the accesses that PTX's
// memory model leaves unordered. Each thread has a vector clock, and only barriers, fences and
// flags of a wide enough scope pass it on. So a race shows whether or not it spoils this run.
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <unordered_map>
#include <vector>

struct Coordinates { unsigned x, y; };
Coordinates threadIdx, blockIdx, blockDim = {THREADS, 1}, gridDim = {BLOCKS, 1};
bool run_kernel(const char* scene, int rank, int number);  // false once there are no more

namespace {
constexpr int PER_RANK = BLOCKS * THREADS, ALL = RANKS * PER_RANK;
typedef std::array<unsigned short, ALL> Clock;
struct Released { Clock to_gpu, to_system; int rank = -1; };
struct Barrier { int arrived, round; Clock clocks[2]; unsigned long long words[2][32]; };
struct Thread { ucontext_t context; Clock clock; Released fenced; long polled = -1; Barrier* waits; int round; bool done; };
struct Access { int thread = -1, time; };
struct Word { Access write; std::vector<Access> reads; };

Thread threads[ALL];
Barrier warps[ALL / 32], blocks[RANKS * BLOCKS], ranks[RANKS];
std::unordered_map<size_t, Word> words;
std::unordered_map<const void*, Released> flags;
std::vector<char*> options;
ucontext_t scheduler;
char* memory;
long changes;  // of any flag
int current;

int rank() { return current / PER_RANK; }
void join(Clock& into, const Clock& other) {
  for (int i = 0; i < ALL; ++i) into[i] = std::max(into[i], other[i]);
}
void yield() { swapcontext(&threads[current].context, &scheduler); }
}  // namespace

void fail(const char* why) {
  printf("%s in rank %d, block %u, thread %u\n", why, rank(), blockIdx.x, threadIdx.x);
  exit(1);
}
char* memory_of(int rank) { return memory + size_t(rank) * RANK_BYTES; }

// The command line may change an instruction, as in "acquire_flag=ld.relaxed.sys", or name a line.
const char* option(const char* name, const char* otherwise) {
  for (const char* given : options)
    if (!strncmp(given, name, strlen(name)) && given[strlen(name)] == '=') return given + strlen(name) + 1;
  return otherwise;
}

void note(const void* address, size_t bytes, bool writes) {
  const size_t at = (const char*)address - memory;
  if (at >= RANKS * size_t(RANK_BYTES)) return;
  const Clock& clock = threads[current].clock;
  const auto check = [&](Access earlier, const char* why) {
    if (earlier.thread >= 0 && earlier.time > clock[earlier.thread]) fail(why);
  };
  for (size_t i = at / 4; i * 4 < at + bytes; ++i) {
    Word& word = words[i];
    check(word.write, writes ? "race: a write after a write" : "race: a read after a write");
    if (writes) {
      for (Access read : word.reads) check(read, "race: a write after a read");
      word.write = {current, clock[current]}, word.reads.clear();
    } else if (word.reads.empty() || word.reads.back().thread != current) {
      word.reads.push_back({current, clock[current]});
    } else {
      word.reads.back().time = clock[current];
    }
  }
}

// The compiler calls these for each ordinary access of the kernels.
#define HOOKS(BYTES)                                                             \
  extern "C" void __tsan_read##BYTES(void* at) { note(at, BYTES, false); }       \
  extern "C" void __tsan_write##BYTES(void* at) { note(at, BYTES, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __tsan_read_range(void* at, size_t bytes) { note(at, bytes, false); }
extern "C" void __tsan_write_range(void* at, size_t bytes) { note(at, bytes, true); }
extern "C" void __tsan_init() {}

void fence(const char* ptx) {
  Thread& own = threads[current];
  own.fenced.to_gpu = own.clock;
  if (strstr(ptx, ".sys")) own.fenced.to_system = own.clock;
  ++own.clock[current];
}

// A load, a store or an addition that is atomic, with the order and the scope that `ptx` spells.
unsigned long long strong(const char* ptx, void* address, int bytes, unsigned long long operand) {
  const bool loads = !strncmp(ptx, "ld", 2), stores = !strncmp(ptx, "st", 2);
  Thread& own = threads[current];
  Released& flag = flags[address];
  const bool is_foreign = flag.rank >= 0 && flag.rank != rank();
  if (!strstr(ptx, ".sys") && (is_foreign || ((char*)address - memory) / RANK_BYTES != rank())) fail("race: too narrow a scope");
  if (strstr(ptx, ".acq")) join(own.clock, is_foreign ? flag.to_system : flag.to_gpu);
  unsigned long long value = 0;
  memcpy(&value, address, bytes);
  if (loads) return value;
  if (strstr(ptx, ".release") || strstr(ptx, ".acq_rel")) fence(ptx);
  if (stores) flag = {};  // an addition keeps what was released before it
  join(flag.to_gpu, own.fenced.to_gpu), join(flag.to_system, own.fenced.to_system);
  value = stores ? operand : value + operand;
  memcpy(address, &value, bytes);
  flag.rank = rank(), ++changes;
  return value;
}

// A shuffle waits like a barrier, but `orders` no memory.
static const unsigned long long* pass(Barrier& barrier, int count, bool orders, unsigned long long word = 0) {
  Thread& own = threads[current];
  const int round = barrier.round;
  if (!barrier.arrived) barrier.clocks[round % 2] = {};
  if (orders) join(barrier.clocks[round % 2], own.clock), ++own.clock[current];
  barrier.words[round % 2][current % 32] = word;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.round;
  own.waits = &barrier, own.round = round;
  yield();
  own.waits = nullptr;
  if (orders) join(own.clock, barrier.clocks[round % 2]);
  return barrier.words[round % 2];
}
void __syncwarp() { pass(warps[current / 32], 32, true); }
void __syncthreads() { pass(blocks[current / THREADS], THREADS, true); }
const unsigned long long* share_in_warp(unsigned long long word) { return pass(warps[current / 32], 32, false, word); }
void pause_thread() { threads[current].polled = changes, yield(); }

// A rank's kernels follow each other, as on one stream.
static void live() {
  for (int number = 0; run_kernel(option("scene", ""), rank(), number); ++number) pass(ranks[rank()], PER_RANK, true);
  threads[current].done = true;
}

static bool step(int thread) {
  Thread& own = threads[thread];
  if (own.done || own.polled == changes || (own.waits && own.waits->round == own.round)) return false;
  current = thread, own.polled = -1;
  blockIdx.x = thread % PER_RANK / THREADS, threadIdx.x = thread % THREADS;
  swapcontext(&scheduler, &own.context);
  return true;
}

int main(int count, char** given) {
  options.assign(given + 1, given + count);
  memory = (char*)calloc(RANKS, RANK_BYTES);
  for (int i = 0; i < ALL; ++i) {
    ucontext_t& context = threads[i].context;
    getcontext(&context);
    context.uc_stack = {malloc(1 << 16), 0, 1 << 16}, context.uc_link = &scheduler;
    makecontext(&context, live, 0);
    threads[i].clock[i] = 1;
  }
  // The first warp that can go on does, in an order that changes seldom. So ranks get far apart.
  std::mt19937 random(atoi(option("seed", "0")));
  std::vector<int> order(ALL / 32);
  for (int warp = 0; warp < ALL / 32; ++warp) order[warp] = warp;
  for (bool moved = true, starts = true; moved; starts = false) {
    if (starts || random() % 256 == 0) std::shuffle(order.begin(), order.end(), random);
    moved = std::any_of(order.begin(), order.end(), [](int warp) {
      bool any = false;
      for (int lane = 0; lane < 32; ++lane) any |= step(32 * warp + lane);
      return any;
    });
  }
  for (current = 0; current < ALL; ++current)
    if (!threads[current].done) fail("deadlock");
}

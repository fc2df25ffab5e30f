// Hopper's tile instructions: barriers in shared memory, the copy engine (TMA) and the tensor cores.
// tests/emulation/tiles.h has a host twin of each.
//
// A tile lies in shared memory as slabs. A slab starts on a 1024-byte boundary and has rows of 128
// bytes. The 16-byte pieces of each row are shuffled to spread them over the banks: see `swizzled`.
constexpr int SLAB_ROW_BYTES = 128;

// Where byte `at` of a slab's row lies, from the start of the slab.
DEVICE int swizzled(int row, int at) { return row * SLAB_ROW_BYTES + (at ^ row % 8 * 16); }

// A position in a ring of buffers, with the parity of the barriers' phase in this lap.
template <int STAGES> struct Ring {
  int stage = 0, parity = 0;
  METHOD void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

#ifndef FUSER_HOST
struct alignas(64) TensorMap { uint64 words[16]; };
struct alignas(8) Barrier { uint64 state; };

DEVICE uint32 shared_address(const void* pointer) { return uint32(__cvta_generic_to_shared(pointer)); }

// The same value, which the compiler then knows to be equal in all lanes of the warp.
DEVICE int uniform(int value) { return __shfl_sync(0xffffffffu, value, 0); }

// True in one lane of the warp. All lanes must call it.
DEVICE bool elected() {
  uint32 yes;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(yes));
  return yes;
}

// A warp group changes how many registers each of its threads has: a multiple of 8, from 24 up.
template <int COUNT> DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Barrier `number`, from 1 to 15, for whole warps. `threads` counts those that wait or only signal.
DEVICE void sync_some(int number, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory"); }
DEVICE void signal_some(int number, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory"); }

// A barrier's phase ends once it has had its `arrivals`, and all bytes that they expect have landed.
DEVICE void init_barrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

// Follows `init_barrier`, and comes before the block or the cluster synchronizes.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// At the same barrier of a block in the cluster. It frees a buffer, and publishes no writes.
DEVICE void arrive_in_block(Barrier* barrier, int block) {
  asm volatile("{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}"
               ::"r"(shared_address(barrier)), "r"(block) : "memory");
}

// Ends the kernel with an illegal address. A trap would keep the assembler from using raised registers.
DEVICE void fault_if(bool yes) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %0;}" ::"r"(uint32(yes)), "l"(0ull));
}

// Until the phase of this parity has ended. The first has parity 0, so on a new barrier a wait for
// parity 1 returns at once. With MOST_POLLS defined, as in tests, a wait that hangs faults instead.
DEVICE void wait_for(Barrier* barrier, int parity) {
  for (uint32 over = 0, polls = 0; !over; ++polls) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(over) : "r"(shared_address(barrier)), "r"(parity) : "memory");
#ifdef MOST_POLLS
    fault_if(polls > MOST_POLLS);
#endif
  }
}

// Whether that wait would return at once.
DEVICE bool has_ended(Barrier* barrier, int parity) {
  uint32 over;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(over) : "r"(shared_address(barrier)), "r"(parity) : "memory");
  return over;
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Starts to load the map's box, with its corner at (x, y, z, w). Elements outside the tensor come as
// zeros, also at negative coordinates, and their bytes count at the barrier like the others.
DEVICE void load_box(void* to, const TensorMap& map, Barrier* barrier, int x, int y, int z = 0, int w = 0) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

// The same, into all BLOCKS blocks of the cluster. Each counts the bytes at its own barrier.
template <int BLOCKS>
DEVICE void load_box_for_all(void* to, const TensorMap& map, Barrier* barrier, int x, int y, int z = 0, int w = 0) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w),
                 "h"((unsigned short)((1 << BLOCKS) - 1)) : "memory");
}

// Starts to store a box, or to add a float32 box atomically. Elements past the tensor's end are left out.
DEVICE void store_box(const TensorMap& map, const void* from, int x, int y, int z = 0, int w = 0) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
               ::"l"(&map), "r"(shared_address(from)), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}
DEVICE void add_box(const TensorMap& map, const void* from, int x, int y, int z = 0, int w = 0) {
  asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
               ::"l"(&map), "r"(shared_address(from)), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}
DEVICE void close_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until this thread's closed groups of stores, all but the last LEFT, have read their boxes; or
// until they have also written them.
template <int LEFT> DEVICE void wait_for_store_reads() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(LEFT) : "memory"); }
template <int LEFT> DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group %0;" ::"n"(LEFT) : "memory"); }

// The copy engine and the tensor cores see ordinary writes only after one of these. For shared
// memory, each writer calls it before its barrier. For global memory, the reader calls it after its flag.
DEVICE void fence_shared_for_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_global_for_tiles() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Names an operand of `multiply` that starts at `start`, an unswizzled position in a slab.
// - If the slab's rows run along the summed axis, the next 16 terms start 32 bytes on.
// - If not, the operand is *transposed*. The next 16 terms start 16 rows on, and the next 64 of
//   its own rows or columns `slab_bytes` on.
// Adding `bytes / 16` to the result moves its start.
DEVICE uint64 describe(const void* start, int slab_bytes = 16) {
  return shared_address(start) % 0x40000 / 16 | uint32(slab_bytes / 16) << 16 | uint64(1024 / 16) << 32 | 1ull << 62;
}

// `tile_instructions.py` writes this out for each type and width that a kernel uses.
template <typename T, int COLUMNS> struct TensorCore;

// A warp group starts `sums = a * b`, or `sums += a * b` if it `adds`: 64 rows by 2 * COUNT columns,
// over 16 terms. Thread t's sums[i] is at row t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8, and column
// i / 4 * 8 + t % 4 * 2 + i % 2.
template <typename T, bool A_TRANSPOSED, bool B_TRANSPOSED, int COUNT>
DEVICE void multiply(float (&sums)[COUNT], uint64 a, uint64 b, bool adds) {
  TensorCore<T, 2 * COUNT>::template from_shared<A_TRANSPOSED, B_TRANSPOSED>(sums, a, b, adds);
}

// With `a` in four registers, which lie like 8 sums in a row that were packed in pairs.
template <typename T, bool B_TRANSPOSED, int COUNT>
DEVICE void multiply(float (&sums)[COUNT], const uint32* a, uint64 b, bool adds) {
  TensorCore<T, 2 * COUNT>::template from_registers<B_TRANSPOSED>(sums, a, b, adds);
}

// Products come between `open_products` and `close_products`. Their registers and their shared
// memory are off limits until `wait_for_products` has waited for all but the last LEFT groups.
DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LEFT> DEVICE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory"); }

// Keeps the compiler from moving a use of these registers across the neighbouring wait or opening.
template <int COUNT> DEVICE void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int COUNT> DEVICE void pin(uint32 (&words)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

// A warp moves 16 by 16 halves, which lie in its registers as `a` does for `multiply`. Lane l gives
// the address of the 8 halves at row l % 16 and column l / 16 * 8. Put otherwise, word i belongs to
// the square of 8 by 8 whose rows lanes 8 * i to 8 * i + 7 name.
DEVICE void store_fragment(void* to, const uint32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(to)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}
DEVICE void load_fragment(uint32* words, const void* from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(from)) : "memory");
}
#endif

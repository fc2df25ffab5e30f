// The host twin of tiles.cuh. What is asynchronous on a GPU happens as late as the waits allow, so
// a missing wait gives a wrong result. tiles.cpp does the work. Proxy fences are not checked.
#define __grid_constant__

// As `kernel_arguments.py` lays it out.
struct TensorMap { char* start; long itemsize, extents[4], strides[3], box[4], unused[3]; };
struct alignas(8) Barrier { short arrivals, missing; int bytes : 31; unsigned parity : 1; };
struct Product {
  float* sums;
  int columns;
  bool is_bfloat16, a_transposed, b_transposed, adds;
  unsigned long long a, b;
  const unsigned* a_words;
};

void init_barrier(Barrier* barrier, int arrivals);
void arrive_expecting(Barrier* barrier, int bytes);
void wait_for(Barrier* barrier, int parity);
void load_box(void* to, const TensorMap& map, Barrier* barrier, int x, int y, int z = 0, int w = 0);
void store_box(const TensorMap& map, const void* from, int x, int y, int z = 0, int w = 0);
void add_box(const TensorMap& map, const void* from, int x, int y, int z = 0, int w = 0);
void close_stores();
void finish_stores(int left);
void open_products();
void queue_product(const Product& product);
void close_products();
void finish_products(int left);
void store_fragment(void* to, const unsigned* words);
void load_fragment(unsigned* words, const void* from);
void load_transposed_fragment(unsigned* words, const void* from);
void load_bytes(void* to, const void* from, int bytes, Barrier* barrier);
void add_warp_product(float* sums, const unsigned* a, const unsigned* b, bool is_bfloat16);

#ifdef FUSER_HOST
void sync_some(int number, int threads);
void signal_some(int number, int threads);

DEVICE int uniform(int value) { return from_lane(value, 0); }
DEVICE bool elected() { return __syncwarp(), lane_id() == 0; }
template <int COUNT> DEVICE void lower_registers() { static_assert(COUNT % 8 == 0 && COUNT >= 24); }
template <int COUNT> DEVICE void raise_registers() { static_assert(COUNT % 8 == 0 && COUNT <= 256); }
DEVICE void publish_barriers() {}
DEVICE void prefetch_map(const TensorMap&) {}
DEVICE void fence_shared_for_tiles() {}
DEVICE void fence_global_for_tiles() {}
template <typename T, int COUNT> DEVICE void pin(T (&)[COUNT]) {}

DEVICE bool has_ended(Barrier* barrier, int parity) { return barrier->parity != parity; }
DEVICE void arrive(Barrier* barrier) { arrive_expecting(barrier, 0); }
DEVICE void arrive_in_block(Barrier* barrier, int block) { arrive(in_block(barrier, block)); }
template <int BLOCKS>
DEVICE void load_box_for_all(void* to, const TensorMap& map, Barrier* barrier, int x, int y, int z = 0, int w = 0) {
  for (int block = 0; block < BLOCKS; ++block) load_box(in_block(to, block), map, in_block(barrier, block), x, y, z, w);
}
template <int LEFT> DEVICE void wait_for_store_reads() { finish_stores(LEFT); }
template <int LEFT> DEVICE void wait_for_stores() { finish_stores(LEFT); }
template <int LEFT> DEVICE void wait_for_products() { finish_products(LEFT); }

DEVICE unsigned long long describe(const void* start, int slab_bytes = 16) {
  return ((const char*)start - shared_memory()) / 16 | slab_bytes / 16 << 16;
}

struct bfloat16;
template <typename T, bool A_TRANSPOSED, bool B_TRANSPOSED, int COUNT>
DEVICE void multiply(float (&sums)[COUNT], unsigned long long a, unsigned long long b, bool adds) {
  queue_product({sums, 2 * COUNT, __is_same(T, bfloat16), A_TRANSPOSED, B_TRANSPOSED, adds, a, b, nullptr});
}
template <typename T, bool B_TRANSPOSED, int COUNT>
DEVICE void multiply(float (&sums)[COUNT], const unsigned* a, unsigned long long b, bool adds) {
  queue_product({sums, 2 * COUNT, __is_same(T, bfloat16), false, B_TRANSPOSED, adds, 0, b, a});
}

// The twins of warp_tiles.cuh.
template <typename T> DEVICE void multiply_in_warp(float* sums, const unsigned* a, const unsigned* b) {
  add_warp_product(sums, a, b, __is_same(T, bfloat16));
}
DEVICE void copy_or_clear(void* to, const void* from, bool inside) {
  static const char zeros[16] = {};
  expect_aligned(from, 16), start_copy<16>(to, inside ? from : zeros);
}
DEVICE void arrive_after_copies(Barrier* barrier) { close_copies(), finish_copies(0), arrive(barrier); }
DEVICE void arrive_as_warp(Barrier* barrier) {
  if (elected()) arrive(barrier);
}
DEVICE void prefetch_box(const TensorMap&, int, int, int, int) {}
#define load_box_once load_box
DEVICE void poll_for(Barrier* barrier, int parity) { wait_for(barrier, parity); }
DEVICE float quick_exp2(float x) { return exp2(x); }
DEVICE float quick_tanh(float x) { return tanh(x); }
#endif

// The copy engine and the tensor cores of tiles.h. It is compiled after fibers.cpp and tiles.h.
#include <array>
#include <bit>
#include <deque>
#include <map>

namespace {
struct Box { TensorMap map; char* slab; std::array<long, 4> corner; bool adds; int group; };
struct Multiplication { Product product; std::array<unsigned, 4> a_words; int group; };
struct Engines { std::deque<Box> stores; std::deque<Multiplication> products; int store_groups, product_groups; bool is_open; };

std::map<Barrier*, std::vector<Box>> loads;
std::map<Barrier*, std::vector<Copy>> plain_loads;
Engines engines[8 * 1024];

long swizzle(long offset) { return offset ^ (offset >> 7 & 7) << 4; }
long box_rows(const TensorMap& map) { return map.box[1] * map.box[2] * map.box[3]; }

Box box_at(const TensorMap& map, const void* slab, int x, int y, int z, int w) {
  for (char* memory : shared)
    if (const long at = (const char*)slab - memory; at >= 0 && at < shared_size) {
      if (at % 1024 || at + box_rows(map) * 128 > shared_size) fail("a box that fits no slab");
      if ((long)map.start % 16 || x * map.itemsize % 16) fail("a misaligned box");
      return {map, (char*)slab, {x, y, z, w}, false, engines[current].store_groups};
    }
  fail("a box outside shared memory");
}

// Gives each piece of 16 bytes in the slab, its place in the tensor, and how many bytes lie there.
template <typename Visit> void each_piece(const Box& box, Visit visit) {
  const TensorMap& map = box.map;
  for (long row = 0; row < box_rows(map); ++row) {
    char* start = map.start;
    bool inside = true;
    for (long axis = 1, rest = row; axis < 4; rest /= map.box[axis++]) {
      const long at = box.corner[axis] + rest % map.box[axis];
      inside &= at >= 0 && at < map.extents[axis];
      start += at * map.strides[axis - 1];
    }
    for (long piece = 0; piece < 128; piece += 16) {
      const long at = box.corner[0] * map.itemsize + piece, left = map.extents[0] * map.itemsize - at;
      visit(box.slab + swizzle(row * 128 + piece), start + at, inside && at >= 0 && left > 0 ? std::min(left, 16L) : 0);
    }
  }
}

void end_phase_if_done(Barrier* barrier) {
  if (!barrier->missing && !barrier->bytes) barrier->missing = barrier->arrivals, barrier->parity ^= 1;
}

bool has_ended(void* subject, long parity) {
  Barrier* barrier = (Barrier*)subject;
  if (barrier->parity == parity && !barrier->missing) {
    for (const Box& box : std::exchange(loads[barrier], {})) {
      each_piece(box, [](char* to, const char* from, long bytes) { memset(to, 0, 16), memcpy(to, from, bytes); });
      barrier->bytes -= box_rows(box.map) * 128;
    }
    for (const Copy& copy : std::exchange(plain_loads[barrier], {})) memcpy(copy.to, copy.from, copy.bytes), barrier->bytes -= copy.bytes;
    end_phase_if_done(barrier);
  }
  return barrier->parity != parity;
}

float widened(unsigned short bits, bool is_bfloat16) {
  return is_bfloat16 ? std::bit_cast<float>(unsigned(bits) << 16) : float(std::bit_cast<_Float16>(bits));
}

// The 16 terms of one row of `a`, or of one column of `b`.
void read_terms(float* terms, unsigned long long described, bool transposed, int own, bool is_bfloat16) {
  const long start = described % 0x4000 * 16, slab_bytes = (described >> 16) % 0x4000 * 16;
  const long first = start + (transposed ? own / 64 * slab_bytes + own % 64 * 2 : own * 128), step = transposed ? 128 : 2;
  if (first + 15 * step >= shared_size) fail("an operand outside shared memory");
  const char* memory = shared_memory();
  for (int k = 0; k < 16; ++k) terms[k] = widened(*(const unsigned short*)(memory + swizzle(first + k * step)), is_bfloat16);
}

void run(const Multiplication& queued) {
  const Product& product = queued.product;
  const int thread = current % threads % 128, lane = thread % 32;
  float a[2][16], b[16];
  for (int half = 0; half < 2; ++half) {
    if (!product.a_words) {
      read_terms(a[half], product.a, product.a_transposed, thread / 32 * 16 + lane / 4 + half * 8, product.is_bfloat16);
      continue;
    }
    if (memcmp(product.a_words, queued.a_words.data(), 16)) fail("an operand's registers changed before the wait");
    const unsigned long long* words = share_in_warp(product.a_words[half] | (unsigned long long)product.a_words[half + 2] << 32);
    for (int k = 0; k < 16; ++k) a[half][k] = widened(words[lane / 4 * 4 + k % 8 / 2] >> (k / 8 * 32 + k % 2 * 16), product.is_bfloat16);
  }
  for (int i = 0; i < product.columns / 4; ++i) {
    read_terms(b, product.b, product.b_transposed, i / 2 * 8 + lane % 4 * 2 + i % 2, product.is_bfloat16);
    for (int half = 0; half < 2; ++half) {
      float& sum = product.sums[i / 2 * 4 + half * 2 + i % 2];
      float terms = 0;
      for (int k = 0; k < 16; ++k) terms += a[half][k] * b[k];
      sum = product.adds ? sum + terms : terms;
    }
  }
}

// Where each of a lane's four words lies, given every lane's address.
std::array<char*, 4> fragment_places(const void* own) {
  if ((long)own % 16) fail("a misaligned fragment");
  const unsigned long long* rows = share_in_warp((unsigned long long)own);
  const int lane = current % threads % 32;
  std::array<char*, 4> places;
  for (int i = 0; i < 4; ++i) places[i] = (char*)rows[i * 8 + lane / 4] + lane % 4 * 4;
  return places;
}
}  // namespace

void init_barrier(Barrier* barrier, int arrivals) { *barrier = {short(arrivals), short(arrivals), 0, 0}, loads.erase(barrier); }

void arrive_expecting(Barrier* barrier, int bytes) {
  if (barrier->missing <= 0) fail("an arrival that a barrier does not expect");
  --barrier->missing, barrier->bytes += bytes;
  end_phase_if_done(barrier);
}

void wait_for(Barrier* barrier, int parity) { wait_until(has_ended, barrier, parity); }

// The slab holds NaNs from now until somebody waits for it.
void load_box(void* to, const TensorMap& map, Barrier* barrier, int x, int y, int z, int w) {
  loads[barrier].push_back(box_at(map, to, x, y, z, w));
  memset(to, 0xff, box_rows(map) * 128);
}

void load_bytes(void* to, const void* from, int bytes, Barrier* barrier) {
  if (((long)to | (long)from | bytes) % 16) fail("a misaligned load of bytes");
  plain_loads[barrier].push_back({to, from, bytes});
  memset(to, 0xff, bytes);
}

void store_box(const TensorMap& map, const void* from, int x, int y, int z, int w) {
  if (x < 0 || y < 0 || z < 0 || w < 0) fail("a store at a negative coordinate");
  engines[current].stores.push_back(box_at(map, from, x, y, z, w));
}
void add_box(const TensorMap& map, const void* from, int x, int y, int z, int w) {
  if (map.itemsize != 4) fail("an addition to a tensor that is not float32");
  store_box(map, from, x, y, z, w), engines[current].stores.back().adds = true;
}
void close_stores() { ++engines[current].store_groups; }

void finish_stores(int left) {
  for (Engines& own = engines[current]; own.stores.size() && own.stores[0].group < own.store_groups - left; own.stores.pop_front())
    each_piece(own.stores[0], [&](const char* from, char* to, long bytes) {
      float values[4];
      memcpy(values, from, 16);
      for (int i = 0; own.stores[0].adds && i < bytes / 4; ++i) values[i] += ((float*)to)[i];
      memcpy(to, values, bytes);
    });
}

void open_products() { engines[current].is_open = true; }
void close_products() { engines[current].is_open = false, ++engines[current].product_groups; }

void queue_product(const Product& product) {
  Engines& own = engines[current];
  if (!own.is_open) fail("a product before open_products");
  own.products.push_back({product, {}, own.product_groups});
  if (product.a_words) memcpy(own.products.back().a_words.data(), product.a_words, 16);
}

void finish_products(int left) {
  for (Engines& own = engines[current]; own.products.size() && own.products[0].group < own.product_groups - left; own.products.pop_front())
    run(own.products[0]);
  __syncwarp();
}

void store_fragment(void* to, const unsigned* words) {
  for (char* place : fragment_places(to)) memcpy(place, words++, 4);
}
void load_fragment(unsigned* words, const void* from) {
  for (char* place : fragment_places(from)) memcpy(words++, place, 4);
}
void load_transposed_fragment(unsigned* words, const void* from) {
  if ((long)from % 16) fail("a misaligned fragment");
  const unsigned long long* rows = share_in_warp((unsigned long long)from);
  const int lane = current % threads % 32;
  for (int i = 0; i < 8; ++i) memcpy((char*)words + 2 * i, (char*)rows[i / 2 * 8 + lane % 4 * 2 + i % 2] + lane / 4 * 2, 2);
}

void add_warp_product(float* sums, const unsigned* a, const unsigned* b, bool is_bfloat16) {
  const int lane = current % threads % 32;
  const auto terms_of = [&](float* terms, const unsigned long long* words, int quad) {
    for (int k = 0; k < 16; ++k) terms[k] = widened(words[quad * 4 + k % 8 / 2] >> (k / 8 * 32 + k % 2 * 16), is_bfloat16);
  };
  float rows[2][16], columns[2][16];
  for (int half = 0; half < 2; ++half) terms_of(rows[half], share_in_warp(a[half] | (unsigned long long)a[half + 2] << 32), lane / 4);
  const unsigned long long* words = share_in_warp(b[0] | (unsigned long long)b[1] << 32);
  for (int i = 0; i < 2; ++i) terms_of(columns[i], words, lane % 4 * 2 + i);
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) sums[i] += rows[i / 2][k] * columns[i % 2][k];
}

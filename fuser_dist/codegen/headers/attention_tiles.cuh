// The two sets of tile instructions that attention runs on. Both keep tiles in the slabs of tiles.cuh,
// one slab for each 64 elements of a row, and spread a product's sums over the threads alike.
//
// A *team* is 128 threads with 64 rows. Its products count as started until `wait` has passed them.
// The loads are called by all lanes of one warp, between `open_loads` and `close_loads`.

// Hopper: the copy engine, and products of a whole warp group.
template <typename T> struct GroupTiles {
  static constexpr int LOAD_ARRIVALS = 1;
  typedef const TensorMap& Source;

  DEVICE void await(Barrier* barrier, int parity) { wait_for(barrier, parity); }

  DEVICE void open_loads(Barrier* barrier, int bytes) {
    if (threadIdx.x % 32 == 0) arrive_expecting(barrier, bytes);
  }
  DEVICE void close_loads(Barrier*) {}
  DEVICE void finish_loads() {}

  DEVICE void prepare(Source source) {
    if (threadIdx.x % 32 == 0) prefetch_map(source);
  }
  template <int SIZE> DEVICE void prefetch(Source from, int batch, int head, int row) {
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int at = 0; at < SIZE; at += 64) prefetch_box(from, at, row, head, batch);
    }
  }

  // ROWS rows of SIZE elements: equally many positions of each of HEADS heads.
  template <int ROWS, int SIZE, int HEADS, bool IS_READ_ONCE = false>
  DEVICE void load(char* to, Source from, Barrier* barrier, int batch, int head, int row) {
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int at = 0; at < SIZE; at += 64) {
        char* const slab = to + at / 64 * ROWS * SLAB_ROW_BYTES;
        if constexpr (IS_READ_ONCE) load_box_once(slab, from, barrier, at, row, head, batch);
        else load_box(slab, from, barrier, at, row, head, batch);
      }
    }
  }
  template <int BYTES> DEVICE void load_plain(void* to, const void* from, Barrier* barrier) {
    if (threadIdx.x % 32 == 0) load_bytes(to, from, BYTES, barrier);
  }

  // sums = a * transpose(b), over SIZE terms. `a` is the team's first row in a tile of A_ROWS.
  template <int SIZE, int A_ROWS, int COUNT> DEVICE void dot_rows(float (&sums)[COUNT], const char* a, const char* b) {
    const uint64 first_a = describe(a), first_b = describe(b);
    open_products();
#pragma unroll
    for (int at = 0; at < SIZE; at += 16)
      multiply<T, false, false>(sums, first_a + (at / 64 * A_ROWS * SLAB_ROW_BYTES + at % 64 * 2) / 16,
                                first_b + (at / 64 * 2 * COUNT * SLAB_ROW_BYTES + at % 64 * 2) / 16, at > 0);
    close_products();
  }

  // sums += weights * b, where `b` has a row for each column of the weights.
  template <int COUNT, int WORDS> DEVICE void weigh_rows(float (&sums)[COUNT], uint32 (&weights)[WORDS], const char* b) {
    const uint64 first = describe(b, 4 * WORDS * SLAB_ROW_BYTES);
    pin(sums), pin(weights);
    open_products();
#pragma unroll
    for (int i = 0; i < WORDS / 4; ++i) multiply<T, true>(sums, weights + 4 * i, first + i * SLAB_ROW_BYTES, true);
    close_products();
  }

  // For all products but the last LEFT.
  template <int LEFT> DEVICE void wait() { wait_for_products<LEFT>(); }
};

// From sm_80 on: copies of 16 bytes, and products of single warps, which are over when they return.
template <typename T> struct WarpTiles {
  static constexpr int LOAD_ARRIVALS = 33;  // each lane's copies, and what the first lane wrote
  struct Source { Heads<const T> tensor; int heads, rows, size; };

  DEVICE void await(Barrier* barrier, int parity) { poll_for(barrier, parity); }

  DEVICE void open_loads(Barrier* barrier, int) {
    if (threadIdx.x % 32 == 0) arrive(barrier);
  }
  DEVICE void close_loads(Barrier* barrier) { arrive_after_copies(barrier); }
  DEVICE void finish_loads() { close_copies(), wait_for_copies<0>(); }

  DEVICE void prepare(const Source&) {}
  template <int SIZE> DEVICE void prefetch(const Source&, int, int, int) {}

  template <int ROWS, int SIZE, int HEADS, bool = false>
  DEVICE void load(char* to, const Source& from, Barrier*, int batch, int head, int row) {
    const int lane = threadIdx.x % 32, column = lane % 8 * 8;
#pragma unroll 8
    for (int at = lane / 8; at < ROWS; at += 4) {
      const int own_head = HEADS > 1 ? head + at / (ROWS / HEADS) : head, own_row = row + (HEADS > 1 ? at % (ROWS / HEADS) : at);
      const T* const source = from.tensor.row(batch, own_head, own_row) + column;
#pragma unroll
      for (int first = 0; first < SIZE; first += 64) {
        const bool inside = own_head < from.heads && own_row < from.rows && first + column < from.size;
        copy_or_clear(to + first / 64 * ROWS * SLAB_ROW_BYTES + swizzled(at, 2 * column), inside ? source + first : from.tensor.start, inside);
      }
    }
  }
  template <int BYTES> DEVICE void load_plain(void* to, const void* from, Barrier*) {
    for (int at = threadIdx.x % 32 * 16; at < BYTES; at += 32 * 16) copy_or_clear((char*)to + at, (const char*)from + at, true);
  }

  template <int SIZE, int A_ROWS, int COUNT> DEVICE void dot_rows(float (&sums)[COUNT], const char* a, const char* b) {
    const uint32 lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] = 0;
#pragma unroll
    for (int at = 0; at < SIZE; at += 16) {
      uint32 left[4], right[4];
      load_fragment(left, a + (at / 64 * A_ROWS + threadIdx.x % 128 / 32 * 16) * SLAB_ROW_BYTES + swizzled(lane % 16, at % 64 * 2 + lane / 16 * 16));
#pragma unroll
      for (int i = 0; i < COUNT; i += 8) {
        load_fragment(right, b + (at / 64 * 2 * COUNT + 2 * i) * SLAB_ROW_BYTES + swizzled(lane / 16 * 8 + lane % 8, at % 64 * 2 + lane / 8 % 2 * 16));
        multiply_in_warp<T>(sums + i, left, right), multiply_in_warp<T>(sums + i + 4, left, right + 2);
      }
    }
  }

  template <int COUNT, int WORDS> DEVICE void weigh_rows(float (&sums)[COUNT], uint32 (&weights)[WORDS], const char* b) {
    const uint32 lane = threadIdx.x % 32;
#pragma unroll
    for (int word = 0; word < WORDS; word += 4) {
#pragma unroll
      for (int i = 0; i < COUNT; i += 8) {
        uint32 right[4];
        load_transposed_fragment(right, b + (i / 32 * 4 * WORDS + 4 * word) * SLAB_ROW_BYTES + swizzled(lane % 16, i % 32 * 4 + lane / 16 * 16));
        multiply_in_warp<T>(sums + i, weights + word, right), multiply_in_warp<T>(sums + i + 4, weights + word, right + 2);
      }
    }
  }

  template <int LEFT> DEVICE void wait() {}
};

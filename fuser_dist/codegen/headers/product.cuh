// What the warp groups of a `matmul` kernel hand to each other, and the order of its tiles.
constexpr int STEP_TERMS = 64;  // of the sum, in one stage: a slab's row of halves

// One block's piece of work. It sums `steps` stages from term `first_term` on.
struct Tile {
  int batch, row, column;  // of its corner in the result
  int row_end;             // the rows from here on are not its own
  int a_batch, b_batch;    // the third coordinate in each operand's tensor map
  int first_term, steps;
};

// Tiles of HEIGHT by WIDTH go down a band of rows, then across, and back across in the next band.
// So those that run at once form a rough square, and find most of their operands in the L2 cache.
template <int HEIGHT, int WIDTH>
DEVICE void place_in_bands(Tile& tile, uint32 number, uint32 row_tiles, uint32 column_tiles, uint32 band) {
  const uint32 bands_before = number / (band * column_tiles), top = bands_before * band;
  const uint32 inside = number - top * column_tiles, height = row_tiles - top < band ? row_tiles - top : band;
  const uint32 across = inside / height;
  tile.row += (top + inside % height) * HEIGHT;
  tile.column += (bands_before % 2 ? column_tiles - 1 - across : across) * WIDTH;
}

// Tile `number` of a batch of whole products.
template <int HEIGHT, int WIDTH> DEVICE Tile dense_tile(uint32 number, int rows, int columns, int terms, int band) {
  const uint32 row_tiles = (rows + HEIGHT - 1) / HEIGHT, column_tiles = (columns + WIDTH - 1) / WIDTH;
  const int batch = number / (row_tiles * column_tiles);
  Tile tile = {batch, 0, 0, rows, batch, batch, 0, (terms + STEP_TERMS - 1) / STEP_TERMS};
  place_in_bands<HEIGHT, WIDTH>(tile, number % (row_tiles * column_tiles), row_tiles, column_tiles, band);
  return tile;
}

// Turns the rows of tiles round, so that the first one is the first at or below `row`.
template <int HEIGHT> DEVICE void start_at_row(Tile& tile, uint32 row) {
  tile.row = (tile.row / HEIGHT + (row + HEIGHT - 1) / HEIGHT) % ((tile.row_end + HEIGHT - 1) / HEIGHT) * HEIGHT;
}

// Tile `number` of one product whose rows fall into equal `parts`. A band takes its rows of tiles from
// all parts in turn, and runs from left to right.
template <int HEIGHT, int WIDTH> DEVICE Tile dealt_tile(uint32 number, int rows, int columns, int terms, uint32 band, uint32 parts) {
  const uint32 row_tiles = (rows + HEIGHT - 1) / HEIGHT, column_tiles = (columns + WIDTH - 1) / WIDTH;
  const uint32 top = number / (band * column_tiles) * band, inside = number - top * column_tiles;
  const uint32 height = row_tiles - top < band ? row_tiles - top : band, turn = top + inside % height;
  const uint32 part = turn % parts, longer = row_tiles % parts;  // so many parts have one more row of tiles
  const int row = part * (row_tiles / parts) + (part < longer ? part : longer) + turn / parts;
  return {0, row * HEIGHT, int(inside / height) * WIDTH, rows, 0, 0, 0, (terms + STEP_TERMS - 1) / STEP_TERMS};
}

// A block's shared memory. The loader fills a ring of stages with slabs of both operands. Two warp
// groups multiply half of the rows each, and pass the tile through `result` to the epilogue, which
// works on it while they multiply the next. Each thread has its own `Pipeline`, with its positions.
//
// A whole tile in `result` would cost the ring its fourth stage, and that a tenth of the speed. So a
// tile passes in two rounds: first the upper 8 of each 16 rows, while the others wait in registers.
template <typename T, typename Result, int ROWS, int COLUMNS, int STAGES, int CLUSTER> struct Pipeline {
  static constexpr int A_BYTES = ROWS * SLAB_ROW_BYTES, STAGE_BYTES = (ROWS + COLUMNS) * SLAB_ROW_BYTES;
  static constexpr int STRIPS = ROWS / 128;  // of 64 rows, for each warp group
  // One instruction's operands must fit the 128 registers with which each of 512 threads starts.
  static constexpr int PIECES = COLUMNS > 192 ? 2 : 1, PIECE = COLUMNS / PIECES;
  static constexpr int SQUARE_BYTES = 64 * SLAB_ROW_BYTES;
  typedef float Sums[STRIPS * PIECES][PIECE / 2];

  char* stages;
  Result* result;
  Barrier* barriers;  // 2 * STAGES + 2
  Ring<STAGES> ring;
  int round_parity = 0;

  METHOD Barrier* loaded(int stage) const { return barriers + stage; }
  METHOD Barrier* consumed(int stage) const { return barriers + STAGES + stage; }
  METHOD Barrier* result_written() const { return barriers + 2 * STAGES; }
  METHOD Barrier* result_read() const { return barriers + 2 * STAGES + 1; }

  // Runs of 8 columns are shuffled, which spreads the rows over the banks.
  METHOD Result* result_at(uint32 row, uint32 column) const {
    return result + row * ((COLUMNS + 63) / 64 * 64) + column / 64 * 64 + (column % 64 ^ row % 8 * 8);
  }

  // All threads call these two. No block may leave while another still signals to it.
  METHOD void start() const {
    if (threadIdx.x == 0 && threadIdx.y == 0) {
      for (int stage = 0; stage < STAGES; ++stage) init_barrier(loaded(stage), 1), init_barrier(consumed(stage), 8 * CLUSTER);
      init_barrier(result_written(), 256), init_barrier(result_read(), 128);
      publish_barriers();
    }
    if constexpr (CLUSTER > 1) sync_cluster();
    else __syncthreads();
  }
  METHOD void finish() const {
    if constexpr (CLUSTER > 1) sync_cluster();
  }

  // The loader's next stage, once it is free in all blocks of the cluster.
  struct Stage { char* slabs; Barrier* barrier; };
  METHOD Stage claim() {
    const Stage stage = {stages + ring.stage * STAGE_BYTES, loaded(ring.stage)};
    wait_for(consumed(ring.stage), ring.parity ^ 1);
    arrive_expecting(stage.barrier, STAGE_BYTES);
    ring.advance();
    return stage;
  }

  // What a multiplying thread has of one round: two of every 8 columns, of one row in each strip.
  struct Round {
    Pack<Result, 8> runs[STRIPS][COLUMNS / 32];
    bool waits = false;
  };

  // Multiplies the upper or the lower `half` of a tile. `kept` has the second round of the tile
  // before, and then gets this one's.
  template <bool A_TRANSPOSED, bool B_TRANSPOSED> METHOD void multiply_tile(int half, int steps, Round& kept) {
    constexpr int A_NEXT = A_TRANSPOSED ? 16 * SLAB_ROW_BYTES : 32, B_NEXT = B_TRANSPOSED ? 16 * SLAB_ROW_BYTES : 32;
    const uint64 first_a = describe(stages + half * STRIPS * SQUARE_BYTES, SQUARE_BYTES);
    const uint64 first_b = describe(stages + A_BYTES, SQUARE_BYTES);
    Sums sums;
    if (steps == 0) return hand_over(half, kept, [](int, int) { return 0.0f; });
    int previous = 0, step = 0;
#pragma unroll 1
    do {
      const uint64 a = first_a + ring.stage * (STAGE_BYTES / 16), b = first_b + ring.stage * (STAGE_BYTES / 16);
      wait_for(loaded(ring.stage), ring.parity);
      open_products();
#pragma unroll
      for (int part = 0; part < STEP_TERMS / 16; ++part) {
#pragma unroll
        for (int i = 0; i < STRIPS * PIECES; ++i)
          multiply<T, A_TRANSPOSED, B_TRANSPOSED>(sums[i], a + (i / PIECES * SQUARE_BYTES + part * A_NEXT) / 16,
                                                  b + (i % PIECES * PIECE * SLAB_ROW_BYTES + part * B_NEXT) / 16,
                                                  step > 0 || part > 0);
      }
      close_products();
      wait_for_products<1>();
      if (step > 0) release(previous);
      previous = ring.stage;
      ring.advance();
      if (kept.waits && (step + 1 == steps || uniform(has_ended(result_read(), round_parity ^ 1)))) write(half, kept);
    } while (++step < steps);
    wait_for_products<0>();
    release(previous);
#pragma unroll
    for (int i = 0; i < STRIPS * PIECES; ++i) pin(sums[i]);
    hand_over(half, kept, [&](int strip, int i) { return sums[strip * PIECES + i / (PIECE / 2)][i % (PIECE / 2)]; });
  }

  METHOD void release(int stage) const {
    const int lane = threadIdx.x % 32;
    if (CLUSTER == 1 && lane == 0) arrive(consumed(stage));
    if (CLUSTER > 1 && lane < CLUSTER) arrive_in_block(consumed(stage), lane);
  }

  template <typename Sum> METHOD void hand_over(int half, Round& kept, Sum sum) {
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      if (kept.waits) write(half, kept);
#pragma unroll
      for (int run = 0; run < STRIPS * COLUMNS / 32; ++run) {
        const int strip = run / (COLUMNS / 32), at = run % (COLUMNS / 32);
        float own[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) own[i] = sum(strip, at * 16 + i / 2 * 4 + round * 2 + i % 2);
        kept.runs[strip][at] = Pack<Result, 8>::of(own);
      }
      kept.waits = true;
    }
  }

  METHOD void write(int half, Round& kept) {
    const uint32 lane = threadIdx.x % 32;
    wait_for(result_read(), round_parity ^ 1);
#pragma unroll
    for (int run = 0; run < STRIPS * COLUMNS / 32; ++run) {
      const int strip = run / (COLUMNS / 32), at = run % (COLUMNS / 32);
      const uint32 top = (half * STRIPS + strip) * 32 + threadIdx.x / 32 * 8, *words = kept.runs[strip][at].words;
      if constexpr (sizeof(Result) == 2) {
        store_fragment(result_at(top + lane % 8, at * 32 + lane / 8 * 8), words);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          *(Pack<float, 2>*)result_at(top + lane / 4, at * 32 + i * 8 + lane % 4 * 2) = {words[2 * i], words[2 * i + 1]};
      }
    }
    kept.waits = false;
    pass_on(result_written());
  }

  // The epilogue of each round lies between these two.
  METHOD void wait_for_result() const { wait_for(result_written(), round_parity); }
  METHOD void free_result() { pass_on(result_read()); }

  // Each thread arrives for itself. Racecheck would not see that one lane speaks for its warp.
  METHOD void pass_on(Barrier* barrier) {
    arrive(barrier);
    round_parity ^= 1;
  }
};

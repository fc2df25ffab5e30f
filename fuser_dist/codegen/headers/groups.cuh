// The tiles of a grouped product, whose groups are known only on the device.
//
// Edges cut the grouped axis into STRETCHES. Without GAPS, stretch i is group i, and the last one
// is what is left over. With GAPS, the odd stretches are the groups.
template <int COUNT, bool GAPS> struct Groups {
  static constexpr int STRETCHES = COUNT * (1 + GAPS) + 1;
  // The compiler reads these in vectors, which must not reach into the array that is being written.
  static constexpr int PADDED = (STRETCHES + 8) / 8 * 8;
  int given[PADDED];   // the end of each stretch as the operands have it
  int starts[PADDED];  // in order, and then the end of the last
  union {
    int tiles_before[STRETCHES + 1];  // for groups of rows: down the rows
    int by_length[COUNT];             // for groups of terms: their numbers, the longest first
  };

  METHOD int stretch_of(int group) const { return GAPS ? 2 * group + 1 : group; }
  METHOD int length_of(int group) const { return starts[stretch_of(group) + 1] - starts[stretch_of(group)]; }

  // All threads call it once `given` is filled but for its last entry. An edge that lies before an
  // earlier one makes an empty stretch.
  template <int HEIGHT> METHOD void arrange(int thread, int threads, int length) {
    if (thread == 0) given[STRETCHES - 1] = length;
    __syncthreads();
    for (int stretch = thread; stretch <= STRETCHES; stretch += threads) {
      uint32 start = 0, tiles = 0;
#pragma unroll 8
      for (int i = 0; i < stretch; ++i) {
        const uint32 end = given[i] > start ? given[i] : start;
        tiles += (end - start + HEIGHT - 1) / HEIGHT, start = end;
      }
      starts[stretch] = start, tiles_before[stretch] = tiles;
    }
  }

  // For groups of terms, all threads call this next.
  METHOD void sort(int thread, int threads) {
    __syncthreads();
    for (int group = thread; group < COUNT; group += threads) {
      const int own = length_of(group);
      int before = 0;
#pragma unroll 8
      for (int other = 0; other < COUNT; ++other) before += length_of(other) > own - (other < group);
      by_length[before] = group;
    }
  }

  // Groups of rows. A tile in no group has no steps, and so is zeros. Past the last tile, it has no rows.
  template <int HEIGHT, int WIDTH> METHOD Tile of_rows(uint32 number, int columns, int terms, int band) const {
    const uint32 column_tiles = (columns + WIDTH - 1) / WIDTH;
    const int down = number / column_tiles;
    if (down >= tiles_before[STRETCHES]) return {};
    int stretch = 0;
    for (int beyond = STRETCHES; beyond - stretch > 1;) {
      const int middle = (stretch + beyond) / 2;
      if (tiles_before[middle] <= down) stretch = middle;
      else beyond = middle;
    }
    const bool is_group = GAPS ? stretch % 2 : stretch < COUNT;
    const int steps = is_group ? (terms + STEP_TERMS - 1) / STEP_TERMS : 0, before = tiles_before[stretch];
    Tile tile = {0, starts[stretch], 0, starts[stretch + 1], 0, stretch >> GAPS, 0, steps};
    place_in_bands<HEIGHT, WIDTH>(tile, number - before * column_tiles, tiles_before[stretch + 1] - before, column_tiles, band);
    return tile;
  }

  // Groups of terms. Their tiles differ in length, so they are dealt out from the longest on, and
  // every other full wave goes to the `workers` in reverse.
  //
  // The tensor maps count terms from the row that their third coordinate names. So steps can end
  // exactly where the group does: the first starts below 0, where the map gives zeros.
  template <int HEIGHT, int WIDTH>
  METHOD Tile of_terms(uint32 number, uint32 workers, int rows, int columns, int band) const {
    const uint32 all = COUNT * ((rows + HEIGHT - 1) / HEIGHT) * ((columns + WIDTH - 1) / WIDTH), wave = number / workers;
    if (wave % 2 && (wave + 1) * workers <= all) number = (2 * wave + 1) * workers - 1 - number;
    Tile tile = dense_tile<HEIGHT, WIDTH>(number, rows, columns, 0, band);
    tile.batch = by_length[tile.batch];
    tile.a_batch = tile.b_batch = starts[stretch_of(tile.batch)];
    tile.steps = (length_of(tile.batch) + STEP_TERMS - 1) / STEP_TERMS;
    tile.first_term = length_of(tile.batch) - tile.steps * STEP_TERMS;
    return tile;
  }
};

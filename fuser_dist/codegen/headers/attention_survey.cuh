// Which tiles of the scores a mask leaves: none of a tile, some of it, or all.
//
// `Plan` is the struct that `attention.py` prints. A kernel keeps ROWS *rows* and walks the *columns*,
// COLUMNS at a step. Rows are queries and columns keys, or the other way round if it is TRANSPOSED.

// Each key head serves a `group` of query heads, its members.
struct Sizes { int batch, key_heads, group, queries, keys; };

// The place of one score, and the places of one tile's. A thread whose columns are keys has two
// neighbours of each `pair`, and may load for both at once.
struct Spot { index_t batch, key_head, member, query, key, pair, lane; };
struct Area { index_t batch, key_head; Range member, query, key; };

// Of 32 tiles in a row, a bit for each: whether the mask keeps some of its scores, and all.
struct alignas(8) Kept { uint32 some, all; };

template <typename Plan> struct Grid {
  static constexpr int POSITIONS = Plan::ROWS / Plan::HEADS;  // of one head, in a tile's rows
  Sizes sizes;

  METHOD int rows() const { return Plan::TRANSPOSED ? sizes.keys : sizes.queries; }
  METHOD int columns() const { return Plan::TRANSPOSED ? sizes.queries : sizes.keys; }
  METHOD int row_tiles() const { return uint32(rows() + POSITIONS - 1) / POSITIONS; }
  METHOD int column_tiles() const { return uint32(columns() + Plan::COLUMNS - 1) / Plan::COLUMNS; }
  METHOD int words() const { return uint32(column_tiles() + 31) / 32; }

  // A mask that is the same for all sequences, or for all heads, is surveyed once.
  METHOD int surveyed_heads() const { return Plan::MASK_BY_KEY_HEAD ? sizes.key_heads : 1; }
  METHOD int64 surveyed(int batch, int key_head, int row_tile) const {
    return int64((Plan::MASK_BY_BATCH ? batch : 0) * surveyed_heads() + (Plan::MASK_BY_KEY_HEAD ? key_head : 0)) * row_tiles() + row_tile;
  }

  METHOD Area area(int batch, int key_head, int row_tile, int column_tile) const {
    const Range down = {row_tile * POSITIONS, Min::of(row_tile * POSITIONS + POSITIONS, rows()) - 1};
    const Range across = {column_tile * Plan::COLUMNS, Min::of(column_tile * Plan::COLUMNS + Plan::COLUMNS, columns()) - 1};
    const Range members = {0, Plan::MASK_BY_MEMBER ? sizes.group - 1 : 0};
    return {batch, key_head, members, Plan::TRANSPOSED ? across : down, Plan::TRANSPOSED ? down : across};
  }

  // Lane l gives the mask's bounds over tile l of a word. Keys past the end count as masked.
  METHOD Kept vote(int word, Range bounds) const {
    const int tile = word * 32 + threadIdx.x % 32;
    const bool is_whole = Plan::TRANSPOSED || (tile + 1) * Plan::COLUMNS <= columns();
    return {__ballot_sync(~0u, tile < column_tiles() && bounds.high), __ballot_sync(~0u, is_whole && bounds.low)};
  }

  // A warp finds one word, of a mask whose bounds follow from the tile's corners.
  template <typename Bound> METHOD Kept judge(int batch, int key_head, int row_tile, int word, Bound bound) const {
    return vote(word, bound(area(batch, key_head, row_tile, word * 32 + threadIdx.x % 32), nullptr, nullptr));
  }

  // A warp bounds those parts of the mask that change only with the query, or only with the key.
  template <int COUNT, typename Take> METHOD void summarize(Range* ranges, const Area& area, bool of_keys, Take take) const {
    if constexpr (COUNT > 0) {
      const Range along = of_keys ? area.key : area.query;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) ranges[i] = Range::empty();
      for (int member = 0; member <= (of_keys ? 0 : area.member.high); ++member)
#pragma unroll 4
        for (int at = along.low + threadIdx.x % 32; at <= along.high; at += 32) take(Spot{area.batch, area.key_head, member, at, at}, ranges);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) ranges[i] = ranges[i].over_warp();
    }
  }

  // A warp looks at a tile's scores, until it has seen both kinds. Queries far apart come first, the
  // first and the last among them.
  template <typename Keeps> METHOD Range examine(const Area& area, Keeps keeps) const {
    constexpr int KEYS = Plan::TRANSPOSED ? POSITIONS : Plan::COLUMNS, QUERIES = Plan::TRANSPOSED ? Plan::COLUMNS : POSITIONS;
    constexpr int ROUNDS = (QUERIES + 7) / 8;
    bool some = false, all = true;
    for (int round = 0; round < ROUNDS * (area.member.high + 1) && (all || !some); ++round) {
#pragma unroll
      for (int i = 0; i < QUERIES / ROUNDS * KEYS / 32; ++i) {
        const int stretch = i / (KEYS / 32), inside = stretch % 2 ? ROUNDS - 1 - round % ROUNDS : round % ROUNDS;
        const int query = Min::of<int>(area.query.low + stretch * ROUNDS + inside, area.query.high);
        const int key = Min::of<int>(area.key.low + i % (KEYS / 32) * 32 + threadIdx.x % 32, area.key.high);
        const bool kept = keeps(Spot{area.batch, area.key_head, round / ROUNDS, query, key});
        some |= kept, all &= kept;
      }
      some = __ballot_sync(~0u, some), all = !__ballot_sync(~0u, !all);
    }
    return {all, some};
  }

  // A block of 32 warps fills one word in each of `height` rows of the table. Warp w has the tiles
  // of column w, and its lane l that of row l. `shared` holds the rows' bounds, then the verdicts.
  template <typename TakeQueries, typename TakeKeys, typename Bound, typename Keeps>
  METHOD void survey(Kept* table, int height, Range* shared, TakeQueries take_queries, TakeKeys take_keys, Bound bound, Keeps keeps) const {
    constexpr bool TRANSPOSED = Plan::TRANSPOSED;
    constexpr int DOWN = TRANSPOSED ? Plan::KEY_TERMS : Plan::QUERY_TERMS, ACROSS = TRANSPOSED ? Plan::QUERY_TERMS : Plan::KEY_TERMS;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, patches = (row_tiles() + height - 1) / height;
    const int word = blockIdx.x % words(), top = blockIdx.x / words() % patches * height, owner = blockIdx.x / words() / patches;
    const int batch = owner / surveyed_heads(), key_head = owner % surveyed_heads();
    const int own_rows = Min::of(height, row_tiles() - top), column = Min::of(word * 32 + warp, column_tiles() - 1);
    const auto summarize_side = [&](Range* ranges, int row, bool of_keys) {
      if (of_keys) summarize<Plan::KEY_TERMS>(ranges, area(batch, key_head, top + row, column), true, take_keys);
      else summarize<Plan::QUERY_TERMS>(ranges, area(batch, key_head, top + row, column), false, take_queries);
    };

    Range down[DOWN + 1], across[ACROSS + 1];
    summarize_side(across, 0, !TRANSPOSED);
    if (warp < own_rows) {
      summarize_side(down, warp, TRANSPOSED);
      for (int i = 0; i < DOWN && lane == 0; ++i) shared[warp * DOWN + i] = down[i];
    }
    __syncthreads();

    const Range* const of_row = shared + lane * DOWN;
    Range verdict = Range::of(0);
    if (lane < own_rows && column == word * 32 + warp)
      verdict = bound(area(batch, key_head, top + lane, column), TRANSPOSED ? across : of_row, TRANSPOSED ? of_row : across);
    if constexpr (Plan::EXAMINES) {
      for (uint32 open = __ballot_sync(~0u, verdict.low != verdict.high); open; open &= open - 1) {
        const Range seen = examine(area(batch, key_head, top + __ffs(open) - 1, column), keeps);
        if (lane == __ffs(open) - 1) verdict = seen;
      }
    }
    Kept* const of_columns = (Kept*)(shared + 32 * DOWN);
    const Kept own = {__ballot_sync(~0u, verdict.high), __ballot_sync(~0u, verdict.low)};
    if (lane == 0) of_columns[warp] = own;
    __syncthreads();

    if (warp < own_rows) {
      const Kept kept = vote(word, {of_columns[lane].all >> warp & 1, of_columns[lane].some >> warp & 1});
      if (lane == 0) table[surveyed(batch, key_head, top + warp) * words() + word] = kept;
    }
  }

  // A block lists the row tiles of one sequence and head, from the one with most work down.
  METHOD void rank(const Kept* table, int* ranking, int* counts) const {
    const int64 first = int64(blockIdx.x) * row_tiles();
    for (int tile = threadIdx.x; tile < row_tiles(); tile += blockDim.x) {
      int count = 0;
      for (int word = 0; word < words(); ++word) count += __popc(table[(first + tile) * words() + word].some);
      counts[tile] = count;
    }
    __syncthreads();
    for (int tile = threadIdx.x; tile < row_tiles(); tile += blockDim.x) {
      int before = 0;
      for (int other = 0; other < row_tiles(); ++other) before += counts[other] + (other < tile) > counts[tile];
      ranking[first + before] = tile;
    }
  }
};

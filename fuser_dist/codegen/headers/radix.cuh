// One pass of a radix sort, over a row of which PARTS blocks have one part each. One kernel counts
// each part's digits, and the next moves the values to their places.
template <typename Order, int X, int ITEMS, int PARTS> struct RadixPass {
  typedef typename Order::Value Value;
  typedef typename Order::Key Key;
  // Integers often lie close together. Less the least of them, their high bytes need no pass.
  static constexpr bool NARROWS = !is_float(Value()) && Order::BYTES > 1;

  int pass;
  int* counts;  // in shared memory, as for `rank_by_digit`, and two values more for each digit
  int passes = Order::BYTES;
  Key base = 0, low = ~Key(0), high = 0;

  // `ranges` has the least and the largest key of each part. The base keeps the lowest byte as it
  // is, since the first pass counts that before the range is known.
  METHOD void read_range(const int64* ranges) {
    if constexpr (NARROWS) {
      for (int part = threadIdx.x % 32; part < PARTS; part += 32)
        low = Min::of(low, Key(ranges[2 * part])), high = Max::of(high, Key(ranges[2 * part + 1]));
      base = over_lanes<Min, 1, 32>(low) / DIGITS * DIGITS;
      high = over_lanes<Max, 1, 32>(high);
      for (passes = 1; passes < Order::BYTES && (high - base) >> 8 * passes;) ++passes;
    }
  }

  METHOD void write_range(int64* ranges, int part) {
    if constexpr (NARROWS) {
      Key* const slots = (Key*)(counts + DIGITS);
      post<X / 32, 1>(slots, over_lanes<Min, 1, 32>(low), 0);
      post<X / 32, 1>(slots + 32, over_lanes<Max, 1, 32>(high), 0);
      __syncthreads();
      low = collect<Min, X / 32>(slots, low), high = collect<Max, X / 32>(slots + 32, high);
      if (threadIdx.x == 0) ranges[2 * part] = low, ranges[2 * part + 1] = high;
    }
  }

  METHOD int digit(Value value) const { return digit_of(Order::key(value) - base, pass); }

  METHOD void clear_counts() {
    if (threadIdx.x < DIGITS) counts[threadIdx.x] = 0;
    __syncthreads();
  }

  // Of a tile of which the first `length` values belong to the row.
  METHOD void count(const Value (&values)[ITEMS], int length) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (place_of<ITEMS>(i) >= length) continue;
      atomicAdd(counts + digit(values[i]), 1);
      low = Min::of(low, Order::key(values[i])), high = Max::of(high, Order::key(values[i]));
    }
  }

  METHOD void write_counts(int* of_parts, int part) {
    __syncthreads();
    if (threadIdx.x < DIGITS) of_parts[part * DIGITS + threadIdx.x] = counts[threadIdx.x];
  }

  // Where in the row this part's next value of each digit goes.
  METHOD int* next() const { return counts + X / 32 * DIGITS + 32; }
  // How far that is from its place in the sorted tile.
  METHOD int* distances() const { return next() + DIGITS; }

  METHOD void read_counts(const int* of_parts, int part) {
    constexpr int READERS = DIGITS / 4, TEAMS = X / READERS;
    const int first = threadIdx.x % READERS * 4, team = threadIdx.x / READERS;
    int all[4] = {}, earlier[4] = {};
#pragma unroll 8
    for (int other = team; other < PARTS; other += TEAMS) {
      const auto sizes = load<4>(of_parts + other * DIGITS + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) all[i] += sizes.at(i), earlier[i] += other < part ? sizes.at(i) : 0;
    }
    store<4>(counts + team * DIGITS + first, all);
    store<4>(counts + (TEAMS + team) * DIGITS + first, earlier);
    __syncthreads();
    int total = 0, start = 0;
    for (int other = 0; other < TEAMS && threadIdx.x < DIGITS; ++other)
      total += counts[other * DIGITS + threadIdx.x], start += counts[(TEAMS + other) * DIGITS + threadIdx.x];
    start += sum_before<X>(total, next() - 32);
    if (threadIdx.x < DIGITS) next()[threadIdx.x] = start;
  }

  // Sorts a tile by digit into shared memory, so that neighbouring threads then store neighbours.
  // The value at place p of it goes to `destination(value, p)`. `to_indices` may be null.
  METHOD void sort_tile(const Value (&values)[ITEMS], const int (&indices)[ITEMS], int length,
                        Value* to_values, int* to_indices) {
    int places[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) places[i] = place_of<ITEMS>(i) < length ? digit(values[i]) : DIGITS - 1;
    rank_by_digit<X>(places, counts);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      to_values[places[i]] = values[i];
      if (to_indices) to_indices[places[i]] = indices[i];
    }
    if (const int own = threadIdx.x; own < DIGITS) {
      distances()[own] = next()[own] - counts[own];
      next()[own] += (own + 1 < DIGITS ? counts[own + 1] : length) - counts[own];
    }
    __syncthreads();
  }

  METHOD int destination(Value value, int place) const { return distances()[digit(value)] + place; }
};

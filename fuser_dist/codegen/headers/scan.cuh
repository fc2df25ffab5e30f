// Scans. Each combines in a fixed order.

// What a stretch of a row combines to. With RUNS, a scan starts anew at some elements, and a
// stretch that has one `restarts`.
template <typename Op, typename T, bool RUNS = false> struct Stretch {
  T value;
  bool restarts;

  template <typename U> METHOD Stretch then(Stretch<Op, U, RUNS> next) const {
    const bool anew = RUNS && next.restarts;
    return {anew ? T(next.value) : Op::of(value, T(next.value)), anew || (RUNS && restarts)};
  }
  METHOD Stretch of_lane(int lane) const {
    return {T(__shfl_sync(WARP, +value, lane)), RUNS && __shfl_sync(WARP, +restarts, lane)};
  }
};

// Scans one tile of each of a thread's LINES rows, and adds it to that row's `carry`.
//
// COUNT threads share a row, and they lie STRIDE apart in the block; both are powers of two. A
// thread has ROUNDS times some neighbours. Along the row the order is warp, round, thread, neighbour.
// `slots` holds LINES * STRIDE values for each warp along the row.
template <int STRIDE, int COUNT, int ROUNDS, int LINES, int ITEMS, typename Item, typename Carry>
DEVICE void scan_tile(Item (&items)[LINES][ITEMS], Carry (&carry)[LINES], Item identity, Item* slots) {
  constexpr int SPAN = STRIDE * COUNT, IN_WARP = SPAN < 32 ? SPAN : 32, APART = STRIDE < 32 ? 32 : STRIDE;
  constexpr int WARPS = SPAN > APART ? SPAN / APART : 1, NEIGHBOURS = ITEMS / ROUNDS;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, lane = thread % 32, warp = thread % SPAN / APART;
  const auto slot = [&](int line, int of) -> Item& { return slots[(line * WARPS + of) * STRIDE + thread % STRIDE]; };
  Item totals[LINES], earlier[LINES][ROUNDS];
#pragma unroll
  for (int line = 0; line < LINES; ++line) {
    totals[line] = identity;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      Item* const own = items[line] + round * NEIGHBOURS;
#pragma unroll
      for (int i = 1; i < NEIGHBOURS; ++i) own[i] = own[i - 1].then(own[i]);
      Item sum = own[NEIGHBOURS - 1];
      earlier[line][round] = totals[line];
      if constexpr (STRIDE < IN_WARP) {
#pragma unroll
        for (int step = STRIDE; step < IN_WARP; step *= 2) {
          const Item other = sum.of_lane((lane - step) & 31);
          if (lane % IN_WARP >= step) sum = other.then(sum);
        }
        const Item before = sum.of_lane((lane - STRIDE) & 31);
        if (lane % IN_WARP >= STRIDE) earlier[line][round] = totals[line].then(before);
        sum = sum.of_lane(lane | (IN_WARP - STRIDE));
      }
      totals[line] = totals[line].then(sum);
    }
  }
  if constexpr (WARPS > 1) {
    __syncthreads();
#pragma unroll
    for (int line = 0; line < LINES; ++line)
      if (lane < STRIDE) slot(line, warp) = totals[line];
    __syncthreads();
  }
#pragma unroll
  for (int line = 0; line < LINES; ++line) {
    Item before = identity;
    if constexpr (WARPS > 1) {
      totals[line] = identity;
#pragma unroll
      for (int other = 0; other < WARPS; ++other) {
        if (other == warp) before = totals[line];
        totals[line] = totals[line].then(slot(line, other));
      }
    }
    const Item start = identity.then(carry[line]).then(before);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) items[line][i] = start.then(earlier[line][i / NEIGHBOURS]).then(items[line][i]);
    carry[line] = carry[line].then(totals[line]);
  }
}

// Scans N values in memory with a team of X threads. `slots` holds 64 values if X is over 32.
// It starts and ends with a barrier.
template <int X, int N, typename Op, bool REVERSE, typename T> DEVICE void scan_row(T* values, T identity, T* slots) {
  typedef Stretch<Op, T> Item;
  constexpr int ITEMS = (N + X - 1) / X | 1;  // an odd number spreads the threads over the memory banks
  const int first = threadIdx.x * ITEMS;
  const auto at = [&](int i) -> T& { return values[REVERSE ? N - 1 - first - i : first + i]; };
  Item items[1][ITEMS], carry[1] = {{identity}};
  sync_team<X>();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) items[0][i] = {first + i < N ? at(i) : identity};
  scan_tile<1, X, 1>(items, carry, Item{identity}, (Item*)slots);
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (first + i < N) at(i) = items[0][i].value;
  sync_team<X>();
}

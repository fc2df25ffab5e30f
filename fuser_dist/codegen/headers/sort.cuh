// Stable sorts and top-k by a team of X threads. All but the shortest look at one byte of the keys at
// a time. Atomics only count here, so their order changes nothing.
constexpr int DIGITS = 256;

// Gives each value an unsigned key, so that the wanted order is that of the keys. NaN is largest,
// and the two zeros are equal.
template <typename Stored, bool DESCENDING> struct Order {
  typedef typename Format<Stored>::Value Value;
  typedef typename Unsigned<sizeof(Stored) == 8 ? 8 : 4>::type Key;
  static constexpr int BYTES = sizeof(Stored);

  DEVICE Key key(Value x) {
    constexpr Key SIGN = Key(1) << (8 * BYTES - 1), ALL = SIGN - 1 + SIGN;
    Key bits = Format<Stored>::template join<Key>(&x, 1);
    if constexpr (is_float(Value())) bits = x != x ? ALL : x < 0 ? bits ^ ALL : bits | SIGN;
    else if constexpr (Value(-1) < Value(0)) bits ^= SIGN;
    return DESCENDING ? bits ^ ALL : bits;
  }
};

template <typename Key> DEVICE int digit_of(Key key, int pass) { return int(key >> 8 * pass) & (DIGITS - 1); }

// The sum over the team's earlier threads. `slots` holds 32 values.
template <int X> DEVICE int sum_before(int own, int* slots) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = own;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int other = __shfl_up_sync(WARP, sum, step);
    if (lane >= step) sum += other;
  }
  if constexpr (X > 32) {
    if (lane == 31) slots[warp] = sum;
    __syncthreads();
    sum += over_lanes<Sum, 1, 32>(lane < warp ? slots[lane] : 0);
  }
  return sum - own;
}

// The lanes that have the same byte as this one.
DEVICE uint32 lanes_with_byte(int byte) {
  uint32 same = WARP;
#pragma unroll
  for (int bit = 1; bit < DIGITS; bit *= 2) {
    const uint32 votes = __ballot_sync(WARP, byte & bit);
    same &= byte & bit ? votes : ~votes;
  }
  return same;
}

// Where a thread's item lies in a tile. Each warp has a stretch of its own.
template <int ITEMS> DEVICE int place_of(int item) {
  return (threadIdx.x / 32 * ITEMS + item) * 32 + threadIdx.x % 32;
}

// Replaces each item's digit by the place that it has once the tile is sorted by digit.
// `counts` holds DIGITS values for each warp and 32 more. Its first DIGITS then say where each
// digit starts.
template <int X, int ITEMS> DEVICE void rank_by_digit(int (&items)[ITEMS], int* counts) {
  constexpr int WARPS = X / 32, OWN = X < DIGITS ? DIGITS / X : 1;
  const int lane = threadIdx.x % 32, first = threadIdx.x * OWN;
  int* const of_warp = counts + threadIdx.x / 32 * DIGITS;
#pragma unroll
  for (int digit = 0; digit < DIGITS; digit += 32) of_warp[digit + lane] = 0;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const uint32 same = lanes_with_byte(items[i]);
    const int earlier = of_warp[items[i]] + __popc(same & ((1u << lane) - 1));
    __syncwarp();
    if (same >> lane == 1) of_warp[items[i]] = earlier + 1;
    __syncwarp();
    items[i] += earlier * DIGITS;
  }
  sync_team<X>();
  int total = 0;
  if (first < DIGITS) {
#pragma unroll
    for (int i = 0; i < OWN * WARPS; ++i) total += counts[i % WARPS * DIGITS + first + i / WARPS];
  }
  int start = sum_before<X>(total, counts + WARPS * DIGITS);
  if (first < DIGITS) {
#pragma unroll
    for (int i = 0; i < OWN * WARPS; ++i) {
      int& count = counts[i % WARPS * DIGITS + first + i / WARPS];
      const int size = count;
      count = start, start += size;
    }
  }
  sync_team<X>();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) items[i] = of_warp[items[i] & (DIGITS - 1)] + (items[i] >> 8);
}

// Sorts a few values with X threads of a warp: a value's place is the number of those that precede it.
template <typename Order, int X, int N, typename T> DEVICE void sort_few(T* values, int* indices) {
  constexpr int ITEMS = (N + X - 1) / X;
  const int first_lane = threadIdx.y * blockDim.x % 32;
  T own[ITEMS];
  typename Order::Key keys[ITEMS];
  int from[ITEMS], places[ITEMS] = {};
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int at = Min::of<int>(i * X + threadIdx.x, N - 1);
    own[i] = values[at], from[i] = indices[at], keys[i] = Order::key(own[i]);
  }
#pragma unroll
  for (int at = 0; at < N; ++at) {
    const auto other = X > 1 ? __shfl_sync(WARP, keys[at / X], first_lane + at % X) : keys[at / X];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const bool is_earlier = at / X == i ? at % X < threadIdx.x : at / X < i;
      places[i] += is_earlier ? other <= keys[i] : other < keys[i];
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (i * X + threadIdx.x < N) values[places[i]] = own[i], indices[places[i]] = from[i];
}

// Sorts by each byte in turn, from the lowest. Items past the end take the last digit, and stay last.
template <typename Order, int X, int N, typename T> DEVICE void sort_many(T* values, int* indices, int* counts) {
  constexpr int ITEMS = (N + X - 1) / X;
#pragma unroll 1
  for (int pass = 0; pass < Order::BYTES; ++pass) {
    T own[ITEMS];
    int from[ITEMS], places[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const int at = Min::of(place_of<ITEMS>(i), N - 1);
      own[i] = values[at], from[i] = indices[at];
      places[i] = place_of<ITEMS>(i) < N ? digit_of(Order::key(own[i]), pass) : DIGITS - 1;
    }
    rank_by_digit<X>(places, counts);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (places[i] < N) values[places[i]] = own[i], indices[places[i]] = from[i];
    sync_team<X>();
  }
}

// Moves the COUNT values that come first in order to the front, unsorted, and gives their indices.
// It finds the last one's key byte by byte, from the highest.
template <typename Order, int X, int N, int COUNT, typename T>
DEVICE void select_first(T* values, int* indices, int* counts) {
  typedef typename Order::Key Key;
  constexpr int ITEMS = (N + X - 1) / X, OWN = DIGITS / 32, TIE = 1 << 16;
  const int first = threadIdx.x * ITEMS, lowest = threadIdx.x % 32 * OWN;
  T own[ITEMS];
  Key keys[ITEMS], bound = 0, known = 0;
  int ties = COUNT;  // how many of the keys that agree with `bound` so far are wanted
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) own[i] = values[Min::of(first + i, N - 1)], keys[i] = Order::key(own[i]);
#pragma unroll 1
  for (int pass = Order::BYTES - 1; pass >= 0; --pass) {
    for (int digit = threadIdx.x; digit < DIGITS; digit += X) counts[digit] = 0;
    sync_team<X>();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (first + i < N && (keys[i] & known) == bound) atomicAdd(counts + digit_of(keys[i], pass), 1);
    sync_team<X>();
    int sizes[OWN], total = 0, digit = lowest;
#pragma unroll
    for (int i = 0; i < OWN; ++i) total += sizes[i] = counts[lowest + i];
    int below = sum_before<32>(total, nullptr);
    const int finder = __ffs(__ballot_sync(WARP, below + total >= ties)) - 1;
#pragma unroll
    for (int i = 0; i < OWN - 1; ++i)
      if (digit == lowest + i && below + sizes[i] < ties) below += sizes[i], ++digit;
    bound |= Key(__shfl_sync(WARP, digit, finder)) << 8 * pass, known |= Key(DIGITS - 1) << 8 * pass;
    ties -= __shfl_sync(WARP, below, finder);
    sync_team<X>();
  }
  // One sum counts the better keys in its low half, and the ties in its high half.
  int found = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) found += first + i >= N ? 0 : keys[i] == bound ? TIE : keys[i] < bound;
  found = sum_before<X>(found, counts);
  int better = found % TIE, tie = COUNT - ties + found / TIE;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int to = first + i >= N || keys[i] > bound ? COUNT : keys[i] == bound ? tie++ : better++;
    if (to < COUNT) values[to] = own[i], indices[to] = first + i;
  }
}

// Puts the first COUNT of N values in order, and gives their indices. `counts` is as for
// `rank_by_digit`, and only more than FEW values need it, or a whole warp. It starts and ends with a
// barrier.
template <typename Order, int X, int N, int COUNT, typename T>
DEVICE void sort_row(T* values, int* indices, int* counts) {
  constexpr int FEW = 64, KEPT = N > FEW && 2 * COUNT <= N ? COUNT : N;
  if constexpr (KEPT < N) {
    sync_team<X>();
    select_first<Order, X, N, COUNT>(values, indices, counts);
  } else {
    for (int i = threadIdx.x; i < N; i += X) indices[i] = i;
  }
  sync_team<X>();
  if constexpr (KEPT > FEW) {
    sort_many<Order, X, KEPT>(values, indices, counts);
  } else {
    if (threadIdx.x < 32) sort_few<Order, (X < 32 ? X : 32), KEPT>(values, indices);
    sync_team<X>();
  }
}

// Sorts and scans of one row by a team: one warp, or all X threads of a block. The row lies in
// shared or in global memory. `slots` holds 32 values. Each routine starts and ends with a barrier.
template <int X> DEVICE void sync_team() {
  if (X == 32) __syncwarp();
  else __syncthreads();
}

// The stable order: NaN is largest, and of equal values the lower index comes first.
template <bool DESCENDING, typename T> DEVICE bool precedes(T a, int i, T b, int j) {
  if (a == b || (a != a && b != b)) return i < j;
  return DESCENDING ? a > b || a != a : a < b || b != b;
}

// A bitonic network in which every comparison points the same way, so it needs no padding.
template <int X, bool DESCENDING, typename T> DEVICE void sort_row(T* values, int* indices, int n) {
  for (int i = threadIdx.x; i < n; i += X) indices[i] = i;
  sync_team<X>();
  for (uint32 half = 1; half < n; half *= 2) {
    for (uint32 step = half; step; step /= 2) {
      for (uint32 pair = threadIdx.x;; pair += X) {
        const uint32 i = 2 * pair - (pair & (step - 1)), j = i ^ (step == half ? 2 * step - 1 : step);
        if (i >= n) break;
        if (j >= n) continue;
        const T a = values[i], b = values[j];
        const int from_a = indices[i], from_b = indices[j];
        if (precedes<DESCENDING>(b, from_b, a, from_a)) {
          values[i] = b, values[j] = a;
          indices[i] = from_b, indices[j] = from_a;
        }
      }
      sync_team<X>();
    }
  }
}

// The indices of the first `count` values in order, one round for each. The values stay.
template <int X, bool DESCENDING, typename T>
DEVICE void select_row(const T* values, int* indices, int n, int count, int* slots) {
  const auto better = [&](int i, int j) {
    return j < 0 || (i >= 0 && precedes<DESCENDING>(values[i], i, values[j], j)) ? i : j;
  };
  const auto best_of_warp = [&](int best) {
    for (int bit = 1; bit < 32; bit *= 2) best = better(best, __shfl_xor_sync(WARP, best, bit));
    return best;
  };
  sync_team<X>();
  // Only the thread whose candidate was taken looks for a new one.
  for (int round = 0, taken = -1, own = -1; round < count; ++round) {
    if (own == taken) {
      own = -1;
      for (int i = threadIdx.x; i < n; i += X)
        if (taken < 0 || precedes<DESCENDING>(values[taken], taken, values[i], i)) own = better(i, own);
    }
    taken = best_of_warp(own);
    if constexpr (X > 32) {
      if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = taken;
      __syncthreads();
      taken = best_of_warp(threadIdx.x % 32 < X / 32 ? slots[threadIdx.x % 32] : -1);
      __syncthreads();
    }
    if (threadIdx.x == 0) indices[round] = taken;
  }
  sync_team<X>();
}

// Each thread scans GROUP neighbours; an odd GROUP spreads the threads over the memory banks.
template <int X, int GROUP, typename Op, bool REVERSE, typename T, typename Count>
DEVICE void scan_row(T* values, Count n, T identity, T* slots) {
  const auto at = [&](Count i) -> T& { return values[REVERSE ? n - 1 - i : i]; };
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  T carry = identity;
  for (Count start = 0; start < n; start += X * GROUP) {
    sync_team<X>();
    const Count first = start + threadIdx.x * GROUP, last = first + GROUP < n ? first + GROUP : n;
    T total = identity;
    for (Count i = first; i < last; ++i) at(i) = total = Op::of(total, at(i));
    for (int step = 1; step < 32; step *= 2) {
      const T other = T(__shfl_up_sync(WARP, +total, step));
      if (lane >= step) total = Op::of(other, total);
    }
    if (lane == 31) slots[warp] = total;
    sync_team<X>();
    const T in_warp = T(__shfl_up_sync(WARP, +total, 1));
    T before = carry;
    for (int other = 0; other < X / 32; ++other) {
      if (other == warp) before = carry;
      carry = Op::of(carry, slots[other]);
    }
    if (lane) before = Op::of(before, in_warp);
    for (Count i = first; i < last; ++i) at(i) = Op::of(before, at(i));
  }
  sync_team<X>();
}

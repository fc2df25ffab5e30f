// Bounds of an integer over a tile of scores. A truth value counts as 0 or 1.
struct Range {
  int64 low, high;

  DEVICE Range of(int64 value) { return {value, value}; }
  DEVICE Range empty() { return {0x7fffffffffffffff, -0x7fffffffffffffff - 1}; }
  DEVICE Range all() { return {empty().high, empty().low}; }
  METHOD Range joined(Range other) const { return {Min::of(low, other.low), Max::of(high, other.high)}; }
  METHOD void take(int64 value) { *this = joined(of(value)); }
  METHOD bool within(int bits) const { return low >= -(1ll << bits) && high < 1ll << bits; }

  METHOD Range over_warp() const {
    Range whole = *this;
#pragma unroll
    for (int bit = 16; bit; bit /= 2)
      whole = whole.joined({__shfl_xor_sync(~0u, whole.low, bit), __shfl_xor_sync(~0u, whole.high, bit)});
    return whole;
  }

  // As a value of type T. One that may wrap around could be anything.
  template <typename T> METHOD Range as() const {
    if constexpr (T(2) == T(1)) return {low > 0 || high < 0, low != 0 || high != 0};
    else return T(low) == low && T(high) == high ? *this : all();
  }

  DEVICE Range add(Range a, Range b) { return a.within(61) && b.within(61) ? Range{a.low + b.low, a.high + b.high} : all(); }
  DEVICE Range negative(Range a) { return a.within(61) ? Range{-a.high, -a.low} : all(); }
  DEVICE Range subtract(Range a, Range b) { return add(a, negative(b)); }
  DEVICE Range multiply(Range a, Range b) {
    if (!a.within(31) || !b.within(31)) return all();
    return of(a.low * b.low).joined(of(a.low * b.high)).joined(of(a.high * b.low)).joined(of(a.high * b.high));
  }
  DEVICE Range maximum(Range a, Range b) { return {Max::of(a.low, b.low), Max::of(a.high, b.high)}; }
  DEVICE Range minimum(Range a, Range b) { return {Min::of(a.low, b.low), Min::of(a.high, b.high)}; }
  DEVICE Range abs(Range a) { return a.within(61) ? maximum(maximum(a, negative(a)), of(0)) : all(); }

  DEVICE Range logical_not(Range a) { return {!a.high, !a.low}; }
  DEVICE Range less(Range a, Range b) { return {a.high < b.low, a.low < b.high}; }
  DEVICE Range less_equal(Range a, Range b) { return {a.high <= b.low, a.low <= b.high}; }
  DEVICE Range greater(Range a, Range b) { return less(b, a); }
  DEVICE Range greater_equal(Range a, Range b) { return less_equal(b, a); }
  DEVICE Range equal(Range a, Range b) { return minimum(less_equal(a, b), less_equal(b, a)); }
  DEVICE Range not_equal(Range a, Range b) { return logical_not(equal(a, b)); }
  DEVICE Range where(Range test, Range yes, Range no) { return test.low ? yes : test.high ? yes.joined(no) : no; }
};

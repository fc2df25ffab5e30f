// The functions that the ops' CUDA expressions name, with NumPy's meaning.
template <typename T> DEVICE constexpr bool is_float(T) { return T(0.5) != T(1) && T(0.5) != T(0); }
template <typename T> DEVICE float as_float(T x) { return float(x); }
DEVICE double as_float(double x) { return x; }

// A float that does not fit gives the lowest integer, where the hardware would give the nearest.
template <int BITS, typename T> DEVICE auto truncated(T x) {
  if constexpr (BITS == 32) return fabs(x) < T(0x1p31) ? int(x) : -0x7fffffff - 1;
  else return fabs(x) < T(0x1p63) ? int64(x) : -int64(0x7fffffffffffffff) - 1;
}

struct Sum { template <typename T> DEVICE T of(T a, T b) { return a + b; } };
struct Prod { template <typename T> DEVICE T of(T a, T b) { return a * b; } };
struct Min { template <typename T> DEVICE T of(T a, T b) { return a < b || a != a ? a : b; } };
struct Max {
  template <typename T> DEVICE T of(T a, T b) { return a > b || a != a ? a : b; }
  DEVICE float of(float a, float b) { return max_or_nan(a, b); }
};

template <typename T> DEVICE T magnitude(T x) { return is_float(x) ? T(fabs(as_float(x))) : x < 0 ? T(-x) : x; }
DEVICE float exponential(float x) { return __expf(x); }
DEVICE double exponential(double x) { return exp(x); }
DEVICE double logistic(double x) { return 1 / (1 + exp(-x)); }
template <typename T> DEVICE T hyperbolic_tangent(T x) { return tanh(x); }

template <typename T> DEVICE T log_add_exp(T a, T b) {
  return a == b ? a + T(0.6931471805599453) : Max::of(a, b) + log1p(exp(-fabs(a - b)));
}

template <typename T> DEVICE T floor_mod(T a, T b) {
  T rest;
  if constexpr (is_float(T())) {
    rest = fmod(a, b);
    if (rest == 0) return copysign(rest, b);
  } else {
    rest = b == 0 || (b < 0 && b == T(-1)) ? 0 : a % b;
  }
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}

template <typename T> DEVICE T floor_div(T a, T b) {
  if constexpr (is_float(T())) {
    if (b == 0) return a / b;
    const T rest = fmod(a, b);
    const T whole = rint((a - rest) / b) - T(rest != 0 && (rest < 0) != (b < 0));
    return whole == 0 ? copysign(whole, a / b) : whole;
  } else {
    if (b == 0 || (b < 0 && b == T(-1))) return T(uint64(a) * uint64(b));
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }
}

template <typename T> DEVICE T power(T base, T exponent) {
  if constexpr (is_float(T())) {
    return pow(base, exponent);
  } else {
    if (exponent < 0) return magnitude(base) != 1 ? 0 : exponent & 1 ? base : 1;
    uint64 result = 1;
    for (uint64 square = base, left = exponent; left; left >>= 1, square *= square)
      if (left & 1) result *= square;
    return T(result);
  }
}

template <typename T> DEVICE T invert(T x) { return ~x; }
DEVICE bool invert(bool x) { return !x; }
template <typename T> DEVICE T shift_left(T x, T n) { return uint64(n) < 8 * sizeof(T) ? T(uint64(x) << n) : 0; }
template <typename T> DEVICE T shift_right(T x, T n) { return uint64(n) < 8 * sizeof(T) ? x >> n : -(x < 0); }

template <typename T> DEVICE float next_narrow(float from, float to) {
  if (from != from || to != to || from == to) return from == to ? to : from + to;
  const uint32 bits = Format<T>::template join<uint32>(&from, 1);
  const uint32 next = from == 0 ? (to < 0) << (8 * sizeof(T) - 1) | 1 : (from < to) == (from > 0) ? bits + 1 : bits - 1;
  return Format<T>::get(next, 0);
}

// Integers in the order of the floats, with NaN on top.
DEVICE int flip_negative(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }
DEVICE int64 flip_negative(int64 bits) { return bits < 0 ? bits ^ 0x7fffffffffffffff : bits; }
DEVICE int order_key(float x) { return x != x ? 0x7fffffff : flip_negative(same_bits<int>(x)); }
DEVICE int64 order_key(double x) { return x != x ? 0x7fffffffffffffff : flip_negative(same_bits<int64>(x)); }
DEVICE float from_order_key(int key) { return same_bits<float>(flip_negative(key)); }
DEVICE double from_order_key(int64 key) { return same_bits<double>(flip_negative(key)); }

// Attention's tensors in memory, and how the parts of a result become one.
DEVICE float infinity() { return same_bits<float>(0x7f800000u); }

// A tensor [batch, head, position, size], whose last axis is contiguous.
template <typename T> struct Heads {
  T* start;
  int64 batch_step, head_step, row_step;
  METHOD T* row(int batch, int head, int row) const { return start + batch * batch_step + head * head_step + row * row_step; }
};

// The last axis of `log_totals`: the maximum and the rest apart if there is a bias, or else their sum.
template <bool APART> DEVICE void store_log_total(float* to, float top, float rest) {
  if constexpr (APART) to[0] = top, to[1] = rest;
  else to[0] = top + rest;
}

// Joins the parts of a tensor [batch, heads, rows, SIZE], in a fixed order. LANES neighbouring
// threads share the parts of four columns, so that few loads wait for each other.
template <int SIZE, int LANES> struct Joining {
  int batch, heads, rows, parts;
  int sequence, head, row, column;
  bool stores;

  METHOD Joining(int batch, int heads, int rows, int parts) : batch(batch), heads(heads), rows(rows), parts(parts) {
    const int64 run = (int64(blockIdx.x) * blockDim.x + threadIdx.x) / LANES;
    const uint32 count = batch * heads * rows, own = Min::of<int64>(run / (SIZE / 4), count - 1);
    sequence = own / rows / heads, head = own / rows % heads, row = own % rows, column = run % (SIZE / 4) * 4;
    stores = threadIdx.x % LANES == 0 && run / (SIZE / 4) < count;
  }

  METHOD const float* of_part(const Heads<const float>& from, int part) const { return from.row(part * batch + sequence, head, row); }

  template <typename Operator> DEVICE float over_parts(float value) {
#pragma unroll
    for (int bit = 1; bit < LANES; bit *= 2) value = Operator::of(value, __shfl_xor_sync(~0u, value, bit));
    return value;
  }

  template <typename T> METHOD void add(const Heads<const float>& from, const Heads<T>& to) const {
    float sums[4] = {};
#pragma unroll 4
    for (int part = threadIdx.x % LANES; part < parts; part += LANES) {
      const Pack<float, 4> own = load<4>(of_part(from, part) + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += own.at(i);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = over_parts<Sum>(sums[i]);
    if (stores) store<4>(to.row(sequence, head, row) + column, sums);
  }

  // Each part's result weighs as much as its share of the softmax's total.
  template <bool APART, typename T>
  METHOD void merge(const Heads<const float>& from, const Heads<const float>& from_totals, const Heads<T>& to, const Heads<float>& to_totals) const {
    const auto below = [](float own, float top) { return top == -infinity() ? 0 : exponential(own - top); };
    float top = -infinity(), total = 0, sums[4] = {};
#pragma unroll 2
    for (int part = threadIdx.x % LANES; part < parts; part += LANES) {
      const Pack<float, 2> logs = load<2>(of_part(from_totals, part));
      const Pack<float, 4> own = load<4>(of_part(from, part) + column);
      const float higher = fmaxf(top, logs.at(0)), shrink = below(top, higher), weight = below(logs.at(0), higher) * exponential(logs.at(1));
      top = higher, total = total * shrink + weight;
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = sums[i] * shrink + own.at(i) * weight;
    }
    const float highest = over_parts<Max>(top), shrink = below(top, highest);
    total = over_parts<Sum>(total * shrink), total = total == 0 ? 1 : total;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = over_parts<Sum>(sums[i] * shrink) / total;
    if (stores) store<4>(to.row(sequence, head, row) + column, sums);
    if (stores && column == 0) store_log_total<APART>(to_totals.row(sequence, head, row), highest, log(total));
  }
};

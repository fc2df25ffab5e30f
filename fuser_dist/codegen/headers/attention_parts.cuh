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

// Joins the parts of a tensor [batch, heads, rows, SIZE], in their order. Each thread has four columns.
struct Joining {
  int batch, heads, rows, parts;

  template <int SIZE, typename Work> METHOD void each(Work work) const {
    const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x, row = thread / (SIZE / 4);
    if (row < int64(batch) * heads * rows) work(int(row / rows / heads), int(row / rows % heads), int(row % rows), int(thread % (SIZE / 4) * 4));
  }

  template <typename Factor> METHOD void sum(float (&sums)[4], const float* first, int64 step, Factor factor) const {
#pragma unroll 8
    for (int part = 0; part < parts; ++part) {
      const Pack<float, 4> own = load<4>(first + part * step);
      const float weight = factor(part);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(own.at(i), weight, sums[i]);
    }
  }

  template <int SIZE, typename T> METHOD void add(const Heads<const float>& from, const Heads<T>& to) const {
    each<SIZE>([&](int sequence, int head, int row, int column) {
      float sums[4] = {};
      sum(sums, from.row(sequence, head, row) + column, batch * from.batch_step, [](int) { return 1.0f; });
      store<4>(to.row(sequence, head, row) + column, sums);
    });
  }

  // Each part's result weighs as much as its share of the softmax's total.
  template <int SIZE, bool APART, typename T>
  METHOD void merge(const Heads<const float>& from, const Heads<const float>& from_totals, const Heads<T>& to, const Heads<float>& to_totals) const {
    each<SIZE>([&](int sequence, int head, int row, int column) {
      const auto log_total = [&](int part) { return load<2>(from_totals.row(part * batch + sequence, head, row)); };
      float top = -infinity(), total = 0, sums[4] = {};
#pragma unroll 8
      for (int part = 0; part < parts; ++part) top = fmaxf(top, log_total(part).at(0));
      sum(sums, from.row(sequence, head, row) + column, batch * from.batch_step, [&](int part) {
        const float weight = exponential(log_total(part).at(0) - (top == -infinity() ? 0 : top) + log_total(part).at(1));
        return total += weight, weight;
      });
      total = total == 0 ? 1 : total;
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] /= total;
      store<4>(to.row(sequence, head, row) + column, sums);
      if (column == 0) store_log_total<APART>(to_totals.row(sequence, head, row), top, log(total));
    });
  }
};

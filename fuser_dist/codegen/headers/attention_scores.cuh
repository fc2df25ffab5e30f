// What a thread of a team does to its own scores: the scale, the cap, the bias, the mask and dropout.
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

struct Numbers { float scale, softcap, dropout_p; int64 seed, stream; };

// Score i of a thread lies in the row of its `half_of(i)`, and at `column_of(i)` of the step.
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE int row_of(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + half * 8; }
DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// Four neighbouring lanes share a row.
template <typename Combine> DEVICE float over_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}
DEVICE float row_sum(float value) { return over_row(value, [](float a, float b) { return a + b; }); }

// `keeps`, `bias` and `draw` give the mask, the bias and the position of the random number at a `Spot`.
template <typename Plan, typename Keeps, typename Bias, typename Draw> struct Scores {
  static constexpr int COUNT = Plan::COLUMNS / 2, POSITIONS = Grid<Plan>::POSITIONS;
  typedef typename Plan::Element T;
  Grid<Plan> grid;
  Numbers numbers;
  Keeps keeps;
  Bias bias;
  Draw draw;

  // Of a row of the tile: which of its key head's query heads it belongs to, and its position.
  METHOD int member(const Item& item, int row) const { return item.member + (Plan::HEADS > 1 ? row / POSITIONS : 0); }
  METHOD int position(const Item& item, int row) const { return item.row + (Plan::HEADS > 1 ? row % POSITIONS : row); }
  METHOD bool exists(const Item& item, int row) const { return member(item, row) < grid.sizes.group && position(item, row) < grid.rows(); }
  METHOD int head(const Item& item, int row) const {
    return Plan::TRANSPOSED ? item.key_head : item.key_head * grid.sizes.group + member(item, row);
  }

  // A place past the end stands for the last, so that nothing is read outside a tensor.
  METHOD Spot spot(const Item& item, const Step& step, int row, int column) const {
    int own = Plan::TRANSPOSED ? step.member : member(item, row), down = position(item, row), across = step.column + column;
    if constexpr (Plan::HEADS > 1) own = Min::of(own, grid.sizes.group - 1);
    if constexpr (Plan::RAGGED_ROWS) down = Min::of(down, grid.rows() - 1);
    if constexpr (Plan::RAGGED_COLUMNS) across = Min::of(across, grid.columns() - 1);
    return {item.batch, item.key_head, own, Plan::TRANSPOSED ? across : down, Plan::TRANSPOSED ? down : across};
  }

  // That of a thread's score i.
  METHOD Spot spot(const Item& item, const Step& step, int i) const {
    Spot at = spot(item, step, row_of(half_of(i)), column_of(i));
    at.pair = (step.column >> 1) + int(threadIdx.x % 4) + i / 4 * 4, at.lane = i % 2;
    if constexpr (Plan::RAGGED_COLUMNS) at.pair = Min::of<int>(at.pair, grid.columns() / 2 - 1);
    return at;
  }

  // If it SCALES_LATE, `prepare` leaves out the last factor, which then costs nothing in `weight`.
  METHOD float log2_factor() const { return LOG2_E * (!Plan::SCALES_LATE ? 1 : Plan::HAS_SOFTCAP ? numbers.softcap : numbers.scale); }
  METHOD float offset_of(float top) const { return Plan::SCALES_LATE ? top * log2_factor() : top; }
  METHOD float log2_weight(float score, float offset) const {
    return Plan::SCALES_LATE ? fmaf(score, log2_factor(), -offset) : (score - offset) * LOG2_E;
  }

  // Turns products into scores. `capped` gets the values of the cap's tangent.
  METHOD void prepare(float (&scores)[COUNT], float (&capped)[COUNT], const Item& item, const Step& step) const {
    const float inner = Plan::HAS_SOFTCAP ? numbers.scale / numbers.softcap : 0, outer = Plan::HAS_SOFTCAP ? numbers.softcap : numbers.scale;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if constexpr (Plan::HAS_SOFTCAP) capped[i] = scores[i] = quick_tanh(scores[i] * inner);
      if constexpr (Plan::HAS_BIAS) scores[i] = fmaf(scores[i], outer, bias(spot(item, step, i)));
      else if constexpr (!Plan::SCALES_LATE) scores[i] *= outer;
    }
    if ((Plan::HAS_MASK || (Plan::RAGGED_COLUMNS && !Plan::TRANSPOSED)) && step.is_masked) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        bool kept = keeps(spot(item, step, i));
        if constexpr (Plan::RAGGED_COLUMNS && !Plan::TRANSPOSED) kept &= step.column + column_of(i) < grid.columns();
        scores[i] = kept ? scores[i] : -infinity();
      }
    }
  }

  // The cap's derivative. Where the score itself is the tangent, that saves registers.
  METHOD float slope(float score, float capped) const {
    if constexpr (!Plan::HAS_SOFTCAP) return 1;
    else return Plan::SCALES_LATE ? fmaxf(fmaf(-score, score, 1), 0) : fmaf(-capped, capped, 1);
  }

  METHOD float dropout_scale() const { return !Plan::HAS_DROPOUT ? 1 : numbers.dropout_p < 1 ? 1 / (1 - numbers.dropout_p) : 0; }

  // A bit for each of KEYS keys from the spot's on: whether dropout spares it. One call of Philox
  // serves eight neighbours, so a thread draws for a run of keys and not for its own scores.
  template <int KEYS> METHOD uint32 spared_run(Spot at) const {
    const int threshold = int(rint(numbers.dropout_p * 65536)), count = Min::of<int>(KEYS, grid.sizes.keys - at.key);
    const auto position_of = [&](int i) { return draw(Spot{at.batch, at.key_head, at.member, at.query, at.key + i}); };
    const auto eight = [&](int64 counter) {
      const Draws draws = philox(numbers.seed, numbers.stream, counter);
      uint32 bits = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) bits |= uint32(draws.bits16(i) >= threshold) << i;
      return bits;
    };
    const int64 first = position_of(0);
    uint32 bits = 0;
    if (position_of(count - 1) - first != count - 1) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) bits |= (eight(position_of(i) >> 3) >> (position_of(i) & 7) & 1) << i;
      return bits;
    }
#pragma unroll 2
    for (int i = 0; i < KEYS / 8; ++i) bits |= eight((first >> 3) + i) << 8 * i;
    if (const int skipped = first & 7) bits = bits >> skipped | eight((first >> 3) + KEYS / 8) << KEYS - skipped;
    return bits;
  }

  // The lanes draw for all of the warp's scores, and hand each other the bits.
  struct Spared {
    uint32 words[2] = {};
    METHOD bool at(int i) const {
      constexpr int EIGHTS = Plan::COLUMNS / 32;  // in a lane's run
      const int column = i / 4 * 2 + i % 2;       // among the thread's own
      if constexpr (!Plan::HAS_DROPOUT) return true;
      else if constexpr (Plan::TRANSPOSED) return words[column / 16] >> column % 8 + column / 8 % 2 * 16 + half_of(i) * 8 & 1;
      else return words[half_of(i)] >> i / 4 % EIGHTS * 8 + i / 4 / EIGHTS * 2 + i % 2 & 1;
    }
  };

  METHOD Spared spared(const Item& item, const Step& step) const {
    const int lane = threadIdx.x % 32;
    Spared own;
    if constexpr (Plan::HAS_DROPOUT && Plan::TRANSPOSED) {
#pragma unroll
      for (int first = 0; first < Plan::COLUMNS; first += 32) {
        const uint32 run = spared_run<16>(spot(item, step, threadIdx.x / 32 * 16, first + lane));
#pragma unroll
        for (int i = 0; i < 8; ++i)
          own.words[first / 64] |= (__shfl_sync(~0u, run, i / 2 * 8 + lane % 4 * 2 + i % 2) >> lane / 4 & 0x101) << i + first % 64 / 2;
      }
    } else if constexpr (Plan::HAS_DROPOUT) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32 run = spared_run<COUNT / 2>(spot(item, step, row_of(half), lane % 4 * (COUNT / 2)));
#pragma unroll
        for (int i = 0; i < 4; ++i) own.words[half] |= (__shfl_sync(~0u, run, lane / 4 * 4 + i) >> lane % 4 * 2 & 0x03030303) << 2 * i;
      }
    }
    return own;
  }

  // As the operand of a product.
  template <typename Value> DEVICE void pack(uint32 (&words)[COUNT / 2], Value value) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      const float pair[2] = {value(i), value(i + 1)};
      words[i / 2] = Pack<T, 2>::of(pair).words[0];
    }
  }

  // Stores one of a thread's two rows of sums, of which SIZE columns exist. The parts of an item
  // store like further sequences.
  template <int SIZE, typename Result, int SUMS>
  METHOD void store_row(const Heads<Result>& to, const Item& item, int half, const float (&sums)[SUMS], float factor) const {
    const int lane = threadIdx.x % 4, row = row_of(half);
    Result* const start = to.row(item.part * grid.sizes.batch + item.batch, head(item, row), position(item, row));
    const bool is_stored = exists(item, row);
#pragma unroll
    for (int first = 0; first < SIZE; first += 32) {
      Pack<Result, 2> pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float pair[2] = {sums[first / 2 + 4 * i + 2 * half] * factor, sums[first / 2 + 4 * i + 2 * half + 1] * factor};
        pairs[i] = Pack<Result, 2>::of(pair);
        if (sizeof(Result) == 4 && is_stored && first + 8 * i < SIZE) *(Pack<Result, 2>*)(start + first + 8 * i + 2 * lane) = pairs[i];
      }
      if constexpr (sizeof(Result) == 2) {
        // The row's four lanes trade pairs until each has eight neighbours.
        Pack<Result, 8> run = {pairs[0].words[0], pairs[1].words[0], pairs[2].words[0], pairs[3].words[0]};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int bit = 1 + i / 2, low = i % 2 * (3 - bit);
          const uint32 got = __shfl_xor_sync(~0u, lane & bit ? run.words[low] : run.words[low + bit], bit);
          run.words[low] = lane & bit ? got : run.words[low], run.words[low + bit] = lane & bit ? run.words[low + bit] : got;
        }
        if (is_stored && (first + 32 <= SIZE || first + 8 * lane < SIZE)) *(Pack<Result, 8>*)(start + first + 8 * lane) = run;
      }
    }
  }
};

template <typename Plan, typename Keeps, typename Bias, typename Draw>
DEVICE Scores<Plan, Keeps, Bias, Draw> scores_of(Grid<Plan> grid, Numbers numbers, Keeps keeps, Bias bias, Draw draw) {
  return {grid, numbers, keeps, bias, draw};
}

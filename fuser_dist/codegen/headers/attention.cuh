// The teams' loops: forward, the queries' gradient, and the gradients of keys and values.

// How many sums a thread has for rows of this size.
DEVICE constexpr int sums_for(int size) { return (size + 31) / 32 * 16; }

// A step's weights meet their values during the softmax of the next step.
template <typename Plan, typename Scores, typename Result>
DEVICE void attend(const Scores& rule, const Heads<Result>& results, const Heads<float>& log_totals) {
  typedef typename Plan::Tiles Tiles;
  constexpr int COUNT = Scores::COUNT, SUMS = sums_for(Plan::VALUE_SIZE);
  Stream<Plan> stream;
  const int team = stream.team();
  for (Item item; stream.next(item);) {
    float sums[SUMS] = {}, offsets[2] = {-infinity(), -infinity()}, totals[2] = {};
    if (item.steps) {
      float scores[COUNT], capped[COUNT], shrinks[2];
      uint32 weights[COUNT / 2];
      const char* const queries = stream.receive_rows(team);
      Step step;

      const auto start_scores = [&] {
        const char* const keys = stream.receive_firsts();
        step = stream.step();
        Tiles::template dot_rows<Plan::KEY_SIZE, Plan::ROWS>(scores, queries, keys);
      };
      const auto softmax = [&](bool is_last) {
        pin(scores);
        stream.release_firsts();
        if (is_last) stream.release_rows();
        rule.prepare(scores, capped, item, step);
        const auto spared = rule.spared(item, step);
        float tops[2] = {scores[0], scores[2]}, used[2];
#pragma unroll
        for (int i = 1; i < COUNT; ++i) tops[half_of(i)] = fmaxf(tops[half_of(i)], scores[i]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float offset = fmaxf(offsets[half], rule.offset_of(over_row(tops[half], [](float a, float b) { return fmaxf(a, b); })));
          used[half] = offset == -infinity() ? 0 : offset;
          shrinks[half] = quick_exp2((offsets[half] - used[half]) * (Plan::SCALES_LATE ? 1 : LOG2_E));
          offsets[half] = offset, totals[half] *= shrinks[half];
        }
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
          const float weight = quick_exp2(rule.log2_weight(scores[i], used[half_of(i)]));
          totals[half_of(i)] += weight, scores[i] = spared.at(i) ? weight : 0;
        }
        pin(scores);
      };
      const auto finish_sums = [&] {
        Tiles::template wait<0>(), pin(sums), pin(weights);
        stream.release_seconds();
      };

      start_scores();
      Tiles::template wait<0>();
      softmax(item.steps == 1);
      rule.pack(weights, [&](int i) { return scores[i]; });
#pragma unroll 1
      for (int left = item.steps - 1; left; --left) {
        start_scores();
        Tiles::weigh_rows(sums, weights, stream.receive_seconds());
        Tiles::template wait<1>();
        softmax(left == 1);
        stream.keep_order();
        finish_sums();
        rule.pack(weights, [&](int i) { return scores[i]; });
#pragma unroll
        for (int i = 0; i < SUMS; ++i) sums[i] *= shrinks[half_of(i)];
      }
      Tiles::weigh_rows(sums, weights, stream.receive_seconds());
      finish_sums();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(half);
      const float total = row_sum(totals[half]), divisor = total == 0 ? 1 : total;
      rule.template store_row<Plan::VALUE_SIZE>(results, item, half, sums, rule.dropout_scale() / divisor);
      if (threadIdx.x % 4 == 0 && rule.exists(item, row)) {
        float* const to = log_totals.row(item.part * rule.grid.sizes.batch + item.batch, rule.head(item, row), rule.position(item, row));
        store_log_total<Plan::HAS_BIAS || Plan::IN_PARTS>(to, offsets[half] * (Plan::SCALES_LATE ? LN_2 : 1), log(divisor));
      }
    }
    stream.rejoin();
  }
}

template <typename Plan, typename Scores> DEVICE float weight_of(const Scores& rule, float score, const RowOfSoftmax<Plan::HAS_BIAS>& row) {
  if constexpr (Plan::HAS_BIAS) return quick_exp2(fmaf(score - row.offset, LOG2_E, -row.log2_total));
  else return quick_exp2(rule.log2_weight(score, row.offset));
}

// What forward left, and the cotangent of its result.
template <typename T> struct Outcome { Heads<const T> results, cotangents; Heads<const float> log_totals; };

// A row that is wholly masked, or past the end, gets weights of zero.
template <typename Plan, typename Scores, typename T>
DEVICE RowOfSoftmax<Plan::HAS_BIAS> recall_row(const Scores& rule, const Outcome<T>& from, const Item& item, int row) {
  const int head = rule.head(item, row), position = Min::of(rule.position(item, row), rule.grid.rows() - 1);
  const T *const result = from.results.row(item.batch, head, position), *const cotangent = from.cotangents.row(item.batch, head, position);
  const float* const log_total = from.log_totals.row(item.batch, head, position);
  float centre = 0;
#pragma unroll
  for (int first = 0; first < Plan::VALUE_SIZE; first += 32) {
    const int at = first + threadIdx.x % 4 * 8;
    if (first + 32 > Plan::VALUE_SIZE && at >= Plan::VALUE_SIZE) continue;
    const Pack<T, 8> a = load<8>(result + at), b = load<8>(cotangent + at);
#pragma unroll
    for (int i = 0; i < 8; ++i) centre = fmaf(a.at(i), b.at(i), centre);
  }
  const bool counts = rule.exists(item, row) && log_total[0] != -infinity();
  centre = row_sum(centre);
  RowOfSoftmax<Plan::HAS_BIAS> own = {counts ? log_total[0] * (Plan::SCALES_LATE ? LOG2_E : 1) : infinity(), counts ? centre : 0};
  if constexpr (Plan::HAS_BIAS) own.log2_total = log_total[1] * LOG2_E;
  return own;
}

// Its rows are queries and cotangents. It leaves `softmaxes` for the kernel that follows, for whole tiles.
template <typename Plan, typename Scores, typename T, typename Result>
DEVICE void differentiate_queries(const Scores& rule, const Outcome<T>& outcome, const Heads<RowOfSoftmax<Plan::HAS_BIAS>>& softmaxes,
                                  const Heads<Result>& gradients) {
  typedef typename Plan::Tiles Tiles;
  constexpr int COUNT = Scores::COUNT;
  Stream<Plan> stream;
  const int team = stream.team();
  for (Item item; stream.next(item);) {
    RowOfSoftmax<Plan::HAS_BIAS> rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) rows[half] = recall_row<Plan>(rule, outcome, item, row_of(half));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (threadIdx.x % 4 == 0 && item.part == 0) *softmaxes.row(item.batch, rule.head(item, 0), rule.position(item, row_of(half))) = rows[half];

    float sums[sums_for(Plan::KEY_SIZE)] = {};
    const char* const queries = item.steps ? stream.receive_rows(team) : nullptr;
#pragma unroll 1
    for (int left = item.steps; left; --left) {
      float scores[COUNT], capped[COUNT], pulls[COUNT];  // the last are the weights' cotangents
      uint32 words[COUNT / 2];
      const char* const keys = stream.receive_firsts();
      const Step step = stream.step();
      Tiles::template dot_rows<Plan::KEY_SIZE, Plan::ROWS>(scores, queries, keys);
      Tiles::template dot_rows<Plan::VALUE_SIZE, Plan::ROWS>(pulls, queries + Plan::ROWS * stream.KEY_BYTES, stream.receive_seconds());
      const auto spared = rule.spared(item, step);

      Tiles::template wait<1>(), pin(scores);
      rule.prepare(scores, capped, item, step);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) scores[i] = weight_of<Plan>(rule, scores[i], rows[half_of(i)]) * rule.slope(scores[i], capped[i]);
      pin(scores), stream.keep_order();

      Tiles::template wait<0>(), pin(pulls);
      stream.release_seconds();
      if (left == 1) stream.release_rows();
      rule.pack(words, [&](int i) { return scores[i] * fmaf(spared.at(i) ? pulls[i] : 0, rule.dropout_scale(), -rows[half_of(i)].centre); });
      Tiles::weigh_rows(sums, words, keys);
      Tiles::template wait<0>(), pin(sums), pin(words);
      stream.release_firsts();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) rule.template store_row<Plan::KEY_SIZE>(gradients, item, half, sums, rule.numbers.scale);
    stream.rejoin();
  }
}

// Its rows are keys and values, and its columns the queries of all heads in the group. Where the
// sums of both gradients do not fit the registers, one kernel runs for each.
template <typename Plan, typename Scores, typename Result>
DEVICE void differentiate_keys(const Scores& rule, const Heads<Result>& of_keys, const Heads<Result>& of_values) {
  typedef typename Plan::Tiles Tiles;
  constexpr int COUNT = Scores::COUNT;
  constexpr bool FOR_KEYS = Plan::KEEPS_BOTH, FOR_VALUES = Plan::FOR_VALUES;
  Stream<Plan> stream;
  const int team = stream.team();
  for (Item item; stream.next(item);) {
    float key_sums[sums_for(Plan::KEY_SIZE)] = {}, value_sums[sums_for(Plan::VALUE_SIZE)] = {};
    const char* const keys = item.steps ? stream.receive_rows(team) : nullptr;
#pragma unroll 1
    for (int left = item.steps; left; --left) {
      float scores[COUNT], capped[COUNT], pulls[COUNT];
      uint32 weights[COUNT / 2], words[COUNT / 2];
      const char* const queries = stream.receive_firsts();
      const Step step = stream.step();
      const auto* const columns = stream.softmaxes();
      Tiles::template dot_rows<Plan::KEY_SIZE, Plan::ROWS>(scores, keys, queries);
      const char* const cotangents = stream.receive_seconds();
      if constexpr (FOR_KEYS) Tiles::template dot_rows<Plan::VALUE_SIZE, Plan::ROWS>(pulls, keys + Plan::ROWS * stream.KEY_BYTES, cotangents);
      const auto spared = rule.spared(item, step);

      Tiles::template wait<FOR_KEYS>(), pin(scores);
      rule.prepare(scores, capped, item, step);
      rule.pack(weights, [&](int i) {
        const float weight = weight_of<Plan>(rule, scores[i], columns[column_of(i)]);
        scores[i] = weight * rule.slope(scores[i], capped[i]);
        return spared.at(i) ? weight : 0;
      });
      if constexpr (FOR_VALUES) Tiles::weigh_rows(value_sums, weights, cotangents);

      if constexpr (FOR_KEYS) pin(scores), Tiles::template wait<FOR_VALUES>(), pin(pulls);
      if (left == 1) stream.release_rows();
      if constexpr (FOR_KEYS) {
        rule.pack(words, [&](int i) { return scores[i] * fmaf(spared.at(i) ? pulls[i] : 0, rule.dropout_scale(), -columns[column_of(i)].centre); });
        Tiles::weigh_rows(key_sums, words, queries);
      }
      Tiles::template wait<0>();
      if constexpr (FOR_KEYS) pin(key_sums), pin(words);
      if constexpr (FOR_VALUES) pin(value_sums), pin(weights);
      stream.release_firsts(), stream.release_seconds();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (FOR_KEYS) rule.template store_row<Plan::KEY_SIZE>(of_keys, item, half, key_sums, rule.numbers.scale);
      if constexpr (FOR_VALUES) rule.template store_row<Plan::VALUE_SIZE>(of_values, item, half, value_sums, rule.dropout_scale());
    }
    stream.rejoin();
  }
}

// Elements as they lie in memory. Arithmetic on half precision runs in float.
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

template <typename To, typename From> DEVICE To same_bits(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

template <int BYTES> struct Unsigned { typedef uint32 type; };
template <> struct Unsigned<1> { typedef unsigned char type; };
template <> struct Unsigned<2> { typedef unsigned short type; };
template <> struct Unsigned<8> { typedef uint64 type; };

// How a type is read from its place in a word, and how a word is made of `count` values.
template <typename T> struct Format {
  typedef T Value;
  typedef typename Unsigned<sizeof(T)>::type Bits;
  template <typename Word> DEVICE T get(Word word, int at) { return same_bits<T>(Bits(word >> 8 * at)); }
  template <typename Word> DEVICE Word join(const T* values, int count) {
    Word word = 0;
    for (int i = 0; i < count; ++i) word |= Word(same_bits<Bits>(values[i])) << 8 * i;
    return word;
  }
};
template <> struct Format<bool> : Format<unsigned char> {
  typedef bool Value;
  DEVICE bool get(uint32 word, int at) { return (word >> 8 * at & 0xff) != 0; }
  template <typename Word> DEVICE Word join(const bool* values, int count) {
    Word word = 0;
    for (int i = 0; i < count; ++i) word |= Word(values[i]) << 8 * i;
    return word;
  }
};
template <> struct Format<bfloat16> {
  typedef float Value;
  DEVICE float get(uint32 word, int at) { return same_bits<float>(at ? word & 0xffff0000u : word << 16); }
  DEVICE float rounded(float value) { return same_bits<float>(bfloat16_pair(0.0f, value)); }
  template <typename Word> DEVICE Word join(const float* values, int count) {
    return Word(bfloat16_pair(values[0], count > 1 ? values[1] : 0.0f));
  }
};
template <> struct Format<float16> {
  typedef float Value;
  DEVICE float get(uint32 word, int at) { return from_float16((unsigned short)(word >> 16 * at)); }
  DEVICE float rounded(float value) { return get(float16_pair(value, 0.0f), 0); }
  template <typename Word> DEVICE Word join(const float* values, int count) {
    return Word(float16_pair(values[0], count > 1 ? values[1] : 0.0f));
  }
};

// N neighbours, packed into whole registers and moved up to 16 bytes at a time.
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  typedef typename Format<T>::Value Value;
  static constexpr int BYTES = sizeof(T) * N;
  typedef typename Unsigned<sizeof(T) == 8 ? 8 : BYTES < 4 ? BYTES : 4>::type Word;
  static constexpr int PER_WORD = sizeof(Word) / sizeof(T);
  Word words[N / PER_WORD];

  METHOD Value at(int lane) const { return Format<T>::get(words[lane / PER_WORD], lane % PER_WORD); }

  DEVICE Pack of(const Value* values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N / PER_WORD; ++i)
      pack.words[i] = Format<T>::template join<Word>(values + i * PER_WORD, PER_WORD);
    return pack;
  }
};

template <int N, bool ONCE = false, typename T> DEVICE Pack<T, N> load(const T* from) {
  expect_aligned(from, alignof(Pack<T, N>));
  if constexpr (ONCE && sizeof(T) * N >= 16) {
    Pack<T, N> pack;
#pragma unroll
    for (int at = 0; at < sizeof(pack); at += 16) read_once((char*)&pack + at, (const char*)from + at);
    return pack;
  } else {
    return *reinterpret_cast<const Pack<T, N>*>(from);
  }
}

template <int N, typename T, typename Index> DEVICE Pack<T, N> load_apart(const T* from, Index stride) {
  typedef typename Pack<T, N>::Word Word;
  constexpr int PER_WORD = Pack<T, N>::PER_WORD;
  Pack<T, N> pack = {};
#pragma unroll
  for (int i = 0; i < N; ++i)
    pack.words[i / PER_WORD] |= Word(load<1>(from + i * stride).words[0]) << 8 * sizeof(T) * (i % PER_WORD);
  return pack;
}

template <int N, typename T> DEVICE void store(T* to, const typename Format<T>::Value* values) {
  expect_aligned(to, alignof(Pack<T, N>));
  *reinterpret_cast<Pack<T, N>*>(to) = Pack<T, N>::of(values);
}

// Loads into shared memory, in the background where the pack is large enough for that.
template <int N, typename T> DEVICE void fetch(Pack<T, N>& to, const T* from) {
  constexpr int STEP = alignof(Pack<T, N>);
  if constexpr (STEP < 4) {
    to = load<N>(from);
  } else {
    expect_aligned(from, STEP);
#pragma unroll
    for (int at = 0; at < sizeof(to); at += STEP)
      start_copy<STEP>((char*)&to + at, (const char*)from + at);
  }
}

struct alignas(16) BadIndex { int64 check, value; };
struct Report { BadIndex* to; int64 check; };

// A bad index is reported to the host. Whatever uses an index keeps within bounds by itself.
DEVICE int64 checked(int64 value, int64 low, int64 high, bool counts, Report report) {
  if (counts && (value < low || value >= high)) *report.to = BadIndex{report.check, value};
  return value;
}

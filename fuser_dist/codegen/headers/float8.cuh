// The two 8-bit floating formats. Arithmetic on them runs in float.
struct float8_e4m3fn { unsigned char bits; };
struct float8_e5m2 { unsigned char bits; };

// GPUs from sm_89 on have conversion instructions. Older ones, and the host, use plain arithmetic.
template <int FRACTION> struct Float8 {
  typedef float Value;
  static constexpr bool E4M3 = FRACTION == 3;
  static constexpr int BIAS = E4M3 ? 7 : 15;
  static constexpr float LARGEST = E4M3 ? 448.0f : 57344.0f;

  // Rounds to nearest even. What is too large becomes the largest finite value.
  DEVICE uint32 clamped(float value) {
    if (value != value) return 0x7f;
    constexpr int DROPPED = 23 - FRACTION;
    const float size = fabs(value) < LARGEST ? fabs(value) : LARGEST;
    const uint32 bits = same_bits<uint32>(size), sign = same_bits<uint32>(value) >> 31 << 7;
    const float in_least_normals = size * (1 << (BIAS - 1));
    if (in_least_normals < 1) return sign | uint32(rint(in_least_normals * (1 << FRACTION)));
    const uint32 kept = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    return sign | (kept - ((127 - BIAS) << FRACTION));
  }

  DEVICE uint32 clamped_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    if (E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return clamped(low) | clamped(high) << 8;
#endif
  }

  // The code after the largest finite one is NaN in e4m3 and infinity in e5m2. A cast gives it to
  // all that rounds past the largest.
  DEVICE uint32 overflows(float value) { return E4M3 ? fabs(value) > 464.0f : fabs(value) >= 61440.0f; }
  DEVICE uint32 pair(float low, float high) {
    return clamped_pair(low, high) + overflows(low) + (overflows(high) << 8);
  }

  DEVICE float get(uint32 word, int at) {
    const unsigned short code = word >> 8 * at & 0xff;
    if (!E4M3) return from_float16(code << 8);
#if __CUDA_ARCH__ >= 890
    uint32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(code));
    return from_float16((unsigned short)halves);
#else
    if ((code & 0x7f) == 0x7f) return same_bits<float>(0x7fffffffu);
    return from_float16((code & 0x80) << 8 | (code & 0x7f) << 7) * 256.0f;
#endif
  }

  DEVICE float rounded(float value) { return get(pair(value, 0.0f), 0); }

  template <typename Word> DEVICE Word join(const float* values, int count) {
    const uint32 low = pair(values[0], count > 1 ? values[1] : 0.0f);
    return Word(count > 2 ? low | pair(values[2], values[3]) << 16 : low);
  }
};
template <> struct Format<float8_e4m3fn> : Float8<3> {};
template <> struct Format<float8_e5m2> : Float8<2> {};

/* One loop for each dtype and op, written for the compiler to vectorise. The answers are NumPy's. */
#include "kernels.h"

#include <stdint.h>
#include <string.h>

/* The loader picks the widest build that the processor runs. Arm's vectors are part of its base. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__) && __has_attribute(target_clones)
#define WIDEST_SIMD __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_SIMD
#endif
#define INLINE static inline __attribute__((always_inline))

#define BIT_CASTS(real, bits, width) \
    INLINE bits bits##width(real x) { bits y; memcpy(&y, &x, sizeof y); return y; } \
    INLINE real real##width(bits x) { real y; memcpy(&y, &x, sizeof y); return y; }
typedef uint32_t word;
typedef uint64_t wide;
BIT_CASTS(float, word, _of)
BIT_CASTS(double, wide, _of)

/* 16-bit floats are computed as floats and rounded once, to nearest even. */
INLINE float fp16_to_float(uint16_t half) {
    word moved = (word)(half & 0x7fff) << 13, exponent = moved >> 23;
    word tiny = word_of(float_of(moved + (113u << 23)) - 0x1p-14f);
    word size = exponent == 0 ? tiny : moved + (exponent == 31 ? 224u << 23 : 112u << 23);
    return float_of(size | (word)(half & 0x8000) << 16);
}

INLINE uint16_t float_to_fp16(float x) {
    word size = word_of(x) & 0x7fffffff;
    word tiny = word_of(float_of(size) + 0.5f) - word_of(0.5f); /* the addition does the rounding */
    word usual = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    word half = size > 255u << 23 ? 0x7e00 : size >= 143u << 23 ? 0x7c00 : size < 113u << 23 ? tiny : usual;
    return (uint16_t)(half | (word_of(x) >> 16 & 0x8000));
}

INLINE float bf16_to_float(uint16_t value) { return float_of((word)value << 16); }

INLINE uint16_t float_to_bf16(float x) {
    return (uint16_t)(x != x ? 0x7fc0 : (word_of(x) + 0x7fff + (word_of(x) >> 16 & 1)) >> 16);
}

/* A NaN wins, and -0 is less than +0. */
#define EXTREMES(real, bits) \
    INLINE real least_##real(real a, real b) { \
        return a == b ? real##_of(bits##_of(a) | bits##_of(b)) : (a < b) | (a != a) ? a : b; \
    } \
    INLINE real most_##real(real a, real b) { \
        return a == b ? real##_of(bits##_of(a) & bits##_of(b)) : (a > b) | (a != a) ? a : b; \
    }
EXTREMES(float, word)
EXTREMES(double, wide)

#define COMPLEX(real) \
    typedef struct { real re, im; } pair_##real; \
    INLINE pair_##real times_##real(pair_##real a, pair_##real b) { \
        return (pair_##real){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; \
    }
COMPLEX(float)
COMPLEX(double)

#define SAME(x) (x)
#define PLUS(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define WRAPPING_TIMES(a, b) (1u * (a) * (b)) /* or small ones would overflow as ints */
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define OR(a, b) ((a) | (b))
#define AND(a, b) ((a) & (b))
#define MEAN(x) ((x) / n)
#define PART_OF_MEAN(x) ((x) * ((__typeof__(x))1 / n)) /* as NumPy divides a complex number */

/* A block stays in registers while the sources pass by, and is stored only when all are read. */
enum { BLOCK_BYTES = 256 };
#define KERNEL(name, stored, computed, load, combine, finish, store) \
    INLINE void name##_block(stored *out, const void *const *sources, int n, size_t at, size_t length) { \
        computed total[BLOCK_BYTES / sizeof(computed)]; \
        for (size_t i = 0; i < length; i++) total[i] = load(((const stored *)sources[0])[at + i]); \
        for (int j = 1; j < n; j++) \
            for (size_t i = 0; i < length; i++) \
                total[i] = combine(total[i], load(((const stored *)sources[j])[at + i])); \
        for (size_t i = 0; i < length; i++) out[at + i] = store(finish(total[i])); \
    } \
    __attribute__((noinline)) static void name##_rest(void *out, const void *const *sources, int n, size_t at, \
                                                      size_t count) { \
        for (; at < count; at++) name##_block(out, sources, n, at, 1); \
    } \
    WIDEST_SIMD static void name(void *out, const void *const *sources, int n, size_t bytes) { \
        const size_t count = bytes / sizeof(stored), block = BLOCK_BYTES / sizeof(computed); \
        size_t at = 0; \
        for (; at + block <= count; at += block) name##_block(out, sources, n, at, block); \
        name##_rest(out, sources, n, at, count); \
    }
#define PLAIN(name, type, combine) KERNEL(name, type, type, SAME, combine, SAME, SAME)

/* Sums and products wrap alike with either sign. */
#define INTEGERS(bits) \
    PLAIN(sum_##bits, uint##bits##_t, PLUS) \
    PLAIN(prod_##bits, uint##bits##_t, WRAPPING_TIMES) \
    PLAIN(min_int##bits, int##bits##_t, LESSER) \
    PLAIN(max_int##bits, int##bits##_t, GREATER) \
    PLAIN(min_uint##bits, uint##bits##_t, LESSER) \
    PLAIN(max_uint##bits, uint##bits##_t, GREATER)
INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)

#define FLOATS(dtype, stored, real, load, store) \
    KERNEL(sum_##dtype, stored, real, load, PLUS, SAME, store) \
    KERNEL(avg_##dtype, stored, real, load, PLUS, MEAN, store) \
    KERNEL(prod_##dtype, stored, real, load, TIMES, SAME, store) \
    KERNEL(min_##dtype, stored, real, load, least_##real, SAME, store) \
    KERNEL(max_##dtype, stored, real, load, most_##real, SAME, store)
FLOATS(float16, uint16_t, float, fp16_to_float, float_to_fp16)
FLOATS(bfloat16, uint16_t, float, bf16_to_float, float_to_bf16)
FLOATS(float32, float, float, SAME, SAME)
FLOATS(float64, double, double, SAME, SAME)

PLAIN(any, uint8_t, OR)
PLAIN(all, uint8_t, AND)
KERNEL(avg_complex64, float, float, SAME, PLUS, PART_OF_MEAN, SAME)
KERNEL(avg_complex128, double, double, SAME, PLUS, PART_OF_MEAN, SAME)
PLAIN(prod_complex64, pair_float, times_float)
PLAIN(prod_complex128, pair_double, times_double)

#define CONVERSION(name, stored, from, to, convert, finish) \
    WIDEST_SIMD static void name(void *out, const void *in, size_t bytes, int n) { \
        (void)n; \
        for (size_t i = 0; i < bytes / sizeof(stored); i++) \
            ((to *)out)[i] = convert(finish(((const from *)in)[i])); \
    }
#define HALF_CONVERSIONS(dtype, load, store) \
    CONVERSION(widen_##dtype, uint16_t, uint16_t, float, load, SAME) \
    CONVERSION(narrow_##dtype, uint16_t, float, uint16_t, store, SAME) \
    CONVERSION(mean_##dtype, uint16_t, float, uint16_t, store, MEAN)
HALF_CONVERSIONS(float16, fp16_to_float, float_to_fp16)
HALF_CONVERSIONS(bfloat16, bf16_to_float, float_to_bf16)
CONVERSION(mean_float32, float, float, float, SAME, MEAN)
CONVERSION(mean_float64, double, double, double, SAME, MEAN)
CONVERSION(mean_complex64, float, float, float, SAME, PART_OF_MEAN)
CONVERSION(mean_complex128, double, double, double, SAME, PART_OF_MEAN)

#define ROW(dtype, op, kernel) {#dtype, #op, kernel, kernel, NULL, NULL}
#define MEAN_ROW(dtype, part) {#dtype, "avg", avg_##dtype, sum_##part, NULL, mean_##dtype}
#define WIDE_ROW(dtype, op, partial, finish) \
    {#dtype, #op, op##_##dtype, partial##_float32, widen_##dtype, finish##_##dtype}
#define ORDERED_ROWS(dtype, twin) \
    ROW(dtype, sum, sum_##twin), ROW(dtype, prod, prod_##twin), \
    ROW(dtype, min, min_##dtype), ROW(dtype, max, max_##dtype)
#define INTEGER_ROWS(bits) ORDERED_ROWS(int##bits, bits), ORDERED_ROWS(uint##bits, bits)
#define FLOAT_ROWS(dtype) ORDERED_ROWS(dtype, dtype), MEAN_ROW(dtype, dtype)
#define HALF_ROWS(dtype) \
    WIDE_ROW(dtype, sum, sum, narrow), WIDE_ROW(dtype, prod, prod, narrow), WIDE_ROW(dtype, min, min, narrow), \
    WIDE_ROW(dtype, max, max, narrow), WIDE_ROW(dtype, avg, sum, mean)
#define COMPLEX_ROWS(dtype, part) \
    ROW(dtype, sum, sum_##part), MEAN_ROW(dtype, part), ROW(dtype, prod, prod_##dtype)

const Reduction REDUCTIONS[] = {
    INTEGER_ROWS(8), INTEGER_ROWS(16), INTEGER_ROWS(32), INTEGER_ROWS(64),
    HALF_ROWS(float16), HALF_ROWS(bfloat16), FLOAT_ROWS(float32), FLOAT_ROWS(float64),
    COMPLEX_ROWS(complex64, float32), COMPLEX_ROWS(complex128, float64),
    ROW(bool, sum, any), ROW(bool, max, any), ROW(bool, prod, all), ROW(bool, min, all),
};
const int REDUCTION_COUNT = sizeof REDUCTIONS / sizeof *REDUCTIONS;

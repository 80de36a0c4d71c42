#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* GCC would turn loops into calls to the library's memcpy and memset, which take 470 bytes.
 * The other passes here trade much flash for little time. */
#if defined __GNUC__ && __GNUC__ >= 8 && !defined __clang__
#pragma GCC optimize("no-tree-loop-distribute-patterns")
#pragma GCC optimize("no-move-loop-invariants", "no-tree-loop-im", "no-schedule-insns", "no-caller-saves")
#endif

/* AVR would copy plain constants to RAM. An entry that the compiler knows needs no reading. */
#ifdef __AVR__
#include <avr/pgmspace.h>
#define FLASH PROGMEM
#define AT(table, i) (__builtin_constant_p((table)[i]) ? (table)[i] : pgm_read_float(&(table)[i]))
#define INDEX(table, i) (__builtin_constant_p((table)[i]) ? (int)(table)[i] \
    : sizeof *(table) == 1 ? (int8_t)pgm_read_byte(&(table)[i]) : (int16_t)pgm_read_word(&(table)[i]))
#else
#define FLASH
#define AT(table, i) ((table)[i])
#define INDEX(table, i) ((int)(table)[i])
#endif

#define EACH(i, count) for (int i = 0; i < (count); i++)
#define SOME(count) ((count) > 0 ? (count) : 1) /* C has no empty arrays. */
#define FAR 1e30f

/* Inlined, the large functions would all hold their stack at once. Not every part uses every helper
 * and table. What runs once or twice in a step is built for size. GCC extends that to all that runs
 * with it, so the inner loops are marked as well. */
#ifdef __GNUC__
#define SELDOM __attribute__((cold))
#define OFTEN __attribute__((hot))
#define APART __attribute__((noinline))
#define HELPER static inline __attribute__((unused))
#define SHARED static __attribute__((noinline, unused))
#define TABLE static const __attribute__((unused))
#else
#define SELDOM
#define OFTEN
#define APART
#define HELPER static inline
#define SHARED static
#define TABLE static const
#endif

/* Inlined everywhere, it would take a tenth of a tracker's flash. */
SHARED float clamp(float x, float low, float high)
{
    return x > high ? high : x > low ? x : low;
}

SHARED void copy(float *target, const float *source, int count)
{
    EACH(i, count) target[i] = source[i];
}

SHARED void zero(float *target, int count)
{
    EACH(i, count) target[i] = 0;
}

/* By its bits and its address, since -ffast-math takes any float that is passed to be finite. */
SHARED int is_number(const float *x)
{
    uint32_t bits;
    memcpy(&bits, x, sizeof bits);
    return (bits & 0x7f800000UL) != 0x7f800000UL;
}

/* exp(-x / 2) for x >= 0, in a fixed time and with no library. */
HELPER float gaussian(float x)
{
    /* Not by `clamp`, whose call would slow a policy by a tenth. */
    float power = x > 138 ? 100 : x > 0 ? 0.72134752f * x : 0, scale;
    int whole = (int)(power + 0.5f);
    uint32_t bits = (uint32_t)(127 - whole) << 23;
    float y = ((float)whole - power) * 0.69314718f;
    float high = 1.0f / 24 + y * (1.0f / 120 + y * (1.0f / 720));
    memcpy(&scale, &bits, sizeof scale);
    return scale * (1 + y * (1 + y * (0.5f + y * (1.0f / 6 + y * high))));
}

/* 1 / sqrt(x) for x > 0. Halving the exponent gives a first guess for Newton's method. */
HELPER float inverse_root(float x)
{
    uint32_t bits;
    float y;
    memcpy(&bits, &x, sizeof bits);
    bits = 0x5f400000UL - (bits >> 1);
    memcpy(&y, &bits, sizeof y);
    EACH(round, 3) y *= 1.5f - 0.5f * x * y * y;
    return y;
}

HELPER float root(float x) { return x * inverse_root(x + 1e-30f); }

HELPER void add_scaled(float *target, const float *source, float factor, int count)
{
    EACH(i, count) target[i] += factor * source[i];
}

HELPER float product(const float *left, const float *right, int count)
{
    float total = 0;
    EACH(i, count) total += left[i] * right[i];
    return total;
}

HELPER float wrapped(float angle)
{
    float turns = (angle = clamp(angle, -1e6f, 1e6f)) / 6.2831853f;
    return angle - 6.2831853f * (float)(int32_t)(turns + (turns < 0 ? -0.5f : 0.5f));
}

/* The sine after so many quarter turns more: 1 gives the cosine. */
HELPER float sine(float angle, int quarters)
{
    float x = wrapped(angle + 1.5707963f * (float)quarters), square;
    x = x > 1.5707963f ? 3.1415927f - x : x < -1.5707963f ? -3.1415927f - x : x;
    square = x * x;
    return x * (1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72 * (1 - square / 110)))));
}

/* Function 1 is the cosine, 2 the sine, and 0 neither. */
HELPER float through(int function, float x)
{
    return ANGLES && function ? sine(x, 2 - function) : x;
}

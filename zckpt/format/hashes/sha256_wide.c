/* SHA-256 of 16 messages at once, on AVX-512. Each vector holds the same word of all 16.
 *
 * This is written in the compiler's own vector type, and not in intrinsics, so that the same source runs on any
 * processor with -DWIDE_ANYWHERE. The tests do that. For AVX-512 the compiler makes each rotation one instruction, and
 * each function of three words another.
 */

#include "sha256_kernels.h"

#include <string.h>

#ifdef WIDE_ANYWHERE
#define WITH_AVX512
#else
#define WITH_AVX512 __attribute__((target("avx512f")))
#endif
#define INLINE WITH_AVX512 static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef uint32_t Words __attribute__((vector_size(4 * WIDE_LANES)));

/* Pick words from two vectors: 0 to 15 are the first one's, and 16 to 31 the second one's. */
#ifdef __clang__
#define PICK(first, second, ...) __builtin_shufflevector(first, second, __VA_ARGS__)
#else
#define PICK(first, second, ...) __builtin_shuffle(first, second, (Words){__VA_ARGS__})
#endif

#define ROTATE(x, bits) ((x) >> (bits) | (x) << (32 - (bits)))
#define SWAP_BYTES(x) ((ROTATE(x, 8) & 0xff00ff00) | (ROTATE(x, 24) & 0x00ff00ff))

/* The six functions of FIPS 180-4, section 4.1.2. */
#define CHOOSE(x, y, z) (((x) & (y)) | (~(x) & (z)))
#define MAJORITY(x, y, z) ((((x) ^ (y)) & (z)) ^ ((x) & (y)))
#define BIG_SIGMA_0(x) (ROTATE(x, 2) ^ ROTATE(x, 13) ^ ROTATE(x, 22))
#define BIG_SIGMA_1(x) (ROTATE(x, 6) ^ ROTATE(x, 11) ^ ROTATE(x, 25))
#define SMALL_SIGMA_0(x) (ROTATE(x, 7) ^ ROTATE(x, 18) ^ (x) >> 3)
#define SMALL_SIGMA_1(x) (ROTATE(x, 17) ^ ROTATE(x, 19) ^ (x) >> 10)

/* Interleaving the upper half of the rows with the lower moves one bit of each word's row number into its column
 * number, and the other way. Four such passes swap the two numbers.
 */
INLINE void transpose(Words *rows)
{
    UNROLLED for (int pass = 0; pass < 4; pass++) {
        Words mixed[16];
        UNROLLED for (int row = 0; row < 8; row++) {
            Words upper = rows[row], lower = rows[row + 8];
            mixed[2 * row] = PICK(upper, lower, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            mixed[2 * row + 1] = PICK(upper, lower, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        UNROLLED for (int row = 0; row < 16; row++)
            rows[row] = mixed[row];
    }
}

/* The first 16 words of the message schedules, from one step of each message. */
INLINE void load_words(Words *ring, const uint8_t *const *data, size_t at)
{
    UNROLLED for (int lane = 0; lane < WIDE_LANES; lane++) {
        Words row;
        memcpy(&row, data[lane] + at, STEP);
        __builtin_prefetch((const void *)((uintptr_t)data[lane] + at + PREFETCH_BYTES));
        ring[lane] = SWAP_BYTES(row);
    }
    transpose(ring);
}

/* With `extends`, each round first replaces its word of the ring with the one that comes 16 later in the schedule. */
INLINE void sixteen_rounds(Words *state, Words *ring, const uint32_t *constants, const bool extends)
{
    Words a = state[0], b = state[1], c = state[2], d = state[3];
    Words e = state[4], f = state[5], g = state[6], h = state[7];

    UNROLLED for (int at = 0; at < 16; at++) {
        if (extends)
            ring[at] += SMALL_SIGMA_0(ring[(at + 1) % 16]) + ring[(at + 9) % 16] + SMALL_SIGMA_1(ring[(at + 14) % 16]);
        Words first = h + constants[at] + ring[at] + CHOOSE(e, f, g) + BIG_SIGMA_1(e);
        Words second = BIG_SIGMA_0(a) + MAJORITY(a, b, c);
        h = g, g = f, f = e, e = d + first;
        d = c, c = b, b = a, a = first + second;
    }
    state[0] = a, state[1] = b, state[2] = c, state[3] = d;
    state[4] = e, state[5] = f, state[6] = g, state[7] = h;
}

WITH_AVX512 void sha256_wide(Lane *const *lanes, int count, size_t steps)
{
    const uint8_t *data[WIDE_LANES];
    Words state[8];

    for (int lane = 0; lane < WIDE_LANES; lane++) {
        const Lane *source = lanes[lane < count ? lane : 0]; /* A lane with no message repeats the first. */
        data[lane] = source->next;
        for (int word = 0; word < 8; word++)
            state[word][lane] = source->state[word];
    }
    for (size_t at = 0; at < steps * STEP; at += STEP) {
        Words ring[16], now[8];
        UNROLLED for (int word = 0; word < 8; word++)
            now[word] = state[word];
        load_words(ring, data, at);
        sixteen_rounds(now, ring, SHA256_ROUND, false);
        for (int round = 16; round < 64; round += 16)
            sixteen_rounds(now, ring, SHA256_ROUND + round, true);
        UNROLLED for (int word = 0; word < 8; word++)
            state[word] += now[word];
    }
    for (int lane = 0; lane < count; lane++) {
        for (int word = 0; word < 8; word++)
            lanes[lane]->state[word] = state[word][lane];
    }
}

/* XXH3-64 of long inputs, on AVX2, for callers that do not hold the GIL and so cannot use the xxhash package.
 *
 * Eight 64-bit sums each take in one word of every stripe, keyed by a window that slides along the secret. After
 * every 16 stripes the sums are scrambled, and the window starts again. At the end they are folded into one.
 */

#include "hashes.h"

#include <immintrin.h>
#include <string.h>

#define WITH_AVX2 __attribute__((target("avx2")))
#define INLINE WITH_AVX2 static inline __attribute__((always_inline))

#define STRIPE 64
#define STRIPES_PER_ROUND 16
#define ROUND_BYTES (STRIPE * STRIPES_PER_ROUND)
#define PREFETCH_BYTES 2048
/* Places in the secret. */
#define KEY_STEP 8
#define SCRAMBLE_KEY 128
#define LAST_STRIPE_KEY 121
#define FOLD_KEY 11

#define PRIME32_1 0x9e3779b1
#define PRIME64_1 0x9e3779b185ebca87
#define AVALANCHE_PRIME 0x165667919e3779f9

/* Both are fixed by the algorithm. */
static const uint64_t START[8] = {
    0xc2b2ae3d, PRIME64_1, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
    0x85ebca77c2b2ae63, 0x85ebca77, 0x27d4eb2f165667c5, PRIME32_1,
};
static const uint8_t SECRET[192] = {
    0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c,
    0xde, 0xd4, 0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f,
    0xcb, 0x79, 0xe6, 0x4e, 0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21,
    0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43, 0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c,
    0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb, 0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3,
    0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19, 0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8,
    0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7, 0xc7, 0x0b, 0x4f, 0x1d,
    0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78, 0x73, 0x64,
    0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
    0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e,
    0x2b, 0x16, 0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce,
    0x45, 0xcb, 0x3a, 0x8f, 0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e,
};

typedef struct {
    __m256i halves[2];
} Sums;

/* Where the bytes are stored as they are hashed. */
typedef enum { NOWHERE, THROUGH_CACHES, PAST_CACHES } Store;

INLINE __m256i half_of(const void *stripe, int half)
{
    return _mm256_loadu_si256((const __m256i *)stripe + half);
}

/* Each sum gains the product of its keyed word's two halves, and its neighbour's word as it is. */
INLINE void take_words(Sums *sums, int half, __m256i words, const uint8_t *key)
{
    __m256i keyed = _mm256_xor_si256(words, half_of(key, half));
    __m256i products = _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32));
    __m256i neighbours = _mm256_shuffle_epi32(words, _MM_SHUFFLE(1, 0, 3, 2));

    sums->halves[half] = _mm256_add_epi64(sums->halves[half], _mm256_add_epi64(products, neighbours));
}

INLINE void take_stripe(Sums *sums, const uint8_t *stripe, const uint8_t *key)
{
    for (int half = 0; half < 2; half++)
        take_words(sums, half, half_of(stripe, half), key);
}

INLINE void copy_and_take_stripe(Sums *sums, const uint8_t *stripe, const uint8_t *key, uint8_t *copy, Store store)
{
    for (int half = 0; half < 2; half++) {
        __m256i words = half_of(stripe, half);
        __asm__("" : "+x"(words)); /* The memory may be changing, so it must be loaded only once. */
        if (store == PAST_CACHES) {
            _mm_stream_si128((__m128i *)copy + 2 * half, _mm256_castsi256_si128(words));
            _mm_stream_si128((__m128i *)copy + 2 * half + 1, _mm256_extracti128_si256(words, 1));
        } else {
            _mm256_storeu_si256((__m256i *)copy + half, words);
        }
        take_words(sums, half, words, key);
    }
}

INLINE void scramble(Sums *sums)
{
    const __m256i prime = _mm256_set1_epi64x(PRIME32_1);

    for (int half = 0; half < 2; half++) {
        __m256i sum = sums->halves[half];
        sum = _mm256_xor_si256(_mm256_xor_si256(sum, _mm256_srli_epi64(sum, 47)), half_of(SECRET + SCRAMBLE_KEY, half));
        /* AVX2 multiplies only 32 bits by 32. */
        __m256i low = _mm256_mul_epu32(sum, prime), high = _mm256_mul_epu32(_mm256_srli_epi64(sum, 32), prime);
        sums->halves[half] = _mm256_add_epi64(low, _mm256_slli_epi64(high, 32));
    }
}

/* Inlined with a constant `store`. */
INLINE void take_rounds(Sums *sums, const Message *message, size_t length, const Store store)
{
    const uint8_t *data = message->data;
    uint8_t *copy = message->copy;

    for (size_t round = 0; round < length; round += ROUND_BYTES) {
#pragma GCC unroll 4
        for (size_t stripe = 0; stripe < STRIPES_PER_ROUND; stripe++) {
            size_t at = round + stripe * STRIPE;
            /* The processor's own prefetching stops at the end of each page. A prefetch never faults. */
            __builtin_prefetch((const void *)((uintptr_t)data + at + PREFETCH_BYTES));
            if (store == NOWHERE)
                take_stripe(sums, data + at, SECRET + stripe * KEY_STEP);
            else
                copy_and_take_stripe(sums, data + at, SECRET + stripe * KEY_STEP, copy + at, store);
        }
        scramble(sums);
    }
}

static uint64_t fold(const uint64_t *sums, size_t length)
{
    uint64_t keys[8], hash = length * PRIME64_1;

    memcpy(keys, SECRET + FOLD_KEY, sizeof keys);
    for (int at = 0; at < 8; at += 2) {
        __uint128_t product = (__uint128_t)(sums[at] ^ keys[at]) * (sums[at + 1] ^ keys[at + 1]);
        hash += (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    hash = (hash ^ hash >> 37) * AVALANCHE_PRIME;
    return hash ^ hash >> 32;
}

WITH_AVX2 void xxh3_long(const Message *message, bool is_final)
{
    Sums sums = {{half_of(START, 0), half_of(START, 1)}};
    const uint8_t *data = message->data;
    /* The last byte always belongs to the last stripe, which ends with the data and may overlap the one before. */
    size_t length = message->length, done = (length - 1) / ROUND_BYTES * ROUND_BYTES;

    if (!message->copy) {
        take_rounds(&sums, message, done, NOWHERE);
    } else {
        if (is_final && (uintptr_t)message->copy % sizeof(__m128i) == 0)
            take_rounds(&sums, message, done, PAST_CACHES);
        else
            take_rounds(&sums, message, done, THROUGH_CACHES);
        _mm_sfence();
        memcpy(message->copy + done, data + done, length - done);
        data = message->copy;
    }
    for (size_t stripe = 0; stripe < (length - done - 1) / STRIPE; stripe++)
        take_stripe(&sums, data + done + stripe * STRIPE, SECRET + stripe * KEY_STEP);
    take_stripe(&sums, data + length - STRIPE, SECRET + LAST_STRIPE_KEY);

    uint64_t words[8];
    memcpy(words, &sums, sizeof words);
    uint64_t hash = __builtin_bswap64(fold(words, length));
    memcpy(message->digest, &hash, XXH3_BYTES);
}

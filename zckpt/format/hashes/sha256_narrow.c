/* SHA-256 of two messages at once, on x86's SHA instructions.
 *
 * Each round of a hash waits for the one before, which leaves the SHA unit idle for half of the time. A second
 * message fits into the gaps.
 */

#include "sha256_kernels.h"

#include <immintrin.h>

#define WITH_SHA __attribute__((target("sha,ssse3")))
#define FOR_LANES _Pragma("GCC unroll 2") for (int lane = 0; lane < count; lane++)

/* The instructions want the eight words a to h in this order, the highest first. */
typedef struct {
    __m128i abef, cdgh;
} State;

static inline State load_state(const uint32_t *words)
{
    return (State){
        _mm_set_epi32(words[0], words[1], words[4], words[5]),
        _mm_set_epi32(words[2], words[3], words[6], words[7]),
    };
}

static inline void store_state(uint32_t *words, State state)
{
    __m128i dcba = _mm_unpackhi_epi64(state.cdgh, state.abef), hgfe = _mm_unpacklo_epi64(state.cdgh, state.abef);

    _mm_storeu_si128((__m128i *)words, _mm_shuffle_epi32(dcba, _MM_SHUFFLE(0, 1, 2, 3)));
    _mm_storeu_si128((__m128i *)words + 1, _mm_shuffle_epi32(hgfe, _MM_SHUFFLE(0, 1, 2, 3)));
}

/* Inlined with a constant `count` and `copies`, so that all of it unrolls into registers. */
WITH_SHA static inline __attribute__((always_inline)) void
compress(Lane *const *lanes, const int count, size_t steps, const bool copies)
{
    const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    State before[NARROW_LANES], now[NARROW_LANES];
    __m128i recent[NARROW_LANES][4]; /* the last 16 words of each message schedule */
    const uint8_t *data[NARROW_LANES];
    uint8_t *copy[NARROW_LANES];

    FOR_LANES {
        now[lane] = load_state(lanes[lane]->state);
        data[lane] = lanes[lane]->next;
        copy[lane] = lanes[lane]->copy;
    }
    for (size_t at = 0; at < steps * STEP; at += STEP) {
        FOR_LANES {
            before[lane] = now[lane];
            __builtin_prefetch((const void *)((uintptr_t)data[lane] + at + PREFETCH_BYTES));
        }
#pragma GCC unroll 16
        for (int quad = 0; quad < 16; quad++) {
            FOR_LANES {
                __m128i *ring = recent[lane], words;
                if (quad < 4) {
                    words = _mm_loadu_si128((const __m128i *)(data[lane] + at) + quad);
                    if (copies) {
                        __asm__("" : "+x"(words)); /* The memory may be changing, so it must be loaded only once. */
                        _mm_storeu_si128((__m128i *)(copy[lane] + at) + quad, words);
                    }
                    words = _mm_shuffle_epi8(words, big_endian);
                } else {
                    words = _mm_sha256msg1_epu32(ring[quad % 4], ring[(quad + 1) % 4]);
                    words = _mm_add_epi32(words, _mm_alignr_epi8(ring[(quad + 3) % 4], ring[(quad + 2) % 4], 4));
                    words = _mm_sha256msg2_epu32(words, ring[(quad + 3) % 4]);
                }
                ring[quad % 4] = words;
                words = _mm_add_epi32(words, _mm_loadu_si128((const __m128i *)SHA256_ROUND + quad));
                /* Two rounds turn the old a, b, e and f into the new c, d, g and h, so the halves swap twice. */
                __m128i halfway = _mm_sha256rnds2_epu32(now[lane].cdgh, now[lane].abef, words);
                now[lane].abef = _mm_sha256rnds2_epu32(now[lane].abef, halfway, _mm_srli_si128(words, 8));
                now[lane].cdgh = halfway;
            }
        }
        FOR_LANES {
            now[lane].abef = _mm_add_epi32(now[lane].abef, before[lane].abef);
            now[lane].cdgh = _mm_add_epi32(now[lane].cdgh, before[lane].cdgh);
        }
    }
    FOR_LANES store_state(lanes[lane]->state, now[lane]);
}

WITH_SHA void sha256_narrow(Lane *const *lanes, int count, size_t steps)
{
    bool copies = lanes[0]->copy != NULL;

    if (count == 1 && copies)
        compress(lanes, 1, steps, true);
    else if (count == 1)
        compress(lanes, 1, steps, false);
    else if (copies)
        compress(lanes, 2, steps, true);
    else
        compress(lanes, 2, steps, false);
}

/* The format's two digests in C, for x86-64. None of it knows Python, allocates, or keeps any state. */

#ifndef ZCKPT_HASHES_H
#define ZCKPT_HASHES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SHA256_BYTES 32
#define XXH3_BYTES 8
/* The messages that one kernel hashes at once: on the SHA instructions, and on AVX-512. */
#define NARROW_LANES 2
#define WIDE_LANES 16
/* XXH3 has other formulas for shorter inputs, and those are left to the xxhash package. */
#define XXH3_SHORTEST 241

/* What both the processor and the operating system support. Asking takes microseconds in a virtual machine. */
typedef struct {
    bool sha, avx2, avx512;
} Features;

Features cpu_features(void);

typedef struct {
    const uint8_t *data;
    size_t length;
    /* If not NULL, the data is also copied there. The digest is then the copy's, even if the data changes. */
    uint8_t *copy;
    uint8_t *digest;
} Message;

/* Hash any number of messages, of any lengths. Either all have a copy, or none has.
 *
 * The wide kernel runs while at least `wide_from` messages are unfinished, and the narrow one otherwise. So a value
 * of 1 needs only AVX-512, and one above WIDE_LANES needs only the SHA instructions.
 */
void sha256_many(const Message *messages, size_t count, int wide_from);

/* Whether this processor can run `sha256_many` with that argument. */
static inline bool sha256_can_run(Features features, int wide_from)
{
    return wide_from >= 1 && (features.sha || wide_from == 1) && (features.avx512 || wide_from > WIDE_LANES);
}

/* XXH3-64 with no seed, big-endian, of at least XXH3_SHORTEST bytes. It needs AVX2.
 *
 * `is_final` says that nothing will read the copy soon, so that it may be written past the processor's caches.
 */
void xxh3_long(const Message *message, bool is_final);

static inline size_t least(size_t one, size_t other) { return one < other ? one : other; }

#endif

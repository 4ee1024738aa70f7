/* What `sha256.c` and its two kernels share. A kernel advances several hashes by the same number of steps. */

#ifndef ZCKPT_SHA256_KERNELS_H
#define ZCKPT_SHA256_KERNELS_H

#include "hashes.h"

#define STEP 64 /* the bytes that one compression takes in */
/* The processor's own prefetching stops at the end of each page. A prefetch never faults. */
#define PREFETCH_BYTES (4 * STEP)

/* A hash under way. */
typedef struct {
    uint32_t state[8]; /* the words a to h */
    const uint8_t *next;
    uint8_t *copy; /* Where the narrow kernel stores the next bytes as it hashes them; or NULL. */
} Lane;

extern const uint32_t SHA256_ROUND[64];

/* Both take from one lane to as many as they have. They change the states, and leave the pointers as they are. */
void sha256_narrow(Lane *const *lanes, int count, size_t steps);
void sha256_wide(Lane *const *lanes, int count, size_t steps);

#endif

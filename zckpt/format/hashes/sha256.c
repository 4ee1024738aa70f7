/* SHA-256 (FIPS 180-4) of many messages: deals them to the lanes of a kernel, and pads them.
 *
 * A message passes through its lane in two parts: its whole steps, from where they lie, and then its last bytes with
 * the padding. A kernel runs until the first of its lanes ends a part. A lane that is through takes the next message.
 */

#include "sha256_kernels.h"

#include <string.h>

/* The first 32 bits of the fractions of the first primes' square roots, and of their cube roots. */
static const uint32_t START[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
const uint32_t SHA256_ROUND[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

typedef struct {
    Lane lane;
    const Message *message; /* NULL while the slot is free */
    size_t steps;           /* what is left of the present part */
    bool is_padding;
    uint8_t last[2 * STEP];
} Slot;

static void begin_padding(Slot *slot)
{
    Lane *lane = &slot->lane;
    size_t length = slot->message->length, left = length % STEP;
    size_t padded = left + 1 + 8 <= STEP ? STEP : 2 * STEP;
    uint64_t bits = __builtin_bswap64((uint64_t)length * 8);

    memset(slot->last, 0, sizeof slot->last);
    memcpy(slot->last, lane->next, left);
    if (lane->copy) {
        memcpy(lane->copy, slot->last, left);
        lane->copy = slot->last; /* The lanes of a kernel copy all or none, so this one copies onto itself. */
    }
    slot->last[left] = 0x80;
    memcpy(slot->last + padded - 8, &bits, 8);
    lane->next = slot->last;
    slot->steps = padded / STEP;
    slot->is_padding = true;
}

static void begin(Slot *slot, const Message *message, bool may_go_wide)
{
    Lane *lane = &slot->lane;

    memcpy(lane->state, START, sizeof START);
    lane->next = message->data;
    lane->copy = message->copy;
    if (lane->copy && may_go_wide) {
        lane->next = memcpy(lane->copy, message->data, message->length);
        lane->copy = NULL;
    }
    slot->message = message;
    slot->steps = message->length / STEP;
    slot->is_padding = false;
    if (!slot->steps)
        begin_padding(slot);
}

static void finish(Slot *slot)
{
    for (int at = 0; at < 8; at++) {
        uint32_t word = __builtin_bswap32(slot->lane.state[at]);
        memcpy(slot->message->digest + 4 * at, &word, 4);
    }
    slot->message = NULL;
}

static void advance(Slot *slot, size_t steps)
{
    slot->lane.next += steps * STEP;
    if (slot->lane.copy)
        slot->lane.copy += steps * STEP;
    slot->steps -= steps;
    if (slot->steps)
        return;
    if (slot->is_padding)
        finish(slot);
    else
        begin_padding(slot);
}

/* Run a kernel on the busy slots, or on as many as it takes, until one of them ends a part. */
static void run(Slot *const *busy, int count, bool is_wide)
{
    Lane *lanes[WIDE_LANES];
    size_t steps = SIZE_MAX;

    if (!is_wide && count > NARROW_LANES)
        count = NARROW_LANES;
    for (int at = 0; at < count; at++) {
        lanes[at] = &busy[at]->lane;
        steps = least(steps, busy[at]->steps);
    }
    if (is_wide)
        sha256_wide(lanes, count, steps);
    else
        sha256_narrow(lanes, count, steps);
    for (int at = 0; at < count; at++)
        advance(busy[at], steps);
}

void sha256_many(const Message *messages, size_t count, int wide_from)
{
    bool may_go_wide = wide_from <= WIDE_LANES && count >= (size_t)wide_from;
    int slot_count = may_go_wide ? WIDE_LANES : NARROW_LANES;
    Slot slots[WIDE_LANES];
    size_t begun = 0;

    for (int at = 0; at < slot_count; at++)
        slots[at].message = NULL;
    for (;;) {
        Slot *busy[WIDE_LANES];
        int busy_count = 0;
        for (int at = 0; at < slot_count; at++) {
            if (!slots[at].message && begun < count)
                begin(&slots[at], &messages[begun++], may_go_wide);
            if (slots[at].message)
                busy[busy_count++] = &slots[at];
        }
        if (!busy_count)
            return;
        run(busy, busy_count, may_go_wide && busy_count >= wide_from);
    }
}

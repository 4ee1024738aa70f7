/* Carry out a batch. Its blocks are gathered into groups, across jobs, so that small chunks still fill the lanes.
 *
 * A block that is wanted whole in one run of memory lands there at once. Any other lands in the scratch, and its rows
 * are copied from there. A block of a mapped file is copied by the hash itself, which loads each byte once, so what
 * lands is what was hashed even if the file changes. A mapped block that has no target is hashed where it lies.
 */

#define _XOPEN_SOURCE 700

#include "batch.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define GROUP_BLOCKS (4 * WIDE_LANES)

typedef struct {
    const Job *job;
    int64_t start; /* in the job's range */
    size_t length;
    uint8_t *landing; /* NULL if it is hashed in the mapping, and not kept */
    bool is_final;    /* whether `landing` is in the target */
    uint8_t *digest;
} Block;

typedef struct {
    Block blocks[GROUP_BLOCKS];
    size_t count, landed_bytes;
} Group;

/* The place of a block in its job's only target, if it lies inside one row. */
static uint8_t *final_place(const Job *job, int64_t start, int64_t length)
{
    if (job->target_count != 1 || start < job->targets->first)
        return NULL;
    const Target *target = job->targets;
    int64_t row = (start - target->first) / target->file_stride;
    int64_t skipped = (start - target->first) % target->file_stride;
    if (row >= target->rows || skipped + length > target->row_bytes)
        return NULL;
    return target->memory + row * target->memory_stride + skipped;
}

/* Copy what a block holds of a target's rows. */
static void scatter(const Block *block, const Target *target)
{
    int64_t start = block->start, stop = start + (int64_t)block->length;
    int64_t row = start > target->first ? (start - target->first) / target->file_stride : 0;

    for (int64_t at = target->first + row * target->file_stride; row < target->rows && at < stop; row++) {
        int64_t low = at > start ? at : start, high = at + target->row_bytes < stop ? at + target->row_bytes : stop;
        uint8_t *row_memory = target->memory + row * target->memory_stride;
        if (low < high)
            memcpy(row_memory + (low - at), block->landing + (low - start), high - low);
        at += target->file_stride;
    }
}

static bool read_fully(int fd, uint8_t *memory, size_t length, int64_t offset)
{
    while (length) {
        ssize_t count = pread(fd, memory, length, offset);
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0)
            return false;
        memory += count;
        length -= count;
        offset += count;
    }
    return true;
}

/* Read the blocks that are not mapped. Neighbours in both the file and memory take one call. */
static bool read_group(const Group *group)
{
    const Block *next = group->blocks, *end = next + group->count;

    while (next < end) {
        const Block *first = next++;
        const Job *job = first->job;
        size_t length = first->length;
        if (job->mapped)
            continue;
        while (next < end && next->job == job && next->landing == first->landing + length)
            length += next++->length;
        if (!read_fully(job->fd, first->landing, length, job->offset + first->start))
            return false;
    }
    return true;
}

static Message message_of(const Block *block)
{
    if (block->job->mapped)
        return (Message){block->job->mapped + block->start, block->length, block->landing, block->digest};
    return (Message){block->landing, block->length, NULL, block->digest};
}

/* `sha256_many` wants the messages that have a copy apart from those that have none. */
static void sha256_group(const Group *group, int wide_from)
{
    Message plain[GROUP_BLOCKS], copying[GROUP_BLOCKS];
    size_t plain_count = 0, copying_count = 0;

    for (size_t at = 0; at < group->count; at++) {
        Message message = message_of(&group->blocks[at]);
        if (message.copy)
            copying[copying_count++] = message;
        else
            plain[plain_count++] = message;
    }
    if (plain_count)
        sha256_many(plain, plain_count, wide_from);
    if (copying_count)
        sha256_many(copying, copying_count, wide_from);
}

static bool finish_group(const Batch *batch, Group *group)
{
    if (!read_group(group))
        return false;
    if (batch->wide_from)
        sha256_group(group, batch->wide_from);
    for (const Block *block = group->blocks; block < group->blocks + group->count; block++) {
        if (!batch->wide_from) {
            Message message = message_of(block);
            xxh3_long(&message, block->is_final);
        }
        for (size_t at = 0; !block->is_final && at < block->job->target_count; at++)
            scatter(block, &block->job->targets[at]);
    }
    group->count = group->landed_bytes = 0;
    return true;
}

/* Add a block to the group, after finishing that if it is full. */
static bool add_block(const Batch *batch, Group *group, Block block)
{
    const Job *job = block.job;
    bool lands = !job->mapped || job->target_count;
    bool is_full = group->count == GROUP_BLOCKS || (lands && group->landed_bytes + block.length > batch->scratch_bytes);

    if (is_full && !finish_group(batch, group))
        return false;
    if (lands) {
        uint8_t *place = final_place(job, block.start, block.length);
        block.is_final = place != NULL;
        block.landing = place ? place : batch->scratch + group->landed_bytes;
        group->landed_bytes += block.length;
    }
    group->blocks[group->count++] = block;
    return true;
}

bool run_batch(const Batch *batch)
{
    Group group = {.count = 0};
    uint8_t *digest = batch->digests;

    for (const Job *job = batch->jobs; job < batch->jobs + batch->job_count; job++) {
        for (int64_t start = 0; start < job->length; start += batch->block) {
            size_t length = least(batch->block, job->length - start);
            Block block = {.job = job, .start = start, .length = length, .digest = digest};
            if (!add_block(batch, &group, block))
                return false;
            digest += digest_bytes(batch);
        }
    }
    return finish_group(batch, &group);
}

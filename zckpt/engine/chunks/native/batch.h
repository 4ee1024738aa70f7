/* A batch of reads: ranges of files whose blocks are hashed, and whose bytes go to their places in memory. */

#ifndef ZCKPT_BATCH_H
#define ZCKPT_BATCH_H

#include "hashes.h"

/* Rows of bytes that a job's range may hold some of, and the memory that they go to. Rows ascend and do not overlap. */
typedef struct {
    int64_t first;       /* where the first row begins, from the start of the job's range; it may lie before that */
    int64_t file_stride; /* from the start of one row to that of the next */
    int64_t row_bytes, rows;
    uint8_t *memory;
    int64_t memory_stride;
} Target;

/* A range of a file. Its blocks are counted from its start, and the last may be short. */
typedef struct {
    int fd;
    int64_t offset, length;
    const Target *targets;
    size_t target_count;
    const uint8_t *mapped; /* the range in memory; or NULL, and then it is read */
} Job;

typedef struct {
    Job *jobs;
    size_t job_count;
    size_t block;
    /* The argument of `sha256_many`; or 0 for XXH3, and then no block may be shorter than XXH3_SHORTEST. */
    int wide_from;
    /* At least a block. No more than its size is read before it is hashed. */
    uint8_t *scratch;
    size_t scratch_bytes;
    /* Receives each block's digest, end to end. Where there are targets, it is that of the very bytes they got. */
    uint8_t *digests;
} Batch;

static inline size_t digest_bytes(const Batch *batch) { return batch->wide_from ? SHA256_BYTES : XXH3_BYTES; }

/* False if a file ended early or could not be read. With mapped jobs, call `run_guarded` instead. */
bool run_batch(const Batch *batch);

/* The rest is in `mapping.c`. */

/* Only on a local file system. On others a page fault can cost a round trip, where a read asks for a megabyte. */
bool is_worth_mapping(const char *path);

/* Map the jobs that are long enough, and guard against SIGBUS. After true, the next three calls must follow in order.
 *
 * Only one thread at a time may be here or in `end_guard`, and none may fork meanwhile: the GIL sees to both.
 */
bool map_jobs(Batch *batch);
/* As `run_batch`, and also false where touching a mapping fails. */
bool run_guarded(const Batch *batch);
void unmap_jobs(Batch *batch);
void end_guard(void);

#endif

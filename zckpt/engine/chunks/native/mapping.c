/* Hash files where they lie in the page cache, which saves the kernel's copy of every byte.
 *
 * Where a read would return an error, because the file was cut short or the disk failed, touching a mapping raises
 * SIGBUS. So a handler is in place just while some batch is mapped. It ends a batch that faults in its own memory,
 * and passes any other SIGBUS to the handler that was there before. Where that cannot be relied on, nothing is mapped.
 */

#define _GNU_SOURCE

#include "batch.h"

#ifndef __linux__

bool is_worth_mapping(const char *path) { return false; }

bool map_jobs(Batch *batch) { return false; }

void unmap_jobs(Batch *batch) {}

void end_guard(void) {}

bool run_guarded(const Batch *batch) { return run_batch(batch); }

#else

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <xmmintrin.h>

#define PAGE 4096
/* A shorter range is read in less time than it takes to map and unmap it. */
#define SHORTEST_MAPPED (256 << 10)
/* What is not in the page cache comes fastest in pieces of 2 MiB, which are also the cheapest to map again. For a
 * shorter range than this, most of such a piece would be read in vain.
 */
#define SHORTEST_HUGE (1 << 20)

typedef struct {
    const Batch *batch;
    sigjmp_buf escape;
} Guard;

/* Each thread's Guard, while it runs a batch. Unlike a thread-local variable, reading it never allocates. */
static pthread_key_t guard_key;
static bool has_key;
static struct sigaction displaced;
static int mapped_batches;
/* Set for good once other code has replaced the handler, or has put it back between batches. That code may pass
 * signals on to it, so putting it in front again could make a loop.
 */
static bool is_retired;

static bool lies_in(uintptr_t address, const uint8_t *start, int64_t length)
{
    return address - (uintptr_t)start < (uint64_t)length;
}

/* A target counts too: it may be shared memory that has no room left, where a read would fail with EFAULT. */
static bool is_in_batch(uintptr_t address, const Batch *batch)
{
    for (const Job *job = batch->jobs; job < batch->jobs + batch->job_count; job++) {
        if (job->mapped && lies_in(address, job->mapped, job->length))
            return true;
        for (const Target *target = job->targets; target < job->targets + job->target_count; target++) {
            for (int64_t row = 0; row < target->rows; row++) {
                if (lies_in(address, target->memory + row * target->memory_stride, target->row_bytes))
                    return true;
            }
        }
    }
    return false;
}

static void on_sigbus(int number, siginfo_t *info, void *context)
{
    Guard *guard = pthread_getspecific(guard_key);
    bool is_fault = info->si_code == BUS_ADRERR || info->si_code == BUS_OBJERR;

    if (guard && is_fault && is_in_batch((uintptr_t)info->si_addr, guard->batch))
        siglongjmp(guard->escape, 1);
    if (displaced.sa_handler == SIG_DFL || displaced.sa_handler == SIG_IGN) {
        sigaction(SIGBUS, &displaced, NULL);
        raise(SIGBUS);
    } else if (displaced.sa_flags & SA_SIGINFO) {
        displaced.sa_sigaction(number, info, context);
    } else {
        displaced.sa_handler(number);
    }
}

static bool is_handler_ours(void)
{
    struct sigaction present;
    return sigaction(SIGBUS, NULL, &present) == 0 && present.sa_sigaction == on_sigbus;
}

static bool begin_guard(void)
{
    /* Not deferred, since the handler before may end by raising the signal again, as Python's faulthandler does. */
    struct sigaction ours = {.sa_sigaction = on_sigbus, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
    sigset_t blocked;

    has_key = has_key || pthread_key_create(&guard_key, NULL) == 0;
    is_retired = is_retired || is_handler_ours() != (mapped_batches > 0);
    if (is_retired || !has_key || pthread_sigmask(SIG_BLOCK, NULL, &blocked) || sigismember(&blocked, SIGBUS))
        return false;
    /* In two calls, so that `displaced` is complete before the handler can run. */
    if (!mapped_batches && (sigaction(SIGBUS, NULL, &displaced) || sigaction(SIGBUS, &ours, NULL)))
        return false;
    mapped_batches++;
    return true;
}

void end_guard(void)
{
    is_retired = is_retired || !is_handler_ours();
    if (--mapped_batches == 0 && !is_retired)
        sigaction(SIGBUS, &displaced, NULL);
}

/* A job that cannot be mapped is read. */
static void map_job(Job *job)
{
    size_t skipped = job->offset % PAGE, length = skipped + job->length;
    uint8_t *pages = mmap(NULL, length, PROT_READ, MAP_SHARED, job->fd, job->offset - skipped);

    if (pages == MAP_FAILED)
        return;
    madvise(pages, length, MADV_DONTFORK); /* A forked data loader would keep a removed checkpoint on the disk. */
    if (job->length >= SHORTEST_HUGE)
        madvise(pages, length, MADV_HUGEPAGE);
    job->mapped = pages + skipped;
}

bool is_worth_mapping(const char *path)
{
    static const uint32_t local_systems[] = {
        0x0000ef53, /* ext4 */
        0x58465342, /* XFS */
        0x9123683e, /* Btrfs */
        0x01021994, /* tmpfs */
        0x794c7630, /* overlayfs */
    };
    struct statfs system;

    if (statfs(path, &system))
        return false;
    for (size_t at = 0; at < sizeof local_systems / sizeof *local_systems; at++) {
        if ((uint32_t)system.f_type == local_systems[at])
            return true;
    }
    return false;
}

bool map_jobs(Batch *batch)
{
    bool is_guarded = false;

    for (Job *job = batch->jobs; job < batch->jobs + batch->job_count; job++) {
        if (job->length < SHORTEST_MAPPED)
            continue;
        is_guarded = is_guarded || begin_guard();
        if (!is_guarded)
            return false;
        map_job(job);
    }
    return is_guarded;
}

void unmap_jobs(Batch *batch)
{
    for (Job *job = batch->jobs; job < batch->jobs + batch->job_count; job++) {
        size_t skipped = job->offset % PAGE;
        if (job->mapped)
            munmap((void *)(job->mapped - skipped), skipped + job->length);
        job->mapped = NULL;
    }
}

bool run_guarded(const Batch *batch)
{
    Guard guard = {.batch = batch};
    volatile bool is_whole = false;
    /* A handler starts with the default floating-point mode, and a jump out of it would leave that in force. */
    const unsigned int float_mode = _mm_getcsr();

    if (sigsetjmp(guard.escape, 1))
        _mm_setcsr(float_mode);
    else if (pthread_setspecific(guard_key, &guard) == 0)
        is_whole = run_batch(batch);
    pthread_setspecific(guard_key, NULL);
    return is_whole;
}

#endif

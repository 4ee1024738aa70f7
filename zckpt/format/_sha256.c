/* SHA-256 (FIPS 180-4) of two blocks at once, on x86's SHA instructions.
 *
 * Each round of a hash waits for the one before, which leaves the SHA unit idle for half of the time. Blocks are
 * independent, so a second one fits into the gaps. This module is optional: without it, `digests.py` uses hashlib.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <cpuid.h>
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define LANES 2
#define STEP 64 /* the bytes that one compression takes in */
#define DIGEST 32
/* Below this size, handing over the GIL costs more than the hash. */
#define LONG_BYTES 8192

#define WITH_SHA __attribute__((target("sha,ssse3")))
#define FOR_LANES _Pragma("GCC unroll 2") for (int lane = 0; lane < lanes; lane++)

/* The first 32 bits of the fractions of the first primes' square roots, and of their cube roots. */
static const uint32_t START[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
static const uint32_t ROUND[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

/* A hash under way. The instructions want the eight words a to h in this order, the highest first. */
typedef struct {
    __m128i abef, cdgh;
    const uint8_t *next;
    uint8_t *copy; /* Where the next bytes are stored as they are hashed, if they are. */
} Hash;

/* Inlined with a constant `lanes`, so that all of it unrolls into registers. */
WITH_SHA static inline __attribute__((always_inline)) void
compress(Hash *hashes, const int lanes, size_t steps, const int copies)
{
    const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    Hash before[LANES], now[LANES];
    __m128i recent[LANES][4]; /* the last 16 words of each message schedule */

    FOR_LANES now[lane] = hashes[lane];
    for (; steps; steps--) {
        FOR_LANES before[lane] = now[lane];
#pragma GCC unroll 16
        for (int quad = 0; quad < 16; quad++) {
            FOR_LANES {
                __m128i *ring = recent[lane], words;
                if (quad < 4) {
                    words = _mm_loadu_si128((const __m128i *)now[lane].next + quad);
                    if (copies) {
                        __asm__("" : "+x"(words)); /* The memory may be changing, so it must be loaded only once. */
                        _mm_storeu_si128((__m128i *)now[lane].copy + quad, words);
                    }
                    words = _mm_shuffle_epi8(words, big_endian);
                } else {
                    words = _mm_sha256msg1_epu32(ring[quad % 4], ring[(quad + 1) % 4]);
                    words = _mm_add_epi32(words, _mm_alignr_epi8(ring[(quad + 3) % 4], ring[(quad + 2) % 4], 4));
                    words = _mm_sha256msg2_epu32(words, ring[(quad + 3) % 4]);
                }
                ring[quad % 4] = words;
                words = _mm_add_epi32(words, _mm_loadu_si128((const __m128i *)ROUND + quad));
                /* Two rounds turn the old a, b, e and f into the new c, d, g and h, so the halves swap twice. */
                __m128i halfway = _mm_sha256rnds2_epu32(now[lane].cdgh, now[lane].abef, words);
                now[lane].abef = _mm_sha256rnds2_epu32(now[lane].abef, halfway, _mm_srli_si128(words, 8));
                now[lane].cdgh = halfway;
            }
        }
        FOR_LANES {
            now[lane].abef = _mm_add_epi32(now[lane].abef, before[lane].abef);
            now[lane].cdgh = _mm_add_epi32(now[lane].cdgh, before[lane].cdgh);
            now[lane].next += STEP;
            if (copies)
                now[lane].copy += STEP;
        }
    }
    FOR_LANES hashes[lane] = now[lane];
}

WITH_SHA static void compress_one(Hash *hash, size_t steps) { compress(hash, 1, steps, 0); }

WITH_SHA static void compress_two(Hash *hashes, size_t steps) { compress(hashes, 2, steps, 0); }

WITH_SHA static void copy_and_compress_two(Hash *hashes, size_t steps) { compress(hashes, 2, steps, 1); }

static Hash begin(const uint8_t *message)
{
    return (Hash){
        _mm_set_epi32(START[0], START[1], START[4], START[5]),
        _mm_set_epi32(START[2], START[3], START[6], START[7]),
        message,
        NULL,
    };
}

/* Take in what is left of a message of `length` bytes after the first `done`, and its padding. */
static void finish(Hash *hash, size_t done, size_t length, uint8_t *digest)
{
    uint8_t last[2 * STEP] = {0};
    size_t left = length % STEP, padded = left + 1 + 8 <= STEP ? STEP : 2 * STEP;
    uint64_t bits = __builtin_bswap64((uint64_t)length * 8);

    compress_one(hash, (length - done) / STEP);
    memcpy(last, hash->next, left);
    last[left] = 0x80;
    memcpy(last + padded - 8, &bits, 8);
    hash->next = last;
    compress_one(hash, padded / STEP);

    uint32_t feba[4], hgdc[4];
    memcpy(feba, &hash->abef, sizeof feba);
    memcpy(hgdc, &hash->cdgh, sizeof hgdc);
    uint32_t words[8] = {feba[3], feba[2], hgdc[3], hgdc[2], feba[1], feba[0], hgdc[1], hgdc[0]};
    for (int at = 0; at < 8; at++)
        words[at] = __builtin_bswap32(words[at]);
    memcpy(digest, words, DIGEST);
}

static size_t least(size_t one, size_t other) { return one < other ? one : other; }

/* With `copy`, also copy the data there. The digests are then those of the copy, even if the data changes. */
static void hash_blocks(const uint8_t *data, size_t length, size_t block, uint8_t *digests, uint8_t *copy)
{
    while (length) {
        size_t first = least(length, block), second = least(length - first, block), shared = second / STEP * STEP;
        Hash hashes[LANES] = {begin(data), begin(data + first)};

        if (copy) {
            hashes[0].copy = copy;
            hashes[1].copy = copy + first;
            copy_and_compress_two(hashes, shared / STEP);
            hashes[0].next = memcpy(hashes[0].copy, hashes[0].next, first - shared);
            hashes[1].next = memcpy(hashes[1].copy, hashes[1].next, second - shared);
            copy += first + second;
        } else {
            compress_two(hashes, shared / STEP);
        }
        finish(&hashes[0], shared, first, digests);
        if (!second)
            return;
        finish(&hashes[1], shared, second, digests + DIGEST);
        data += first + second;
        length -= first + second;
        digests += 2 * DIGEST;
    }
}

static PyObject *blocks(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer data, copy = {0};
    Py_ssize_t block;
    PyObject *digests = NULL;

    if (!PyArg_ParseTuple(arguments, "y*n|w*", &data, &block, &copy))
        return NULL;
    if (block < 1)
        PyErr_SetString(PyExc_ValueError, "a block has at least one byte");
    else if (copy.obj && copy.len != data.len)
        PyErr_SetString(PyExc_ValueError, "the copy must be as long as the data");
    else
        digests = PyBytes_FromStringAndSize(NULL, (data.len / block + (data.len % block > 0)) * DIGEST);
    if (digests) {
        uint8_t *out = (uint8_t *)PyBytes_AsString(digests);
        PyThreadState *thread = data.len < LONG_BYTES ? NULL : PyEval_SaveThread();
        hash_blocks(data.buf, data.len, block, out, copy.buf);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&copy);
    return digests;
}

static PyMethodDef methods[] = {
    {"blocks", blocks, METH_VARARGS, "blocks(data, block_size[, copy]): the digests of the blocks, end to end."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "zckpt.format._sha256", .m_methods = methods};

PyMODINIT_FUNC PyInit__sha256(void)
{
    unsigned int eax, ebx, ecx, edx;
    int has_ssse3 = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_SSSE3;

    if (has_ssse3 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ebx & bit_SHA)
        return PyModuleDef_Init(&definition);
    PyErr_SetString(PyExc_ImportError, "this processor has no SHA instructions");
    return NULL;
}

/* Which instructions may be used here. */

#include "hashes.h"

#include <cpuid.h>

/* Bits of XCR0, each for registers that the operating system saves when it switches threads. */
#define SAVES_YMM 0x06 /* XMM, and the upper halves of YMM */
#define SAVES_ZMM 0xe6 /* those, the masks, the upper halves of ZMM 0 to 15, and ZMM 16 to 31 */

static uint32_t saved_registers(void)
{
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

Features cpu_features(void)
{
    unsigned int basic, extended, eax, ebx, ecx, edx;

    if (!__get_cpuid(1, &eax, &ebx, &basic, &edx) || !__get_cpuid_count(7, 0, &eax, &extended, &ecx, &edx))
        return (Features){0};
    uint32_t saved = basic & bit_OSXSAVE ? saved_registers() : 0;
    bool avx2 = (basic & bit_AVX) && (extended & bit_AVX2) && (saved & SAVES_YMM) == SAVES_YMM;
    Features features = {
        .sha = (basic & bit_SSSE3) && (extended & bit_SHA),
        .avx2 = avx2,
        .avx512 = avx2 && (extended & bit_AVX512F) && (saved & SAVES_ZMM) == SAVES_ZMM,
    };
#ifdef WIDE_ANYWHERE /* see `sha256_wide.c` */
    features.avx512 = true;
#endif
    return features;
}

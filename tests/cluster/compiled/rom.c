/* Runs the hash kernels with no operating system, and prints what they give. `test_emulated.py` checks the lines. */

#include "hashes.h"

#define DATA_BYTES 40000
#define MOST_MESSAGES 40
/* Bochs prints what is written to this port. */
#define CONSOLE 0xe9

static uint8_t data[DATA_BYTES], copies[MOST_MESSAGES][1000], digests[MOST_MESSAGES][SHA256_BYTES];
static uint32_t seed;

void *memcpy(void *to, const void *from, size_t length)
{
    for (size_t at = 0; at < length; at++)
        ((volatile uint8_t *)to)[at] = ((const uint8_t *)from)[at];
    return to;
}

void *memset(void *to, int byte, size_t length)
{
    for (size_t at = 0; at < length; at++)
        ((volatile uint8_t *)to)[at] = byte;
    return to;
}

static void print(const char *text)
{
    for (; *text; text++)
        __asm__ volatile("outb %0, %1" : : "a"(*text), "N"(CONSOLE));
}

static void print_hex(uint32_t number, int digits)
{
    while (digits--)
        print((char[]){"0123456789abcdef"[number >> 4 * digits & 15], 0});
}

static void print_field(uint32_t number)
{
    print(" ");
    print_hex(number, 4);
}

static uint32_t random_below(uint32_t limit)
{
    seed = seed * 1664525 + 1013904223;
    return (seed >> 8) % limit;
}

/* Do as an operating system that saves these registers, and report what zckpt makes of that. */
static Features with_saved_registers(uint32_t wanted)
{
    uint32_t leaf = 0xd, supported, subleaf = 0;

    __asm__("cpuid" : "=a"(supported), "+c"(subleaf) : "a"(leaf) : "ebx", "edx");
    __asm__ volatile("xsetbv" : : "a"(wanted & supported), "c"(0), "d"(0) : "memory");
    Features features = cpu_features();
    print("\nfeatures");
    print_field(wanted);
    print_field(features.sha);
    print_field(features.avx2);
    print_field(features.avx512);
    return features;
}

static void hash_some(int wide_from, size_t count, bool copying)
{
    Message messages[MOST_MESSAGES];

    for (size_t at = 0; at < count; at++) {
        const uint8_t *start = data + random_below(DATA_BYTES - sizeof *copies);
        messages[at] = (Message){start, random_below(sizeof *copies), copying ? copies[at] : NULL, digests[at]};
    }
    sha256_many(messages, count, wide_from);
    for (size_t at = 0; at < count; at++) {
        print("\nsha256");
        print_field(wide_from);
        print_field(messages[at].data - data);
        print_field(messages[at].length);
        print(" ");
        for (int byte = 0; byte < SHA256_BYTES; byte++)
            print_hex(digests[at][byte], 2);
    }
}

int main(void)
{
    for (size_t at = 0; at < DATA_BYTES; at++)
        data[at] = random_below(256);
    with_saved_registers(0x03);
    with_saved_registers(0x07);
    Features features = with_saved_registers(0xe7);
    for (int wide_from = 1; wide_from <= WIDE_LANES + 1; wide_from += 8) {
        for (size_t count = 1; count <= MOST_MESSAGES && sha256_can_run(features, wide_from); count++)
            hash_some(wide_from, count, count % 3 == 0);
    }
    print("\ndone\n");
    return 0;
}

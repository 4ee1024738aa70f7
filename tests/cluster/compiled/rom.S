/* Firmware for an emulated PC: from the reset vector to 64-bit mode, and into `main`. */

    .set PAGE_TABLES, 0x1000
    .set ROM, 0xf0000

    .section .start, "ax"
    .code16
start:
    /* Three tables of one entry each map the first 2 MiB onto themselves. The rest of the memory starts as zeros. */
    movl $PAGE_TABLES + 0x1003, PAGE_TABLES
    movl $PAGE_TABLES + 0x2003, PAGE_TABLES + 0x1000
    movl $0x83, PAGE_TABLES + 0x2000
    mov $PAGE_TABLES, %eax
    mov %eax, %cr3
    mov $0x40620, %eax      /* PAE, OSFXSR, OSXMMEXCPT and OSXSAVE */
    mov %eax, %cr4
    mov $0xc0000080, %ecx   /* EFER: long mode */
    mov $0x100, %eax
    xor %edx, %edx
    wrmsr
    lgdtl %cs:segments_pointer - start
    mov $0x80000013, %eax   /* paging, protection and a floating-point unit */
    mov %eax, %cr0
    ljmpl $8, $long_mode

    .code64
long_mode:
    mov $0x90000, %rsp
    call main
    ud2                     /* With no handler, this or any other fault stops the emulator. */

segments:
    .quad 0, 0x00209b0000000000
segments_pointer:
    .word 15
    .long segments

    .section .reset, "ax"
    .code16
    ljmp $ROM >> 4, $0
    .balign 16

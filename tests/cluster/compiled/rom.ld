/* A ROM of 64 KiB below the first megabyte, with its variables in the memory further down. */
SECTIONS {
    .bss 0x10000 (NOLOAD) : { *(.bss*) }
    .text 0xf0000 : { *(.start) *(.text*) *(.rodata*) *(.got*) }
    .reset 0xffff0 : { *(.reset) }
    /DISCARD/ : { *(.eh_frame) *(.note*) *(.comment) }
}

# A BIOS that turns on 64-bit mode and AVX-512, and jumps to the entry point of the program that Bochs has loaded.

        .set ROM, 0xf0000
        .set PROGRAM, 0x400000              # its ELF header
        .set MEMORY, 256 << 20
        .set TOP_TABLE, 0x1000
        .set MIDDLE_TABLE, 0x2000
        .set LARGE_PAGES, 0x3000
        .set STACK, 0x90000
        .set PRESENT_AND_WRITABLE, 3
        .set IS_LARGE, 0x80
        .set EFER, 0xc0000080

        .code16
begin:  lgdtl %cs:table_pointer - begin
        mov $0x23, %eax                     # protection, with the FPU and caches on
        mov %eax, %cr0
        ljmpl $code32 - segments, $ROM + protected - begin

        .code32
protected:
        mov $data - segments, %ax
        mov %ax, %ds
        mov %ax, %es
        mov %ax, %ss
        # Bochs has copied the program to its next free blocks, and gives those out in the order of their first use.
        mov $PROGRAM, %esi
1:      mov (%esi), %eax
        add $1 << 12, %esi
        cmp $MEMORY, %esi
        jne 1b

        movl $MIDDLE_TABLE + PRESENT_AND_WRITABLE, TOP_TABLE
        movl $LARGE_PAGES + PRESENT_AND_WRITABLE, MIDDLE_TABLE
        mov $LARGE_PAGES, %edi
        mov $IS_LARGE + PRESENT_AND_WRITABLE, %eax
2:      mov %eax, (%edi)
        add $8, %edi
        add $2 << 20, %eax
        cmp $MEMORY, %eax
        jb 2b

        mov $TOP_TABLE, %eax
        mov %eax, %cr3
        mov $1 << 5 | 1 << 9 | 1 << 10 | 1 << 18, %eax  # PAE, OSFXSR, OSXMMEXCPT and OSXSAVE
        mov %eax, %cr4
        mov $EFER, %ecx
        mov $1 << 0 | 1 << 8, %eax          # the syscall instruction, and long mode
        xor %edx, %edx
        wrmsr
        xor %ecx, %ecx
        mov $0b11100111, %eax               # the state of x87, SSE, AVX and AVX-512
        xsetbv
        mov %cr0, %eax
        bts $31, %eax                       # paging
        mov %eax, %cr0
        ljmp $code64 - segments, $ROM + wide - begin

        .code64
wide:   mov $STACK, %rsp
        call *PROGRAM + 24

        .balign 8
segments:
        .quad 0
code64: .quad 0x00af9b000000ffff
data:   .quad 0x00cf93000000ffff
code32: .quad 0x00cf9b000000ffff
table_pointer:
        .word . - segments - 1
        .long ROM + segments - begin

        .org 0xfff0                         # where a processor starts
        .code16
        jmp begin
        .org 0x10000

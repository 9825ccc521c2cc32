/* As much of Linux as a static program needs to allocate, read one file and print. It is linked into that program. */

#include <elf.h>
#include <errno.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum { HEAP = 64 << 20, HEAP_END = 248 << 20, STACK = 255 << 20, PAGE = 4096, THE_FILE = 3 };
static const uint32_t STAR = 0xc0000081, LSTAR = 0xc0000082, FS_BASE = 0xc0000100;

/* What the test reads from memory afterwards. */
static volatile struct { int64_t has_exited, status, length; char printed[]; } *const outcome = (void *)OUTCOME;

extern const Elf64_Ehdr __ehdr_start;
extern const char file_start[], file_end[], enter_system[];
__asm__(".section .rodata; .balign 4096; file_start: .incbin \"model.weights\"; file_end:\n"
        ".text; enter_system:\n"
        "mov %rsp, %r11; mov $0x80000, %rsp\n" /* the program's stack has data below its top */
        "push %r11; push %rcx; push %r9; push %r8; push %r10; push %rdx; push %rsi; push %rdi\n"
        "mov %rax, %rdi; mov %rsp, %rsi; call system_call\n"
        "pop %rdi; pop %rsi; pop %rdx; pop %r10; pop %r8; pop %r9; pop %rcx; pop %rsp; jmp *%rcx");

static void set_register(uint32_t number, uint64_t value) {
    __asm__ volatile("wrmsr" : : "c"(number), "a"((uint32_t)value), "d"(value >> 32));
}

static int64_t copy(volatile char *to, const char *from, int64_t count) {
    for (int64_t at = 0; at < count; at++) to[at] = from[at];
    return count;
}

int64_t system_call(int64_t number, const int64_t *arguments) {
    static int64_t unused = HEAP;
    switch (number) {
    case SYS_arch_prctl:
        set_register(FS_BASE, arguments[1]);
        return 0;
    case SYS_brk: /* a break that never moves, so that malloc maps instead */
    case SYS_close:
    case SYS_mprotect:
    case SYS_munmap:
        return 0;
    case SYS_mmap: {
        if ((int)arguments[4] == THE_FILE) return (int64_t)file_start;
        int64_t start = unused;
        unused += (arguments[1] + PAGE - 1) & -PAGE;
        return unused <= HEAP_END ? start : -ENOMEM;
    }
    case SYS_openat:
        return THE_FILE;
    case SYS_fstat:
    case SYS_newfstatat: {
        struct stat *about = (void *)arguments[number == SYS_fstat ? 1 : 2];
        about->st_mode = S_IFREG, about->st_size = file_end - file_start, about->st_blksize = PAGE;
        return 0;
    }
    case SYS_read: /* always from the start */
        return copy((char *)arguments[1], file_start, arguments[2]);
    case SYS_write:
        outcome->length += copy(outcome->printed + outcome->length, (char *)arguments[1], arguments[2]);
        return arguments[2];
    case SYS_exit_group:
        outcome->has_exited = 1, outcome->status = arguments[0];
        __asm__ volatile("xchg %bx, %bx"); /* stops in Bochs's debugger */
    }
    return -ENOSYS;
}

void boot(void) {
    set_register(STAR, 8ull << 32);
    set_register(LSTAR, (uint64_t)enter_system);
    /* No arguments, no environment, and the auxiliary vector. */
    const uint64_t start[] = {
        0, 0, 0,
        AT_PAGESZ, PAGE,
        AT_RANDOM, (uint64_t)file_start,
        AT_PHDR, (uint64_t)&__ehdr_start + __ehdr_start.e_phoff,
        AT_PHNUM, __ehdr_start.e_phnum,
        AT_NULL, 0,
    };
    copy((char *)STACK, (const char *)start, sizeof start);
    __asm__ volatile("mov %0, %%rsp; xor %%edx, %%edx; jmp _start" : : "i"(STACK) : "memory");
}

/* Makes CPUID deny AVX-512 and VNNI to the calling thread, between hide() and reveal(). Linux on x86-64 only.
 * The kernel turns the instruction into a fault, and the handler answers in its place. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static struct sigaction before;

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
    unsigned a, b, c, d;
    if (*(unsigned short *)registers[REG_RIP] != 0xA20F) { /* A real fault, which will now come again. */
        sigaction(SIGSEGV, &before, NULL);
        return;
    }
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) b &= ~0xDC230000u, c &= ~0x5F42u, d &= ~0x03C0010Cu;
    if (leaf == 7 && subleaf == 1) a = d = 0;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

/* Not zero if the processor cannot. */
long hide(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, &before);
    return allow_cpuid(0);
}

void reveal(void) {
    allow_cpuid(1);
    sigaction(SIGSEGV, &before, NULL);
}

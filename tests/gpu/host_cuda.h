// Enough of CUDA C to run a kernel on the host. A block's threads are fibres that take turns at each barrier.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C++'s own math.h takes long to parse
#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

const int THREADS = 256;
static struct { int x; } threadIdx, blockIdx;
static ucontext_t scheduler, fibres[THREADS];
static bool has_ended[THREADS];
static char stacks[THREADS][1 << 16];
static void **arguments;

static float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
static unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
static void atomicMax(unsigned *place, unsigned x) { if (x > *place) *place = x; }
static void __syncthreads() { swapcontext(&fibres[threadIdx.x], &scheduler); }

static void call_kernel();
static void run_fibre() { call_kernel(); has_ended[threadIdx.x] = true; }

// Gives 1 if some threads of a block end while others wait at a barrier.
extern "C" int launch(int blocks, void **given) {
    arguments = given;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        if (!HAS_BARRIERS) {
            for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) call_kernel();
            continue;
        }
        for (int i = 0; i < THREADS; i++) {
            getcontext(&fibres[i]);
            fibres[i].uc_stack.ss_sp = stacks[i];
            fibres[i].uc_stack.ss_size = sizeof stacks[i];
            fibres[i].uc_link = &scheduler;
            makecontext(&fibres[i], run_fibre, 0);
            has_ended[i] = false;
        }
        for (int ended = 0; ended < THREADS;) {
            for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
                swapcontext(&scheduler, &fibres[threadIdx.x]);
                ended += has_ended[threadIdx.x];
            }
            if (ended % THREADS) return 1;
        }
    }
    return 0;
}

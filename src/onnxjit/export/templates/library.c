/* ${notice}

   The object code has the kernels, the binders, the steps between them and the workers' loop. This file only starts
   it: it maps the weights, lays out the plans' words, lends the inputs and takes the outputs. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#if defined __x86_64__
#include <cpuid.h>
#elif defined __linux__
#include <sys/auxv.h>
#endif

#include "${name}.h"

#define AT(address) ((word_t *)(address))
#define MESSAGE_BYTES 1024

typedef ${name} handle_t; /* so that a variable may have the model's name */
typedef int64_t word_t;
typedef void (*routine_t)(void);

/* Bits that the processor must report: in a register of CPUID's, or under a key of the auxiliary vector. */
struct feature_bits { uint32_t key, subleaf, index, mask; };

/* A place where a run may stop. The frame's culprit goes between the two texts, if there are two. */
struct stop_reason { word_t frame, step, failure; const char *before, *after; word_t empty_rows; };

/* The plans for one kind of processor. Each word is a number, or is counted from the base beside it. */
struct plan_set {
    const char *processor, *serves;
    const struct feature_bits *features;
    uint32_t saved_registers;
    const routine_t *code;
    const word_t *words;
    const unsigned char *bases;
    word_t size, arenas;
    const int32_t *operands;
    const struct stop_reason *stops;
};

#include "${name}_plans.h"

struct wakeup_lock { pthread_mutex_t mutex; pthread_cond_t condition; int is_released; };
struct kept_output { void *block; int64_t shape[DESCRIPTOR_AXES]; };

struct ${name} {
    /* First, since they are aligned to cache lines. */
    word_t pool[POOL_SIZE], board[BOARD_SIZE], sleepers[MAX_THREADS][SLEEPER_SIZE], shares[MAX_THREADS * APART];
    struct wakeup_lock locks[MAX_THREADS];
    pthread_t workers[MAX_THREADS];
    int threads;
    pid_t process;

    const struct plan_set *plans;
    const char *weights;
    word_t *state, run[RUN_SIZE];
    /* One more of each, since C has no empty arrays. */
    word_t inputs[${NAME}_INPUT_COUNT + 1][DESCRIPTOR_SIZE], arguments[${NAME}_INPUT_COUNT + 1];
    word_t results[${NAME}_OUTPUT_COUNT];
    /* Those of the last run, and those of the one in flight. */
    struct kept_output outputs[2][${NAME}_OUTPUT_COUNT];
    int latest;
    pthread_mutex_t turn;
    char error[MESSAGE_BYTES];
};

static _Thread_local char open_error[MESSAGE_BYTES];

/* Add to a message. Gives the status of a failure. */
__attribute__((format(printf, 2, 3))) static int add_text(char *message, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + strlen(message), MESSAGE_BYTES - strlen(message), format, arguments);
    va_end(arguments);
    return 1;
}

static int add_shape(char *message, int rank, const int64_t *shape) {
    add_text(message, "[");
    for (int axis = 0; axis < rank; axis++) add_text(message, axis ? ",%lld" : "%lld", (long long)shape[axis]);
    return add_text(message, "]");
}

/* The processor */

static int runs_here(const struct plan_set *plans) {
    for (const struct feature_bits *wanted = plans->features; wanted->mask; wanted++) {
#if defined __x86_64__
        unsigned found[4];
        if (!__get_cpuid_count(wanted->key, wanted->subleaf, found, found + 1, found + 2, found + 3)) return 0;
        if ((found[wanted->index] & wanted->mask) != wanted->mask) return 0;
#elif defined __linux__
        if ((getauxval(wanted->key) & wanted->mask) != wanted->mask) return 0;
#else
        if (wanted->key != 16) return 0; /* every Mac has what AT_HWCAP lists */
#endif
    }
    uint32_t saved = 0;
#if defined __x86_64__
    if (plans->saved_registers) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
#endif
    return (saved & plans->saved_registers) == plans->saved_registers;
}

static int count_cores(void) {
    int count = (int)sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    FILE *file = fopen("/sys/devices/system/cpu/smt/active", "re");
    if (file && fgetc(file) == '1') count /= 2;
    if (file) fclose(file);
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) < count) count = CPU_COUNT(&allowed);
    /* A container's quota, which more threads would spend on spinning. */
    long quota, period;
    file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (file && fscanf(file, "%ld %ld", &quota, &period) == 2 && quota / period < count) count = (int)(quota / period);
    if (file) fclose(file);
#endif
    return count > 1 ? count : 1;
}

/* The weights */

static uint64_t checksum_of(const uint64_t *words, uint64_t count) {
    uint64_t sum = 0;
    for (uint64_t position = 0; position < count; position++) {
        uint64_t mixed = words[position] + position * CHECKSUM_STEP;
        mixed = (mixed ^ mixed >> 32) * CHECKSUM_FACTOR;
        sum += mixed ^ mixed >> 29;
    }
    return sum;
}

static int map_weights(handle_t *handle, int file, const char *path) {
    struct stat about;
    uint64_t header;
    if (fstat(file, &about) || !S_ISREG(about.st_mode)) return add_text(open_error, "%s is not a regular file", path);
    if (read(file, &header, sizeof header) != sizeof header || header != CHECKSUM)
        return add_text(open_error, "%s is damaged, or is not from the export that made this library", path);
    if (about.st_size != WEIGHT_BYTES) return add_text(open_error, "%s is damaged: its size is wrong", path);
    void *mapped = mmap(NULL, WEIGHT_BYTES, PROT_READ, MAP_PRIVATE, file, 0);
    if (mapped == MAP_FAILED) return add_text(open_error, "cannot map %s: %s", path, strerror(errno));
    handle->weights = mapped;
    if (checksum_of((const uint64_t *)mapped + 1, WEIGHT_BYTES / 8 - 1) != CHECKSUM)
        return add_text(open_error, "%s is damaged: its checksum is wrong", path);
    return 0;
}

/* Threads */

static int take_lock(struct wakeup_lock *lock, int waits) {
    pthread_mutex_lock(&lock->mutex);
    while (waits && !lock->is_released) pthread_cond_wait(&lock->condition, &lock->mutex);
    lock->is_released = 0;
    return pthread_mutex_unlock(&lock->mutex);
}

static int release_lock(struct wakeup_lock *lock) {
    pthread_mutex_lock(&lock->mutex);
    lock->is_released = 1;
    pthread_cond_signal(&lock->condition);
    return pthread_mutex_unlock(&lock->mutex);
}

static void *run_worker(void *sleeper) {
    const handle_t *handle = (const handle_t *)AT(sleeper)[SLEEPER_POOL];
    ((int (*)(void *))handle->plans->code[CODE_WORKER])(sleeper);
    return NULL;
}

static void start_workers(handle_t *handle) {
    word_t *pool = handle->pool;
    for (int thread = 0; thread < handle->threads; thread++)
        handle->locks[thread] = (struct wakeup_lock){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
    pool[POOL_SLEEP] = (word_t)take_lock;
    pool[POOL_WAKE] = (word_t)release_lock;
    pool[POOL_SLEEPERS] = (word_t)handle->sleepers;
    pool[POOL_BOARDS] = (word_t)handle->board;
    pool[POOL_BOARD_COUNT] = 1;
    handle->board[BOARD_SHARES] = (word_t)handle->shares;
    handle->board[BOARD_CALLER + SLEEPER_LOCK] = (word_t)&handle->locks[handle->threads - 1];

    /* The program's signals are for its own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (int number = 0; number < handle->threads - 1; number++) {
        word_t *sleeper = handle->sleepers[number];
        sleeper[SLEEPER_LOCK] = (word_t)&handle->locks[number];
        sleeper[SLEEPER_POOL] = (word_t)pool;
        sleeper[SLEEPER_NUMBER] = number;
        if (pthread_create(&handle->workers[number], NULL, run_worker, sleeper)) break; /* fewer will do */
        pool[POOL_WORKERS] = number + 1;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* A forked child has the handle, but not its workers. */
static void notice_fork(handle_t *handle) {
    if (handle->pool[POOL_WORKERS] && handle->process != getpid()) handle->pool[POOL_WORKERS] = 0;
}

static void stop_workers(handle_t *handle) {
    notice_fork(handle);
    __atomic_store_n(&handle->pool[POOL_IS_CLOSED], 1, __ATOMIC_SEQ_CST);
    for (int number = 0; number < handle->pool[POOL_WORKERS]; number++) {
        release_lock(&handle->locks[number]);
        pthread_join(handle->workers[number], NULL);
    }
}

/* The plans' words */

static void lay_out(handle_t *handle) {
    const struct plan_set *plans = handle->plans;
    const word_t bases[] = {
        [BASE_STATE] = (word_t)handle->state,
        [BASE_WEIGHTS] = (word_t)handle->weights,
        [BASE_OPERANDS] = (word_t)plans->operands,
        [BASE_THREADS] = handle->threads,
    };
    for (word_t at = 0; at < plans->size; at++) {
        word_t word = plans->words[at];
        handle->state[at] = plans->bases[at] == BASE_CODE ? (word_t)plans->code[word] : bases[plans->bases[at]] + word;
    }
    word_t *run = memset(handle->run, 0, sizeof handle->run);
    run[RUN_POOL] = (word_t)handle->pool;
    run[RUN_ALLOCATE] = (word_t)malloc;
    run[RUN_FREE] = (word_t)free;
#ifdef __linux__
    run[RUN_ADVISE] = (word_t)madvise;
#endif
    run[RUN_SITE] = (word_t)handle->state;
    run[RUN_ARGUMENTS] = (word_t)handle->arguments;
    run[RUN_RESULTS] = (word_t)handle->results;
}

static void free_memory(handle_t *handle) {
    for (word_t depth = 0; depth < handle->plans->arenas; depth++)
        free(AT(handle->state[SITE_SIZE + depth * DESCRIPTOR_SHAPE + DESCRIPTOR_BLOCK]));
    for (word_t *descriptor = AT(handle->run[RUN_ALL]), *next; descriptor; descriptor = next) {
        next = AT(descriptor[DESCRIPTOR_NEXT_OF_ALL]);
        free(AT(descriptor[DESCRIPTOR_BLOCK]));
        free(descriptor);
    }
}

static void free_outputs(struct kept_output *outputs) {
    for (int position = 0; position < ${NAME}_OUTPUT_COUNT; position++) {
        free(outputs[position].block);
        outputs[position].block = NULL;
    }
}

/* A run */

/* Or -1, if no tensor can have such a shape. */
static word_t count_bytes(const word_t *descriptor) {
    word_t bytes = descriptor[DESCRIPTOR_ITEM_BYTES];
    for (int axis = 0; axis < descriptor[DESCRIPTOR_RANK]; axis++) {
        word_t size = descriptor[DESCRIPTOR_SHAPE + axis];
        if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return -1;
    }
    return bytes;
}

static int lend_input(handle_t *handle, int position, const ${name}_tensor *input) {
    const ${name}_port *port = &${name}_inputs[position];
    word_t *descriptor = handle->inputs[position];
    char *error = handle->error;
    if (input->type != port->type)
        return add_text(error, "the input '%s' must have the element type %d, not %d", port->name, port->type, input->type);
    if (input->rank < 0 || input->rank > DESCRIPTOR_AXES || (input->rank && !input->shape))
        return add_text(error, "the input '%s' has no valid shape", port->name);

    int fits = port->rank <= 0 || port->rank == input->rank;
    for (int axis = 0; axis < input->rank; axis++) {
        descriptor[DESCRIPTOR_SHAPE + axis] = input->shape[axis];
        fits = fits && (port->rank <= 0 || port->shape[axis] < 0 || port->shape[axis] == input->shape[axis]);
    }
    if (!fits) {
        add_text(error, "the input '%s' must have the shape ", port->name);
        add_shape(error, port->rank, port->shape);
        add_text(error, ", not ");
        return add_shape(error, input->rank, input->shape);
    }
    descriptor[DESCRIPTOR_REFERENCES] = PINNED;
    descriptor[DESCRIPTOR_IS_LENT] = 1;
    descriptor[DESCRIPTOR_TYPE] = input->type;
    descriptor[DESCRIPTOR_ITEM_BYTES] = item_bytes[input->type];
    descriptor[DESCRIPTOR_RANK] = input->rank;
    word_t bytes = count_bytes(descriptor);
    if (bytes < 0) return add_text(error, "the input '%s' has no valid shape", port->name);
    if (bytes && !input->data) return add_text(error, "the input '%s' has no data", port->name);
    descriptor[DESCRIPTOR_DATA] = bytes ? (word_t)input->data : (word_t)descriptor;
    handle->arguments[position] = (word_t)descriptor;
    return 0;
}

static int take_output(handle_t *handle, word_t *descriptor, struct kept_output *kept, ${name}_tensor *output) {
    void *data = AT(descriptor[DESCRIPTOR_DATA]);
    int is_only_ours = descriptor[DESCRIPTOR_REFERENCES] == 1 && !descriptor[DESCRIPTOR_IS_LENT];
    if (is_only_ours && descriptor[DESCRIPTOR_CAPACITY] > KEPT_BLOCK_BYTES) {
        kept->block = AT(descriptor[DESCRIPTOR_BLOCK]);
        descriptor[DESCRIPTOR_BLOCK] = descriptor[DESCRIPTOR_CAPACITY] = 0;
    } else {
        word_t bytes = count_bytes(descriptor);
        if (!(kept->block = malloc(bytes + 1))) return add_text(handle->error, "there is not enough memory for an output");
        data = bytes ? memcpy(kept->block, data, bytes) : kept->block;
    }
    memcpy(kept->shape, descriptor + DESCRIPTOR_SHAPE, descriptor[DESCRIPTOR_RANK] * sizeof(word_t));
    *output = (${name}_tensor){data, descriptor[DESCRIPTOR_TYPE], descriptor[DESCRIPTOR_RANK], kept->shape};
    ((int (*)(word_t *, word_t *))handle->plans->code[CODE_RELEASE])(handle->run, descriptor);
    return 0;
}

/* A loop that never ran gives no rows, of the shapes that its body would have made. The record holds the count and
   addresses of the body's arguments, and the first of its plans. Each of those holds the next, its frame, and a count of
   rows with, for each: the slot, the type, the rank, and the address of each size. */
static int shape_empty_rows(handle_t *handle, const word_t *record) {
    word_t count = *record++, arguments[count];
    for (word_t position = 0; position < count; position++) arguments[position] = *AT(*record++);
    for (record = AT(*record); record; record = AT(record[0])) {
        word_t *frame = AT(record[1]);
        if (!frame || !((int (*)(word_t *, word_t *))frame[FRAME_BINDER])(frame, arguments)) break;
    }
    if (!record) return STATUS_MISSED;
    const word_t *row = record + 3;
    for (word_t number = 0; number < record[2]; number++, row += 3 + row[2]) {
        if (((int (*)(word_t *, word_t, word_t))handle->plans->code[CODE_ACQUIRE])(handle->run, 0, row[0]))
            return STATUS_NO_MEMORY;
        word_t *rows = AT(*AT(row[0]));
        rows[DESCRIPTOR_TYPE] = row[1];
        rows[DESCRIPTOR_ITEM_BYTES] = item_bytes[row[1]];
        rows[DESCRIPTOR_RANK] = row[2];
        for (word_t axis = 0; axis < row[2]; axis++) rows[DESCRIPTOR_SHAPE + axis] = *AT(row[3 + axis]);
    }
    return STATUS_PAUSED;
}

static const struct stop_reason *find_stop(const handle_t *handle) {
    const word_t *frame = AT(handle->run[RUN_FRAME]);
    const struct stop_reason *stop = handle->plans->stops;
    while (stop->frame && !(handle->state + stop->frame == frame && stop->step == frame[FRAME_NEXT_STEP] - 1 &&
                            stop->failure == frame[FRAME_FAILURE]))
        stop++;
    return stop;
}

static int explain_status(handle_t *handle, int status) {
    char *error = handle->error;
    const word_t *frame = AT(handle->run[RUN_FRAME]);
    if (status == STATUS_NO_MEMORY)
        return add_text(error, "there is not enough memory for this run: %lld bytes cannot be allocated",
                        (long long)handle->run[RUN_WANTED_BYTES]);
    if (status == STATUS_MISSED) {
        add_text(error, "this library has no code for %s(", frame ? "a branch, loop or later region that follows from " : "");
        for (int position = 0; position < ${NAME}_INPUT_COUNT; position++) {
            const word_t *input = handle->inputs[position];
            add_text(error, position ? ", %s" : "%s", ${name}_inputs[position].name);
            add_shape(error, input[DESCRIPTOR_RANK], input + DESCRIPTOR_SHAPE);
        }
        return add_text(error, "): it serves %s. If these inputs are valid, export it with them as an example",
                        handle->plans->serves);
    }
    const struct stop_reason *stop = find_stop(handle);
    add_text(error, "%s", stop->before);
    return stop->after ? add_text(error, "%lld%s", (long long)frame[FRAME_CULPRIT], stop->after) : 1;
}

static int run_plans(handle_t *handle, ${name}_tensor *outputs) {
    int status;
    do {
        status = ((int (*)(word_t *))handle->plans->code[CODE_ENTRY])(handle->run);
        if (status == STATUS_NEEDS_PYTHON && find_stop(handle)->empty_rows)
            status = shape_empty_rows(handle, handle->state + find_stop(handle)->empty_rows);
    } while (status == STATUS_PAUSED);
    if (status != STATUS_DONE) return explain_status(handle, status);

    ${name}_tensor taken[${NAME}_OUTPUT_COUNT];
    for (int position = 0; position < ${NAME}_OUTPUT_COUNT; position++) {
        struct kept_output *kept = &handle->outputs[!handle->latest][position];
        if (take_output(handle, AT(handle->results[position]), kept, &taken[position])) return 1;
    }
    memcpy(outputs, taken, sizeof taken);
    handle->latest = !handle->latest;
    return 0;
}

/* The interface */

int ${name}_run(handle_t *handle, const ${name}_tensor *inputs, ${name}_tensor *outputs) {
    if (!handle) return 1;
    pthread_mutex_lock(&handle->turn);
    notice_fork(handle);
    handle->error[0] = 0;
    int status = 0;
    if (!outputs || (!inputs && ${NAME}_INPUT_COUNT > 0)) status = add_text(handle->error, "an array of tensors is NULL");
    for (int position = 0; position < ${NAME}_INPUT_COUNT && !status; position++)
        status = lend_input(handle, position, &inputs[position]);
    if (!status && (status = run_plans(handle, outputs))) {
        /* Nothing was unwound, so begin again. */
        free_memory(handle);
        lay_out(handle);
    }
    free_outputs(handle->outputs[!handle->latest]);
    pthread_mutex_unlock(&handle->turn);
    return status;
}

const char *${name}_error(const handle_t *handle) {
    return handle ? handle->error : open_error;
}

static int prepare_handle(handle_t *handle, const char *weights, int threads) {
    if (threads < 0) return add_text(open_error, "there cannot be %d threads", threads);
    threads = threads ? threads : count_cores();
    handle->threads = threads < MAX_THREADS ? threads : MAX_THREADS;
    handle->process = getpid();
    handle->turn = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;

    for (handle->plans = plan_sets; handle->plans->processor && !runs_here(handle->plans);) handle->plans++;
    if (!handle->plans->processor)
        return add_text(open_error, "this processor lacks instructions that %s has", handle->plans[-1].processor);

    if (!weights) return add_text(open_error, "the path of the weights is NULL");
    int file = open(weights, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return add_text(open_error, "cannot open %s: %s", weights, strerror(errno));
    int status = map_weights(handle, file, weights);
    close(file);
    if (status) return status;

    if (!(handle->state = malloc(handle->plans->size * sizeof(word_t)))) return add_text(open_error, "there is not enough memory");
    lay_out(handle);
    start_workers(handle);
    return 0;
}

handle_t *${name}_open(const char *weights, int threads) {
    open_error[0] = 0;
    handle_t *handle = mmap(NULL, sizeof *handle, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (handle == MAP_FAILED) {
        add_text(open_error, "there is not enough memory");
        return NULL;
    }
    if (!prepare_handle(handle, weights, threads)) return handle;
    ${name}_close(handle);
    return NULL;
}

void ${name}_close(handle_t *handle) {
    if (!handle) return;
    stop_workers(handle);
    if (handle->state) free_memory(handle);
    free(handle->state);
    free_outputs(handle->outputs[handle->latest]);
    if (handle->weights) munmap((void *)handle->weights, WEIGHT_BYTES);
    munmap(handle, sizeof *handle);
}

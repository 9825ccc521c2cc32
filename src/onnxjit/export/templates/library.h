/* ${notice}

${ports}

   Serves ${serves}. */

#ifndef ${NAME}_H
#define ${NAME}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ${name} ${name};

/* Dense, in row-major order. `type` is ONNX's code, such as 1 for float or 7 for int64.
   An element of under a byte, such as a bool or an int4, has a byte to itself, and lies in the low bits. */
typedef struct { void *data; int32_t type; int32_t rank; const int64_t *shape; } ${name}_tensor;

/* What the model states of an input or an output. A rank or a size of -1 is open. */
typedef struct { const char *name; int32_t type; int32_t rank; const int64_t *shape; } ${name}_port;

enum { ${NAME}_INPUT_COUNT = ${input_count}, ${NAME}_OUTPUT_COUNT = ${output_count} };
extern const ${name}_port ${name}_inputs[], ${name}_outputs[];

/* NULL on failure. `threads` counts the caller, and 0 is one for each core. */
${name} *${name}_open(const char *weights, int threads);

/* 0 on success. Inputs are only read. Outputs are the handle's, and live until its next run has succeeded, so they
   may be that run's inputs. A handle does one run at a time, and is as good after a failure as before. */
int ${name}_run(${name} *handle, const ${name}_tensor *inputs, ${name}_tensor *outputs);

/* Why the handle's last run failed. With NULL: why this thread's last open did. */
const char *${name}_error(const ${name} *handle);

void ${name}_close(${name} *handle);

#ifdef __cplusplus
}
#endif
#endif

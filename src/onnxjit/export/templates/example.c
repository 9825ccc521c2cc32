/* ${notice} */

#include <stdio.h>

#include "${name}.h"

/* These have the first example's shapes. All but the smallest hold zeros. */
${example_arrays}

int main(int argc, char **argv) {
    ${name} *opened = ${name}_open(argc > 1 ? argv[1] : "${name}.weights", 0);
    const ${name}_tensor given[] = {
${example_tensors}
    };
    ${name}_tensor results[${NAME}_OUTPUT_COUNT];

    if (!opened || ${name}_run(opened, given, results)) {
        fprintf(stderr, "%s\n", ${name}_error(opened));
        ${name}_close(opened);
        return 1;
    }
    for (int i = 0; i < ${NAME}_OUTPUT_COUNT; i++) {
        int64_t count = 1;
        printf("%s: [", ${name}_outputs[i].name);
        for (int axis = 0; axis < results[i].rank; axis++) {
            printf(axis ? ",%lld" : "%lld", (long long)results[i].shape[axis]);
            count *= results[i].shape[axis];
        }
        printf("]");
        for (int j = 0; j < count && j < 4 && results[i].type == 1; j++) printf(" %.9g", ((float *)results[i].data)[j]);
        printf("\n");
    }
    ${name}_close(opened);
    return 0;
}

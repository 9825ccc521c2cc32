/* Runs an exported model on each feed, and prints each output's type, rank, shape and elements in binary. */

#include <stdio.h>

#include "model.h"

#include "feeds.h"

int main(void) {
    model *opened = model_open("model.weights", 1);
    for (unsigned feed = 0; feed < sizeof feeds / sizeof *feeds; feed++) {
        model_tensor outputs[MODEL_OUTPUT_COUNT];
        if (!opened || model_run(opened, feeds[feed], outputs)) return puts(model_error(opened)), 1;
        for (model_tensor *output = outputs; output < outputs + MODEL_OUTPUT_COUNT; output++) {
            int64_t count = 1;
            for (int axis = 0; axis < output->rank; axis++) count *= output->shape[axis];
            fwrite(&output->type, sizeof output->type, 1, stdout);
            fwrite(&output->rank, sizeof output->rank, 1, stdout);
            fwrite(output->shape, sizeof *output->shape, output->rank, stdout);
            fwrite(output->data, item_bytes[output->type], count, stdout);
        }
    }
    return 0;
}

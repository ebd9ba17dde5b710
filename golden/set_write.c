/* Makes goldens, and writes the files of a set. */
#include "common/checkpoint/json_file.h"
#include "common/checkpoint/output_file.h"
#include "golden/set.h"

#include <stdlib.h>
#include <string.h>

static json_t *files_to_json(const moe4_golden_source *source) {
    return json_pack("{ss si ss ss ss}", "checkpoint", source->checkpoint, "layer", source->layer,
                     "input", source->input, "variant", moe4_spec_variant(&source->spec)->name,
                     "operator", moe4_operators[source->spec.op]->name);
}

static json_t *make_entry(const moe4_golden_source *source, const moe4_device *device,
                          json_t *inputs, json_t *stages) {
    const moe4_case_spec *spec = &source->spec;
    const char *recipe =
        moe4_operators[spec->op]->takes_layer ? moe4_spec_variant(spec)->recipe->name : NULL;
    return json_pack("{ss so ss* ss ss ss sO sO sb}", "name", source->name,
                     source->checkpoint ? "files" : "case",
                     source->checkpoint ? files_to_json(source) : moe4_spec_to_json(spec), "recipe",
                     recipe, "profile", moe4_profiles[device->profile].name, "gpu", device->name,
                     "toolkit", device->toolkit, "inputs", inputs, "stages", stages, "tensors",
                     source->whole);
}

static moe4_status put_tensors(moe4_golden_set *set, const char *golden, const moe4_case *c,
                               const moe4_result *result) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_resolved_operand *operand = &result->operands[i];
        moe4_tensor tensor = {.dtype = operand->dtype,
                              .rank = operand->rank,
                              .data = c->inputs[i] ? c->inputs[i] : result->outputs[i]};
        char *name;
        if (!tensor.data)
            continue;
        if (asprintf(&name, "%s/%s", golden, operand->name) < 0)
            return MOE4_FAIL(MOE4_ERROR_MEMORY, "no memory for the name of a tensor");
        tensor.name = name;
        tensor.bytes = operand->bytes;
        memcpy(tensor.shape, operand->shape, sizeof operand->shape);
        moe4_status status = moe4_golden_set_add_tensor(set, &tensor);
        free(name);
        MOE4_TRY(status);
    }
    return MOE4_OK;
}

moe4_status moe4_golden_set_put(moe4_golden_set *set, const moe4_golden_source *source,
                                const moe4_device *device, const moe4_case *c,
                                const moe4_result *result) {
    json_t *inputs = NULL, *stages = NULL, *entry = NULL;
    moe4_status status = moe4_digest_inputs(c, &inputs);
    if (status == MOE4_OK)
        status = moe4_digest_stages(result, &stages);
    if (status == MOE4_OK && source->whole)
        status = put_tensors(set, source->name, c, result);
    if (status == MOE4_OK) {
        entry = make_entry(source, device, inputs, stages);
        if (entry)
            status = moe4_golden_set_add_entry(set, entry);
        else
            status = MOE4_FAIL(MOE4_ERROR_ARGUMENT, "a golden's name and paths must be UTF-8");
    }
    json_decref(entry);
    json_decref(stages);
    json_decref(inputs);
    return status;
}

/* A golden a line, so that a change to the set is easy to review. */
static moe4_status write_index(const json_t *entries, const char *path) {
    size_t count = json_array_size(entries);
    moe4_digest digest;
    moe4_output_file file;
    MOE4_TRY(moe4_golden_set_digest(entries, &digest));
    MOE4_TRY(moe4_output_open(path, &file));
    fprintf(file.stream,
            "{\"format\":\"%s\",\"version\":%d,\"count\":%zu,\"digest\":\"%s\",\"goldens\":[\n",
            MOE4_GOLDEN_FORMAT, MOE4_GOLDEN_FORMAT_VERSION, count, digest.text);
    for (size_t i = 0; i < count; i++) {
        if (json_dumpf(json_array_get(entries, i), file.stream, JSON_COMPACT) != 0) {
            moe4_output_discard(&file);
            return MOE4_FAIL(MOE4_ERROR_IO, "%s: cannot write the goldens", path);
        }
        fputs(i + 1 < count ? ",\n" : "\n", file.stream);
    }
    fputs("]}\n", file.stream);
    return moe4_output_commit(&file);
}

/* The tensors go first: until the index names them they are only spare. */
moe4_status moe4_golden_set_save(const moe4_golden_set *set, const char *folder) {
    moe4_path path;
    MOE4_TRY(moe4_join_path(folder, MOE4_GOLDEN_TENSORS, &path));
    if (set->tensor_count)
        MOE4_TRY(moe4_safetensors_write(path.text, set->tensors, set->tensor_count, NULL, 0));
    MOE4_TRY(moe4_join_path(folder, MOE4_GOLDEN_INDEX, &path));

    json_t *entries = json_array();
    int failed = 0;
    for (size_t i = 0; i < set->count; i++)
        failed |= json_array_append(entries, set->goldens[i].entry);
    moe4_status status = MOE4_OK;
    if (failed)
        status = MOE4_FAIL(MOE4_ERROR_MEMORY, "no memory for %s", path.text);
    else
        status = write_index(entries, path.text);
    json_decref(entries);
    return status;
}

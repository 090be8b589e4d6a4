/* What the tools share: a table of the modules whose code has run, and an output file. */
#ifndef COMMON_H
#define COMMON_H

#include "dr_api.h"
#include "drvector.h"
#include "hashtable.h"
#include <string.h>

/* One for each path, however often it is loaded. The addresses are those of its first time. */
typedef struct {
    uint id;
    module_data_t *data;
} module_t;

static drvector_t modules;
static hashtable_t modules_by_path;

static const char *path_of(const module_data_t *data) {
    const char *name = dr_module_preferred_name(data);
    return data->full_path != NULL && data->full_path[0] != '\0' ? data->full_path
           : name != NULL                                        ? name
                                                                 : "[unnamed]";
}

static void free_module(void *module) {
    dr_free_module_data(((module_t *)module)->data);
    dr_global_free(module, sizeof(module_t));
}

static void init_modules(void) {
    drvector_init(&modules, 16, false, free_module);
    hashtable_init_ex(&modules_by_path, 6, HASH_STRING, false, false, NULL, NULL, NULL);
}

static void free_modules(void) {
    hashtable_delete(&modules_by_path);
    drvector_delete(&modules);
}

/* NULL for code outside any module, such as a JIT's. */
static module_t *module_at(app_pc pc, size_t *offset) {
    module_data_t *data = dr_lookup_module(pc);
    if (data == NULL)
        return NULL;
    *offset = pc - data->start;
    hashtable_lock(&modules_by_path);
    module_t *module = hashtable_lookup(&modules_by_path, (void *)path_of(data));
    if (module == NULL) {
        module = dr_global_alloc(sizeof(module_t));
        *module = (module_t){modules.entries, data};
        drvector_append(&modules, module);
        hashtable_add(&modules_by_path, (void *)path_of(data), module);
    }
    hashtable_unlock(&modules_by_path);
    if (module->data != data)
        dr_free_module_data(data);
    return module;
}

/* A name stays one line of text: a control character becomes a question mark. */
static const char *printable(const char *text, char copy[MAXIMUM_PATH]) {
    size_t at = 0;
    for (; text[at] != '\0' && at < MAXIMUM_PATH - 1; at++)
        copy[at] = (byte)text[at] < ' ' || text[at] == 0x7f ? '?' : text[at];
    copy[at] = '\0';
    return copy;
}

typedef struct {
    const char *tool;
    char name[MAXIMUM_PATH];
    file_t file;
    bool failed;
} output_t;

/* Creates PREFIX.PROGRAM.PID.NUMBER.SUFFIX with the first free number: `execve` keeps the pid. */
static output_t create_output(const char *tool, const char *prefix, const char *suffix) {
    output_t out = {.tool = tool};
    char program[MAXIMUM_PATH];
    printable(dr_get_application_name(), program);
    for (int number = 0;; number++) {
        dr_snprintf(out.name, sizeof out.name, "%s.%.128s.%05d.%04d.%s", prefix, program,
                    dr_get_process_id(), number, suffix);
        out.file = dr_open_file(out.name, DR_FILE_WRITE_REQUIRE_NEW);
        out.failed = out.file == INVALID_FILE;
        if (!out.failed || !dr_file_exists(out.name))
            return out;
    }
}

static void put_bytes(output_t *out, const void *bytes, size_t size) {
    while (size > 0 && !out->failed) {
        ssize_t written = dr_write_file(out->file, bytes, size);
        out->failed = written <= 0;
        bytes = (const char *)bytes + written;
        size -= written;
    }
}

static void put(output_t *out, const char *format, ...) {
    char text[2 * MAXIMUM_PATH] = "";
    va_list arguments;
    va_start(arguments, format);
    dr_vsnprintf(text, sizeof text - 1, format, arguments);
    va_end(arguments);
    put_bytes(out, text, strlen(text));
}

static void finish_output(output_t *out) {
    char directory[MAXIMUM_PATH];
    if (out->file != INVALID_FILE)
        dr_close_file(out->file);
    if (!dr_get_current_directory(directory, sizeof directory))
        strncpy(directory, "...", sizeof directory);
    printable(directory, directory);
    if (out->failed)
        dr_printf("%s: cannot write %s/%s\nhelp: choose another directory with --output\n",
                  out->tool, directory, out->name);
    else
        dr_printf("%s: wrote %s/%s\n", out->tool, directory, out->name);
}

#endif

/* `--tool coverage`: the blocks that ran, in drcov's format. A block is noted as it is translated,
 * so running it costs nothing.
 *
 * The file has version 2, with one row for each module: many readers take no other version. */
#include "common.h"

/* The format has 16 bits for a module, and keeps this value for code outside any. */
#define NO_MODULE 0xffff

/* Each entry is the eight bytes that the file holds: offset, size and module. */
static drvector_t blocks;
static hashtable_t noted;

/* The default hash takes the low bits, and many modules have the same offsets. */
static uint hash_block(void *block) {
    return (ptr_uint_t)block * 0x9e3779b97f4a7c15 >> 32;
}

static dr_emit_flags_t on_block(void *context, void *tag, instrlist_t *list, bool for_trace,
                                bool translating) {
    instr_t *last = instrlist_last_app(list);
    if (for_trace || translating || last == NULL)
        return DR_EMIT_DEFAULT;
    app_pc start = dr_fragment_app_pc(tag), end = decode_next_pc(context, instr_get_app_pc(last));
    size_t offset;
    module_t *module = module_at(start, &offset);
    if (module == NULL || module->id >= NO_MODULE || offset > UINT_MAX || end <= start)
        return DR_EMIT_DEFAULT;

    uint64 size = end - start < USHRT_MAX ? end - start : USHRT_MAX;
    void *block = (void *)(offset | size << 32 | (uint64)module->id << 48);
    hashtable_lock(&noted);
    if (hashtable_add(&noted, block, block))
        drvector_append(&blocks, block);
    hashtable_unlock(&noted);
    return DR_EMIT_DEFAULT;
}

static void on_exit_event(void) {
    output_t out = create_output("coverage", "drcov", "proc.log");
    put(&out, "DRCOV VERSION: 2\nDRCOV FLAVOR: drcov-64\n");
    put(&out, "Module Table: version 2, count %u\n", modules.entries);
    put(&out, "Columns: id, base, end, entry, path\n");
    for (uint id = 0; id < modules.entries; id++) {
        const module_data_t *data = ((module_t *)modules.array[id])->data;
        char path[MAXIMUM_PATH];
        put(&out, "%3u, " PFX ", " PFX ", " PFX ", %s\n", id, data->start, data->end,
            data->entry_point, printable(path_of(data), path));
    }
    put(&out, "BB Table: %u bbs\n", blocks.entries);
    put_bytes(&out, blocks.array, blocks.entries * sizeof(void *));
    finish_output(&out);

    hashtable_delete(&noted);
    drvector_delete(&blocks);
    free_modules();
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id, (void)argc, (void)argv;
    init_modules();
    drvector_init(&blocks, 4096, false, NULL);
    hashtable_init_ex(&noted, 12, HASH_INTPTR, false, false, NULL, hash_block, NULL);
    dr_register_bb_event(on_block);
    dr_register_exit_event(on_exit_event);
}

// Decodes each instruction of a list, and encodes it again as the translator does when it must
// change an address. The test that builds this defines the list.
#include "ratel.h"

extern const unsigned char samples[][16];
extern const int sample_count;

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[])
{
    (void)id, (void)argc, (void)argv;
    void *thread = dr_get_current_drcontext();
    byte *pc = (byte *)0x10000000;
    for (int i = 0; i < sample_count; i++) {
        byte *code = (byte *)samples[i], again[32], *end = NULL;
        instr_t *instr = instr_create(thread);
        byte *next = decode_from_copy(thread, code, pc, instr);
        if (next != NULL && (instr_reads_memory(instr) || instr_writes_memory(instr))) {
            instr_set_raw_bits_valid(instr, false);
            end = instr_encode_to_copy(thread, instr, again, pc);
        }
        char text[65] = "-";
        for (byte *at = again; end != NULL && at < end; at++)
            dr_snprintf(text + 2 * (at - again), 3, "%02x", *at);
        dr_fprintf(STDERR, "%d %d %s\n", next == NULL ? 0 : (int)(next - code),
                   decode_sizeof(thread, code, NULL, NULL), text);
        instr_destroy(thread, instr);
    }
}

/* Linked into each of DynamoRIO's extensions, which are loaded as clients that do nothing. */
#include "dr_api.h"

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id, (void)argc, (void)argv;
}

// Three processes each add 50 to a counter in an LMDB database, which the first then prints.
#include <assert.h>
#include <lmdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static int add(const char *directory, int times) {
    MDB_env *environment;
    int count = 0;
    assert(!mdb_env_create(&environment) && !mdb_env_open(environment, directory, 0, 0600));
    for (int round = 0; round <= times; round++) {
        MDB_txn *transaction;
        MDB_dbi table;
        MDB_val key = {5, "count"}, value;
        unsigned flags = round == times ? MDB_RDONLY : 0;
        assert(!mdb_txn_begin(environment, NULL, flags, &transaction));
        assert(!mdb_dbi_open(transaction, NULL, 0, &table));
        if (!mdb_get(transaction, table, &key, &value)) memcpy(&count, value.mv_data, sizeof count);
        if (round < times) {
            count++;
            assert(!mdb_put(transaction, table, &key, &(MDB_val){sizeof count, &count}, 0));
        }
        assert(!mdb_txn_commit(transaction));
    }
    mdb_env_close(environment);
    return count;
}

int main(int argc, char **argv) {
    assert(argc == 2);
    // LMDB's own processes race while the last closes the database and another opens it.
    MDB_env *held;
    int go[2], status;
    assert(!pipe(go));
    for (int child = 0; child < 3; child++) {
        if (fork() == 0) _exit(read(go[0], &status, 1) != 1 || add(argv[1], 50) < 50);
    }
    assert(!mdb_env_create(&held) && !mdb_env_open(held, argv[1], 0, 0600));
    assert(write(go[1], "...", 3) == 3);
    while (wait(&status) > 0) assert(status == 0);
    mdb_env_close(held);
    printf("%d\n", add(argv[1], 0));
    return 0;
}

-- A profile, version 1. Times are nanoseconds since the start of the run.
-- Profiles of earlier releases lack the tables and columns that are marked as newer.

CREATE TABLE run (
    command TEXT NOT NULL,
    backend TEXT NOT NULL,
    sgx INTEGER NOT NULL,
    is_debug INTEGER NOT NULL,       -- a release image shows only what the host sees
    allows_exitless INTEGER NOT NULL,
    epc_bytes INTEGER,               -- this machine's, if it has any
    sees_epc_paging INTEGER NOT NULL,
    sample_interval INTEGER NOT NULL, -- of a thread's CPU time
    state TEXT NOT NULL,             -- recording, finishing or finished
    duration INTEGER NOT NULL,
    lost_events INTEGER NOT NULL,    -- until it is finished, also those not yet written
    wait_status INTEGER              -- the first process's
);

-- A process's first thread has its id, and begins before its enclave is built.
CREATE TABLE threads (
    id INTEGER PRIMARY KEY,
    pid INTEGER NOT NULL,
    tid INTEGER NOT NULL,
    start INTEGER NOT NULL,
    end INTEGER,
    setup INTEGER,                   -- the time to start, to end, and to begin another program
    last_aex INTEGER,                -- after its last call
    late_answers INTEGER,            -- exitless calls for which it had to exit after all
    loading INTEGER,                 -- newer: the part of `setup` that began another program
    role TEXT                        -- newer: coordinator or service, for a thread of Ratel's own
);
CREATE INDEX threads_by_pid ON threads (pid);

-- A thread enters the enclave for its whole life, and parks during its OCALLs.
CREATE VIEW ecalls AS SELECT id AS thread, start, end FROM threads;

CREATE TABLE programs (pid INTEGER NOT NULL, path TEXT NOT NULL);

CREATE TABLE places (
    id INTEGER PRIMARY KEY,
    module TEXT NOT NULL,            -- empty for generated code, or `(perf map)` if one names it
    address INTEGER NOT NULL,        -- as in the module's symbol table
    function TEXT NOT NULL,          -- without a symbol, MODULE+START
    source TEXT                      -- FILE:LINE
);

-- Those of one thread are in their order.
CREATE TABLE ocalls (
    id INTEGER PRIMARY KEY,
    thread INTEGER NOT NULL,
    start INTEGER NOT NULL,
    end INTEGER,                     -- NULL if it never returned
    name TEXT NOT NULL,              -- a system call, or with a capital, a service of the host's
    cause TEXT,                      -- the program's call or fault that led to it, if that is another
    place INTEGER,                   -- the first frame above the C library, or in a perf map
    result INTEGER,
    bytes INTEGER NOT NULL,
    aex INTEGER NOT NULL,            -- since the thread's call before
    exitless INTEGER NOT NULL,
    target INTEGER                   -- newer: what that call works on
);

-- Newer. Each process has its own ids, so one file may have several.
CREATE TABLE targets (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,              -- encrypted file, file, path, device, pipe or socket
    name TEXT NOT NULL,              -- relative if it is below the run's working directory
    appends INTEGER NOT NULL,        -- it was opened with O_APPEND
    syncs INTEGER NOT NULL           -- or with O_SYNC or O_DSYNC
);

-- Newer: the program's own calls and faults, summed. Here 0 stands for no place, target or detail.
CREATE TABLE tallies (
    pid INTEGER NOT NULL,
    name TEXT NOT NULL,              -- a system call, page fault, shared page, code write, code change
                                     -- or profiling itself
    place INTEGER NOT NULL,
    target INTEGER NOT NULL,
    detail INTEGER NOT NULL,         -- the child's id, or the number of a shared page in its file
    count INTEGER NOT NULL,          -- 0 in a row that only gives a fault's place
    bytes INTEGER NOT NULL,          -- moved, mapped or given up
    time INTEGER NOT NULL,           -- inside and outside, with any waiting; 0 on SGX1
    PRIMARY KEY (pid, name, place, target, detail)
) WITHOUT ROWID;

-- For each Sleep that another thread ended.
CREATE TABLE wakeups (ocall INTEGER PRIMARY KEY, waker INTEGER NOT NULL, time INTEGER NOT NULL);

-- Accepted by the process since its last row, and removed or closed by this call.
CREATE TABLE pages (ocall INTEGER PRIMARY KEY, added INTEGER NOT NULL, removed INTEGER NOT NULL);

CREATE TABLE samples (
    thread INTEGER NOT NULL,
    time INTEGER NOT NULL,
    state TEXT NOT NULL,             -- program, translator or runtime
    stack TEXT NOT NULL,             -- a JSON array of places, from the pc outwards
    cause TEXT,                      -- newer: these three are as in `tallies`
    place INTEGER,
    target INTEGER
);

-- The enclave's pages that were touched in the interval that ends at this time.
CREATE TABLE working_set (pid INTEGER NOT NULL, time INTEGER NOT NULL, bytes INTEGER NOT NULL);

-- For the whole machine, since the row before.
CREATE TABLE epc_paging (time INTEGER NOT NULL, paged_in INTEGER NOT NULL, paged_out INTEGER NOT NULL);

-- What the manifest and the policies allow. It is written at the end.
CREATE TABLE allowed (
    kind TEXT NOT NULL,              -- call, read, write, execute; or trusted, plain, encrypted
    rule TEXT NOT NULL,
    is_used INTEGER NOT NULL
);

-- Newer: what is slow on hardware, over all processes. It is written at the end.
CREATE TABLE costs (name TEXT NOT NULL, count INTEGER NOT NULL);

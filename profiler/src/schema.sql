-- A profile, version 1. Times are nanoseconds since the start of the run.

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
    late_answers INTEGER             -- exitless calls for which it had to exit after all
);
CREATE INDEX threads_by_pid ON threads (pid);

-- A thread enters the enclave for its whole life, and parks during its OCALLs.
CREATE VIEW ecalls AS SELECT id AS thread, start, end FROM threads;

CREATE TABLE programs (pid INTEGER NOT NULL, path TEXT NOT NULL);

CREATE TABLE places (
    id INTEGER PRIMARY KEY,
    module TEXT NOT NULL,            -- empty for generated code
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
    cause TEXT,                      -- the program's call that led to it, if that is another
    place INTEGER,                   -- the first frame above the C library
    result INTEGER,
    bytes INTEGER NOT NULL,
    aex INTEGER NOT NULL,            -- since the thread's call before
    exitless INTEGER NOT NULL
);

-- For each Sleep that another thread ended.
CREATE TABLE wakeups (ocall INTEGER PRIMARY KEY, waker INTEGER NOT NULL, time INTEGER NOT NULL);

-- Accepted by the process since its last row, and removed or closed by this call.
CREATE TABLE pages (ocall INTEGER PRIMARY KEY, added INTEGER NOT NULL, removed INTEGER NOT NULL);

CREATE TABLE samples (
    thread INTEGER NOT NULL,
    time INTEGER NOT NULL,
    state TEXT NOT NULL,             -- program, translator or runtime
    stack TEXT NOT NULL              -- a JSON array of places, from the pc outwards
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

-- What is slow on hardware, over all processes. It is written at the end, and older profiles lack it.
CREATE TABLE costs (name TEXT NOT NULL, count INTEGER NOT NULL);

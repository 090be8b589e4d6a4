#ifndef _RUNS_H_
#define _RUNS_H_ 1

/* What dispatch is to enter for the next tag, unless DynamoRIO must translate that. */
fragment_t *
runs_enter(dcontext_t *dcontext, fragment_t *wrapper);

/* For a monitor's report on the next tag: the kind of branch, and where it is, or NULL. */
bool
runs_last_branch(dcontext_t *dcontext, uint *link_flags, app_pc *source);

/* Part of a flush. */
void
runs_invalidate(app_pc start, app_pc end);

/* Part of a reset. */
void
runs_clear(void);

void
runs_exit(void);

/* Takes a thread that a signal has stopped in a run to dispatch. Says whether the signal
 * was a fault of the program's, and has been dealt with.
 */
bool
runs_take_signal(dcontext_t *dcontext, int sig, void *siginfo, void *ucontext);

#endif

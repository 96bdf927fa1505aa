/*
 * Starts the Go runtime inside a program that knows nothing of it.
 *
 * Left to itself, the runtime would take over several signals, unblock others
 * (so that sigwait would never see SIGCHLD), read the environment as it was at
 * exec, and raise the limit on open files. The Makefile therefore removes its
 * constructor and exposes two of its symbols, under the names below.
 */
#include <elf.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "core/calls.h"

struct go_signal {
	int32_t flags;
	const char *name;
	intptr_t name_length;
};

extern struct go_signal farwire_go_sigtable[65]; /* runtime.sigtable */
extern void farwire_go_start(long argc, char **argv);

static int is_named(int signal, const char *name)
{
	const struct go_signal *entry = &farwire_go_sigtable[signal];

	return entry->name_length > (intptr_t)strlen(name) && !strncmp(entry->name, name, strlen(name));
}

/* The runtime leaves alone a signal that has no flags. Memory faults must be able to reach the shim's handler. */
static int disown_signals(void)
{
	enum { GLIBC_CANCEL = 32, GLIBC_SETXID = 33 }; /* every thread must take these */
	enum { GO_LEAVES_HANDLER = 1 << 4, GO_UNBLOCKS = 1 << 7 }; /* runtime._SigDefault and _SigUnblock */

	if (!is_named(1, "SIGHUP") || !is_named(17, "SIGCHLD") || !(farwire_go_sigtable[SIGSEGV].flags & GO_UNBLOCKS))
		return -1;
	for (int signal = 1; signal < 65; signal++)
		if (signal != GLIBC_CANCEL && signal != GLIBC_SETXID)
			farwire_go_sigtable[signal].flags = signal == SIGSEGV || signal == SIGBUS ? GO_LEAVES_HANDLER | GO_UNBLOCKS : 0;
	return 0;
}

static struct fw_shared *shared;

struct thread {
	void *(*run)(void *);
	void *argument;
};

static void *run_thread(void *given)
{
	struct thread thread = *(struct thread *)given;

	shared->thread_begins();
	free(given);
	void *result = thread.run(thread.argument);
	shared->thread_ends();
	return result;
}

/* The Makefile sends the runtime's calls here, so that the shim can tell its threads from the program's. */
__typeof__(pthread_create) __real_pthread_create, __wrap_pthread_create;

int __wrap_pthread_create(pthread_t *id, const pthread_attr_t *attr, void *(*run)(void *), void *argument)
{
	struct thread *thread = malloc(sizeof *thread);

	if (!thread)
		return EAGAIN;
	*thread = (struct thread){ run, argument };
	int error = __real_pthread_create(id, attr, run_thread, thread);
	if (error)
		free(thread);
	return error;
}

/* Returns what a new process finds on its stack: arguments, environment and auxiliary vector. */
static char **new_process_vector(void)
{
	static const unsigned long wanted[] = { AT_PAGESZ, AT_HWCAP, AT_HWCAP2, AT_SECURE, AT_SYSINFO_EHDR };
	size_t variables = 0;

	while (environ && environ[variables])
		variables++;
	char **vector = calloc(variables + 2 * sizeof wanted / sizeof *wanted + 8, sizeof *vector), **next = vector;
	if (!vector)
		return NULL;

	*next++ = "farwire";
	*next++ = NULL;
	*next++ = "GODEBUG=asyncpreemptoff=1"; /* preemption would need SIGURG */
	for (size_t i = 0; i < variables; i++) {
		/* Settings such as GOGC are meant for the program, if it too is in Go. */
		if (strncmp(environ[i], "GO", 2) && (*next = strdup(environ[i])))
			next++;
	}
	*next++ = NULL;
	for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++) {
		*next++ = (char *)wanted[i];
		*next++ = (char *)getauxval(wanted[i]);
	}
	return vector;
}

fw_start_fn farwire_start;

const char *farwire_start(struct fw_calls *calls, struct fw_shared *with_shim)
{
	shared = with_shim;
	if (disown_signals())
		return "it was built by a Go release whose signal table has an unknown layout";
	char **vector = new_process_vector();
	if (!vector)
		return "out of memory";
	farwire_go_start(1, vector);
#define X(name, parameters) calls->name = fw_##name;
	FW_CALLS(X)
#undef X
	return NULL;
}

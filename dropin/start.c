/*
 * Starts the Go runtime inside a program that knows nothing of it.
 *
 * Left to itself, the runtime would take over several signals, unblock others
 * (so that sigwait would never see SIGCHLD), read the environment as it was at
 * exec, and raise the limit on open files. The Makefile therefore removes its
 * constructor and exposes two of its symbols, under the names below.
 */
#include <elf.h>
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

/* The runtime leaves alone a signal that has no flags. */
static int disown_signals(void)
{
	enum { GLIBC_CANCEL = 32, GLIBC_SETXID = 33 }; /* every thread must take these */

	if (!is_named(1, "SIGHUP") || !is_named(17, "SIGCHLD"))
		return -1;
	for (int signal = 1; signal < 65; signal++)
		if (signal != GLIBC_CANCEL && signal != GLIBC_SETXID)
			farwire_go_sigtable[signal].flags = 0;
	return 0;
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

const char *farwire_start(struct fw_calls *calls)
{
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

/*
 * A process ends with its last thread, but the core's never end. So once the
 * first thread has left by pthread_exit, one more waits for the program's others.
 */
#include <stdio.h>

#include "shim.h"

#define CHECK_EVERY_MICROSECONDS 20000

THREAD_LOCAL bool is_core_thread;

static atomic_long begun, ended; /* threads of the core */
static atomic_bool first_has_left, waiting;
static pthread_key_t first_thread;

void core_thread_begins(void)
{
	is_core_thread = true;
	begun++;
}

void core_thread_ends(void)
{
	ended++;
}

/* The kernel counts the first thread for as long as the process lives. */
static long count_threads(void)
{
	FILE *status = fopen("/proc/self/status", "re");
	long count = -1;
	char line[256];

	while (status && fgets(line, sizeof line, status) && sscanf(line, "Threads: %ld", &count) != 1)
		;
	if (status)
		fclose(status);
	return count;
}

static void *await_last_thread(void *unused)
{
	for (;; usleep(CHECK_EVERY_MICROSECONDS)) {
		/* In this order, a thread of the core that comes or goes meanwhile is taken for the program's. */
		long ours = begun, all = count_threads();

		if (all == ours - ended + 2)
			exit(0);
	}
	return NULL;
}

void end_with_last_thread(void)
{
	sigset_t all, mask;
	pthread_t thread;

	if (!first_has_left || !core_loaded || atomic_exchange(&waiting, true))
		return;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &mask);
	pthread_create(&thread, NULL, await_last_thread, NULL);
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
}

static void first_thread_leaves(void *unused)
{
	first_has_left = true;
	end_with_last_thread();
}

static void become_first_thread(void)
{
	begun = ended = 0;
	first_has_left = waiting = false;
	pthread_setspecific(first_thread, &first_thread);
}

__attribute__((constructor)) static void watch_first_thread(void)
{
	if (pthread_key_create(&first_thread, first_thread_leaves))
		return;
	become_first_thread();
	pthread_atfork(NULL, NULL, become_first_thread);
}

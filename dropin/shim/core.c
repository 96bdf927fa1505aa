/* Loads the Go core, and sees it through fork and exit. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <time.h>

#include "shim.h"

#define CORE_FILE "libfarwire-core.so"
#define EXIT_SECONDS 2

struct fw_calls core;
atomic_bool core_loaded;
struct fw_shared shared;
THREAD_LOCAL volatile int in_core;

static THREAD_LOCAL bool thread_ready;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static unsigned int loads; /* in this process and its ancestors */
static bool load_failed;
static pid_t owner;

static const char *find_core(char *path, size_t size)
{
	Dl_info self;

	if (!dladdr(&core, &self) || !strrchr(self.dli_fname, '/'))
		return "the shim cannot find its own file";
	int directory = strrchr(self.dli_fname, '/') - self.dli_fname;
	snprintf(path, size, "%.*s/" CORE_FILE, directory, self.dli_fname);
	return NULL;
}

/*
 * A forked child inherits a runtime whose threads are gone, so it needs a second
 * one. The loader gives that only for another file under another name.
 */
static const char *open_copy(const char *path, void **library)
{
	char name[PATH_MAX];
	ssize_t copied = -1;
	int from = open(path, O_RDONLY | O_CLOEXEC);
	int to = from < 0 ? -1 : memfd_create(CORE_FILE, MFD_CLOEXEC);

	while (to >= 0 && (copied = sendfile(to, from, NULL, INT_MAX)) > 0)
		;
	const char *problem = copied ? strerror(errno) : NULL;
	if (!problem) {
		int length = snprintf(name, sizeof name, "/proc/thread-self/fd/");
		for (unsigned int i = 0; i < loads && length < PATH_MAX / 2; i++)
			name[length++] = '/';
		snprintf(name + length, sizeof name - length, "%d", to);
		if (!(*library = dlopen(name, RTLD_NOW | RTLD_LOCAL)))
			problem = dlerror();
	}
	close(from);
	close(to);
	return problem;
}

static void after_fork_in_child(void)
{
	int saved = errno;

	loading = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	forget_regions();
	if (atomic_exchange(&core_loaded, false))
		close_device_fds();
	errno = saved;
}

static const char *prepare_shared(void)
{
	sem_t *semaphores[] = { &shared.exit_begun, &shared.exit_done, &shared.loss_begun, &shared.loss_done };

	for (size_t i = 0; i < LENGTH(semaphores); i++)
		sem_init(semaphores[i], 0, 0);
	shared.thread_begins = core_thread_begins;
	shared.thread_ends = core_thread_ends;
	if (shared.ranges)
		return NULL;
	/* Not from malloc, whose thresholds so large a block would move. */
	size_t size = FW_MAX_REGIONS * sizeof *shared.ranges + FW_MAX_PATCHES * sizeof *shared.patches;
	void *tables = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (tables == MAP_FAILED)
		return strerror(errno);
	shared.ranges = tables;
	shared.patches = (struct fw_patch *)(shared.ranges + FW_MAX_REGIONS);
	watch_allocator();
	return NULL;
}

static const char *start_core(void)
{
	char path[PATH_MAX];
	void *library = NULL;
	struct rlimit files;
	const char *problem = find_core(path, sizeof path);

	if (problem)
		return problem;
	if (loads)
		problem = open_copy(path, &library);
	else if (!(library = dlopen(path, RTLD_NOW | RTLD_LOCAL)))
		problem = dlerror();
	if (problem)
		return problem;
	if (!loads++)
		pthread_atfork(NULL, NULL, after_fork_in_child);

	fw_start_fn *start = dlsym(library, "farwire_start");
	if (!start)
		return dlerror();
	getrlimit(RLIMIT_NOFILE, &files);
	relay_signals();
	if ((problem = prepare_shared()) || (problem = start(&core, &shared)))
		return problem;
	core.init(device_guid(), &shared);
	setrlimit(RLIMIT_NOFILE, &files); /* Go has raised it, which would break select() */
	owner = getpid();
	return NULL;
}

static int load_core(void)
{
	sigset_t all, mask;
	int cancel_state;

	/* The core's threads inherit this mask, so the program's signals never go to them. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &mask);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&loading);
	if (!core_loaded && !load_failed) {
		const char *problem = start_core();
		if (problem)
			fprintf(stderr, "farwire: cannot load " CORE_FILE ": %s\n", problem);
		load_failed = problem;
		core_loaded = !problem;
		end_with_last_thread();
	}
	pthread_mutex_unlock(&loading);
	pthread_setcancelstate(cancel_state, NULL);
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	return core_loaded ? 0 : -1;
}

int enter_core(void)
{
	if (!thread_ready && provide_signal_stack())
		return -1;
	thread_ready = true;
	in_core++;
	if (core_loaded || !load_core())
		return 0;
	leave_core();
	return -1;
}

void leave_core(void)
{
	if (!--in_core && deferred_signals)
		deliver_deferred_signals();
}

/*
 * Lets the device send its last acknowledgements and disconnect, as the kernel
 * would for us. This may run in a signal handler, so a thread of the core does
 * the work. A child of vfork shares our memory, but not our process ID.
 */
__attribute__((destructor)) void finish(void)
{
	static atomic_int finished_in;
	struct timespec deadline;

	if (!core_loaded || owner != getpid() || atomic_exchange(&finished_in, owner) == owner)
		return;
	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec += EXIT_SECONDS;
	sem_post(&shared.exit_begun);
	while (sem_timedwait(&shared.exit_done, &deadline) && errno == EINTR)
		;
}

/* AddressSanitizer would refuse to start behind a preloaded library, though we pass on every call to its allocator. */
const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}

void _exit(int status)
{
	finish();
	for (;;)
		syscall(SYS_exit_group, status);
}

void _Exit(int status)
{
	_exit(status);
}

/*
 * Completion channels, asynchronous events and CM channels are each an eventfd
 * that counts the events queued in the core. A program can poll it or make it
 * non-blocking, and waits in an ordinary read that signals interrupt as usual.
 */
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "shim.h"

#define EVENT_FD_FLAGS (EFD_SEMAPHORE | EFD_CLOEXEC)

static atomic_uchar kinds[1 << 20]; /* by descriptor */
static atomic_int highest = -1;

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, renew_event_fds);
}

int new_event_fd(enum event_fd_kind kind)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int fd = eventfd(0, EVENT_FD_FLAGS);

	if (fd < 0)
		return -1;
	if (fd >= (int)LENGTH(kinds)) {
		close(fd);
		return as_minus_one(EMFILE);
	}
	pthread_once(&once, watch_forks);
	kinds[fd] = kind;
	for (int seen = highest; seen < fd && !atomic_compare_exchange_weak(&highest, &seen, fd);)
		;
	return fd;
}

/* The number may have been reused behind our back, after close_range or by dup2. */
static bool is_anonymous(int fd)
{
	struct stat status;
	int saved = errno;
	bool anonymous = !syscall(SYS_fstat, fd, &status) && !(status.st_mode & S_IFMT);

	errno = saved;
	return anonymous;
}

enum event_fd_kind event_fd_kind(int fd)
{
	return fd >= 0 && fd <= highest && kinds[fd] && is_anonymous(fd) ? kinds[fd] : NOT_OURS;
}

/* Returns whether fd was a CM channel. */
bool forget_event_fd(int fd)
{
	return fd >= 0 && fd <= highest && kinds[fd] && atomic_exchange(&kinds[fd], NOT_OURS) == CM_EVENTS;
}

/* Gives a forked child counters of its own, so that it takes none of its parent's events. */
void renew_event_fds(void)
{
	int saved = errno;

	for (int fd = 0; fd <= highest; fd++) {
		if (event_fd_kind(fd) == NOT_OURS)
			continue;
		int fresh = eventfd(0, EVENT_FD_FLAGS | (fcntl(fd, F_GETFL) & O_NONBLOCK));
		if (fresh >= 0) {
			dup3(fresh, fd, O_CLOEXEC);
			close(fresh);
		}
	}
	errno = saved;
}

/*
 * Takes one from the count, and returns 0 or an errno. The core may yet answer
 * EAGAIN, if the event's object has just been destroyed; the caller then waits again.
 */
int await_event(int fd)
{
	eventfd_t one;

	return eventfd_read(fd, &one) ? errno : 0;
}

void acknowledge(pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *count, unsigned int events)
{
	pthread_mutex_lock(mutex);
	*count += events;
	pthread_cond_signal(cond);
	pthread_mutex_unlock(mutex);
}

void await_acknowledgements(pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *count, uint32_t reported)
{
	pthread_mutex_lock(mutex);
	while (reported && (int32_t)(reported - *count) > 0)
		pthread_cond_wait(cond, mutex);
	pthread_mutex_unlock(mutex);
}

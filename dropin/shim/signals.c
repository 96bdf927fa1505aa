/*
 * Keeps the program's signal handlers away from Go code.
 *
 * A handler cannot run on a goroutine's small stack, and one that interrupted the
 * core could not safely exit, jump away or use verbs. So once the core is loaded,
 * each handler is reached through relay(), which puts a signal off until the
 * thread leaves the core, much as the kernel does during a system call.
 */
#include <sys/mman.h>
#include <sys/syscall.h>

#include "shim.h"

/* The program's handlers run on this too, so it is large. Only touched pages cost anything. */
#define STACK_SIZE (2 << 20)
#define GUARD_SIZE (64 << 10)
#define RELAY_FLAGS (SA_SIGINFO | SA_ONSTACK | SA_RESETHAND)

typedef void handler_fn(int, siginfo_t *, void *);

THREAD_LOCAL volatile uint64_t deferred_signals;

static atomic_bool relaying;
static struct {
	handler_fn *_Atomic handler;
	atomic_int flags;
} wanted[NSIG];

static int next_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	return NEXT(sigaction)(number, action, old);
}

/* dlsym is not safe in a signal handler, where sigaction may first be called. */
__attribute__((constructor)) static void find_sigaction(void)
{
	next_sigaction(SIGHUP, NULL, NULL);
}

static bool is_fault(int number, const siginfo_t *info)
{
	return info->si_code > 0 && (number == SIGSEGV || number == SIGBUS || number == SIGFPE ||
				     number == SIGILL || number == SIGTRAP || number == SIGSYS);
}

/* Leaves the signal pending, and blocked in the interrupted context. */
static void defer(int number, siginfo_t *info, ucontext_t *context)
{
	int saved = errno;
	sigset_t only;

	sigemptyset(&only);
	sigaddset(&only, number);
	pthread_sigmask(SIG_BLOCK, &only, NULL); /* for SA_NODEFER */
	sigaddset(&context->uc_sigmask, number);
	__atomic_fetch_or(&deferred_signals, 1ull << (number - 1), __ATOMIC_RELAXED);
	syscall(SYS_rt_tgsigqueueinfo, getpid(), syscall(SYS_gettid), number, info);
	errno = saved;
}

static bool is_about_memory(int number)
{
	return number == SIGSEGV || number == SIGBUS;
}

/* Returns whether the device had touched a region's lost page, and may now go on. */
static bool mend_fault(int number, const siginfo_t *info)
{
	int saved = errno;
	bool mended = is_about_memory(number) && is_fault(number, info) && patch_fault(info);

	errno = saved;
	return mended;
}

static void relay(int number, siginfo_t *info, void *context)
{
	if (mend_fault(number, info))
		return;
	if (in_core && !is_fault(number, info)) {
		defer(number, info, context);
		return;
	}
	if (wanted[number].flags & SA_RESETHAND)
		next_sigaction(number, &(struct sigaction){ .sa_handler = SIG_DFL }, NULL);
	wanted[number].handler(number, info, context);
}

void deliver_deferred_signals(void)
{
	uint64_t deferred = __atomic_exchange_n(&deferred_signals, 0, __ATOMIC_RELAXED);
	sigset_t set;

	sigemptyset(&set);
	for (int number = 1; deferred; number++, deferred >>= 1)
		if (deferred & 1)
			sigaddset(&set, number);
	pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

/*
 * Stands in for the default action of the usual ways to end a program. A peer that
 * is not Farwire has no lifeline, and hears of the end only if we disconnect first.
 */
static void disconnect_and_die(int number, siginfo_t *info, void *context)
{
	if (mend_fault(number, info))
		return;
	if (!in_core && !is_core_thread) {
		finish();
	} else if (number != SIGABRT && !is_about_memory(number)) { /* which would not wait */
		defer(number, info, context);
		return;
	}
	next_sigaction(number, &(struct sigaction){ .sa_handler = SIG_DFL }, NULL);
	if (!is_fault(number, info)) /* a fault comes again, with the program's own context */
		raise(number);
}

static bool needs_relay(const struct sigaction *action)
{
	return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN && action->sa_sigaction != relay &&
	       action->sa_sigaction != disconnect_and_die;
}

static bool would_end_us(int number, const struct sigaction *action)
{
	bool sent = number == SIGHUP || number == SIGINT || number == SIGQUIT || number == SIGTERM || number == SIGABRT;

	return action->sa_handler == SIG_DFL && (is_about_memory(number) || (sent && getpid() != 1)); /* init ignores them */
}

int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction relayed;

	if (!relaying || number < 1 || number >= NSIG)
		return next_sigaction(number, action, old);

	handler_fn *old_handler = wanted[number].handler;
	int old_flags = wanted[number].flags;
	if (action && would_end_us(number, action)) {
		wanted[number].flags = action->sa_flags;
		relayed = (struct sigaction){ .sa_sigaction = disconnect_and_die, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER };
		action = &relayed;
	} else if (action && needs_relay(action)) {
		wanted[number].flags = action->sa_flags;
		wanted[number].handler = action->sa_sigaction;
		relayed = *action;
		relayed.sa_sigaction = relay;
		relayed.sa_flags = (action->sa_flags & ~RELAY_FLAGS) | SA_SIGINFO | SA_ONSTACK;
		action = &relayed;
	}
	if (next_sigaction(number, action, old))
		return -1;
	if (old && old->sa_sigaction == relay) {
		old->sa_sigaction = old_handler;
		old->sa_flags = (old->sa_flags & ~RELAY_FLAGS) | (old_flags & RELAY_FLAGS);
	} else if (old && old->sa_sigaction == disconnect_and_die) {
		*old = (struct sigaction){ .sa_handler = SIG_DFL, .sa_flags = old_flags };
	}
	return 0;
}

void relay_signals(void)
{
	struct sigaction action;

	relaying = true;
	for (int number = 1; number < NSIG; number++)
		if (!next_sigaction(number, NULL, &action) && (needs_relay(&action) || would_end_us(number, &action)))
			sigaction(number, &action, NULL);
}

/* libc's own versions of these would go past our sigaction. */

static sighandler_t set_handler(int number, sighandler_t handler, int flags)
{
	struct sigaction action = { .sa_handler = handler, .sa_flags = flags }, old;

	if (handler == SIG_ERR)
		return errno = EINVAL, SIG_ERR;
	return sigaction(number, &action, &old) ? SIG_ERR : old.sa_handler;
}

sighandler_t signal(int number, sighandler_t handler)
{
	return relaying ? set_handler(number, handler, SA_RESTART) : NEXT(signal)(number, handler);
}

sighandler_t sysv_signal(int number, sighandler_t handler)
{
	return set_handler(number, handler, SA_RESETHAND | SA_NODEFER);
}

sighandler_t __sysv_signal(int number, sighandler_t handler)
{
	return sysv_signal(number, handler);
}

static pthread_key_t stack_key;

static void free_signal_stack(void *mapping)
{
	stack_t current;

	if (!sigaltstack(NULL, &current) && current.ss_sp == (char *)mapping + GUARD_SIZE &&
	    sigaltstack(&(stack_t){ .ss_flags = SS_DISABLE }, NULL))
		return; /* the thread is ending inside a handler */
	munmap(mapping, GUARD_SIZE + STACK_SIZE);
}

static void create_stack_key(void)
{
	pthread_key_create(&stack_key, free_signal_stack);
}

int provide_signal_stack(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	stack_t current;

	if (!sigaltstack(NULL, &current) && !(current.ss_flags & SS_DISABLE))
		return 0;
	char *mapping = mmap(NULL, GUARD_SIZE + STACK_SIZE, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
	if (mapping == MAP_FAILED)
		return -1;
	mprotect(mapping, GUARD_SIZE, PROT_NONE);
	pthread_once(&once, create_stack_key);
	pthread_setspecific(stack_key, mapping);
	return sigaltstack(&(stack_t){ .ss_sp = mapping + GUARD_SIZE, .ss_size = STACK_SIZE }, NULL);
}

/* Signals, threads, fork, exec and exit behave as they do without the drop-in. */
#include <dirent.h>
#include <netinet/in.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "check.h"

static int count_entries(const char *path)
{
	DIR *directory = CHECK(opendir(path));
	int count = -2;

	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

CASE(listing_devices_costs_nothing)
{
	CHECK(!strcmp(ibv_get_device_name(CHECK(ibv_get_device_list(NULL))[0]), "farwire0"));
	CHECK(count_entries("/proc/self/task") == 1);
}

static void ignore(int signal)
{
}

CASE(dispositions_masks_and_limits_are_untouched)
{
	struct sigaction before[NSIG] = {}, after;
	sigset_t all, mask_before, mask_after;
	struct rlimit files;

	getrlimit(RLIMIT_NOFILE, &files);
	files.rlim_cur = 1000;
	CHECK(!setrlimit(RLIMIT_NOFILE, &files));
	signal(SIGUSR1, ignore);
	signal(SIGPIPE, SIG_IGN);
	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	sigprocmask(SIG_SETMASK, NULL, &mask_before);
	for (int number = 1; number < NSIG; number++)
		sigaction(number, NULL, &before[number]);

	new_end();

	sigprocmask(SIG_SETMASK, NULL, &mask_after);
	for (int number = 1; number < NSIG; number++) {
		CHECK(sigismember(&mask_before, number) == sigismember(&mask_after, number));
		if (!sigaction(number, NULL, &after))
			CHECK(after.sa_handler == before[number].sa_handler && after.sa_flags == before[number].sa_flags);
	}
	CHECK(!getrlimit(RLIMIT_NOFILE, &files) && files.rlim_cur == 1000);
}

CASE(sigwait_gets_every_signal)
{
	static const int numbers[] = { SIGCHLD, SIGURG, SIGPROF, SIGINT, SIGPIPE };
	struct end a = new_end(), b = new_end();
	sigset_t set;
	int got;

	join(&a, &b);
	for (int i = 0; i < 5; i++) {
		sigemptyset(&set);
		sigaddset(&set, numbers[i]);
		sigprocmask(SIG_BLOCK, &set, NULL);
		kill(getpid(), numbers[i]);
		exchange(&a, &b, "time for another thread to take it");
		CHECK(!sigwait(&set, &got) && got == numbers[i]);
	}
}

static struct end *polled;
static sigjmp_buf escape;
static volatile int alarms;

static void on_alarm(int signal)
{
	volatile char deep[256 << 10];
	struct ibv_wc wc;

	for (size_t i = 0; i < sizeof deep; i += 4096)
		deep[i] = 1;
	CHECK(ibv_poll_cq(polled->cq, 1, &wc) == 0);
	alarms++;
	siglongjmp(escape, 1);
}

CASE(handlers_may_use_verbs_and_jump)
{
	static struct end a, b;
	struct ibv_wc wc;

	a = new_end(), b = new_end(), polled = &a;
	join(&a, &b);
	signal(SIGALRM, on_alarm);
	sigsetjmp(escape, 1);
	if (alarms < 200) {
		setitimer(ITIMER_REAL, &(struct itimerval){ .it_value = { 0, 100 } }, NULL);
		for (;;)
			CHECK(ibv_poll_cq(a.cq, 1, &wc) == 0);
	}
	exchange(&a, &b, "still working");
}

static void count_alarm(int signal)
{
	alarms++;
}

CASE(a_one_shot_handler_runs_once)
{
	struct end e = new_end();
	struct sigaction action;
	struct ibv_wc wc;

	for (int i = 1; i <= 50; i++) {
		sysv_signal(SIGALRM, count_alarm);
		setitimer(ITIMER_REAL, &(struct itimerval){ .it_value = { 0, 100 } }, NULL);
		while (alarms < i)
			ibv_poll_cq(e.cq, 1, &wc);
		CHECK(!sigaction(SIGALRM, NULL, &action) && action.sa_handler == SIG_DFL);
	}
}

static void *await_cq_event(void *channel)
{
	struct ibv_cq *cq;
	void *context;

	return (void *)(intptr_t)ibv_get_cq_event(channel, &cq, &context);
}

CASE(waits_can_be_interrupted_and_cancelled)
{
	struct end e = new_end();
	pthread_t thread;
	void *result;

	CHECK(!pthread_create(&thread, NULL, await_cq_event, e.channel));
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);

	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 1000 }, { 0, 1000 } }, NULL);
	FAILS_WITH(EINTR, await_cq_event(e.channel));
}

CASE(deaths_keep_their_cause)
{
	static const int numbers[] = { SIGSEGV, SIGABRT, SIGPIPE, SIGTERM };

	setrlimit(RLIMIT_CORE, &(struct rlimit){});
	for (int i = 0; i < 4; i++)
		CHECK(WTERMSIG(IN_CHILD(new_end(), raise(numbers[i]))) == numbers[i]);
	CHECK(WTERMSIG(IN_CHILD(new_end(), *(volatile int *)8 = 0)) == SIGSEGV);
	CHECK(WEXITSTATUS(IN_CHILD(new_end(), _exit(7))) == 7);
}

CASE(changing_user_reaches_every_thread)
{
	new_end();
	CHECK(!setgid(getgid())); /* glibc signals each thread, and waits for all */
}

static void use_inherited(struct ibv_context *context, int generations)
{
	struct end a = new_end_on(context), b = new_end();

	add_qp(&a);
	join(&a, &b);
	if (generations)
		CHECK(!IN_CHILD(use_inherited(context, generations - 1)));
	exchange(&a, &b, "after the child has gone");
}

CASE(forked_children_can_use_verbs)
{
	use_inherited(open_device(), 3);
}

CASE(a_child_that_only_tidies_up_loads_nothing)
{
	struct end a = new_end(), b = new_end();

	join(&a, &b);
	CHECK(!IN_CHILD(
		CHECK(!ibv_destroy_qp(a.qp) && !ibv_destroy_cq(a.cq) && !ibv_dereg_mr(a.mr) && !ibv_close_device(a.context));
		CHECK(count_entries("/proc/self/task") == 1)));
	CHECK(!system("true"));
	exchange(&a, &b, "the parent's objects are whole");
}

CASE(an_orphan_does_not_keep_the_port)
{
	int hold[2], probe = socket(AF_INET, SOCK_DGRAM, 0), ready[2];
	char byte;

	CHECK(!pipe(hold) && !pipe(ready));
	IN_CHILD(
		new_end();
		if (!fork()) {
			close(hold[1]);
			close(ready[1]);
			_exit(read(hold[0], &byte, 1));
		}
		raise(SIGKILL));
	close(ready[1]);
	CHECK(!read(ready[0], &byte, 1));
	/* The kernel frees descriptors that were in flight a little later. */
	while (bind(probe, (struct sockaddr *)&(struct sockaddr_in){ AF_INET, htons(4791) }, sizeof(struct sockaddr_in)))
		sched_yield();
}

CASE(exec_inherits_no_descriptor)
{
	char command[100];

	snprintf(command, sizeof command, "set -- /proc/$$/fd/*; test $# = %d", count_entries("/proc/self/fd"));
	new_end();
	CHECK(!execlp("sh", "sh", "-c", command, NULL));
}

CASE(the_last_message_is_acknowledged)
{
	int up[2], down[2];
	uint32_t peer;

	CHECK(!pipe(up) && !pipe(down));
	pid_t child = fork();
	struct end e = new_end();
	int from = child ? up[0] : down[0], to = child ? down[1] : up[1];
	CHECK(write(to, &e.qp->qp_num, 4) == 4 && read(from, &peer, 4) == 4);
	connect_to(&e, peer);
	if (!child) {
		post_receive(&e);
		expect_text(&e, "goodbye");
		_exit(0);
	}
	post_text(&e, "goodbye");
	CHECK(next_completion(&e).status == IBV_WC_SUCCESS && !status_of(child));
}

static void *poll_for_ever(void *end)
{
	for (struct ibv_wc wc;;)
		if (ibv_poll_cq(((struct end *)end)->cq, 1, &wc))
			abort();
}

CASE(exit_with_threads_still_polling)
{
	static struct end a, b;
	pthread_t thread;

	a = new_end(), b = new_end();
	join(&a, &b);
	post_receive(&a);
	CHECK(!pthread_create(&thread, NULL, poll_for_ever, &a));
	CHECK(write_to(&b, b.mr->lkey, b.data, a.mr->rkey, a.data) == IBV_WC_SUCCESS);
}

static int exit_pipe[2];

static void note_exit(void)
{
	CHECK(write(exit_pipe[1], "x", 1) == 1);
}

static void *work_on_alone(void *unused)
{
	usleep(100000);
	struct end a = new_end(), b = new_end();

	join(&a, &b);
	exchange(&a, &b, "after the first thread has left");
	atexit(note_exit);
	return NULL;
}

CASE(the_last_thread_ends_the_process)
{
	pthread_t thread;

	CHECK(!pipe(exit_pipe));
	CHECK(!IN_CHILD(new_end(), pthread_exit(NULL)));
	for (int opens_first = 0; opens_first < 2; opens_first++) {
		CHECK(!IN_CHILD(
			if (opens_first)
				new_end();
			CHECK(!pthread_create(&thread, NULL, work_on_alone, NULL));
			pthread_exit(NULL)));
		CHECK(is_readable(exit_pipe[0], 0) && read(exit_pipe[0], &thread, 1) == 1);
	}
}

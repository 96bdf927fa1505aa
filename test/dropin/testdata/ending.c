/* A peer whose process ends or stops. */
#include <signal.h>

#include "check.h"

/* Connects to a child, which goes on to call then() once it has had a message. */
static pid_t connect_child(struct end *e, void (*then)(void))
{
	int up[2], down[2];
	uint32_t peer;

	CHECK(!pipe(up) && !pipe(down));
	pid_t child = fork();
	*e = new_end();
	CHECK(write((child ? down : up)[1], &e->qp->qp_num, sizeof peer) == sizeof peer);
	CHECK(read((child ? up : down)[0], &peer, sizeof peer) == sizeof peer);
	connect_to(e, peer);
	post_receive(e);
	post_receive(e);
	if (child) {
		post_text(e, "go");
		CHECK(next_completion(e).status == IBV_WC_SUCCESS);
		return child;
	}
	expect_text(e, "go");
	usleep(500000); /* so that there is a lifeline to inherit */
	then();
	expect_text(e, "again");
	exit(0);
}

static void expect_flush(void (*ending)(void))
{
	struct end e;

	connect_child(&e, ending);
	CHECK(!ibv_req_notify_cq(e.cq, 0));
	CHECK(is_readable(e.channel->fd, 15000) && next_completion(&e).status == IBV_WC_WR_FLUSH_ERR);
}

static int parent_alive[2];

static void stay_with_parent(void)
{
	close(parent_alive[1]);
	dup2(parent_alive[0], STDIN_FILENO);
	execlp("cat", "cat", NULL);
}

static void die_leaving_a_child(void)
{
	if (fork())
		raise(SIGKILL);
	close(parent_alive[1]);
	_exit(read(parent_alive[0], &(char){ 0 }, 1));
}

static void stop(void)
{
	raise(SIGSTOP);
}

CASE(exec_ends_connections)
{
	CHECK(!pipe(parent_alive));
	expect_flush(stay_with_parent);
}

CASE(a_forked_child_keeps_no_connection_open)
{
	CHECK(!pipe(parent_alive));
	expect_flush(die_leaving_a_child);
}

CASE(a_stopped_peer_is_waited_for)
{
	struct end e;

	setenv("FARWIRE_RETRY_FLOOR", "1s", 1);
	pid_t child = connect_child(&e, stop);
	CHECK(waitpid(child, NULL, WUNTRACED) == child && !ibv_req_notify_cq(e.cq, 0));
	post_text(&e, "again");
	bool gave_up = is_readable(e.channel->fd, 2500);
	CHECK(!kill(child, SIGCONT) && !gave_up);
	CHECK(next_completion(&e).status == IBV_WC_SUCCESS && !status_of(child));
}

static void terminate(void)
{
	raise(SIGTERM);
}

/* With no lifeline, as with a NIC for a peer, only the dying process can tell. */
CASE(a_terminated_process_disconnects_first)
{
	struct end e;

	setenv("FARWIRE_DEVICE", "roce:?lifeline=off", 1);
	CHECK(WTERMSIG(status_of(connect_child(&e, terminate))) == SIGTERM && !ibv_req_notify_cq(e.cq, 0));
	post_text(&e, "anybody?");
	CHECK(is_readable(e.channel->fd, 15000) && next_completion(&e).status == IBV_WC_RETRY_EXC_ERR);
}

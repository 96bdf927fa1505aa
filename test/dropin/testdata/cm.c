/* The connection manager over loopback, and where it is kinder than Linux's. linux.c has what the two share. */
#include <signal.h>

#include "cm.h"

static struct rdma_cm_id *new_listener(void)
{
	return listen_on(new_id(), "0.0.0.0");
}

static struct rdma_cm_id *route_to(int port)
{
	return find_route(new_id(), "127.0.0.1", port);
}

static struct rdma_cm_id *dial(int port, struct end *e)
{
	struct rdma_cm_id *id = route_to(port);
	struct rdma_conn_param param = saying("hello");

	*e = end_of(id);
	post_receive(e);
	CHECK(!rdma_connect(id, &param));
	return id;
}

CASE(a_server_may_send_as_soon_as_it_accepts)
{
	struct end near, far;
	struct rdma_cm_id *listener = new_listener(), *client = dial(PORT(listener), &near);
	struct rdma_cm_event request = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_conn_param param = saying("welcome");

	CHECK(!strcmp(private_data, "hello") && request.param.conn.qp_num == near.qp->qp_num);
	far = end_of(request.id);
	CHECK(!rdma_accept(request.id, &param));
	post_text(&far, "at once");
	expect(client, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!strcmp(private_data, "welcome"));
	expect(request.id, RDMA_CM_EVENT_ESTABLISHED);
	expect_text(&near, "at once");

	/* A QP that has already failed must still hear of the disconnection. */
	CHECK(!ibv_modify_qp(far.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK(!rdma_disconnect(client));
	expect(client, RDMA_CM_EVENT_DISCONNECTED);
	expect(request.id, RDMA_CM_EVENT_DISCONNECTED);
	CHECK(!rdma_disconnect(request.id));
	expect(client, RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

CASE(a_slow_receiver_is_waited_for)
{
	struct end near, far;
	struct rdma_cm_id *listener = new_listener(), *client = dial(PORT(listener), &near);
	struct rdma_cm_id *server = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;

	far = end_of(server);
	CHECK(!rdma_accept(server, &(struct rdma_conn_param){ .rnr_retry_count = 0 })); /* as fio does */
	expect(client, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!ibv_req_notify_cq(near.cq, 0));
	post_text(&near, "early");
	CHECK(!is_readable(near.channel->fd, 200));
	post_receive(&far);
	expect_text(&far, "early");
}

CASE(a_server_cannot_accept_a_client_that_has_left)
{
	struct rdma_cm_id *listener = new_listener(), *client = dial(PORT(listener), &(struct end){});
	struct rdma_cm_id *server = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;

	CHECK(!rdma_destroy_id(client));
	if (!rdma_accept(server, &(struct rdma_conn_param){}))
		expect(server, RDMA_CM_EVENT_REJECTED);
	else
		CHECK(errno == EINVAL);
}

CASE(a_connected_server_may_listen_again)
{
	struct end near, far;
	struct rdma_cm_id *listener = new_listener(), *client = dial(PORT(listener), &near);
	struct rdma_cm_id *server = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	int port = PORT(listener);

	far = end_of(server);
	CHECK(far.qp && !rdma_accept(server, NULL));
	expect(client, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!rdma_destroy_id(listener));
	client = dial(port, &near);
	CHECK(!is_readable(client->channel->fd, 500)); /* longer than the device holds a request */
	listener = new_id();
	CHECK(!rdma_bind_addr(listener, address("0.0.0.0", port)) && !rdma_listen(listener, 1));
	expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
}

CASE(bad_calls)
{
	struct rdma_cm_id *id = new_id();
	struct rdma_cm_event *event;

	FAILS_WITH(EOPNOTSUPP, rdma_join_multicast(id, address("230.0.0.1", 0), NULL));
	fcntl(id->channel->fd, F_SETFL, O_NONBLOCK);
	FAILS_WITH(EAGAIN, rdma_get_cm_event(id->channel, &event));
	CHECK(!rdma_resolve_addr(id, NULL, address("203.0.113.1", 1), 1000)); /* the namespace has no route there */
	CHECK(expect(id, RDMA_CM_EVENT_ADDR_ERROR).status == -ENETUNREACH);
	find_route(id, "127.0.0.1", 1); /* and it may try again */
}

CASE(one_port_for_each_family)
{
	struct rdma_cm_id *four = new_listener(), *six = new_id();

	CHECK(!rdma_set_option(six, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){ 1 }, sizeof(int)));
	CHECK(!rdma_bind_addr(six, address("::", PORT(four))) && !rdma_listen(six, 1));
	dial(PORT(four), &(struct end){});
	expect(four, RDMA_CM_EVENT_CONNECT_REQUEST);
}

/* As UCX does it: the numbers mean nothing, and the connection carries only private data. */
CASE(connecting_without_a_qp)
{
	struct rdma_cm_id *listener = new_listener(), *client = route_to(PORT(listener));
	struct rdma_conn_param param = saying("no QP");

	param.qp_num = 0x123;
	CHECK(!rdma_connect(client, &param));
	struct rdma_cm_id *server = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	param.qp_num = 0x456;
	CHECK(!rdma_accept(server, &param));
	expect(client, RDMA_CM_EVENT_CONNECT_RESPONSE);
	CHECK(!rdma_establish(client));
	expect(server, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!rdma_destroy_id(client));
	expect(server, RDMA_CM_EVENT_DISCONNECTED);
}

CASE(a_forked_client_connects_and_its_exit_disconnects)
{
	struct rdma_cm_id *listener = new_listener();
	struct rdma_conn_param param = saying("welcome");
	struct end e;

	route_to(PORT(listener)); /* so that the child inherits librdmacm's context and PD */
	pid_t child = fork();
	if (!child) {
		expect(dial(PORT(listener), &e), RDMA_CM_EVENT_ESTABLISHED);
		expect_text(&e, "you may go");
		exit(0);
	}
	struct rdma_cm_id *server = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	e = end_of(server);
	CHECK(!rdma_accept(server, &param));
	expect(server, RDMA_CM_EVENT_ESTABLISHED);
	post_text(&e, "you may go");
	CHECK(next_completion(&e).status == IBV_WC_SUCCESS && !status_of(child));
	expect(server, RDMA_CM_EVENT_DISCONNECTED);
}

/* Returns the server's ID for a client in another process, which gets as far as the given event and then waits. */
static struct rdma_cm_id *serve_child(pid_t *child, struct end *e, bool with_qp, enum rdma_cm_event_type last)
{
	struct rdma_cm_id *listener = new_listener();
	int reached[2];

	CHECK(!pipe(reached));
	if (!(*child = fork())) {
		struct rdma_cm_id *client = route_to(PORT(listener));

		if (with_qp)
			end_of(client);
		CHECK(!rdma_connect(client, &(struct rdma_conn_param){ .qp_num = 0x123 }));
		if (next_event(client).event != last)
			CHECK(!rdma_establish(client));
		CHECK(write(reached[1], "", 1) == 1);
		pause();
	}
	struct rdma_cm_id *server = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	*e = end_of(server);
	post_receive(e);
	CHECK(!rdma_accept(server, NULL) && is_readable(reached[0], -1));
	if (last == RDMA_CM_EVENT_ESTABLISHED)
		expect(server, last);
	return server;
}

CASE(a_killed_client_is_missed)
{
	struct end e;
	pid_t child;

	struct rdma_cm_id *server = serve_child(&child, &e, true, RDMA_CM_EVENT_ESTABLISHED);
	kill(child, SIGKILL);
	expect(server, RDMA_CM_EVENT_DISCONNECTED);
	CHECK(next_completion(&e).status == IBV_WC_WR_FLUSH_ERR);

	server = serve_child(&child, &e, false, RDMA_CM_EVENT_ESTABLISHED);
	kill(child, SIGKILL);
	expect(server, RDMA_CM_EVENT_DISCONNECTED);

	server = serve_child(&child, &e, false, RDMA_CM_EVENT_CONNECT_RESPONSE);
	kill(child, SIGKILL);
	expect(server, RDMA_CM_EVENT_REJECTED);
}

/* Only the device's own questions can then tell a live peer from a dead one. */
CASE(a_client_with_no_qp_is_watched_without_tcp)
{
	struct end e;
	pid_t child;

	setenv("FARWIRE_DEVICE", "roce:?lifeline=off&keepalive=4s", 1);
	setenv("FARWIRE_RETRY_FLOOR", "4s", 1);
	struct rdma_cm_id *server = serve_child(&child, &e, false, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!is_readable(server->channel->fd, 5000));
	kill(child, SIGKILL);
	expect(server, RDMA_CM_EVENT_DISCONNECTED);
}

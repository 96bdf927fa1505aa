/* The connection manager, under the system's librdmacm. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>

#include "check.h"

static struct sockaddr *address(const char *host, int port)
{
	struct sockaddr_in6 *six = calloc(1, sizeof *six);

	six->sin6_family = strchr(host, ':') ? AF_INET6 : AF_INET;
	six->sin6_port = htons(port);
	CHECK(inet_pton(six->sin6_family, host, strchr(host, ':') ? (void *)&six->sin6_addr : &((struct sockaddr_in *)six)->sin_addr));
	return (struct sockaddr *)six;
}

static struct rdma_cm_id *new_id(void)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(CHECK(rdma_create_event_channel()), &id, NULL, RDMA_PS_TCP));
	return id;
}

static char private_data[256];

static struct rdma_cm_event expect(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event, copy;

	CHECK(is_readable(id->channel->fd, -1) && !rdma_get_cm_event(id->channel, &event));
	if (event->event != type)
		fprintf(stderr, "got %s (%d), not %s\n", rdma_event_str(event->event), event->status, rdma_event_str(type));
	CHECK(event->event == type);
	copy = *event;
	if (event->param.conn.private_data)
		memcpy(private_data, event->param.conn.private_data, event->param.conn.private_data_len);
	rdma_ack_cm_event(event);
	return copy;
}

static struct rdma_cm_id *new_listener(void)
{
	struct rdma_cm_id *id = new_id();

	CHECK(!rdma_bind_addr(id, address("0.0.0.0", 0)) && rdma_get_src_port(id) && !rdma_listen(id, 1));
	return id;
}

static struct rdma_cm_id *route_to(int port)
{
	struct rdma_cm_id *id = new_id();

	CHECK(!rdma_resolve_addr(id, NULL, address("127.0.0.1", port), 1000));
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(id, 1000));
	expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	return id;
}

static struct end end_of(struct rdma_cm_id *id)
{
	struct end e = new_end_on(id->verbs);
	struct ibv_qp_init_attr attr = { .send_cq = e.cq, .recv_cq = e.cq, .qp_type = IBV_QPT_RC, .cap = { DEPTH, DEPTH, 1, 1, 64 } };

	CHECK(!rdma_create_qp(id, e.pd, &attr));
	e.qp = id->qp;
	return e;
}

static struct rdma_conn_param saying(const char *text)
{
	return (struct rdma_conn_param){ text, strlen(text) + 1, .responder_resources = 2, .initiator_depth = 3, .rnr_retry_count = 7 };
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

#define PORT(listener) ntohs(rdma_get_src_port(listener))

CASE(a_server_may_send_as_soon_as_it_accepts)
{
	struct end near, far;
	struct rdma_cm_id *listener = new_listener(), *client = dial(PORT(listener), &near);
	struct rdma_cm_event request = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_conn_param param = saying("welcome");

	CHECK(!strcmp(private_data, "hello") && request.param.conn.qp_num == near.qp->qp_num);
	CHECK(request.param.conn.responder_resources == 3 && request.param.conn.initiator_depth == 2);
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
	CHECK(!rdma_accept(server, &(struct rdma_conn_param){ .rnr_retry_count = 0 }));
	expect(client, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!ibv_req_notify_cq(near.cq, 0));
	post_text(&near, "early");
	CHECK(!is_readable(near.channel->fd, 200));
	post_receive(&far);
	expect_text(&far, "early");
}

CASE(refusals)
{
	enum { NO_LISTENER = 8, BY_PROGRAM = 28 };
	struct end e;
	struct rdma_cm_id *listener = new_listener(), *client = dial(PORT(listener), &e);

	CHECK(!rdma_reject(expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST).id, "busy", 5));
	CHECK(expect(client, RDMA_CM_EVENT_REJECTED).status == BY_PROGRAM && !strcmp(private_data, "busy"));

	client = dial(PORT(listener), &e);
	CHECK(is_readable(listener->channel->fd, -1) && !rdma_destroy_id(listener));
	expect(client, RDMA_CM_EVENT_REJECTED);

	CHECK(expect(dial(9, &e), RDMA_CM_EVENT_REJECTED).status == NO_LISTENER);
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
	struct rdma_cm_id *listener = new_listener(), *id = new_id();
	struct rdma_cm_event *event;

	FAILS_WITH(EADDRINUSE, rdma_bind_addr(id, address("127.0.0.1", PORT(listener))));
	FAILS_WITH(EADDRNOTAVAIL, rdma_bind_addr(id, address("203.0.113.1", 0)));
	FAILS_WITH(EOPNOTSUPP, rdma_join_multicast(id, address("230.0.0.1", 0), NULL));
	fcntl(id->channel->fd, F_SETFL, O_NONBLOCK);
	FAILS_WITH(EAGAIN, rdma_get_cm_event(id->channel, &event));
	CHECK(!rdma_resolve_addr(id, NULL, address("203.0.113.1", 1), 1000)); /* the namespace has no route there */
	CHECK(expect(id, RDMA_CM_EVENT_ADDR_ERROR).status == -ENETUNREACH);

	id = route_to(PORT(listener));
	FAILS_WITH(EINVAL, rdma_connect(id, &(struct rdma_conn_param){ private_data, 57 }));
	FAILS_WITH(EINVAL, rdma_disconnect(id));
}

CASE(one_port_for_each_family)
{
	struct rdma_cm_id *four = new_listener(), *six = new_id();

	FAILS_WITH(EADDRINUSE, rdma_bind_addr(six, address("::", PORT(four))));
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

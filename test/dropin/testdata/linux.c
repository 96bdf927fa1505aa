/*
 * Prints what librdmacm and libibverbs do. linux.txt holds what Linux prints, and the
 * drop-in must print the same. HOST is the IPv4 address of the device's interface.
 */
#include <sys/mman.h>

#include "cm.h"

#define HOST CHECK(getenv("HOST"))
#define SAY(format, ...) printf("%s: " format "\n", running_case, ##__VA_ARGS__)
#define TRY(what, call) SAY("%s: %s", what, (call) ? strerrorname_np(errno) : "ok")

static const char *const states[] = { "Reset", "Init", "RTR", "RTS", "SQD", "SQE", "Error" };

static struct rdma_cm_event show(const char *who, struct rdma_cm_id *id)
{
	struct rdma_cm_event event = next_event(id);
	struct rdma_conn_param *p = &event.param.conn;

	printf("%s: %s gets %s, status %d", running_case, who, rdma_event_str(event.event) + strlen("RDMA_CM_EVENT_"), event.status);
	if (p->private_data_len)
		printf(", \"%s\" in %d bytes", private_data, p->private_data_len);
	if (id->qp_type == IBV_QPT_RC && (p->qp_num || p->retry_count || p->rnr_retry_count || p->flow_control))
		printf(", resources %d, depth %d, flow control %d, retries %d, RNR retries %d, SRQ %d", p->responder_resources,
		       p->initiator_depth, p->flow_control, p->retry_count, p->rnr_retry_count, p->srq);
	putchar('\n');
	return event;
}

static void show_quiet(const char *who, struct rdma_cm_id *id)
{
	SAY("%s has %s", who, is_readable(id->channel->fd, 300) ? "an event" : "no event");
}

static struct ibv_qp_attr query(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;

	CHECK(!ibv_query_qp(qp, &attr, TO_INIT | TO_RTR | TO_RTS, &init));
	return attr;
}

/* What the manager would have a QP set to. */
static struct ibv_qp_attr advice(struct rdma_cm_id *id, enum ibv_qp_state state, int *mask)
{
	struct ibv_qp_attr attr = { .qp_state = state };

	CHECK(!rdma_init_qp_attr(id, &attr, mask));
	return attr;
}

static void show_advice(const char *who, struct rdma_cm_id *id)
{
	int masks[3];
	struct ibv_qp_attr init = advice(id, IBV_QPS_INIT, masks), rtr = advice(id, IBV_QPS_RTR, masks + 1);
	struct ibv_qp_attr rts = advice(id, IBV_QPS_RTS, masks + 2);

	SAY("%s is given masks %#x %#x %#x, access %#x, serves %d, issues %d, RNR timer %d, retries %d, RNR retries %d, timeout %d",
	    who, masks[0], masks[1] & 0x1fffff, masks[2], init.qp_access_flags & ALL_ACCESS, rtr.max_dest_rd_atomic,
	    rts.max_rd_atomic, rtr.min_rnr_timer, rts.retry_cnt, rts.rnr_retry, rts.timeout);
}

static int set_flag(struct rdma_cm_id *id, int option, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value);
}

static struct rdma_cm_id *with_flag(int option, int value)
{
	struct rdma_cm_id *id = new_id();

	CHECK(!set_flag(id, option, value));
	return id;
}

static struct rdma_cm_id *bound(struct rdma_cm_id *id, const char *host)
{
	CHECK(!rdma_bind_addr(id, address(host, 0)));
	return id;
}

CASE(binding)
{
	const char *hosts[] = { "0.0.0.0", "127.0.0.1", "127.0.0.2", "::", "::1", HOST };

	for (int i = 0; i < 6; i++)
		SAY("%s picks %s", i < 5 ? hosts[i] : "the host", bound(new_id(), hosts[i])->verbs ? "a device" : "no device");
	TRY("another host's address", rdma_bind_addr(new_id(), address("203.0.113.1", 0)));
	TRY("link-local with no scope", rdma_bind_addr(new_id(), address("fe80::1", 0)));
	TRY("twice", rdma_bind_addr(bound(new_id(), HOST), address(HOST, 0)));
}

CASE(sharing_ports)
{
	const char *hosts[] = { "0.0.0.0", "127.0.0.1", "::", HOST }, *names[] = { "0.0.0.0", "127.0.0.1", "::", "the host" };
	char what[50];

	for (int first = 0; first < 4; first++) {
		for (int second = 0; second < 4; second++) {
			snprintf(what, sizeof what, "%s, then %s", names[first], names[second]);
			TRY(what, rdma_bind_addr(new_id(), address(hosts[second], PORT(bound(new_id(), hosts[first])))));
		}
	}
	int port = PORT(bound(new_id(), "0.0.0.0"));
	TRY("IPv6 alone", rdma_bind_addr(with_flag(RDMA_OPTION_ID_AFONLY, 1), address("::", port)));
	TRY("the UDP space", rdma_bind_addr(new_id_in(RDMA_PS_UDP), address("0.0.0.0", port)));
	TRY("the IB space", rdma_bind_addr(new_id_in(RDMA_PS_IB), address("0.0.0.0", port)));

	struct rdma_cm_id *one = bound(with_flag(RDMA_OPTION_ID_REUSEADDR, 1), HOST), *two = with_flag(RDMA_OPTION_ID_REUSEADDR, 1);
	TRY("both reuse", rdma_bind_addr(two, address(HOST, PORT(one))));
	TRY("one of them listens", rdma_listen(one, 1));
	CHECK(!rdma_destroy_id(two));
	TRY("it listens alone", rdma_listen(one, 1));
	TRY("reusing a listener's", rdma_bind_addr(with_flag(RDMA_OPTION_ID_REUSEADDR, 1), address(HOST, PORT(one))));
	TRY("a resolved ID's", rdma_bind_addr(new_id(), address(HOST, PORT(find_route(new_id(), HOST, 9)))));
}

CASE(calls_out_of_turn)
{
	struct rdma_cm_id *listener = listen_on(new_id(), HOST), *routed = find_route(new_id(), HOST, 9), *unbound = new_id();
	struct rdma_conn_param param = saying("hello");
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR };
	int mask;

	TRY("listening unbound", rdma_listen(unbound, 1));
	SAY("that has %s", PORT(unbound) ? "a port" : "no port");
	TRY("listening twice", rdma_listen(listener, 1));
	TRY("listening when routed", rdma_listen(routed, 1));
	TRY("resolving when listening", rdma_resolve_addr(listener, NULL, address(HOST, 9), 1000));
	TRY("resolving twice", rdma_resolve_addr(routed, NULL, address(HOST, 9), 1000));
	TRY("resolving another family", rdma_resolve_addr(bound(new_id(), HOST), NULL, address("::1", 9), 1000));
	TRY("routing twice", rdma_resolve_route(routed, 1000));
	TRY("connecting with no route", rdma_connect(bound(new_id(), HOST), &param));
	TRY("accepting nothing", rdma_accept(routed, &param));
	TRY("rejecting nothing", rdma_reject(routed, NULL, 0));
	TRY("disconnecting nothing", rdma_disconnect(routed));
	TRY("notifying nothing", rdma_notify(routed, IBV_EVENT_COMM_EST));
	TRY("advice with no device", rdma_init_qp_attr(new_id(), &attr, &mask));
	TRY("advice with no peer", rdma_init_qp_attr(routed, &attr, &mask));
	SAY("that has mask %#x and access %#x", mask, attr.qp_access_flags);
	TRY("reuse when listening", set_flag(listener, RDMA_OPTION_ID_REUSEADDR, 1));
	TRY("one family when listening", set_flag(listener, RDMA_OPTION_ID_AFONLY, 1));
	TRY("an unknown option", set_flag(routed, 99, 1));
	TRY("an option's wrong size", set_flag(routed, RDMA_OPTION_ID_TOS, 1));
	TRY("a timeout for datagrams", rdma_set_option(new_id_in(RDMA_PS_UDP), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, "\16", 1));
	TRY("too much private data", rdma_connect(routed, &(struct rdma_conn_param){ private_data, 57 }));
}

/* Both ends of a connection in the making. */
struct call {
	struct rdma_cm_id *listener, *client, *server;
	struct end near, far;
};

static struct call start_call(struct rdma_cm_id *listener, bool with_qp, struct rdma_conn_param param)
{
	static int made_up = 0x7000;
	struct call c = { listener, find_route(new_id_in(listener->ps), HOST, PORT(listener)) };

	if (with_qp)
		c.near = end_of(c.client);
	param.qp_num = made_up++;
	CHECK(!rdma_connect(c.client, &param));
	return c;
}

static struct call requested(bool with_qp)
{
	struct call c = start_call(listen_on(new_id(), HOST), with_qp, saying("hello"));

	c.server = expect(c.listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	c.far = end_of(c.server);
	return c;
}

/* With no QP, the client must confirm for itself. */
static struct call answered(void)
{
	struct call c = requested(false);

	CHECK(!rdma_accept(c.server, NULL));
	expect(c.client, RDMA_CM_EVENT_CONNECT_RESPONSE);
	return c;
}

static struct call connected_with(struct rdma_conn_param asked, struct rdma_conn_param given)
{
	struct call c = start_call(listen_on(new_id(), HOST), true, asked);

	c.server = expect(c.listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	c.far = end_of(c.server);
	CHECK(!rdma_accept(c.server, &given));
	expect(c.client, RDMA_CM_EVENT_ESTABLISHED);
	expect(c.server, RDMA_CM_EVENT_ESTABLISHED);
	return c;
}

static struct call connected(void)
{
	return connected_with(saying("hello"), saying("welcome"));
}

CASE(parameters)
{
	struct rdma_conn_param asked = { "hello", 6, 4, 8, .flow_control = 1, .retry_count = 5, .rnr_retry_count = 3 };
	struct rdma_conn_param given = { "welcome", 8, 2, 1, .retry_count = 1, .rnr_retry_count = 6 };
	struct call c = start_call(listen_on(new_id(), "0.0.0.0"), true, asked);
	struct rdma_cm_event request = show("the listener", c.listener);
	int mask;

	c.server = request.id;
	SAY("the server knows the client's QP: %d, and port: %d", request.param.conn.qp_num == c.near.qp->qp_num,
	    rdma_get_dst_port(c.server) == rdma_get_src_port(c.client));
	show_advice("the request", c.server);
	uint32_t expected = advice(c.server, IBV_QPS_RTR, &mask).rq_psn, first = advice(c.server, IBV_QPS_RTS, &mask).sq_psn;
	c.far = end_of(c.server);
	CHECK(!rdma_accept(c.server, &given));
	show("the client", c.client);
	show("the server", c.server);
	show_advice("the client", c.client);
	show_advice("the server", c.server);

	struct ibv_qp_attr near = query(c.near.qp), far = query(c.far.qp);
	SAY("the PSNs agree: %d, are as advised: %d, and are not zero: %d", near.sq_psn == far.rq_psn && near.rq_psn == far.sq_psn,
	    far.rq_psn == (expected & 0xffffff) && far.sq_psn == (first & 0xffffff), near.sq_psn || near.rq_psn);
	SAY("the client's QP has retries %d and RNR retries %d, and the server's %d and %d", near.retry_cnt, near.rnr_retry,
	    far.retry_cnt, far.rnr_retry);
	exchange(&c.near, &c.far, "there");
	exchange(&c.far, &c.near, "back");
}

CASE(without_qps)
{
	struct rdma_conn_param param = { "hello", 6, .retry_count = 200, .rnr_retry_count = 9, .srq = 1 };
	struct call c = start_call(listen_on(new_id(), HOST), false, param);
	struct rdma_cm_event request = show("the listener", c.listener);

	c.server = request.id;
	param.qp_num = 0x456;
	CHECK(!rdma_accept(c.server, &param));
	SAY("the QPs are %#x and %#x", request.param.conn.qp_num & ~0xff, show("the client", c.client).param.conn.qp_num);
	show_advice("the client", c.client);
	show_quiet("the server", c.server);
	TRY("establishing", rdma_establish(c.client));
	show("the server", c.server);
	show_quiet("the client", c.client);
	TRY("notifying", rdma_notify(c.server, IBV_EVENT_COMM_EST));
	TRY("accepting again", rdma_accept(c.server, &param));
	TRY("rejecting", rdma_reject(c.server, NULL, 0));
}

CASE(own_qps_work_before_the_confirmation)
{
	struct call c = { listen_on(new_id(), HOST) };
	struct rdma_conn_param param = saying("hello");
	int mask;

	c.client = find_route(new_id(), HOST, PORT(c.listener));
	c.near = new_end_on(c.client->verbs);
	add_qp(&c.near);
	param.qp_num = c.near.qp->qp_num;
	CHECK(!rdma_connect(c.client, &param));
	c.server = expect(c.listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	c.far = end_of(c.server);
	CHECK(!rdma_accept(c.server, NULL));
	expect(c.client, RDMA_CM_EVENT_CONNECT_RESPONSE);
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = advice(c.client, state, &mask);
		CHECK(!ibv_modify_qp(c.near.qp, &attr, mask));
	}
	exchange(&c.far, &c.near, "early");
	TRY("establishing", rdma_establish(c.client));
	show("the server", c.server);
}

CASE(notifying)
{
	struct call c = answered();

	TRY("before the confirmation", rdma_notify(c.server, IBV_EVENT_COMM_EST));
	show("the server", c.server);
}

CASE(a_loopback_listener_takes_any_address)
{
	show("the listener", start_call(listen_on(new_id(), "127.0.0.1"), true, saying("hello")).listener);
}

CASE(the_ib_port_space)
{
	show("the listener", start_call(listen_on(new_id_in(RDMA_PS_IB), HOST), true, saying("hello")).listener);
}

CASE(nothing_listens)
{
	show("the client of a bound port", start_call(bound(new_id(), HOST), true, saying("hello")).client);

	struct rdma_cm_id *six = listen_on(with_flag(RDMA_OPTION_ID_AFONLY, 1), "::");
	struct call c = start_call(six, true, saying("hello"));
	show("the client of another family", c.client);
	SAY("its QP is in %s", states[query(c.near.qp).qp_state]);
	TRY("connecting again", rdma_connect(c.client, NULL));
}

CASE(the_server_refuses)
{
	struct call c = requested(true);

	TRY("too much private data", rdma_reject(c.server, private_data, 149));
	c = requested(true);
	TRY("rejecting", rdma_reject(c.server, "busy", 5));
	show("the client", c.client);
	TRY("rejecting again", rdma_reject(c.server, NULL, 0));
	TRY("accepting after that", rdma_accept(c.server, NULL));
	show_quiet("the server", c.server);

	c = requested(true);
	CHECK(!rdma_reject_ece(c.server, "options", 8));
	show("the client with wrong options", c.client);

	c = requested(true);
	CHECK(!rdma_destroy_id(c.server));
	show("the client of a destroyed ID", c.client);

	c = start_call(c.listener, true, saying("hello"));
	CHECK(is_readable(c.listener->channel->fd, -1) && !rdma_destroy_id(c.listener));
	show("the client of a destroyed listener", c.client);

	c = answered();
	TRY("rejecting after accepting", rdma_reject(c.server, "sorry", 6));
	show("the answered client", c.client);
	TRY("establishing after that", rdma_establish(c.client));

	c = answered();
	CHECK(!rdma_destroy_id(c.server));
	show("the answered client of a destroyed ID", c.client);
}

CASE(the_client_gives_up)
{
	struct call c = requested(true);

	CHECK(!rdma_destroy_id(c.client));
	show_quiet("the server that has not answered", c.server);

	c = answered();
	TRY("rejecting the answer", rdma_reject(c.client, "no thanks", 10));
	show("the server", c.server);
	SAY("its QP is in %s", states[query(c.far.qp).qp_state]);
	show_quiet("the client", c.client);

	c = answered();
	CHECK(!rdma_destroy_id(c.client));
	show("the server of a destroyed ID", c.server);
}

CASE(disconnecting)
{
	struct call c = connected();
	struct ibv_wc wc;

	post_receive(&c.far);
	TRY("the client", rdma_disconnect(c.client));
	show("the server", c.server);
	SAY("its QP is in %s, with %d completions", states[query(c.far.qp).qp_state], ibv_poll_cq(c.far.cq, 1, &wc));
	TRY("the server", rdma_disconnect(c.server));
	SAY("its receive has status %d", next_completion(&c.far).status);
	show("the client", c.client);
	TRY("the client again", rdma_disconnect(c.client));
	show("the client", c.client);
	show("the server", c.server);
}

CASE(destroying_a_connection)
{
	struct call c = connected();

	rdma_destroy_qp(c.client);
	show_quiet("the server, once the client's QP is gone,", c.server);
	show_quiet("the client", c.client);
	CHECK(!rdma_destroy_id(c.client));
	show("the server", c.server);

	c = connected();
	CHECK(!rdma_destroy_id(c.listener));
	exchange(&c.near, &c.far, "the connection outlives its listener");
}

CASE(rnr_retries_are_for_the_peer)
{
	struct rdma_conn_param once = saying("once"), for_ever = saying("for ever");

	once.rnr_retry_count = 1;
	struct call c = connected_with(once, for_ever);
	post_text(&c.near, "patient");
	post_text(&c.far, "impatient");
	SAY("the server's send has status %d", next_completion(&c.far).status);

	c = connected_with(once, for_ever);
	post_text(&c.near, "patient");
	sleep(2);
	post_receive(&c.far);
	SAY("the client's send has status %d", next_completion(&c.near).status);
}

CASE(datagram_services)
{
	struct rdma_conn_param param = saying("welcome");
	struct call c = start_call(listen_on(new_id_in(RDMA_PS_UDP), HOST), true, saying("hello"));

	c.server = show("the listener", c.listener).id;
	param.qp_num = 0x456;
	TRY("accepting", rdma_accept(c.server, &param));
	struct rdma_ud_param found = show("the client", c.client).param.ud;
	SAY("the service has QP %#x and Q_Key %#x", found.qp_num, found.qkey);
	show_quiet("the server", c.server);

	c = start_call(c.listener, true, saying("hello"));
	TRY("rejecting", rdma_reject(expect(c.listener, RDMA_CM_EVENT_CONNECT_REQUEST).id, "busy", 5));
	show("the client", c.client);
	show("the client of a bound port", start_call(bound(new_id_in(RDMA_PS_UDP), HOST), true, saying("hello")).client);
}

CASE(late_requests)
{
	struct call c = connected();
	char *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = CHECK(ibv_reg_mr(c.far.pd, strcpy(pages, "old"), 8192, ALL_ACCESS));

	CHECK(!munmap(pages, 4096));
	strcpy(mmap(pages, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), "new");
	int status = read_from(&c.near, mr->rkey, pages);
	SAY("a Read has status %d, and finds \"%s\"", status, c.near.data);
	strcpy(c.near.data, "written");
	status = write_to(&c.near, c.near.mr->lkey, c.near.data, mr->rkey, pages + 4092);
	SAY("a Write has status %d, and leaves \"%s\" in the new page and \"%s\" in the next", status, pages + 4092, pages + 4096);
}

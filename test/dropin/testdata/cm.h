/* What the programs that use the connection manager share. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>

#include "check.h"

#define PORT(id) ntohs(rdma_get_src_port(id))

static inline struct sockaddr *address(const char *host, int port)
{
	struct sockaddr_in6 *six = calloc(1, sizeof *six);

	six->sin6_family = strchr(host, ':') ? AF_INET6 : AF_INET;
	six->sin6_port = htons(port);
	CHECK(inet_pton(six->sin6_family, host, strchr(host, ':') ? (void *)&six->sin6_addr : &((struct sockaddr_in *)six)->sin_addr));
	return (struct sockaddr *)six;
}

/* An ID with a channel of its own. */
static inline struct rdma_cm_id *new_id_in(enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(CHECK(rdma_create_event_channel()), &id, NULL, space));
	return id;
}

static inline struct rdma_cm_id *new_id(void)
{
	return new_id_in(RDMA_PS_TCP);
}

/* That of the latest event that had any. */
static char private_data[256];

static inline struct rdma_cm_event next_event(struct rdma_cm_id *id)
{
	struct rdma_cm_event *event, copy;

	CHECK(is_readable(id->channel->fd, 60000) && !rdma_get_cm_event(id->channel, &event));
	copy = *event;
	if (event->param.conn.private_data)
		memcpy(private_data, event->param.conn.private_data, event->param.conn.private_data_len);
	rdma_ack_cm_event(event);
	return copy;
}

static inline struct rdma_cm_event expect(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event event = next_event(id);

	if (event.event != type)
		fprintf(stderr, "got %s (%d), not %s\n", rdma_event_str(event.event), event.status, rdma_event_str(type));
	CHECK(event.event == type);
	return event;
}

static inline struct rdma_cm_id *listen_on(struct rdma_cm_id *id, const char *host)
{
	CHECK(!rdma_bind_addr(id, address(host, 0)) && PORT(id) && !rdma_listen(id, 8));
	return id;
}

static inline struct rdma_cm_id *find_route(struct rdma_cm_id *id, const char *host, int port)
{
	CHECK(!rdma_resolve_addr(id, NULL, address(host, port), 30000));
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(id, 30000));
	expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	return id;
}

static inline struct end end_of(struct rdma_cm_id *id)
{
	struct end e = new_end_on(id->verbs);
	struct ibv_qp_init_attr attr = { .send_cq = e.cq, .recv_cq = e.cq, .qp_type = id->qp_type, .cap = { DEPTH, DEPTH, 1, 1, 64 } };

	CHECK(!rdma_create_qp(id, e.pd, &attr));
	e.qp = id->qp;
	return e;
}

static inline struct rdma_conn_param saying(const char *text)
{
	return (struct rdma_conn_param){
		text, strlen(text) + 1, .responder_resources = 2, .initiator_depth = 2, .retry_count = 7, .rnr_retry_count = 7,
	};
}

/* Addresses and links change under an open context. This runs as root, on a host with an eth0. */
#include "cm.h"

#define ADDED "192.0.2.99"

static void await_port_event(struct ibv_context *context, enum ibv_event_type type)
{
	struct ibv_async_event event;

	do {
		CHECK(!ibv_get_async_event(context, &event) && event.element.port_num == 1);
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
}

static int index_of(struct ibv_context *context, const char *text)
{
	struct ibv_gid_entry entries[256];
	union ibv_gid gid;

	CHECK(inet_pton(AF_INET6, text, gid.raw));
	for (int i = ibv_query_gid_table(context, entries, 256, 0) - 1; i >= 0; i--)
		if (!memcmp(&entries[i].gid, &gid, sizeof gid))
			return entries[i].gid_index;
	return -1;
}

static bool port_is(struct ibv_context *context, enum ibv_port_state state, const char *in_sysfs)
{
	struct ibv_port_attr port;
	char line[20];

	CHECK(!ibv_query_port(context, 1, &port));
	CHECK(fgets(line, sizeof line, CHECK(fopen("/sys/class/infiniband/farwire0/ports/1/state", "r"))));
	return port.state == state && !strcmp(line, in_sysfs);
}

CASE(addresses_come_and_go)
{
	struct ibv_context *context = open_device(), *other = open_device();

	CHECK(!system("ip address add " ADDED "/32 dev eth0 && ip address add 192.0.2.100/32 dev eth0"));
	while (await_port_event(context, IBV_EVENT_GID_CHANGE), index_of(context, "::ffff:192.0.2.100") < 0)
		;
	await_port_event(other, IBV_EVENT_GID_CHANGE);
	int added = index_of(other, "::ffff:" ADDED), later = index_of(other, "::ffff:192.0.2.100");
	CHECK(added >= 0 && !rdma_bind_addr(new_id(), address(ADDED, 0)));

	CHECK(!system("ip address delete " ADDED "/32 dev eth0"));
	while (await_port_event(context, IBV_EVENT_GID_CHANGE), index_of(context, "::ffff:" ADDED) >= 0)
		;
	CHECK(index_of(context, "::ffff:192.0.2.100") == later);
	FAILS_WITH(EADDRNOTAVAIL, rdma_bind_addr(new_id(), address(ADDED, 0)));
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1, .grh.sgid_index = added };
	CHECK(!ibv_query_gid(context, 1, later, &path.grh.dgid));
	FAILS_WITH(EINVAL, !ibv_create_ah(ibv_alloc_pd(context), &path));
}

CASE(the_link_fails_and_returns)
{
	CHECK(!system("until ip link show eth0 | grep -q 'state UP'; do sleep 0.05; done"));
	struct ibv_context *context = open_device();

	CHECK(!system("ip link set eth0 down"));
	await_port_event(context, IBV_EVENT_PORT_ERR);
	CHECK(port_is(context, IBV_PORT_DOWN, "1: DOWN\n"));
	CHECK(!system("ip link set eth0 up"));
	await_port_event(context, IBV_EVENT_PORT_ACTIVE);
	CHECK(port_is(context, IBV_PORT_ACTIVE, "4: ACTIVE\n") && index_of(context, "::ffff:192.0.2.21") == 0);
}

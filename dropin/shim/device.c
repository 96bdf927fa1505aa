/* The device list, contexts, queries and asynchronous events. */
#include <endian.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/utsname.h>

#include "shim.h"

#define DEFAULT_PKEY 0xffff

static struct {
	struct ibv_device device;
	void *provider[16]; /* libmlx5 and libefa look here to see whether a device is theirs */
} only = { .device = {
	.node_type = IBV_NODE_CA,
	.transport_type = IBV_TRANSPORT_IB,
	.name = FW_DEVICE_NAME,
	.dev_name = "uverbs0",
	.dev_path = "/sys/class/infiniband_verbs/uverbs0",
	.ibdev_path = "/sys/class/infiniband/" FW_DEVICE_NAME,
} };

/* A locally administered EUI-64, from an FNV-1a hash of the host's name. */
uint64_t device_guid(void)
{
	static _Atomic uint64_t guid;
	struct utsname host = {};
	uint64_t hash = 0xcbf29ce484222325;

	if (guid)
		return guid;
	uname(&host);
	for (const char *c = host.nodename; *c; c++)
		hash = (hash ^ (unsigned char)*c) * 0x100000001b3;
	return guid = htobe64(2ull << 56 | hash >> 8);
}

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = calloc(2, sizeof *list);

	if (list)
		list[0] = &only.device;
	if (count)
		*count = list ? 1 : 0;
	return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
	return device->name;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
	return device_guid();
}

/* With an index, UCX would ask the kernel about the device. */
int ibv_get_device_index(struct ibv_device *device)
{
	return -1;
}

/* The program's structure may be older or newer than the one we were built with. */
static int copy_out(int error, void *to, size_t to_size, const void *from, size_t from_size)
{
	if (!error) {
		memset(to, 0, to_size);
		memcpy(to, from, to_size < from_size ? to_size : from_size);
	}
	return as_errno(error);
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *attr, size_t size)
{
	struct ibv_device_attr_ex all = {};

	return copy_out(CORE(query_device, &all), attr, size, &all, sizeof all);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	return query_device_ex(context, NULL, (struct ibv_device_attr_ex *)attr, sizeof *attr);
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size)
{
	struct ibv_port_attr all = {};

	return copy_out(CORE(query_port, port, &all), attr, size, &all, sizeof all);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
	return query_port(context, port, (struct ibv_port_attr *)attr, offsetof(struct ibv_port_attr, port_cap_flags2));
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
		      uint32_t flags, size_t size)
{
	struct ibv_gid_entry found = {};

	return copy_out(flags ? EINVAL : CORE(query_gid, port, index, &found), entry, size, &found, sizeof found);
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room, uint32_t flags,
			     size_t size)
{
	if (flags)
		return -EINVAL;
	for (size_t index = 0, count = 0;; index++) {
		struct ibv_gid_entry found = {};
		int error = CORE(query_gid, FW_PORT, index, &found);

		if (error == ENODATA)
			continue;
		if (error)
			return error == EINVAL ? (ssize_t)count : -error;
		if (count == room)
			return -EINVAL;
		copy_out(0, (char *)entries + count++ * size, size, &found, sizeof found);
	}
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	struct ibv_gid_entry entry = {};
	int error = CORE(query_gid, port, index, &entry);

	*gid = entry.gid;
	return as_minus_one(error == ENODATA ? 0 : error);
}

/* Private to rdma-core, whose tools use it. The types are 0 for RoCE v1 or none, and 1 for v2. */
int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned int index, int *type)
{
	struct ibv_gid_entry entry = {};
	int error = CORE(query_gid, port, index, &entry);

	*type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
	return as_minus_one(error == ENODATA ? 0 : error);
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	if (port != FW_PORT || index)
		return as_minus_one(EINVAL);
	*pkey = DEFAULT_PKEY;
	return 0;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
	return as_minus_one(port != FW_PORT ? EINVAL : pkey != DEFAULT_PKEY ? ENOENT : 0);
}

static void free_context(struct verbs_context *outer)
{
	close(outer->context.cmd_fd);
	close(outer->context.async_fd);
	free(outer);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	if (device != &only.device)
		return as_null(ENODEV);
	struct verbs_context *outer = calloc(1, sizeof *outer);
	if (!outer)
		return NULL;

	outer->sz = sizeof *outer;
	outer->query_port = query_port;
	outer->query_device_ex = query_device_ex;
	outer->context = (struct ibv_context){
		.device = device,
		.cmd_fd = open("/dev/null", O_RDWR | O_CLOEXEC),
		.async_fd = new_event_fd(VERBS_EVENTS),
		.num_comp_vectors = FW_COMP_VECTORS,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.abi_compat = __VERBS_ABI_IS_EXTENDED,
	};
	int error = outer->context.async_fd < 0 ? errno : CORE(open_device, &outer->context);
	if (error) {
		free_context(outer);
		return as_null(error);
	}
	set_memory_ops(outer);
	set_cq_ops(outer);
	set_qp_ops(outer);
	return &outer->context;
}

int ibv_close_device(struct ibv_context *context)
{
	int error = RELEASE(close_device, context);

	if (!error)
		free_context(verbs_get_ctx(context));
	return as_minus_one(error);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	int error;

	while (!(error = await_event(context->async_fd)) && (error = CORE(get_async_event, context, event)) == EAGAIN)
		;
	return as_minus_one(error);
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
	struct ibv_cq *cq = event->element.cq;
	struct ibv_srq *srq = event->element.srq;
	struct ibv_qp *qp = event->element.qp;

	switch (event->event_type) {
	case IBV_EVENT_GID_CHANGE:
	case IBV_EVENT_PORT_ACTIVE:
	case IBV_EVENT_PORT_ERR:
		break;
	case IBV_EVENT_CQ_ERR:
		acknowledge(&cq->mutex, &cq->cond, &cq->async_events_completed, 1);
		break;
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		acknowledge(&srq->mutex, &srq->cond, &srq->events_completed, 1);
		break;
	default:
		acknowledge(&qp->mutex, &qp->cond, &qp->events_completed, 1);
	}
}

/* Nothing is pinned, so a fork cannot part a region from its pages. */

int ibv_fork_init(void)
{
	return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return IBV_FORK_UNNEEDED;
}

int ibv_dontfork_range(void *base, size_t size)
{
	return 0;
}

int ibv_dofork_range(void *base, size_t size)
{
	return 0;
}

const char *ibv_get_sysfs_path(void)
{
	return "/sys";
}

/* Reads one line without its end, and returns its length or -1. */
int ibv_read_sysfs_file(const char *directory, const char *name, char *line, size_t size)
{
	char *path;

	if (asprintf(&path, "%s/%s", directory, name) < 0)
		return -1;
	FILE *file = fopen(path, "re");
	free(path);
	if (!file)
		return -1;
	int length = fgets(line, size, file) ? (int)strcspn(line, "\n") : -1;
	fclose(file);
	if (length >= 0)
		line[length] = '\0';
	return length;
}

int ibv_read_ibdev_sysfs_file(char *line, size_t size, void *unused, const char *name, ...)
{
	return ibv_read_sysfs_file(only.device.ibdev_path, name, line, size);
}

/*
 * The calls from the shim into the Go core.
 *
 * The shim allocates each libibverbs structure and fills in its public fields;
 * the core knows an object by that address. No call waits for a peer or for an
 * event, and each returns 0 or an errno unless its comment says otherwise.
 */
#ifndef FARWIRE_CALLS_H
#define FARWIRE_CALLS_H

#include <infiniband/verbs.h>
#include <semaphore.h>

#define FW_DEVICE_NAME "farwire0"
#define FW_PORT 1
#define FW_COMP_VECTORS 16

/* Flush and Atomic Write, as rdma-core numbers them. The program's headers may be newer than ours. */
enum {
	FW_WC_FLUSH = 8,
	FW_WC_ATOMIC_WRITE = 9,
	FW_ACCESS_FLUSH_GLOBAL = 1 << 8,
	FW_ACCESS_FLUSH_PERSISTENT = 1 << 9,
	FW_QP_EX_WITH_FLUSH = 1 << 11,
	FW_QP_EX_WITH_ATOMIC_WRITE = 1 << 12,
	FW_ODP_SUPPORT_FLUSH = 1 << 6,
	FW_ODP_SUPPORT_ATOMIC_WRITE = 1 << 7,
};

/*
 * An ibv_send_wr has no fields for those two, so ibv_wr_* passes them under opcodes
 * of our own, in wr.atomic. For an Atomic Write, swap is the word. For a Flush,
 * compare_add is the length, and swap is type | level << 8.
 */
enum { FW_WR_FLUSH = 0x4657, FW_WR_ATOMIC_WRITE };

/* How many events of an object the program was given, and so must acknowledge. */
struct fw_reported {
	uint32_t completion, async;
};

struct fw_region {
	struct ibv_pd *pd;
	void *addr;
	size_t length;
	uint64_t iova;
	unsigned int access;
};

/* What is happening to the pages of a range. A kind in -ING is reported before, and one in -ED after. */
enum fw_loss_kind {
	FW_UNMAPPING,
	FW_DETACHING, /* the System V segment at start */
	FW_DISCARDING,
	FW_MOVING,
	FW_PROTECTING,
	FW_UNMAPPED,
	FW_PROTECTED,
	FW_KEPT, /* the call that had this serial has failed */
};

struct fw_loss {
	enum fw_loss_kind kind;
	uintptr_t start, end;
	uint64_t serial; /* regions with a later one are not meant */
	int prot;
};

/* Where a region's memory is. */
struct fw_range {
	uint64_t start, end;
	uint32_t on_demand;
};

/* A blank page, and where the one that it displaced is kept, if any. */
struct fw_patch {
	uintptr_t page, aside;
};

#define FW_MAX_REGIONS (1 << 18)
#define FW_MAX_PATCHES (1 << 14)

/* What the shim needs when it cannot call the core: at exit, after a fork, and inside the C library. */
struct fw_shared {
	void (*thread_begins)(void), (*thread_ends)(void); /* called on each of the core's threads */

	sem_t loss_begun, loss_done;
	struct fw_loss loss;
	uint64_t serial;
	uint32_t loss_waits, range_count, patches_made, patches_undone;
	struct fw_range *ranges;
	struct fw_patch *patches;

	sem_t exit_begun, exit_done; /* posted by the shim and by the core */
	int udp_port; /* set by the core when it opens the device */
};

#define FW_CALLS(X) \
	X(init, (uint64_t guid, struct fw_shared *)) \
	X(sysfs_root, (char *path, size_t size)) \
	X(open_device, (struct ibv_context *)) \
	X(close_device, (struct ibv_context *)) \
	X(query_device, (struct ibv_device_attr_ex *)) \
	X(query_port, (uint8_t port, struct ibv_port_attr *)) \
	X(query_gid, (uint32_t port, uint32_t index, struct ibv_gid_entry *)) \
	X(get_async_event, (struct ibv_context *, struct ibv_async_event *)) \
	X(alloc_pd, (struct ibv_pd *)) \
	X(alloc_parent_domain, (struct ibv_pd *, struct ibv_pd *protection)) \
	X(dealloc_pd, (struct ibv_pd *)) \
	X(reg_mr, (struct ibv_mr *, struct fw_region *)) \
	X(rereg_mr, (struct ibv_mr *, int flags, struct fw_region *)) \
	X(advise_mr, (struct ibv_pd *, int advice, uint32_t flags, struct ibv_sge *, uint32_t count)) \
	X(dereg_mr, (struct ibv_mr *)) \
	X(alloc_mw, (struct ibv_mw *)) \
	X(dealloc_mw, (struct ibv_mw *)) \
	X(create_ah, (struct ibv_ah *, struct ibv_ah_attr *)) \
	X(init_ah_from_wc, (uint8_t port, struct ibv_wc *, struct ibv_grh *, struct ibv_ah_attr *)) \
	X(destroy_ah, (struct ibv_ah *)) \
	X(get_cq_event, (struct ibv_comp_channel *, struct ibv_cq **)) \
	X(destroy_comp_channel, (struct ibv_comp_channel *)) \
	X(create_cq, (struct ibv_cq *, int vector)) \
	X(resize_cq, (struct ibv_cq *, int entries)) \
	X(req_notify_cq, (struct ibv_cq *, int solicited_only)) \
	/* Returns a count, or a negative errno. */ \
	X(poll_cq, (struct ibv_cq *, int count, struct ibv_wc *)) \
	X(destroy_cq, (struct ibv_cq *, struct fw_reported *)) \
	X(create_srq, (struct ibv_srq *, struct ibv_srq_attr *)) \
	X(modify_srq, (struct ibv_srq *, struct ibv_srq_attr *, int mask)) \
	X(query_srq, (struct ibv_srq *, struct ibv_srq_attr *)) \
	X(post_srq_recv, (struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **bad)) \
	X(destroy_srq, (struct ibv_srq *, struct fw_reported *)) \
	X(create_qp, (struct ibv_qp *, struct ibv_qp_init_attr_ex *)) \
	X(modify_qp, (struct ibv_qp *, struct ibv_qp_attr *, int mask)) \
	X(query_qp, (struct ibv_qp *, struct ibv_qp_attr *, int *sq_sig_all)) \
	/* With a null "bad", the list is posted whole or not at all. */ \
	X(post_send, (struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **bad)) \
	X(post_recv, (struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **bad)) \
	X(destroy_qp, (struct ibv_qp *, struct fw_reported *)) \
	X(cm_command, (int fd, void *command, size_t size)) \
	X(cm_close, (int fd))

struct fw_calls {
#define X(name, parameters) int(*name) parameters;
	FW_CALLS(X)
#undef X
};

/* The core library's one export. It starts the Go runtime, and returns NULL or what went wrong. */
typedef const char *fw_start_fn(struct fw_calls *, struct fw_shared *);

#define X(name, parameters) int fw_##name parameters;
FW_CALLS(X)
#undef X

#endif

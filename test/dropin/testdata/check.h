/* What the test programs share. Each runs the case that its argument names, or all of them, or lists them. */
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ({ \
	__auto_type value_ = (condition); \
	if (!value_) { \
		fprintf(stderr, "%s:%d: %s is false (errno: %m)\n", __FILE__, __LINE__, #condition); \
		exit(1); \
	} \
	value_; \
})
#define FAILS_WITH(error, failed) (errno = 0, CHECK((failed) && errno == (error)))

static struct {
	const char *name;
	void (*run)(void);
} cases[64], *last_case = cases;

#define CASE(function) \
	static void function(void); \
	__attribute__((constructor)) static void add_##function(void) \
	{ \
		last_case->name = #function; \
		last_case++->run = function; \
	} \
	static void function(void)

static const char *running_case;

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	for (__auto_type c = cases; c < last_case; c++) {
		if (argc < 2) {
			puts(c->name);
		} else if (!strcmp(argv[1], c->name) || !strcmp(argv[1], "all")) {
			running_case = c->name;
			c->run();
		}
	}
	return argc > 1 && !running_case;
}

#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define DEPTH 8

/* One end of a connection, with a context of its own. */
struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *data;
	unsigned int more_ops, more_access; /* for its QP */
};

static inline struct ibv_context *open_device(void)
{
	struct ibv_device **list = CHECK(ibv_get_device_list(NULL));
	struct ibv_context *context = CHECK(ibv_open_device(list[0]));

	ibv_free_device_list(list);
	return context;
}

static inline struct end new_end_on(struct ibv_context *context)
{
	struct end e = { .context = context, .pd = CHECK(ibv_alloc_pd(context)), .data = calloc(1, 4096) };

	e.channel = CHECK(ibv_create_comp_channel(context));
	e.cq = CHECK(ibv_create_cq(context, 256, e.data, e.channel, context->num_comp_vectors - 1));
	e.mr = CHECK(ibv_reg_mr(e.pd, e.data, 4096, ALL_ACCESS));
	return e;
}

static inline void add_qp(struct end *e)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = e->cq, .recv_cq = e->cq, .srq = e->srq, .qp_type = IBV_QPT_RC, .pd = e->pd,
		.cap = { DEPTH, DEPTH, 2, 2, 64 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | e->more_ops,
	};

	e->qp = CHECK(ibv_create_qp_ex(e->context, &attr));
}

static inline struct end new_end(void)
{
	struct end e = new_end_on(open_device());

	add_qp(&e);
	return e;
}

#define TO_INIT (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define TO_RTR (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | \
		IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define TO_RTS (IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)

static inline struct ibv_qp_attr attr_for(struct end *e, enum ibv_qp_state state, uint32_t peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = state, .port_num = 1, .qp_access_flags = ALL_ACCESS | e->more_access, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer, .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .min_rnr_timer = 12,
		.timeout = 14, .retry_cnt = 7, .rnr_retry = 7, .ah_attr = { .is_global = 1, .port_num = 1 },
	};

	CHECK(!ibv_query_gid(e->context, 1, 0, &attr.ah_attr.grh.dgid));
	return attr;
}

static inline void connect_to(struct end *e, uint32_t peer)
{
	static const int masks[] = { [IBV_QPS_INIT] = TO_INIT, TO_RTR, TO_RTS };

	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = attr_for(e, state, peer);
		CHECK(!ibv_modify_qp(e->qp, &attr, masks[state]));
	}
}

static inline void join(struct end *a, struct end *b)
{
	connect_to(a, b->qp->qp_num);
	connect_to(b, a->qp->qp_num);
}

static inline struct ibv_wc next_completion(struct end *e)
{
	struct ibv_wc wc;
	int n;

	while (!(n = ibv_poll_cq(e->cq, 1, &wc)))
		;
	CHECK(n == 1);
	return wc;
}

static inline void post_receive(struct end *e)
{
	struct ibv_sge sge = { (uintptr_t)e->data, 4096, e->mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK(!(e->srq ? ibv_post_srq_recv(e->srq, &wr, &bad) : ibv_post_recv(e->qp, &wr, &bad)));
}

static inline void post_text(struct end *e, const char *text)
{
	struct ibv_sge sge = { (uintptr_t)text, strlen(text) + 1 };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
	};

	CHECK(!ibv_post_send(e->qp, &wr, &bad));
}

static inline void expect_text(struct end *e, const char *text)
{
	CHECK(next_completion(e).status == IBV_WC_SUCCESS && !strcmp(e->data, text));
}

static inline void exchange(struct end *from, struct end *to, const char *text)
{
	post_receive(to);
	post_text(from, text);
	expect_text(to, text);
	CHECK(next_completion(from).status == IBV_WC_SUCCESS);
}

/* Carries out a Write or Read, and returns its status. */
static inline int transfer(struct end *from, enum ibv_wr_opcode opcode, struct ibv_sge local, uint32_t rkey, void *remote)
{
	struct ibv_send_wr *bad, wr = {
		.sg_list = &local, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED, .wr.rdma = { (uintptr_t)remote, rkey },
	};

	CHECK(!ibv_post_send(from->qp, &wr, &bad));
	return next_completion(from).status;
}

/* These two move 8 bytes. */

static inline int write_to(struct end *from, uint32_t lkey, void *source, uint32_t rkey, void *target)
{
	return transfer(from, IBV_WR_RDMA_WRITE, (struct ibv_sge){ (uintptr_t)source, 8, lkey }, rkey, target);
}

static inline int read_from(struct end *e, uint32_t rkey, void *source)
{
	return transfer(e, IBV_WR_RDMA_READ, (struct ibv_sge){ (uintptr_t)e->data, 8, e->mr->lkey }, rkey, source);
}

static inline bool is_readable(int fd, int timeout)
{
	return poll(&(struct pollfd){ fd, POLLIN }, 1, timeout) == 1;
}

static inline int status_of(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, 0) == child);
	return status;
}

/* Runs a statement in a child, and returns its wait status. */
#define IN_CHILD(...) ({ \
	pid_t child_ = fork(); \
	if (!child_) { \
		__VA_ARGS__; \
		exit(0); \
	} \
	status_of(child_); \
})

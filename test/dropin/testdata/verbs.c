/* Verbs that the real programs leave out, and bad input. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "check.h"

CASE(bad_objects)
{
	struct end e = new_end();
	struct ibv_device_attr limits;
	struct ibv_port_attr port;
	union ibv_gid gid;

	CHECK(!ibv_query_device(e.context, &limits));
	CHECK(ibv_query_port(e.context, 2, &port) == EINVAL);
	FAILS_WITH(EINVAL, ibv_query_gid(e.context, 1, -1, &gid));
	FAILS_WITH(EINVAL, !ibv_create_cq(e.context, 0, NULL, NULL, 0));
	FAILS_WITH(EINVAL, !ibv_create_cq(e.context, 1, NULL, NULL, e.context->num_comp_vectors));
	FAILS_WITH(EINVAL, !ibv_create_qp(e.pd, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC }));
	struct ibv_qp_init_attr big = { .send_cq = e.cq, .recv_cq = e.cq, .qp_type = IBV_QPT_RC, .cap = { limits.max_qp_wr + 1 } };
	FAILS_WITH(EINVAL, !ibv_create_qp(e.pd, &big));
	FAILS_WITH(EINVAL, !ibv_create_ah(e.pd, &(struct ibv_ah_attr){ .port_num = 1 }));

	CHECK(ibv_dealloc_pd(e.pd) == EBUSY);
	CHECK(ibv_destroy_cq(e.cq) == EBUSY);
	CHECK(ibv_destroy_comp_channel(e.channel) == EBUSY);
	CHECK(!ibv_destroy_qp(e.qp) && !ibv_destroy_cq(e.cq) && !ibv_destroy_comp_channel(e.channel));
	CHECK(!ibv_dereg_mr(e.mr) && !ibv_dealloc_pd(e.pd) && !ibv_close_device(e.context));
}

CASE(unsupported)
{
	struct end e = new_end();

	FAILS_WITH(EOPNOTSUPP, !ibv_create_qp(e.pd, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RAW_PACKET }));
	FAILS_WITH(EOPNOTSUPP, !ibv_open_xrcd(e.context, &(struct ibv_xrcd_init_attr){}));
	FAILS_WITH(EOPNOTSUPP, !ibv_alloc_dm(e.context, &(struct ibv_alloc_dm_attr){}));
	FAILS_WITH(EOPNOTSUPP, !ibv_import_pd(e.context, 0));
	FAILS_WITH(EOPNOTSUPP, !ibv_reg_dmabuf_mr(e.pd, 0, 1, 0, 0, 0));
	struct ibv_cq_init_attr_ex stamped = { .cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };
	FAILS_WITH(EOPNOTSUPP, !ibv_create_cq_ex(e.context, &stamped));
	CHECK(ibv_attach_mcast(e.qp, &(union ibv_gid){}, 0) == EOPNOTSUPP);
}

CASE(bad_memory)
{
	struct end e = new_end();
	char *pages = mmap(NULL, 1 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	FAILS_WITH(EINVAL, !ibv_reg_mr(e.pd, e.data, 1, IBV_ACCESS_REMOTE_WRITE));
	FAILS_WITH(EINVAL, !ibv_reg_mr(e.pd, e.data, SIZE_MAX, 0));
	FAILS_WITH(EFAULT, !ibv_reg_mr(e.pd, NULL, 1, 0));
	FAILS_WITH(EFAULT, !ibv_reg_mr(e.pd, pages, 1 << 20, IBV_ACCESS_LOCAL_WRITE));
	CHECK(ibv_reg_mr(e.pd, pages, 1 << 20, IBV_ACCESS_REMOTE_READ));
	mprotect(pages, 1 << 20, PROT_NONE);
	FAILS_WITH(EFAULT, !ibv_reg_mr(e.pd, pages, 1, 0));
}

CASE(no_locked_memory_is_needed)
{
	const size_t size = 64 << 20;

	CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){}));
	CHECK(ibv_reg_mr(new_end().pd, malloc(size), size, ALL_ACCESS));
}

/* The test looks for the reasons in the log. */
CASE(bad_transitions)
{
	struct end e = new_end();
	struct ibv_qp_attr attr = attr_for(&e, IBV_QPS_RTS, 1);
	struct ibv_qp_init_attr init;

	CHECK(ibv_modify_qp(e.qp, &attr, TO_RTS) == EINVAL);
	attr.qp_state = IBV_QPS_INIT;
	CHECK(ibv_modify_qp(e.qp, &attr, TO_INIT & ~IBV_QP_PORT) == EINVAL);
	CHECK(ibv_modify_qp(e.qp, &attr, TO_INIT | IBV_QP_QKEY) == EINVAL);
	CHECK(!ibv_modify_qp(e.qp, &attr, TO_INIT));
	attr.qp_state = IBV_QPS_RTR;
	attr.path_mtu = 9;
	CHECK(ibv_modify_qp(e.qp, &attr, TO_RTR) == EINVAL);
	attr.path_mtu = IBV_MTU_1024;
	attr.ah_attr.grh.sgid_index = 200;
	CHECK(ibv_modify_qp(e.qp, &attr, TO_RTR) == EINVAL);
	CHECK(!ibv_query_qp(e.qp, &attr, IBV_QP_STATE, &init) && attr.qp_state == IBV_QPS_INIT && !attr.path_mtu);
}

CASE(bad_requests)
{
	struct end a = new_end(), b = new_end();
	struct ibv_sge list[3] = { { (uintptr_t)a.data, 100, a.mr->lkey } };
	struct ibv_send_wr *bad, second = { .opcode = IBV_WR_TSO }, first = { .opcode = IBV_WR_RDMA_WRITE, .next = &second };

	CHECK(ibv_post_send(a.qp, &first, &bad) == EINVAL && bad == &first); /* in Reset */
	join(&a, &b);
	CHECK(ibv_post_send(a.qp, &first, &bad) == EINVAL && bad == &second);
	second = (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .sg_list = list, .num_sge = 3 };
	CHECK(ibv_post_send(a.qp, &second, &bad) == EINVAL);
	second = (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .sg_list = list, .num_sge = 1, .send_flags = IBV_SEND_INLINE };
	CHECK(ibv_post_send(a.qp, &second, &bad) == EINVAL);
	second = (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .num_sge = 1 };
	CHECK(ibv_post_send(a.qp, &second, &bad) == EINVAL);

	struct ibv_recv_wr *bad_receive, receives[DEPTH + 1] = {};
	for (int i = 0; i < DEPTH; i++)
		receives[i].next = &receives[i + 1];
	CHECK(ibv_post_recv(a.qp, receives, &bad_receive) == ENOMEM && bad_receive == &receives[DEPTH]);
	CHECK(write_to(&a, a.mr->lkey ^ 1, a.data, b.mr->rkey, b.data) == IBV_WC_LOC_PROT_ERR);
}

CASE(immediate_data_keeps_its_byte_order)
{
	struct end a = new_end(), b = new_end();
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htobe32(0x01020304) };

	join(&a, &b);
	post_receive(&b);
	CHECK(!ibv_post_send(a.qp, &wr, &bad));
	struct ibv_wc wc = next_completion(&b);
	CHECK(wc.opcode == IBV_WC_RECV && wc.wc_flags == IBV_WC_WITH_IMM && wc.imm_data == wr.imm_data);
}

CASE(a_batch_is_posted_whole_or_not_at_all)
{
	struct end a = new_end(), b = new_end();
	struct ibv_qp_ex *qp = CHECK(ibv_qp_to_qp_ex(a.qp));
	char head[] = "in ", tail[] = "parts";

	join(&a, &b);
	post_receive(&b);
	for (int spoilt = 1; spoilt >= 0; spoilt--) {
		ibv_wr_start(qp);
		ibv_wr_send(qp);
		ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){ { head, 3 }, { tail, sizeof tail } });
		head[0] = 'I'; /* the data has been copied */
		if (spoilt) {
			ibv_wr_send(qp);
			ibv_wr_set_inline_data(qp, a.data, 4096);
		}
		CHECK(ibv_wr_complete(qp) == (spoilt ? EINVAL : 0));
	}
	expect_text(&b, "In parts");
}

CASE(a_batch_that_does_not_fit_leaves_the_qp_working)
{
	struct end a = new_end(), b = new_end();
	struct ibv_qp_ex *qp = CHECK(ibv_qp_to_qp_ex(a.qp));

	join(&a, &b);
	post_text(&a, "first");
	for (int count = DEPTH; count >= DEPTH - 1; count--) {
		ibv_wr_start(qp);
		for (int i = 0; i < count; i++) {
			qp->wr_id = count, qp->wr_flags = IBV_SEND_SIGNALED;
			ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.data + 100);
			ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.data, 8);
		}
		CHECK(ibv_wr_complete(qp) == (count == DEPTH ? ENOMEM : 0));
	}
	post_receive(&b);
	for (int i = 0; i < DEPTH; i++) {
		struct ibv_wc wc = next_completion(&a);
		CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == (i ? DEPTH - 1 : 0));
	}
}

CASE(a_qp_with_no_read_depth_takes_no_read)
{
	struct end a = new_end(), b = new_end();
	struct ibv_sge sge = { (uintptr_t)a.data, 8, a.mr->lkey };
	struct ibv_send_wr *bad, read = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_READ };
	static const int masks[] = { [IBV_QPS_INIT] = TO_INIT, TO_RTR, TO_RTS };

	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = attr_for(&a, state, b.qp->qp_num);

		attr.max_rd_atomic = 0;
		CHECK(!ibv_modify_qp(a.qp, &attr, masks[state]));
	}
	CHECK(ibv_post_send(a.qp, &read, &bad) == EINVAL && bad == &read);
}

CASE(a_reset_removes_only_that_qps_completions)
{
	struct end a = new_end(), b = a;
	struct ibv_wc wc[3];

	add_qp(&b);
	join(&a, &b);
	post_receive(&a);
	post_receive(&b);
	CHECK(!ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK(!ibv_modify_qp(b.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK(!ibv_modify_qp(a.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE));
	CHECK(ibv_poll_cq(a.cq, 3, wc) == 1 && wc->qp_num == b.qp->qp_num && wc->status == IBV_WC_WR_FLUSH_ERR);
}

CASE(completion_channel)
{
	struct end a = new_end(), b = new_end();
	struct ibv_cq *cq;
	void *context;

	join(&a, &b);
	fcntl(b.channel->fd, F_SETFL, O_NONBLOCK);
	FAILS_WITH(EAGAIN, ibv_get_cq_event(b.channel, &cq, &context));
	CHECK(!ibv_req_notify_cq(b.cq, 0));
	exchange(&a, &b, "first");
	CHECK(is_readable(b.channel->fd, -1) && !ibv_get_cq_event(b.channel, &cq, &context));
	CHECK(cq == b.cq && context == b.data && !is_readable(b.channel->fd, 0));
	ibv_ack_cq_events(cq, 1);

	/* An event that was never read goes with its CQ. */
	CHECK(!ibv_req_notify_cq(b.cq, 0));
	exchange(&a, &b, "second");
	CHECK(is_readable(b.channel->fd, -1) && !ibv_destroy_qp(b.qp) && !ibv_destroy_cq(b.cq));
	FAILS_WITH(EAGAIN, ibv_get_cq_event(b.channel, &cq, &context));
}

static void expect_event(struct end *e, enum ibv_event_type type, void *element)
{
	struct ibv_async_event event;

	CHECK(is_readable(e->context->async_fd, -1) && !ibv_get_async_event(e->context, &event));
	CHECK(event.event_type == type && (void *)event.element.qp == element);
	ibv_ack_async_event(&event);
}

CASE(asynchronous_events)
{
	struct end a = new_end(), b = new_end_on(open_device());
	struct ibv_srq_attr srq = { .srq_limit = 1 };

	b.srq = CHECK(ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1 } }));
	add_qp(&b);
	join(&a, &b);
	CHECK(!ibv_modify_srq(b.srq, &srq, IBV_SRQ_LIMIT));
	exchange(&a, &b, "the last receive");
	expect_event(&b, IBV_EVENT_SRQ_LIMIT_REACHED, b.srq);
	CHECK(!ibv_query_srq(b.srq, &srq) && srq.max_wr == DEPTH && !srq.srq_limit);

	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1, .timeout = 20 };
	CHECK(!ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	expect_event(&a, IBV_EVENT_SQ_DRAINED, a.qp);
	CHECK(!ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(a.qp, &attr, IBV_QP_STATE));

	CHECK(write_to(&a, a.mr->lkey, a.data, b.mr->rkey ^ 1, b.data) == IBV_WC_REM_ACCESS_ERR);
	expect_event(&b, IBV_EVENT_QP_ACCESS_ERR, b.qp);
	expect_event(&b, IBV_EVENT_QP_LAST_WQE_REACHED, b.qp);
	CHECK(!ibv_destroy_qp(b.qp) && !ibv_destroy_srq(b.srq) && !is_readable(a.context->async_fd, 0));
}

CASE(on_demand_paging_survives_bad_addresses)
{
	char *hole = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), source[8] = "on stack", target[8];

	for (int local = 0; local < 2; local++) {
		struct end a = new_end(), b = new_end();
		struct ibv_mr *ours = CHECK(ibv_reg_mr(a.pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND));
		struct ibv_mr *theirs = CHECK(ibv_reg_mr(b.pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND | ALL_ACCESS));

		join(&a, &b);
		CHECK(write_to(&a, ours->lkey, source, theirs->rkey, target) == IBV_WC_SUCCESS && !memcmp(source, target, 8));
		if (local)
			CHECK(write_to(&a, ours->lkey, hole, theirs->rkey, target) == IBV_WC_LOC_PROT_ERR);
		else
			CHECK(write_to(&a, ours->lkey, source, theirs->rkey, hole) == IBV_WC_REM_ACCESS_ERR);
	}
}

CASE(closing_a_context_destroys_its_objects)
{
	struct end a = new_end(), b = new_end();
	uint32_t rkey = b.mr->rkey;
	struct ibv_qp_init_attr attr = { .send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_RC };

	CHECK(!ibv_close_device(b.context));
	attr.send_cq = b.cq;
	FAILS_WITH(EINVAL, !ibv_create_qp(a.pd, &attr));
	struct end c = new_end();
	join(&a, &c);
	CHECK(write_to(&a, a.mr->lkey, a.data, rkey, b.data) == IBV_WC_REM_ACCESS_ERR);
}

static void *exchange_many(void *unused)
{
	struct end a = new_end(), b = new_end();

	join(&a, &b);
	for (int i = 0; i < 200; i++)
		exchange(&a, &b, i % 2 ? "odd" : "even");
	CHECK(!ibv_close_device(a.context) && !ibv_close_device(b.context));
	return NULL;
}

CASE(threads_race_to_open)
{
	pthread_t threads[4];

	for (int i = 0; i < 4; i++)
		CHECK(!pthread_create(&threads[i], NULL, exchange_many, NULL));
	for (int i = 0; i < 4; i++)
		CHECK(!pthread_join(threads[i], NULL));
}

/* Queue pairs and shared receive queues. */
#include "shim.h"

static struct queue_pair *from_base(struct ibv_qp *base)
{
	return OUTER(base, struct queue_pair, ex.qp_base);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	struct queue_pair *qp = calloc(1, sizeof *qp);

	if (!qp)
		return NULL;
	qp->ex.qp_base = (struct ibv_qp){
		.context = context,
		.qp_context = attr->qp_context,
		.pd = attr->comp_mask & IBV_QP_INIT_ATTR_PD ? attr->pd : NULL,
		.send_cq = attr->send_cq,
		.recv_cq = attr->recv_cq,
		.srq = attr->srq,
		.state = IBV_QPS_RESET,
		.qp_type = attr->qp_type,
	};
	int error = attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS ? add_builder(qp) : 0;
	if (!error)
		error = CORE(create_qp, &qp->ex.qp_base, attr);
	if (error)
		free_builder(qp->builder);
	qp->cap = attr->cap;
	return created(qp, error);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex ex = {};

	memcpy(&ex, attr, sizeof *attr);
	ex.comp_mask = IBV_QP_INIT_ATTR_PD;
	ex.pd = pd;
	struct ibv_qp *qp = create_qp_ex(pd->context, &ex);
	attr->cap = ex.cap;
	return qp;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
	return from_base(qp)->builder ? &from_base(qp)->ex : NULL;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	return as_errno(CORE(modify_qp, qp, attr, mask));
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	struct ibv_qp_attr all;
	int sq_sig_all, error = CORE(query_qp, qp, &all, &sq_sig_all);

	if (error)
		return as_errno(error);
	/* Programs built before rate_limit was added have no room for it. */
	memcpy(attr, &all, mask & IBV_QP_RATE_LIMIT ? sizeof all : offsetof(struct ibv_qp_attr, rate_limit));
	if (init)
		*init = (struct ibv_qp_init_attr){ qp->qp_context, qp->send_cq, qp->recv_cq, qp->srq, all.cap, qp->qp_type, sq_sig_all };
	return 0;
}

/* Only a Write's last word is sure to land after the rest, which is less than this would promise. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t flags)
{
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct fw_reported reported = {};
	int error = RELEASE(destroy_qp, qp, &reported);

	if (reported.async)
		await_acknowledgements(&qp->mutex, &qp->cond, &qp->events_completed, reported.async);
	if (!error)
		free_builder(from_base(qp)->builder);
	return destroyed(qp, error);
}

/* Some programs pass no place for the bad request. */
#define POST(name, queue, wr, bad) ({ \
	__typeof__(wr) failed_ = (wr); \
	int error_ = CORE(name, queue, wr, &failed_); \
	if (error_ && (bad)) \
		*(bad) = failed_; \
	as_errno(error_); \
})

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	return POST(post_send, qp, wr, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return POST(post_recv, qp, wr, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return POST(post_srq_recv, srq, wr, bad);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	struct ibv_srq *srq = malloc(sizeof *srq);

	if (!srq)
		return NULL;
	*srq = (struct ibv_srq){ .context = pd->context, .srq_context = init->srq_context, .pd = pd };
	return created(srq, CORE(create_srq, srq, &init->attr));
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
	return as_errno(CORE(modify_srq, srq, attr, mask));
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
	return as_errno(CORE(query_srq, srq, attr));
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	struct fw_reported reported = {};
	int error = RELEASE(destroy_srq, srq, &reported);

	if (reported.async)
		await_acknowledgements(&srq->mutex, &srq->cond, &srq->events_completed, reported.async);
	return destroyed(srq, error);
}

void set_qp_ops(struct verbs_context *outer)
{
	outer->create_qp_ex = create_qp_ex;
	outer->context.ops.post_send = post_send;
	outer->context.ops.post_recv = post_recv;
	outer->context.ops.post_srq_recv = post_srq_recv;
}

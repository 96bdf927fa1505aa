/* Completion queues, plain and extended, and their channels. */
#include "shim.h"

struct completion_queue {
	union {
		struct ibv_cq plain;
		struct ibv_cq_ex ex;
	};
	pthread_mutex_t polling; /* held from ibv_start_poll to ibv_end_poll */
	struct ibv_wc current;
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = malloc(sizeof *channel);

	if (!channel)
		return NULL;
	*channel = (struct ibv_comp_channel){ .context = context, .fd = new_event_fd(VERBS_EVENTS) };
	return created(channel, channel->fd < 0 ? errno : 0);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	int error = RELEASE(destroy_comp_channel, channel);

	if (!error)
		close(channel->fd);
	return destroyed(channel, error);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	int error;

	while (!(error = await_event(channel->fd)) && (error = CORE(get_cq_event, channel, cq)) == EAGAIN)
		;
	if (!error)
		*cq_context = (*cq)->cq_context;
	return as_minus_one(error);
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int events)
{
	acknowledge(&cq->mutex, &cq->cond, &cq->comp_events_completed, events);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
			     struct ibv_comp_channel *channel, int vector)
{
	struct completion_queue *cq = calloc(1, sizeof *cq);

	if (!cq)
		return NULL;
	cq->plain = (struct ibv_cq){ .context = context, .channel = channel, .cq_context = cq_context, .cqe = entries };
	return created(cq, CORE(create_cq, &cq->plain, vector));
}

int ibv_resize_cq(struct ibv_cq *cq, int entries)
{
	return as_errno(CORE(resize_cq, cq, entries));
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct fw_reported reported = {};
	int error = RELEASE(destroy_cq, cq, &reported);

	if (reported.completion || reported.async) {
		await_acknowledgements(&cq->mutex, &cq->cond, &cq->comp_events_completed, reported.completion);
		await_acknowledgements(&cq->mutex, &cq->cond, &cq->async_events_completed, reported.async);
	}
	return destroyed(cq, error);
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	return as_errno(CORE(req_notify_cq, cq, solicited_only));
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
	return CORE_OR(-EIO, poll_cq, cq, count, wc);
}

static struct completion_queue *from_ex(struct ibv_cq_ex *ex)
{
	return OUTER(ex, struct completion_queue, ex);
}

static int next_poll(struct ibv_cq_ex *ex)
{
	struct completion_queue *cq = from_ex(ex);
	int found = poll_cq(&cq->plain, 1, &cq->current);

	if (found <= 0)
		return found ? -found : ENOENT;
	ex->wr_id = cq->current.wr_id;
	ex->status = cq->current.status;
	return 0;
}

static void end_poll(struct ibv_cq_ex *ex)
{
	pthread_mutex_unlock(&from_ex(ex)->polling);
}

static int start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
	if (attr && attr->comp_mask)
		return EINVAL;
	pthread_mutex_lock(&from_ex(ex)->polling);
	int error = next_poll(ex);
	if (error)
		end_poll(ex);
	return error;
}

#define FIELDS(X) \
	X(enum ibv_wc_opcode, opcode) \
	X(uint32_t, vendor_err) \
	X(uint32_t, byte_len) \
	X(__be32, imm_data) \
	X(uint32_t, qp_num) \
	X(uint32_t, src_qp) \
	X(unsigned int, wc_flags) \
	X(uint32_t, slid) \
	X(uint8_t, sl) \
	X(uint8_t, dlid_path_bits)

#define X(type, field) \
	static type read_##field(struct ibv_cq_ex *ex) \
	{ \
		return from_ex(ex)->current.field; \
	}
FIELDS(X)
#undef X

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	if (attr->comp_mask & ~(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD))
		return as_null(EINVAL);
	if (attr->wc_flags & ~IBV_WC_STANDARD_FLAGS ||
	    (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS && attr->flags & ~IBV_CREATE_CQ_ATTR_SINGLE_THREADED))
		return as_null(EOPNOTSUPP);
	struct ibv_cq *cq = ibv_create_cq(context, attr->cqe, attr->cq_context, attr->channel, attr->comp_vector);
	if (!cq)
		return NULL;

	struct ibv_cq_ex *ex = &OUTER(cq, struct completion_queue, plain)->ex;
	ex->start_poll = start_poll;
	ex->next_poll = next_poll;
	ex->end_poll = end_poll;
#define X(type, field) ex->read_##field = read_##field;
	FIELDS(X)
#undef X
	return ex;
}

void set_cq_ops(struct verbs_context *outer)
{
	outer->create_cq_ex = create_cq_ex;
	outer->context.ops.poll_cq = poll_cq;
	outer->context.ops.req_notify_cq = req_notify_cq;
}

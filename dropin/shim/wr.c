/* The ibv_wr_* calls. They build a classic list, which ibv_wr_complete posts in one call. */
#include "shim.h"

/* One allocation holds a request, its gather list and its inline data. */
struct request {
	struct ibv_send_wr wr;
	struct request *spare; /* the next one allocated; they are kept for reuse */
	struct ibv_sge list[];
};

struct builder {
	pthread_mutex_t mutex; /* held from ibv_wr_start to ibv_wr_complete or ibv_wr_abort */
	struct request *first, *last;
	uint32_t count;
	int error;
};

static struct queue_pair *from_ex(struct ibv_qp_ex *ex)
{
	return OUTER(ex, struct queue_pair, ex);
}

/* Notes the batch's first error, and returns a request whose contents will be ignored. */
static struct ibv_send_wr *spoil(struct builder *builder, int error)
{
	static struct ibv_send_wr ignored;

	builder->error = builder->error ?: error;
	return &ignored;
}

static struct ibv_send_wr *add(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode)
{
	struct queue_pair *qp = from_ex(ex);
	struct builder *builder = qp->builder;
	struct request **place = builder->last ? &builder->last->spare : &builder->first;
	size_t size = sizeof **place + qp->cap.max_send_sge * sizeof(struct ibv_sge) + qp->cap.max_inline_data;

	if (builder->count == qp->cap.max_send_wr || (!*place && !(*place = calloc(1, size))))
		return spoil(builder, ENOMEM);
	(*place)->wr = (struct ibv_send_wr){
		.wr_id = ex->wr_id,
		.sg_list = (*place)->list,
		.opcode = opcode,
		.send_flags = ex->wr_flags & ~IBV_SEND_INLINE,
	};
	if (builder->last)
		builder->last->wr.next = &(*place)->wr;
	builder->last = *place;
	builder->count++;
	return &(*place)->wr;
}

/* Returns the request that a setter applies to, or NULL if the batch has failed. */
static struct ibv_send_wr *latest(struct ibv_qp_ex *ex, bool fits)
{
	struct builder *builder = from_ex(ex)->builder;

	if (!builder->last || !fits)
		spoil(builder, EINVAL);
	return builder->error ? NULL : &builder->last->wr;
}

static struct ibv_send_wr *add_rdma(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode, uint32_t rkey, uint64_t addr)
{
	struct ibv_send_wr *wr = add(ex, opcode);

	wr->wr.rdma.rkey = rkey;
	wr->wr.rdma.remote_addr = addr;
	return wr;
}

static void add_atomic(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode, uint32_t rkey, uint64_t addr,
		       uint64_t compare_add, uint64_t swap)
{
	struct ibv_send_wr *wr = add(ex, opcode);

	wr->wr.atomic = (__typeof__(wr->wr.atomic)){ addr, compare_add, swap, rkey };
}

static void wr_send(struct ibv_qp_ex *ex)
{
	add(ex, IBV_WR_SEND);
}

static void wr_send_imm(struct ibv_qp_ex *ex, __be32 imm)
{
	add(ex, IBV_WR_SEND_WITH_IMM)->imm_data = imm;
}

static void wr_send_inv(struct ibv_qp_ex *ex, uint32_t rkey)
{
	add(ex, IBV_WR_SEND_WITH_INV)->invalidate_rkey = rkey;
}

static void wr_local_inv(struct ibv_qp_ex *ex, uint32_t rkey)
{
	add(ex, IBV_WR_LOCAL_INV)->invalidate_rkey = rkey;
}

static void wr_rdma_read(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t addr)
{
	add_rdma(ex, IBV_WR_RDMA_READ, rkey, addr);
}

static void wr_rdma_write(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t addr)
{
	add_rdma(ex, IBV_WR_RDMA_WRITE, rkey, addr);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t addr, __be32 imm)
{
	add_rdma(ex, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, addr)->imm_data = imm;
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t addr, uint64_t compare, uint64_t swap)
{
	add_atomic(ex, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, addr, compare, swap);
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t addr, uint64_t amount)
{
	add_atomic(ex, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, addr, amount, 0);
}

static void wr_atomic_write(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t addr, const void *word)
{
	uint64_t value = 0;

	if (word)
		memcpy(&value, word, sizeof value);
	else
		spoil(from_ex(ex)->builder, EINVAL);
	add_atomic(ex, (int)FW_WR_ATOMIC_WRITE, rkey, addr, 0, value);
}

static void wr_flush(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t addr, size_t length, uint8_t type, uint8_t level)
{
	add_atomic(ex, (int)FW_WR_FLUSH, rkey, addr, length, type | level << 8);
}

static void wr_bind_mw(struct ibv_qp_ex *ex, struct ibv_mw *mw, uint32_t rkey, const struct ibv_mw_bind_info *info)
{
	struct ibv_send_wr *wr = add(ex, IBV_WR_BIND_MW);

	wr->bind_mw = (__typeof__(wr->bind_mw)){ mw, rkey, *info };
}

static void wr_set_ud_addr(struct ibv_qp_ex *ex, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct ibv_send_wr *wr = latest(ex, ex->qp_base.qp_type == IBV_QPT_UD);

	if (wr)
		wr->wr.ud = (__typeof__(wr->wr.ud)){ ah, qpn, qkey };
}

static void wr_set_sge_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_sge *list)
{
	struct ibv_send_wr *wr = latest(ex, count <= from_ex(ex)->cap.max_send_sge);

	if (wr && (wr->num_sge = count))
		memcpy(wr->sg_list, list, count * sizeof *list);
}

static void wr_set_sge(struct ibv_qp_ex *ex, uint32_t lkey, uint64_t addr, uint32_t length)
{
	wr_set_sge_list(ex, 1, &(struct ibv_sge){ addr, length, lkey });
}

static void wr_set_inline_data_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_data_buf *list)
{
	const struct ibv_qp_cap *cap = &from_ex(ex)->cap;
	struct ibv_send_wr *wr = latest(ex, true);
	size_t length = 0;

	if (!wr)
		return;
	char *data = (char *)(wr->sg_list + cap->max_send_sge);
	for (size_t i = 0; i < count; length += list[i++].length) {
		if (!latest(ex, list[i].length <= cap->max_inline_data - length))
			return;
		memcpy(data + length, list[i].addr, list[i].length);
	}
	wr_set_sge(ex, 0, (uintptr_t)data, length);
	wr->send_flags |= IBV_SEND_INLINE;
}

static void wr_set_inline_data(struct ibv_qp_ex *ex, void *addr, size_t length)
{
	wr_set_inline_data_list(ex, 1, &(struct ibv_data_buf){ addr, length });
}

static void wr_start(struct ibv_qp_ex *ex)
{
	struct builder *builder = from_ex(ex)->builder;

	pthread_mutex_lock(&builder->mutex);
	builder->last = NULL;
	builder->count = builder->error = 0;
}

static void wr_abort(struct ibv_qp_ex *ex)
{
	pthread_mutex_unlock(&from_ex(ex)->builder->mutex);
}

static int wr_complete(struct ibv_qp_ex *ex)
{
	struct builder *builder = from_ex(ex)->builder;
	int error = builder->error;

	if (!error && builder->count)
		error = CORE(post_send, &ex->qp_base, &builder->first->wr, NULL);
	pthread_mutex_unlock(&builder->mutex);
	return as_errno(error);
}

int add_builder(struct queue_pair *qp)
{
	qp->ex = (struct ibv_qp_ex){
		.qp_base = qp->ex.qp_base,
		.wr_atomic_cmp_swp = wr_atomic_cmp_swp,
		.wr_atomic_fetch_add = wr_atomic_fetch_add,
		.wr_bind_mw = wr_bind_mw,
		.wr_local_inv = wr_local_inv,
		.wr_rdma_read = wr_rdma_read,
		.wr_rdma_write = wr_rdma_write,
		.wr_rdma_write_imm = wr_rdma_write_imm,
		.wr_send = wr_send,
		.wr_send_imm = wr_send_imm,
		.wr_send_inv = wr_send_inv,
		.wr_set_ud_addr = wr_set_ud_addr,
		.wr_set_inline_data = wr_set_inline_data,
		.wr_set_inline_data_list = wr_set_inline_data_list,
		.wr_set_sge = wr_set_sge,
		.wr_set_sge_list = wr_set_sge_list,
		.wr_start = wr_start,
		.wr_complete = wr_complete,
		.wr_abort = wr_abort,
	};
	qp->wr_atomic_write = wr_atomic_write;
	qp->wr_flush = wr_flush;
	return (qp->builder = calloc(1, sizeof *qp->builder)) ? 0 : ENOMEM;
}

void free_builder(struct builder *builder)
{
	while (builder && builder->first) {
		struct request *request = builder->first;

		builder->first = request->spare;
		free(request);
	}
	free(builder);
}

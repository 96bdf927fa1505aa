/* Protection domains, memory regions and windows, and address handles. */
#include "shim.h"

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = calloc(1, sizeof *pd);

	if (!pd)
		return NULL;
	pd->context = context;
	return created(pd, CORE(alloc_pd, pd));
}

/* The device keeps no queues in the program's memory, so a parent domain's allocators go unused. */
static struct ibv_pd *alloc_parent_domain(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr)
{
	const uint32_t known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;

	if (attr->comp_mask & ~known)
		return as_null(EINVAL);
	struct ibv_pd *pd = calloc(1, sizeof *pd);
	if (!pd)
		return NULL;
	pd->context = context;
	return created(pd, CORE(alloc_parent_domain, pd, attr->pd));
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	return destroyed(pd, RELEASE(dealloc_pd, pd));
}

/* A thread domain only permits fewer locks. */
static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
	struct ibv_td *td = attr->comp_mask ? as_null(EINVAL) : malloc(sizeof *td);

	if (td)
		td->context = context;
	return td;
}

static int dealloc_td(struct ibv_td *td)
{
	return destroyed(td, 0);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access)
{
	struct fw_region region = { pd, addr, length, iova, access };
	struct ibv_mr *mr = calloc(1, sizeof *mr);

	want_anchor(addr, length);
	return mr ? created(mr, CORE(reg_mr, mr, &region)) : NULL;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length, int access)
{
	struct fw_region region = { pd, addr, length, (uintptr_t)addr, access };

	want_anchor(addr, length);
	/* Whatever went wrong, the old region is still valid. */
	return as_errno(CORE(rereg_mr, mr, flags, &region)) ? IBV_REREG_MR_ERR_INPUT : 0;
}

static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *list,
		     uint32_t count)
{
	return as_errno(CORE(advise_mr, pd, advice, flags, list, count));
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	int error = RELEASE(dereg_mr, mr);

	drop_idle_anchors();
	return destroyed(mr, error);
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct ibv_mw *mw = malloc(sizeof *mw);

	if (!mw)
		return NULL;
	*mw = (struct ibv_mw){ .context = pd->context, .pd = pd, .type = type };
	return created(mw, CORE(alloc_mw, mw));
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	struct ibv_send_wr wr = {
		.wr_id = bind->wr_id,
		.opcode = IBV_WR_BIND_MW,
		.send_flags = bind->send_flags,
		.bind_mw = { mw, ibv_inc_rkey(mw->rkey), bind->bind_info },
	};
	int error = CORE(post_send, qp, &wr, NULL);

	if (!error)
		mw->rkey = wr.bind_mw.rkey;
	return as_errno(error);
}

static int dealloc_mw(struct ibv_mw *mw)
{
	return destroyed(mw, RELEASE(dealloc_mw, mw));
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct ibv_ah *ah = malloc(sizeof *ah);

	if (!ah)
		return NULL;
	*ah = (struct ibv_ah){ .context = pd->context, .pd = pd };
	return created(ah, CORE(create_ah, ah, attr));
}

int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh,
			struct ibv_ah_attr *attr)
{
	return as_minus_one(CORE(init_ah_from_wc, port, wc, grh, attr));
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh, uint8_t port)
{
	struct ibv_ah_attr attr;

	return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	return destroyed(ah, RELEASE(destroy_ah, ah));
}

void set_memory_ops(struct verbs_context *outer)
{
	outer->alloc_parent_domain = alloc_parent_domain;
	outer->alloc_td = alloc_td;
	outer->dealloc_td = dealloc_td;
	outer->advise_mr = advise_mr;
	outer->context.ops.alloc_mw = alloc_mw;
	outer->context.ops.bind_mw = bind_mw;
	outer->context.ops.dealloc_mw = dealloc_mw;
}

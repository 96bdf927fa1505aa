// A NIC that stamps completions, as far as one CQ can tell. It is built against the
// system's headers, so that the Go side meets the real layouts.
#include <errno.h>
#include <infiniband/verbs.h>

enum { KILOHERTZ = 250000, BITS = 48 };

static struct entry {
	struct ibv_wc wc;
	uint64_t stamp;
} queue[64], *current;
static unsigned head, tail, polling;
static uint64_t ticks = (1ULL << BITS) - 1000; // about to wrap
static struct ibv_cq_ex cq;

static int next_poll(struct ibv_cq_ex *cq)
{
	if (head == tail)
		return ENOENT;
	current = &queue[head++ % 64];
	cq->wr_id = current->wc.wr_id;
	cq->status = current->wc.status;
	return 0;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	if (polling || attr->comp_mask)
		return EINVAL;
	polling = head != tail;
	return next_poll(cq);
}

static void end_poll(struct ibv_cq_ex *cq) { polling = 0; }
static enum ibv_wc_opcode opcode(struct ibv_cq_ex *cq) { return current->wc.opcode; }
static uint32_t length(struct ibv_cq_ex *cq) { return current->wc.byte_len; }
static uint32_t qpn(struct ibv_cq_ex *cq) { return current->wc.qp_num; }
static uint32_t zero(struct ibv_cq_ex *cq) { return 0; }
static uint64_t stamp(struct ibv_cq_ex *cq) { return current->stamp; }

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *wcs)
{
	int n = 0;
	while (n < most && head != tail)
		wcs[n++] = queue[head++ % 64].wc;
	return n;
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	if (attr->comp_mask || !(attr->wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP))
		return NULL;
	cq = (struct ibv_cq_ex){
		.cqe = attr->cqe, .start_poll = start_poll, .next_poll = next_poll, .end_poll = end_poll,
		.read_opcode = opcode, .read_byte_len = length, .read_qp_num = qpn, .read_completion_ts = stamp,
		.read_vendor_err = zero, .read_imm_data = zero, .read_src_qp = zero, .read_wc_flags = zero, .read_slid = zero,
	};
	return &cq;
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *attr, size_t size)
{
	if (size < offsetof(struct ibv_device_attr_ex, device_cap_flags_ex))
		return EINVAL;
	attr->completion_timestamp_mask = (1ULL << BITS) - 1;
	attr->hca_core_clock = KILOHERTZ;
	return 0;
}

static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values)
{
	values->raw_clock = (struct timespec){.tv_nsec = ticks};
	return 0;
}

static int arm(struct ibv_cq *cq, int solicited) { return 0; }

static struct verbs_context nic = {
	.sz = sizeof(nic), .create_cq_ex = create_cq_ex, .query_device_ex = query_device_ex, .query_rt_values = query_rt_values,
	.context = {.abi_compat = __VERBS_ABI_IS_EXTENDED, .ops = {.poll_cq = poll_cq, .req_notify_cq = arm}},
};

struct ibv_context *nic_context(void) { return &nic.context; }

void nic_complete(uint32_t qpn, uint64_t id, enum ibv_wc_opcode opcode, uint32_t length)
{
	queue[tail++ % 64] = (struct entry){{.wr_id = id, .qp_num = qpn, .opcode = opcode, .byte_len = length}, ticks};
}

void nic_wait(uint64_t milliseconds) { ticks = (ticks + milliseconds * KILOHERTZ) & ((1ULL << BITS) - 1); }

// The peer of examples/counter, on libibverbs. rdma-core ships no tool that checks atomics.
// usage: counter listen|connect HOST PORT ROUNDS
#include <endian.h>
#include <inttypes.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

static const uint64_t step = (UINT64_C(1) << 32) + 2;
static uint64_t word;

// The encoding of verbs.Remote.
struct offer {
	uint8_t version;
	uint64_t addr, length;
	uint32_t key;
} __attribute__((packed));

static struct ibv_mr *register_word(struct rdma_cm_id *id)
{
	struct ibv_mr *mr = ibv_reg_mr(id->pd, &word, sizeof word, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
	CHECK(mr);
	return mr;
}

static void serve(struct rdma_cm_id *listener)
{
	struct rdma_cm_id *id;
	struct rdma_cm_event *event;
	CHECK(!rdma_listen(listener, 1) && !rdma_get_request(listener, &id));
	struct offer offer = {1, htobe64((uintptr_t)&word), htobe64(sizeof word), htobe32(register_word(id)->rkey)};
	struct rdma_conn_param param = {.private_data = &offer, .private_data_len = sizeof offer, .responder_resources = 1};
	CHECK(!rdma_accept(id, &param));
	// If the RTU was lost, the client's DREQ may be what ended the wait.
	if (id->event->event != RDMA_CM_EVENT_DISCONNECTED)
		CHECK(!rdma_get_cm_event(id->channel, &event) && event->event == RDMA_CM_EVENT_DISCONNECTED);
	printf("the counter is %#" PRIx64 "\n", word);
}

static void apply(struct rdma_cm_id *id, struct ibv_send_wr *wr, enum ibv_wr_opcode opcode,
		  uint64_t compare_add, uint64_t swap, uint64_t finds)
{
	struct ibv_send_wr *bad;
	struct ibv_wc done;
	wr->opcode = opcode;
	wr->wr.atomic.compare_add = compare_add;
	wr->wr.atomic.swap = swap;
	CHECK(!ibv_post_send(id->qp, wr, &bad) && rdma_get_send_comp(id, &done) == 1);
	if (done.status != IBV_WC_SUCCESS || word != finds) {
		fprintf(stderr, "%s: found %#" PRIx64 ", not %#" PRIx64 "\n", ibv_wc_status_str(done.status), word, finds);
		exit(1);
	}
}

static void count(struct rdma_cm_id *id, int rounds)
{
	struct ibv_sge local = {(uintptr_t)&word, sizeof word, register_word(id)->lkey};
	struct rdma_conn_param param = {.initiator_depth = 1, .retry_count = 7};
	CHECK(!rdma_connect(id, &param));
	const struct offer *offer = id->event->param.conn.private_data;
	struct ibv_send_wr wr = {
		.sg_list = &local, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED,
		.wr.atomic = {.remote_addr = be64toh(offer->addr), .rkey = be32toh(offer->key)},
	};
	for (uint64_t value = 0; value < rounds * (step + 1); value += step + 1) {
		apply(id, &wr, IBV_WR_ATOMIC_FETCH_AND_ADD, step, 0, value);
		apply(id, &wr, IBV_WR_ATOMIC_CMP_AND_SWP, value, 0, value + step);
		apply(id, &wr, IBV_WR_ATOMIC_CMP_AND_SWP, value + step, value + step + 1, value + step);
	}
	printf("%d rounds verified\n", rounds);
	fflush(stdout);
	// This waits for the DREP, so a lost DREQ is repeated. Its result is only that event.
	rdma_disconnect(id);
}

int main(int argc, char **argv)
{
	CHECK(argc == 5);
	int passive = !strcmp(argv[1], "listen");
	struct rdma_addrinfo *address, hints = {.ai_flags = passive ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP};
	struct ibv_qp_init_attr qp = {.cap = {4, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	struct rdma_cm_id *id;
	CHECK(!rdma_getaddrinfo(argv[2], argv[3], &hints, &address) && !rdma_create_ep(&id, address, NULL, &qp));
	if (passive)
		serve(id);
	else
		count(id, atoi(argv[4]));
	return 0;
}

// The peer of ../flushpeer, on libibverbs. rdma-core ships no tool that checks Flush or Atomic Write.
// usage: flush listen|connect HOST PORT ROUNDS
#include <endian.h>
#include <inttypes.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

static const uint64_t step = (UINT64_C(1) << 32) + 2;

// Each round fills the record with its number, and then adds a step to the word.
static struct region {
	uint64_t word;
	uint8_t record[9001];
} regions[2];

// The encoding of verbs.Remote.
struct offer {
	uint8_t version;
	uint64_t addr, length;
	uint32_t key;
} __attribute__((packed));

static struct ibv_mr *prepare(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr_ex attr = {
		.cap = {8, 1, 1, 1, 8}, .qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
				  IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE,
	};
	CHECK(!rdma_create_qp_ex(id, &attr));
	struct ibv_mr *mr = ibv_reg_mr(id->pd, regions, sizeof regions,
		IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_FLUSH_GLOBAL);
	CHECK(mr);
	return mr;
}

static void serve(struct rdma_cm_id *listener)
{
	struct rdma_cm_id *id;
	struct rdma_cm_event *event;
	CHECK(!rdma_listen(listener, 1) && !rdma_get_request(listener, &id));
	struct offer offer = {1, htobe64((uintptr_t)regions), htobe64(sizeof *regions), htobe32(prepare(id)->rkey)};
	struct rdma_conn_param param = {.private_data = &offer, .private_data_len = sizeof offer, .responder_resources = 4};
	CHECK(!rdma_accept(id, &param));
	// If the RTU was lost, the client's DREQ may be what ended the wait.
	if (id->event->event != RDMA_CM_EVENT_DISCONNECTED)
		CHECK(!rdma_get_cm_event(id->channel, &event) && event->event == RDMA_CM_EVENT_DISCONNECTED);
	printf("the word is %#" PRIx64 "\n", regions->word);
}

static void commit(struct rdma_cm_id *id, uint32_t lkey, const struct offer *offer, int round)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(id->qp);
	struct region *ours = &regions[0], *theirs = &regions[1];
	uint64_t word = be64toh(offer->addr), record = word + sizeof ours->word;
	uint32_t key = be32toh(offer->key);
	ours->word += step;
	memset(ours->record, round, sizeof ours->record);

	ibv_wr_start(qp);
	qp->wr_flags = 0;
	ibv_wr_rdma_write(qp, key, record);
	ibv_wr_set_sge(qp, lkey, (uintptr_t)ours->record, sizeof ours->record);
	ibv_wr_flush(qp, key, record, sizeof ours->record, IBV_FLUSH_PERSISTENT, IBV_FLUSH_RANGE);
	ibv_wr_atomic_write(qp, key, word, &ours->word);
	ibv_wr_flush(qp, key, word, 0, IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT, IBV_FLUSH_MR);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_read(qp, key, word);
	ibv_wr_set_sge(qp, lkey, (uintptr_t)theirs, sizeof theirs->word + sizeof theirs->record);
	struct ibv_wc done;
	CHECK(!ibv_wr_complete(qp) && rdma_get_send_comp(id, &done) == 1);
	if (done.status != IBV_WC_SUCCESS || memcmp(ours, theirs, sizeof *ours)) {
		fprintf(stderr, "round %d: %s, and the word is %#" PRIx64 "\n", round, ibv_wc_status_str(done.status), theirs->word);
		exit(1);
	}
}

static void commit_all(struct rdma_cm_id *id, int rounds)
{
	uint32_t lkey = prepare(id)->lkey;
	struct rdma_conn_param param = {.initiator_depth = 4, .retry_count = 7, .rnr_retry_count = 7};
	CHECK(!rdma_connect(id, &param));
	for (int round = 1; round <= rounds; round++)
		commit(id, lkey, id->event->param.conn.private_data, round);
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
	struct rdma_cm_id *id;
	CHECK(!rdma_getaddrinfo(argv[2], argv[3], &hints, &address) && !rdma_create_ep(&id, address, NULL, NULL));
	if (passive)
		serve(id);
	else
		commit_all(id, atoi(argv[4]));
	return 0;
}

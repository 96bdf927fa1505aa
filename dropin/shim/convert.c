/* Names, rates, and copies from the kernel's structures: the parts of libibverbs that need no device. */
#include <infiniband/sa.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>

#include "shim.h"

#define NAME(names, value) ((size_t)(value) < LENGTH(names) && names[value] ? names[value] : "unknown")

/* The words are those that libibverbs returns, since scripts and people search for them. */

const char *ibv_node_type_str(enum ibv_node_type type)
{
	static const char *const names[] = {
		NULL, "InfiniBand channel adapter", "InfiniBand switch", "InfiniBand router", "iWARP NIC",
		"usNIC", "usNIC UDP", "unspecified",
	};

	return NAME(names, type);
}

const char *ibv_port_state_str(enum ibv_port_state state)
{
	static const char *const names[] = { "no state change (NOP)", "down", "init", "armed", "active", "active defer" };

	return NAME(names, state);
}

const char *ibv_event_type_str(enum ibv_event_type event)
{
	static const char *const names[] = {
		"CQ error", "local work queue catastrophic error", "invalid request local work queue error",
		"local access violation work queue error", "communication established", "send queue drained",
		"path migrated", "path migration request error", "local catastrophic error", "port active",
		"port error", "LID change", "P_Key change", "SM change", "SRQ catastrophic error",
		"SRQ limit reached", "last WQE reached", "client reregistration", "GID table change", "WQ fatal",
	};

	return NAME(names, event);
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
	static const char *const names[] = {
		"success", "local length error", "local QP operation error", "local EE context operation error",
		"local protection error", "Work Request Flushed Error", "memory management operation error",
		"bad response error", "local access error", "remote invalid request error", "remote access error",
		"remote operation error", "transport retry counter exceeded", "RNR retry counter exceeded",
		"local RDD violation error", "remote invalid RD request", "aborted error",
		"invalid EE context number", "invalid EE context state", "fatal error", "response timeout error",
		"general error", "TM error", "TM software rendezvous",
	};

	return NAME(names, status);
}

const char *ibv_wr_opcode_str(enum ibv_wr_opcode opcode)
{
	static const char *const names[] = {
		"rdma-write", "rdma-write-with-imm", "send", "send-with-imm", "rdma-read", "atomic-cmp-and-swp",
		"atomic-fetch-and-add", "local-inv", "bind-mw", "send-with-inv", "tso", "driver1",
		[14] = "flush", "atomic-write",
	};

	return NAME(names, opcode);
}

/* By enum ibv_rate: multiples of 2.5 Gbit/s where libibverbs gives one, and Mbit/s. */
static const int multiples[] = { [2] = 1, 4, 12, 2, 8, 16, 24, 32, 48, [19] = 11, 20, 160, 240, 320, 480 };
static const int megabits[] = {
	[2] = 2500, 10000, 30000, 5000, 20000, 40000, 60000, 80000, 120000, 14062, 56250, 112500,
	168750, 25781, 103125, 206250, 309375, 28125, 53125, 425000, 637500, 850000, 1275000,
};

static int from_rate(const int *table, enum ibv_rate rate)
{
	return rate < LENGTH(megabits) && table[rate] ? table[rate] : -1;
}

static enum ibv_rate to_rate(const int *table, int value)
{
	for (size_t rate = 0; rate < LENGTH(megabits); rate++)
		if (table[rate] == value)
			return rate;
	return IBV_RATE_MAX;
}

int ibv_rate_to_mult(enum ibv_rate rate)
{
	return from_rate(multiples, rate);
}

enum ibv_rate mult_to_ibv_rate(int multiple)
{
	return to_rate(multiples, multiple);
}

int ibv_rate_to_mbps(enum ibv_rate rate)
{
	return from_rate(megabits, rate);
}

enum ibv_rate mbps_to_ibv_rate(int mbps)
{
	return to_rate(megabits, mbps);
}

/* librdmacm uses these on what it reads from the CM device. */

#define COPY(field) to->field = from->field;
#define COPY_GID(field) memcpy(&to->field, &from->field, sizeof to->field);

void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, struct ib_uverbs_ah_attr *from)
{
	COPY_GID(grh.dgid) COPY(grh.flow_label) COPY(grh.sgid_index) COPY(grh.hop_limit) COPY(grh.traffic_class)
	COPY(dlid) COPY(sl) COPY(src_path_bits) COPY(static_rate) COPY(is_global) COPY(port_num)
}

void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, struct ib_uverbs_qp_attr *from)
{
	COPY(cur_qp_state) COPY(path_mtu) COPY(path_mig_state) COPY(qkey) COPY(rq_psn) COPY(sq_psn)
	COPY(dest_qp_num) COPY(qp_access_flags) COPY(pkey_index) COPY(alt_pkey_index) COPY(en_sqd_async_notify)
	COPY(sq_draining) COPY(max_rd_atomic) COPY(max_dest_rd_atomic) COPY(min_rnr_timer) COPY(port_num)
	COPY(timeout) COPY(retry_cnt) COPY(rnr_retry) COPY(alt_port_num) COPY(alt_timeout)
	to->cap = (struct ibv_qp_cap){
		from->max_send_wr, from->max_recv_wr, from->max_send_sge, from->max_recv_sge, from->max_inline_data,
	};
	ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
	ibv_copy_ah_attr_from_kern(&to->alt_ah_attr, &from->alt_ah_attr);
}

#define COPY_PATH_RECORD \
	COPY_GID(dgid) COPY_GID(sgid) COPY(dlid) COPY(slid) COPY(raw_traffic) COPY(flow_label) COPY(reversible) \
	COPY(mtu) COPY(pkey) COPY(hop_limit) COPY(traffic_class) COPY(numb_path) COPY(sl) COPY(mtu_selector) \
	COPY(rate_selector) COPY(rate) COPY(packet_life_time_selector) COPY(packet_life_time) COPY(preference)

void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *to, struct ib_user_path_rec *from)
{
	COPY_PATH_RECORD
}

void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *to, struct ibv_sa_path_rec *from)
{
	COPY_PATH_RECORD
}

/*
 * What the device lacks. These names must exist for programs to load, and are
 * defined without the header because it may be older than the program's.
 */
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

static int refuse(void)
{
	return errno = EOPNOTSUPP;
}

static int refuse_with_minus_one(void)
{
	refuse();
	return -1;
}

static void *refuse_with_null(void)
{
	refuse();
	return NULL;
}

#define ERRNO(name) int name(void) __attribute__((alias("refuse")));
#define MINUS_ONE(name) int name(void) __attribute__((alias("refuse_with_minus_one")));
#define POINTER(name) void *name(void) __attribute__((alias("refuse_with_null")));

ERRNO(ibv_attach_mcast) ERRNO(ibv_detach_mcast) ERRNO(ibv_query_ece) ERRNO(ibv_set_ece)
ERRNO(ibv_resolve_eth_l2_from_gid) ERRNO(ibv_unimport_pd) ERRNO(ibv_unimport_mr) ERRNO(ibv_unimport_dm)
ERRNO(ibv_dealloc_dmah) ERRNO(ibv_query_port_speed) ERRNO(ibv_free_buf) ERRNO(_ibv_query_comp_cntr_caps)
ERRNO(ibv_destroy_comp_cntr) ERRNO(ibv_inc_comp_cntr) ERRNO(ibv_inc_err_comp_cntr) ERRNO(ibv_qp_attach_comp_cntr)
ERRNO(ibv_read_comp_cntr) ERRNO(ibv_read_err_comp_cntr) ERRNO(ibv_set_comp_cntr) ERRNO(ibv_set_err_comp_cntr)
MINUS_ONE(ibv_dm_export_dmabuf_fd) MINUS_ONE(ibv_export_buf_dmabuf_fd)
POINTER(ibv_import_device) POINTER(ibv_import_pd) POINTER(ibv_import_mr) POINTER(ibv_import_dm)
POINTER(ibv_reg_dmabuf_mr) POINTER(ibv_alloc_dmah) POINTER(ibv_reg_mr_ex) POINTER(ibv_alloc_buf)
POINTER(ibv_reg_buf_mr) POINTER(ibv_create_comp_cntr)

/*
 * The interface to providers, which libmlx5 and libefa bind to as they load. Its
 * version changes with most releases, and a symbol without one satisfies them all.
 */

bool verbs_allow_disassociate_destroy;

ERRNO(__ioctl_final_num_attrs) ERRNO(__verbs_log) ERRNO(execute_ioctl) ERRNO(ibv_get_fw_ver) ERRNO(verbs_init_cq)
ERRNO(verbs_set_ops) ERRNO(verbs_uninit_context) ERRNO(ibv_dmabuf_heap_destroy) ERRNO(ibv_dmabuf_heap_free)
POINTER(_verbs_init_and_alloc_context) POINTER(verbs_open_device) POINTER(ibv_dmabuf_heap_alloc)
POINTER(ibv_dmabuf_heap_cc_shared_init)

#define CMD(name) ERRNO(ibv_cmd_##name)

CMD(advise_mr) CMD(alloc_dm) CMD(alloc_dmah) CMD(alloc_mw) CMD(alloc_pd) CMD(attach_mcast) CMD(close_xrcd)
CMD(create_ah) CMD(create_comp_cntr) CMD(create_counters) CMD(create_cq) CMD(create_cq_ex) CMD(create_cq_ex2)
CMD(create_flow) CMD(create_flow_action_esp) CMD(create_qp) CMD(create_qp_ex) CMD(create_qp_ex2)
CMD(create_rwq_ind_table) CMD(create_srq) CMD(create_srq_ex) CMD(create_wq) CMD(dealloc_mw) CMD(dealloc_pd)
CMD(dereg_mr) CMD(destroy_ah) CMD(destroy_comp_cntr) CMD(destroy_counters) CMD(destroy_cq) CMD(destroy_flow)
CMD(destroy_flow_action) CMD(destroy_qp) CMD(destroy_rwq_ind_table) CMD(destroy_srq) CMD(destroy_wq)
CMD(detach_mcast) CMD(export_dmabuf_fd) CMD(free_dm) CMD(free_dmah) CMD(get_context) CMD(inc_comp_cntr)
CMD(inc_err_comp_cntr) CMD(modify_cq) CMD(modify_flow_action_esp) CMD(modify_qp) CMD(modify_qp_ex) CMD(modify_srq)
CMD(modify_wq) CMD(open_qp) CMD(open_xrcd) CMD(poll_cq) CMD(post_recv) CMD(post_send) CMD(post_srq_recv)
CMD(qp_attach_comp_cntr) CMD(query_comp_cntr_caps) CMD(query_context) CMD(query_device) CMD(query_device_any)
CMD(query_device_ex) CMD(query_mr) CMD(query_port) CMD(query_port_speed) CMD(query_qp) CMD(query_srq)
CMD(read_comp_cntr) CMD(read_counters) CMD(read_err_comp_cntr) CMD(reg_dm_mr) CMD(reg_dmabuf_mr) CMD(reg_mr)
CMD(reg_mr_ex) CMD(req_notify_cq) CMD(rereg_mr) CMD(resize_cq) CMD(set_comp_cntr) CMD(set_err_comp_cntr)

#define REGISTER(version) ERRNO(verbs_register_driver_##version)
#define DECADE(n) \
	REGISTER(n##0) REGISTER(n##1) REGISTER(n##2) REGISTER(n##3) REGISTER(n##4) \
	REGISTER(n##5) REGISTER(n##6) REGISTER(n##7) REGISTER(n##8) REGISTER(n##9)

DECADE(1) DECADE(2) DECADE(3) DECADE(4) DECADE(5) DECADE(6) DECADE(7) DECADE(8) DECADE(9)

/* The kernel's interface for librdmacm, which the core serves. */
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include "calls.h"

/* librdmacm's enum rdma_cm_event_type, which the kernel's header lacks. */
enum {
	CM_ADDR_RESOLVED,
	CM_ADDR_ERROR,
	CM_ROUTE_RESOLVED,
	CM_CONNECT_REQUEST = 4,
	CM_CONNECT_RESPONSE,
	CM_CONNECT_ERROR,
	CM_UNREACHABLE,
	CM_REJECTED,
	CM_ESTABLISHED,
	CM_DISCONNECTED,
	CM_TIMEWAIT_EXIT = 15,
};

#define CM_UDP_QKEY 0x01234567

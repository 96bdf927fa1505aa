//go:build linux && (amd64 || arm64) && !noibv

package ibv

// This file mirrors <infiniband/verbs.h> and <rdma/rdma_cma.h>. A test checks
// each constant's comment and each field's tag against the headers. A struct
// whose name ends in Head is the start of one that only C allocates.

const (
	transportIWARP = 1 // IBV_TRANSPORT_IWARP
	portActive     = 4 // IBV_PORT_ACTIVE
	linkEthernet   = 2 // IBV_LINK_LAYER_ETHERNET
	gidRoCEv2      = 2 // IBV_GID_TYPE_ROCE_V2
	mtu256         = 1 // IBV_MTU_256

	capSRQResize  = 1 << 13 // IBV_DEVICE_SRQ_RESIZE
	capRCChecksum = 1 << 25 // IBV_DEVICE_RC_IP_CSUM
	zeroBased     = 1 << 5  // IBV_ACCESS_ZERO_BASED
	srqMaxWR      = 1 << 0  // IBV_SRQ_MAX_WR
	srqLimit      = 1 << 1  // IBV_SRQ_LIMIT

	qpRC = 2 // IBV_QPT_RC
	qpUC = 3 // IBV_QPT_UC
	qpUD = 4 // IBV_QPT_UD

	maskState        = 1 << 0  // IBV_QP_STATE
	maskDrainedEvent = 1 << 2  // IBV_QP_EN_SQD_ASYNC_NOTIFY
	maskAccess       = 1 << 3  // IBV_QP_ACCESS_FLAGS
	maskPKey         = 1 << 4  // IBV_QP_PKEY_INDEX
	maskPort         = 1 << 5  // IBV_QP_PORT
	maskQKey         = 1 << 6  // IBV_QP_QKEY
	maskPath         = 1 << 7  // IBV_QP_AV
	maskMTU          = 1 << 8  // IBV_QP_PATH_MTU
	maskTimeout      = 1 << 9  // IBV_QP_TIMEOUT
	maskRetries      = 1 << 10 // IBV_QP_RETRY_CNT
	maskRNRRetries   = 1 << 11 // IBV_QP_RNR_RETRY
	maskRecvPSN      = 1 << 12 // IBV_QP_RQ_PSN
	maskMaxReads     = 1 << 13 // IBV_QP_MAX_QP_RD_ATOMIC
	maskRNRDelay     = 1 << 15 // IBV_QP_MIN_RNR_TIMER
	maskSendPSN      = 1 << 16 // IBV_QP_SQ_PSN
	maskMaxPeerReads = 1 << 17 // IBV_QP_MAX_DEST_RD_ATOMIC
	maskPeerQPN      = 1 << 20 // IBV_QP_DEST_QPN

	wrWrite           = 0 // IBV_WR_RDMA_WRITE
	wrWriteImm        = 1 // IBV_WR_RDMA_WRITE_WITH_IMM
	wrSend            = 2 // IBV_WR_SEND
	wrSendImm         = 3 // IBV_WR_SEND_WITH_IMM
	wrRead            = 4 // IBV_WR_RDMA_READ
	wrCompareSwap     = 5 // IBV_WR_ATOMIC_CMP_AND_SWP
	wrFetchAdd        = 6 // IBV_WR_ATOMIC_FETCH_AND_ADD
	wrLocalInvalidate = 7 // IBV_WR_LOCAL_INV
	wrBind            = 8 // IBV_WR_BIND_MW
	wrSendInvalidate  = 9 // IBV_WR_SEND_WITH_INV

	sendFence     = 1 << 0 // IBV_SEND_FENCE
	sendSolicited = 1 << 2 // IBV_SEND_SOLICITED
	sendInline    = 1 << 3 // IBV_SEND_INLINE
	//nolint:misspell // the name in C
	sendSignaled = 1 << 1 // IBV_SEND_SIGNALED

	wcRecvWriteImm   = 129    // IBV_WC_RECV_RDMA_WITH_IMM
	wcHasGRH         = 1 << 0 // IBV_WC_GRH
	wcHasImm         = 1 << 1 // IBV_WC_WITH_IMM
	wcChecksumOK     = 1 << 2 // IBV_WC_IP_CSUM_OK
	wcHasInvalidated = 1 << 3 // IBV_WC_WITH_INV

	// What a CQ of the extended kind is to give.
	withLength  = 1 << 0 // IBV_WC_EX_WITH_BYTE_LEN
	withImm     = 1 << 1 // IBV_WC_EX_WITH_IMM
	withQPN     = 1 << 2 // IBV_WC_EX_WITH_QP_NUM
	withFromQPN = 1 << 3 // IBV_WC_EX_WITH_SRC_QP
	withFromLID = 1 << 4 // IBV_WC_EX_WITH_SLID
	withTime    = 1 << 7 // IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
	rawClock    = 1 << 0 // IBV_VALUES_MASK_RAW_CLOCK

	eventCQError      = 0  // IBV_EVENT_CQ_ERR
	eventQPFatal      = 1  // IBV_EVENT_QP_FATAL
	eventRequestError = 2  // IBV_EVENT_QP_REQ_ERR
	eventAccessError  = 3  // IBV_EVENT_QP_ACCESS_ERR
	eventEstablished  = 4  // IBV_EVENT_COMM_EST
	eventDrained      = 5  // IBV_EVENT_SQ_DRAINED
	eventDeviceFatal  = 8  // IBV_EVENT_DEVICE_FATAL
	eventSRQLimit     = 15 // IBV_EVENT_SRQ_LIMIT_REACHED
	eventLastReceive  = 16 // IBV_EVENT_QP_LAST_WQE_REACHED

	cmAddrResolved  = 0  // RDMA_CM_EVENT_ADDR_RESOLVED
	cmAddrError     = 1  // RDMA_CM_EVENT_ADDR_ERROR
	cmRouteResolved = 2  // RDMA_CM_EVENT_ROUTE_RESOLVED
	cmRouteError    = 3  // RDMA_CM_EVENT_ROUTE_ERROR
	cmRequest       = 4  // RDMA_CM_EVENT_CONNECT_REQUEST
	cmResponse      = 5  // RDMA_CM_EVENT_CONNECT_RESPONSE
	cmUnreachable   = 7  // RDMA_CM_EVENT_UNREACHABLE
	cmRejected      = 8  // RDMA_CM_EVENT_REJECTED
	cmEstablished   = 9  // RDMA_CM_EVENT_ESTABLISHED
	cmDisconnected  = 10 // RDMA_CM_EVENT_DISCONNECTED
	cmDeviceRemoval = 11 // RDMA_CM_EVENT_DEVICE_REMOVAL
	cmAddrChange    = 14 // RDMA_CM_EVENT_ADDR_CHANGE
	cmTimewaitExit  = 15 // RDMA_CM_EVENT_TIMEWAIT_EXIT

	spaceConnected   = 0x0106     // RDMA_PS_TCP
	spaceDatagram    = 0x0111     // RDMA_PS_UDP
	datagramQKey     = 0x01234567 // RDMA_UDP_QKEY
	optionLevel      = 0          // RDMA_OPTION_ID
	optionTOS        = 0          // RDMA_OPTION_ID_TOS
	optionOneFamily  = 2          // RDMA_OPTION_ID_AFONLY
	optionACKTimeout = 3          // RDMA_OPTION_ID_ACK_TIMEOUT
)

// A handle is the address of a C object that we never look into.
type handle = uintptr

type cDeviceHead struct {
	_         [20]byte
	transport int32    `c:"transport_type"`
	name      [64]byte `c:"name"`
}

// The data path has no symbols: the header's inline functions call through ops.
type cContextHead struct {
	device      *cDeviceHead `c:"device"`
	_           [7]uintptr
	allocMW     function `c:"ops.alloc_mw"`
	bindMW      function `c:"ops.bind_mw"`
	deallocMW   function `c:"ops.dealloc_mw"`
	_           uintptr
	pollCQ      function `c:"ops.poll_cq"`
	armCQ       function `c:"ops.req_notify_cq"`
	_           [7]uintptr
	postSRQRecv function `c:"ops.post_srq_recv"`
	_           [4]uintptr
	postSend    function `c:"ops.post_send"`
	postRecv    function `c:"ops.post_recv"`
	_           [5]uintptr
	_           int32
	asyncFD     int32 `c:"async_fd"`
	vectors     int32 `c:"num_comp_vectors"`
	_           [mutexSize]byte
	extended    uintptr `c:"abi_compat"` // all ones if a cContextTail comes before it
}

// cContextTail is the end of a struct that grows at its start, and has the context last.
type cContextTail struct {
	queryClock  function `c:"query_rt_values"`
	createCQ    function `c:"create_cq_ex"`
	_           uintptr
	queryDevice function `c:"query_device_ex"`
	_           [11]uintptr
	size        uintptr `c:"sz"`
}

type cDeviceAttrExHead struct {
	_         [264]byte
	clockMask uint64 `c:"completion_timestamp_mask"`
	kilohertz uint64 `c:"hca_core_clock"`
}

type cClockValues struct {
	fields  uint32 `c:"comp_mask"`
	seconds uint64 `c:"raw_clock.tv_sec"`
	ticks   uint64 `c:"raw_clock.tv_nsec"`
}

type cCQInitAttr struct {
	entries uint32 `c:"cqe"`
	_       uintptr
	channel handle `c:"channel"`
	vector  uint32 `c:"comp_vector"`
	fields  uint64 `c:"wc_flags"`
	_       [2]uint64
}

type cCQExHead struct {
	_         [32 + mutexSize + 48 + 12]byte
	status    uint32   `c:"status"`
	id        uint64   `c:"wr_id"`
	start     function `c:"start_poll"`
	next      function `c:"next_poll"`
	end       function `c:"end_poll"`
	opcode    function `c:"read_opcode"`
	vendorErr function `c:"read_vendor_err"`
	length    function `c:"read_byte_len"`
	imm       function `c:"read_imm_data"`
	qpn       function `c:"read_qp_num"`
	fromQPN   function `c:"read_src_qp"`
	flags     function `c:"read_wc_flags"`
	fromLID   function `c:"read_slid"`
	_         [2]uintptr
	time      function `c:"read_completion_ts"`
}

type cDeviceAttr struct {
	firmware     [64]byte `c:"fw_ver"`
	_            [2]uint64
	maxRegion    uint64 `c:"max_mr_size"`
	_            [5]uint32
	maxQPs       int32  `c:"max_qp"`
	maxRequests  int32  `c:"max_qp_wr"`
	capabilities uint32 `c:"device_cap_flags"`
	maxSpans     int32  `c:"max_sge"`
	_            int32
	maxCQs       int32 `c:"max_cq"`
	maxCQEntries int32 `c:"max_cqe"`
	maxMRs       int32 `c:"max_mr"`
	maxPDs       int32 `c:"max_pd"`
	maxPeerReads int32 `c:"max_qp_rd_atom"`
	_            [2]int32
	maxReads     int32 `c:"max_qp_init_rd_atom"`
	_            int32
	atomics      int32 `c:"atomic_cap"`
	_            [2]int32
	maxMWs       int32 `c:"max_mw"`
	_            [5]int32
	maxAHs       int32 `c:"max_ah"`
	_            [2]int32
	maxSRQs      int32 `c:"max_srq"`
	_            [11]byte
	ports        uint8 `c:"phys_port_cnt"`
}

type cPortAttr struct {
	state      int32 `c:"state"`
	maxMTU     int32 `c:"max_mtu"`
	activeMTU  int32 `c:"active_mtu"`
	gids       int32 `c:"gid_tbl_len"`
	_          uint32
	maxMessage uint32 `c:"max_msg_sz"`
	_          [10]byte
	lid        uint16 `c:"lid"`
	_          [10]byte
	linkLayer  uint8    `c:"link_layer"`
	_          [17]byte // it grows with new releases
}

type cGIDEntry struct {
	_         [0]uint64
	gid       [16]byte `c:"gid"`
	index     uint32   `c:"gid_index"`
	port      uint32   `c:"port_num"`
	kind      uint32   `c:"gid_type"`
	linkIndex uint32   `c:"ndev_ifindex"`
}

type cAsyncEvent struct {
	element handle `c:"element"`
	kind    int32  `c:"event_type"`
}

type cChannelHead struct {
	_  uintptr
	fd int32 `c:"fd"`
}

type cCQHead struct {
	_       [28]byte
	entries int32 `c:"cqe"`
}

type cWC struct {
	id        uint64 `c:"wr_id"`
	status    uint32 `c:"status"`
	opcode    uint32 `c:"opcode"`
	vendorErr uint32 `c:"vendor_err"`
	length    uint32 `c:"byte_len"`
	imm       uint32 `c:"imm_data"`
	qpn       uint32 `c:"qp_num"`
	fromQPN   uint32 `c:"src_qp"`
	flags     uint32 `c:"wc_flags"`
	_         uint16
	fromLID   uint16 `c:"slid"`
	_         [2]byte
}

type cMR struct {
	_    uintptr
	pd   handle `c:"pd"`
	_    [20]byte
	lkey uint32 `c:"lkey"`
	rkey uint32 `c:"rkey"`
}

type cMWHead struct {
	_    uintptr
	pd   handle `c:"pd"`
	rkey uint32 `c:"rkey"`
}

type cBindInfo struct {
	mr     *cMR   `c:"mr"`
	addr   uint64 `c:"addr"`
	length uint64 `c:"length"`
	access uint32 `c:"mw_access_flags"`
}

type cMWBind struct {
	id    uint64    `c:"wr_id"`
	flags uint32    `c:"send_flags"`
	info  cBindInfo `c:"bind_info"`
}

type cAHAttr struct {
	_            [0]uint64
	gid          [16]byte `c:"grh.dgid"`
	_            uint32
	gidIndex     uint8 `c:"grh.sgid_index"`
	hopLimit     uint8 `c:"grh.hop_limit"`
	trafficClass uint8 `c:"grh.traffic_class"`
	_            uint8
	lid          uint16 `c:"dlid"`
	_            [3]byte
	global       uint8 `c:"is_global"`
	port         uint8 `c:"port_num"`
}

type cSRQAttr struct {
	maxRecvs uint32 `c:"max_wr"`
	maxSpans uint32 `c:"max_sge"`
	limit    uint32 `c:"srq_limit"`
}

type cSRQInitAttr struct {
	_    uintptr
	attr cSRQAttr `c:"attr"`
}

type cQPInitAttr struct {
	_            uintptr
	sendCQ       *cCQHead `c:"send_cq"`
	recvCQ       *cCQHead `c:"recv_cq"`
	srq          handle   `c:"srq"`
	maxSends     uint32   `c:"cap.max_send_wr"`
	maxRecvs     uint32   `c:"cap.max_recv_wr"`
	maxSendSpans uint32   `c:"cap.max_send_sge"`
	maxRecvSpans uint32   `c:"cap.max_recv_sge"`
	maxInline    uint32   `c:"cap.max_inline_data"`
	kind         uint32   `c:"qp_type"`
	_            int32
}

type cQPAttr struct {
	state        uint32 `c:"qp_state"`
	_            uint32
	mtu          int32 `c:"path_mtu"`
	_            uint32
	qkey         uint32 `c:"qkey"`
	recvPSN      uint32 `c:"rq_psn"`
	sendPSN      uint32 `c:"sq_psn"`
	peerQPN      uint32 `c:"dest_qp_num"`
	access       uint32 `c:"qp_access_flags"`
	_            [5]uint32
	path         cAHAttr `c:"ah_attr"`
	_            cAHAttr
	_            [2]uint16
	drainedEvent uint8 `c:"en_sqd_async_notify"`
	_            uint8
	maxReads     uint8 `c:"max_rd_atomic"`
	maxPeerReads uint8 `c:"max_dest_rd_atomic"`
	rnrDelay     uint8 `c:"min_rnr_timer"`
	port         uint8 `c:"port_num"`
	timeout      uint8 `c:"timeout"`
	retries      uint8 `c:"retry_cnt"`
	rnrRetries   uint8 `c:"rnr_retry"`
	_            [11]byte
}

type cQPHead struct {
	_      [52]byte
	number uint32 `c:"qp_num"`
}

type cSGE struct {
	addr   uint64 `c:"addr"`
	length uint32 `c:"length"`
	key    uint32 `c:"lkey"`
}

type cSendWR struct {
	id     uint64   `c:"wr_id"`
	next   *cSendWR `c:"next"`
	spans  *cSGE    `c:"sg_list"`
	count  int32    `c:"num_sge"`
	opcode uint32   `c:"opcode"`
	flags  uint32   `c:"send_flags"`
	imm    uint32   `c:"imm_data"`
	// The words of a union, little-endian:
	//
	//	Write, Read  address  key
	//	atomic       address  add or compare  swap  key
	//	datagram     AH       QPN | QKey<<32
	target  [4]uint64 `c:"wr"`
	_       uint64
	window  *cMWHead  `c:"bind_mw.mw"`
	bindKey uint32    `c:"bind_mw.rkey"`
	bind    cBindInfo `c:"bind_mw.bind_info"`
}

type cRecvWR struct {
	id    uint64   `c:"wr_id"`
	next  *cRecvWR `c:"next"`
	spans *cSGE    `c:"sg_list"`
	count int32    `c:"num_sge"`
}

type cEventChannel struct {
	fd int32 `c:"fd"`
}

type cSockaddr [128]byte

type cIDHead struct {
	context *cContextHead `c:"verbs"`
	_       [3]uintptr
	local   cSockaddr `c:"route.addr.src_storage"`
	remote  cSockaddr `c:"route.addr.dst_storage"`
	_       [60]byte
	port    uint8 `c:"port_num"`
}

type cConnParam struct {
	data         *byte  `c:"private_data"`
	length       uint8  `c:"private_data_len"`
	maxPeerReads uint8  `c:"responder_resources"`
	maxReads     uint8  `c:"initiator_depth"`
	flowControl  uint8  `c:"flow_control"`
	retries      uint8  `c:"retry_count"`
	rnrRetries   uint8  `c:"rnr_retry_count"`
	srq          uint8  `c:"srq"`
	qpn          uint32 `c:"qp_num"`
}

// cDatagramParam shares a union with cConnParam, and starts as it does.
type cDatagramParam struct {
	_    [16]byte
	path cAHAttr `c:"ah_attr"`
	qpn  uint32  `c:"qp_num"`
	qkey uint32  `c:"qkey"`
}

type cEventHead struct {
	id       *cIDHead       `c:"id"`
	listener *cIDHead       `c:"listen_id"`
	kind     int32          `c:"event"`
	status   int32          `c:"status"`
	param    cDatagramParam `c:"param.ud"`
}

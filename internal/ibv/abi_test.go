//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/test/testenv"
)

const headers = "#include <stddef.h>\n#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n"

var mirrors = map[string]any{
	"ibv_device": cDeviceHead{}, "ibv_context": cContextHead{}, "ibv_device_attr": cDeviceAttr{}, "ibv_port_attr": cPortAttr{},
	"ibv_gid_entry": cGIDEntry{}, "ibv_async_event": cAsyncEvent{}, "ibv_comp_channel": cChannelHead{}, "ibv_cq": cCQHead{},
	"ibv_wc": cWC{}, "ibv_mr": cMR{}, "ibv_mw": cMWHead{}, "ibv_mw_bind_info": cBindInfo{}, "ibv_mw_bind": cMWBind{},
	"ibv_ah_attr": cAHAttr{}, "ibv_srq_attr": cSRQAttr{}, "ibv_srq_init_attr": cSRQInitAttr{}, "ibv_qp_init_attr": cQPInitAttr{},
	"ibv_qp_attr": cQPAttr{}, "ibv_qp": cQPHead{}, "ibv_sge": cSGE{}, "ibv_send_wr": cSendWR{}, "ibv_recv_wr": cRecvWR{},
	"rdma_event_channel": cEventChannel{}, "rdma_cm_id": cIDHead{}, "rdma_conn_param": cConnParam{},
	"verbs_context": cContextTail{}, "ibv_device_attr_ex": cDeviceAttrExHead{}, "ibv_values_ex": cClockValues{},
	"ibv_cq_init_attr_ex": cCQInitAttr{}, "ibv_cq_ex": cCQExHead{},
	"rdma_ud_param": cDatagramParam{}, "rdma_cm_event": cEventHead{},
}

// passedThrough are the values that go between package rdma and C unchanged.
var passedThrough = map[string]any{
	"IBV_ACCESS_LOCAL_WRITE": rdma.LocalWrite, "IBV_ACCESS_REMOTE_WRITE": rdma.RemoteWrite, "IBV_ACCESS_REMOTE_READ": rdma.RemoteRead,
	"IBV_ACCESS_REMOTE_ATOMIC": rdma.RemoteAtomic, "IBV_ACCESS_MW_BIND": rdma.WindowBind, "IBV_ACCESS_ON_DEMAND": rdma.OnDemand,
	"IBV_QPS_RESET": rdma.StateReset, "IBV_QPS_INIT": rdma.StateInit, "IBV_QPS_RTR": rdma.StateRTR, "IBV_QPS_RTS": rdma.StateRTS,
	"IBV_QPS_SQD": rdma.StateSQD, "IBV_QPS_SQE": rdma.StateSQE, "IBV_QPS_ERR": rdma.StateError,
	"IBV_WC_LOC_LEN_ERR": rdma.StatusLocalLength, "IBV_WC_LOC_QP_OP_ERR": rdma.StatusLocalOperation,
	"IBV_WC_LOC_PROT_ERR": rdma.StatusLocalProtection, "IBV_WC_WR_FLUSH_ERR": rdma.StatusFlushed,
	"IBV_WC_MW_BIND_ERR": rdma.StatusBind, "IBV_WC_BAD_RESP_ERR": rdma.StatusBadResponse,
	"IBV_WC_LOC_ACCESS_ERR": rdma.StatusLocalAccess, "IBV_WC_REM_INV_REQ_ERR": rdma.StatusRemoteInvalid,
	"IBV_WC_REM_ACCESS_ERR": rdma.StatusRemoteAccess, "IBV_WC_REM_OP_ERR": rdma.StatusRemoteOperation,
	"IBV_WC_RETRY_EXC_ERR": rdma.StatusRetryExceeded, "IBV_WC_RNR_RETRY_EXC_ERR": rdma.StatusRNRRetryExceeded,
	"IBV_WC_GENERAL_ERR": rdma.StatusGeneral, "IBV_MTU_4096": mtuCode(4096),
}

// compiler must target GOARCH, since the size of a pthread mutex depends on it.
var compiler = strings.Fields(cmp.Or(strings.TrimSpace(os.Getenv("CC")), "cc"))

func compile(source string) ([]byte, error) {
	cc := exec.Command(compiler[0], slices.Concat(compiler[1:], []string{"-fsyntax-only", "-x", "c", "-"})...)
	cc.Stdin = strings.NewReader(source)
	return cc.CombinedOutput()
}

// TestLayout has the C compiler compare abi.go with the system's headers.
func TestLayout(t *testing.T) {
	testenv.Tools(t, compiler[0])
	if output, err := compile(headers); err != nil {
		testenv.Missing(t, "needs the headers of libibverbs and librdmacm: %s", output)
	}
	source, err := os.ReadFile("abi.go")
	if err != nil {
		t.Fatal(err)
	}
	program := headers
	assert := func(format string, args ...any) {
		program += fmt.Sprintf("_Static_assert(%s, %[1]q);\n", fmt.Sprintf(format, args...))
	}
	constants := regexp.MustCompile(`(?m)^\t\w+ += ([^/\n]+)(?:// (\w+))?$`).FindAllStringSubmatch(string(source), -1)
	for _, c := range constants {
		assert("%s == (%s)", c[2], c[1]) // one without a comment does not compile
	}
	if structs := strings.Count(string(source), " struct {"); structs != len(mirrors) || len(constants) == 0 {
		t.Fatalf("abi.go has %d structs and %d constants; the test knows %d structs", structs, len(constants), len(mirrors))
	}
	for name, value := range passedThrough {
		assert("%s == %d", name, value)
	}
	for name, mirror := range mirrors {
		assertLayout(assert, name, reflect.TypeOf(mirror))
	}
	for field, offset := range map[string]int{
		"rdma.remote_addr": 0, "rdma.rkey": 8, "atomic.remote_addr": 0, "atomic.compare_add": 8, "atomic.swap": 16,
		"atomic.rkey": 24, "ud.ah": 0, "ud.remote_qpn": 8, "ud.remote_qkey": 12,
	} {
		assert("offsetof(struct ibv_send_wr, wr.%s) == offsetof(struct ibv_send_wr, wr) + %d", field, offset)
	}
	if output, err := compile(program); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

func assertLayout(assert func(string, ...any), name string, mirror reflect.Type) {
	relation, start := "==", "0"
	switch {
	case strings.HasSuffix(mirror.Name(), "Tail"):
		relation, start = ">=", fmt.Sprintf("offsetof(struct %s, context) - %d", name, mirror.Size())
	case strings.HasSuffix(mirror.Name(), "Head"):
		relation = ">="
	case name == "ibv_port_attr":
		relation = "<="
	}
	assert("sizeof(struct %s) %s %d", name, relation, mirror.Size())
	for field := range mirror.Fields() {
		if field.Name != "_" {
			assert("offsetof(struct %s, %s) == %s + %d", name, field.Tag.Get("c"), start, field.Offset)
			assert("sizeof(((struct %s *)0)->%s) == %d", name, field.Tag.Get("c"), field.Type.Size())
		}
	}
}

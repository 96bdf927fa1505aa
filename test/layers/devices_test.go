package layers

import (
	"go/ast"
	"go/token"
	"go/types"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/rdma/device"
	_ "github.com/farwire/farwire/verbs" // registers the kinds of device
)

var (
	backEnds     = []string{"internal/roce/", "internal/shm/", "internal/ibv/"}
	matchingCall = regexp.MustCompile(`^(strings|bytes|slices)\.(Has|Contains|Index|Equal|Cut|Trim)|\.Match`)
)

// compared returns the expressions that a node tests against each other.
func compared(node ast.Node) []ast.Expr {
	switch n := node.(type) {
	case *ast.BinaryExpr:
		if n.Op == token.EQL || n.Op == token.NEQ {
			return []ast.Expr{n.X, n.Y}
		}
	case *ast.SwitchStmt:
		if n.Tag != nil {
			return []ast.Expr{n.Tag}
		}
	case *ast.CaseClause:
		return n.List
	case *ast.CallExpr:
		if matchingCall.MatchString(types.ExprString(n.Fun)) {
			return n.Args
		}
	}
	return nil
}

func namesADevice(e ast.Expr) bool {
	switch e := e.(type) {
	case *ast.CompositeLit:
		return slices.ContainsFunc(e.Elts, namesADevice)
	case *ast.SelectorExpr:
		return e.Sel.Name == "Description"
	}
	scheme, _, _ := strings.Cut(literalText(e), ":")
	return slices.ContainsFunc(device.Kinds(), func(kind device.Kind) bool { return kind.Scheme == scheme })
}

func deviceTests(file *ast.File) (found []string) {
	for node := range ast.Preorder(file) {
		for _, e := range compared(node) {
			if namesADevice(e) {
				found = append(found, types.ExprString(e))
			}
		}
	}
	return found
}

func TestOnlyBackEndsTestADevicesName(t *testing.T) {
	eachSource(t, backEnds, func(path string, file *ast.File) {
		for _, e := range deviceTests(file) {
			t.Errorf("%s tests a device by %s; ask its verbs.Traits, or add one", path, e)
		}
	})
	for _, code := range []string{
		`_ = scheme != "shm"`, `switch scheme { case "ibv": }`, `strings.HasPrefix(name, "roce:")`,
		`strings.Contains(info.Description, "iWARP")`, `slices.Contains([]string{"shm"}, scheme)`,
	} {
		if len(deviceTests(parseSource(t, "package p; func f() {"+code+"}"))) != 1 {
			t.Errorf("the check overlooks %s", code)
		}
	}
}

// To probe by trial is to call a verb, and go another way if it is unsupported.
func TestOnlyBackEndsProbeByTrial(t *testing.T) {
	exceptions := append([]string{
		"pmem/conn.go", "stream/internal/streamproto/path.go", // they offer the next device when a peer refuses one
		"test/conformance/", // a device's refusals are what it tests
	}, backEnds...)
	eachSource(t, exceptions, func(path string, file *ast.File) {
		for node := range ast.Preorder(file) {
			if call, ok := node.(*ast.CallExpr); ok && types.ExprString(call.Fun) == "errors.Is" && types.ExprString(call.Args[1]) == "errors.ErrUnsupported" {
				t.Errorf("%s finds out by trial what is unsupported; ask the device's verbs.Traits or verbs.Limits", path)
			}
		}
	})
}

package layers

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// pure lists the packages without I/O, which the simulators and the model tests
// can therefore drive. They are told the time, and given their randomness.
var pure = []string{
	"internal/rdma", "internal/estats", "internal/secure", "internal/soft/core", "internal/soft/memory", "internal/soft/queues",
	"internal/roce/wire", "internal/roce/cc", "internal/roce/cm", "internal/roce/transport",
}

var (
	impureImports = []string{"os", "net", "syscall", "log", "log/slog", "crypto/rand", "golang.org/x/sys/unix"}
	impureNames   = map[string]func(string) bool{
		"time": func(name string) bool {
			return slices.Contains([]string{"Now", "Since", "Until", "Sleep", "After", "AfterFunc", "Tick", "NewTimer", "NewTicker"}, name)
		},
		"rand": func(name string) bool {
			return !strings.HasPrefix(name, "New") && !slices.Contains([]string{"Rand", "Source", "ChaCha8", "PCG"}, name)
		},
		"fmt": func(name string) bool { return strings.HasPrefix(name, "Print") || strings.HasPrefix(name, "Scan") },
	}
)

func TestPackagesWithoutIOHaveNone(t *testing.T) {
	files := token.NewFileSet()
	for _, pkg := range pure {
		for _, name := range goList(t, "-f", `{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}`, module+pkg) {
			file, err := parser.ParseFile(files, name, nil, 0)
			if err != nil {
				t.Fatal(err)
			}
			ast.Inspect(file, func(n ast.Node) bool {
				if what := impurity(n); what != "" {
					t.Errorf("%s/%s:%d %s", pkg, path.Base(name), files.Position(n.Pos()).Line, what)
				}
				return true
			})
		}
	}
}

func impurity(n ast.Node) string {
	switch n := n.(type) {
	case *ast.GoStmt:
		return "starts a goroutine"
	case *ast.ImportSpec:
		imported, _ := strconv.Unquote(n.Path.Value)
		if ours, found := strings.CutPrefix(imported, module); found && !slices.Contains(pure, ours) || slices.Contains(impureImports, imported) {
			return "imports " + imported
		}
	case *ast.SelectorExpr:
		if pkg, ok := n.X.(*ast.Ident); ok && impureNames[pkg.Name] != nil && impureNames[pkg.Name](n.Sel.Name) {
			return "uses " + pkg.Name + "." + n.Sel.Name
		}
	}
	return ""
}

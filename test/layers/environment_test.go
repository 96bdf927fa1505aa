package layers

import (
	"go/ast"
	"go/types"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var productVariable = regexp.MustCompile(`^FAR(WIRE|STORE)_[A-Z_]+$`)

// A variable's name stands once in the product, so only that place can read it.
func TestEachVariableIsReadInOnePlace(t *testing.T) {
	const home = "internal/host/env/env.go"
	places := map[string][]string{}
	eachSource(t, []string{"test/", "bench/"}, func(path string, file *ast.File) {
		for node := range ast.Preorder(file) {
			if name := literalText(node); productVariable.MatchString(name) {
				places[name] = append(places[name], path)
			}
			call, ok := node.(*ast.CallExpr)
			if ok && slices.Contains([]string{"os.Getenv", "os.LookupEnv"}, types.ExprString(call.Fun)) && strings.HasPrefix(types.ExprString(call.Args[0]), "env.") {
				t.Errorf("%s reads %s itself; call the function of package env", path, types.ExprString(call.Args[0]))
			}
		}
	})
	for name, paths := range places {
		if len(paths) > 1 {
			t.Errorf("%s is named in %v; read it once, in %s if several packages need it", name, paths, home)
		}
	}
	for _, name := range []string{"FARWIRE_DEVICE", "FARWIRE_MODE", "FARWIRE_KEY_FILE", "FARWIRE_STATS", "FARWIRE_INSECURE"} {
		if !slices.Contains(places[name], home) {
			t.Errorf("%s is not read in %s", name, home)
		}
	}
}

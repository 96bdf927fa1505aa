package promises

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

const module = "github.com/farwire/farwire/"

func TestGoAPI(t *testing.T) {
	testenv.Tools(t, "go")
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		file, err := exec.Command("go", "list", "-export", "-f", "{{.Export}}", path).Output()
		if err != nil {
			return nil, err
		}
		return os.Open(strings.TrimSpace(string(file)))
	})
	for _, name := range []string{"verbs", "stream", "pmem"} {
		pkg, err := compiled.Import(module + name)
		if err != nil {
			t.Fatal(err)
		}
		lines := describePackage(pkg)
		for _, line := range lines {
			if strings.Contains(line, "/internal/") {
				t.Errorf("package %s exposes an internal type: %s", name, line)
			}
		}
		Check(t, name, lines)
	}
}

func describePackage(pkg *types.Package) (lines []string) {
	show := func(t types.Type) string {
		if signature, ok := t.(*types.Signature); ok {
			t = types.NewSignatureType(nil, nil, nil, unnamed(signature.Params()), unnamed(signature.Results()), signature.Variadic())
		}
		return strings.ReplaceAll(types.TypeString(t, types.RelativeTo(pkg)), module, "/")
	}
	for _, name := range pkg.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		switch object := pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			lines = append(lines, fmt.Sprintf("%s: const %s = %s", name, show(object.Type()), object.Val().ExactString()))
		case *types.Var:
			lines = append(lines, fmt.Sprintf("%s: var %s", name, show(object.Type())))
		case *types.Func:
			lines = append(lines, fmt.Sprintf("%s: %s", name, show(object.Type())))
		case *types.TypeName:
			lines = append(lines, describeType(name, object.Type(), show)...)
		}
	}
	return lines
}

// unnamed drops the names of parameters, which a program cannot depend on.
func unnamed(tuple *types.Tuple) *types.Tuple {
	var vars []*types.Var
	for v := range tuple.Variables() {
		vars = append(vars, types.NewParam(token.NoPos, nil, "", v.Type()))
	}
	return types.NewTuple(vars...)
}

func describeType(name string, t types.Type, show func(types.Type) string) (lines []string) {
	fields, isStruct := t.Underlying().(*types.Struct)
	if !isStruct { // an interface stands whole, as a new method would break its implementers
		lines = append(lines, fmt.Sprintf("%s: type %s", name, show(t.Underlying())))
	} else {
		lines = append(lines, name+": type struct")
		open := true
		for field := range fields.Fields() {
			if open = open && field.Exported(); field.Exported() {
				lines = append(lines, fmt.Sprintf("%s.%s: field %s", name, field.Name(), show(field.Type())))
			}
		}
		if open && types.Comparable(t) {
			lines = append(lines, name+": comparable")
		}
	}
	for _, receiver := range []types.Type{t, types.NewPointer(t)} {
		for method := range types.NewMethodSet(receiver).Methods() {
			inherited := receiver != t && types.NewMethodSet(t).Lookup(nil, method.Obj().Name()) != nil
			if method.Obj().Exported() && !inherited {
				lines = append(lines, fmt.Sprintf("%s.%s: method of %s %s", name, method.Obj().Name(), show(receiver), show(method.Type())))
			}
		}
	}
	return lines
}

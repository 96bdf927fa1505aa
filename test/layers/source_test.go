package layers

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

// eachSource parses the module's Go files, whatever their build tags. It leaves out
// tests, and the paths that start with one of the exceptions.
func eachSource(t *testing.T, exceptions []string, visit func(path string, file *ast.File)) {
	root := os.DirFS(testenv.ModuleDir(t))
	err := fs.WalkDir(root, ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == "testdata" || path != "." && entry.Name()[0] == '.'):
			return fs.SkipDir
		case !strings.HasSuffix(path, ".go"), strings.HasSuffix(path, "_test.go"),
			slices.ContainsFunc(exceptions, func(prefix string) bool { return strings.HasPrefix(path, prefix) }):
			return nil
		}
		text, err := fs.ReadFile(root, path)
		if err == nil {
			visit(path, parseSource(t, string(text)))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func parseSource(t *testing.T, text string) *ast.File {
	file, err := parser.ParseFile(token.NewFileSet(), "", text, parser.SkipObjectResolution)
	if err != nil {
		t.Fatal(err)
	}
	return file
}

// literalText returns the value of a string literal, or "" for any other node.
func literalText(node ast.Node) (text string) {
	if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == token.STRING {
		text, _ = strconv.Unquote(literal.Value) // the parser has accepted it
	}
	return text
}

//go:build linux

package manual

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

var (
	span       = regexp.MustCompile("`([^`]+)`")
	invocation = regexp.MustCompile(`(?m)(?:^ *|[|;&$] |\$\(|/bin/|until )(farwire|farstore)((?: +[^ \n|&;#)]+)*)`)
	plainWord  = regexp.MustCompile(`^[a-z]+$`)
	label      = regexp.MustCompile(`^[a-z ]+ \d$`) // such as a protocol hashes
	flagName   = regexp.MustCompile(`^\[?(--[a-z][a-z0-9-]*)`)
	goName     = regexp.MustCompile(`\b(verbs|stream|pmem)\.([A-Z]\w*)`)
)

// code returns what a page sets as code in some languages, and within its sentences.
func (p page) code(languages ...string) (all []string) {
	for _, match := range span.FindAllStringSubmatch(p.prose(), -1) {
		all = append(all, strings.ReplaceAll(match[1], "\n", " "))
	}
	for _, b := range p.blocks() {
		for _, language := range languages {
			if b.language == language {
				all = append(all, strings.ReplaceAll(b.text, "\\\n", " "))
			}
		}
	}
	return all
}

func (p *product) checkCommands(t *testing.T) {
	helps := map[string]string{}
	help := func(command string) string {
		if words := strings.Fields(command); helps[command] == "" {
			helps[command] = string(must(exec.Command(filepath.Join(p.bin, words[0]), append(words[1:], "--help")...).Output()))
		}
		return helps[command]
	}
	checked := 0
	for _, page := range p.pages {
		for _, code := range page.code("sh", "ini") {
			if label.MatchString(code) || strings.HasPrefix(page.name, "docs/formats/") {
				continue
			}
			for _, match := range invocation.FindAllStringSubmatch(code, -1) {
				checked++
				if wrong := unknownWord(match[1], strings.Fields(match[2]), help); wrong != "" {
					t.Errorf("%s shows %q, and there is no %s", page.name, strings.TrimSpace(match[0]), wrong)
				}
			}
		}
	}
	if checked < 100 {
		t.Errorf("only %d commands were found in the docs", checked)
	}
}

func unknownWord(command string, words []string, help func(string) string) string {
	for i, word := range words {
		_, below, _ := strings.Cut(help(command), "Available Commands:")
		below, _, _ = strings.Cut(below, "\n\n")
		switch flag := flagName.FindStringSubmatch(word); {
		case word == "--":
			return ""
		case flag != nil && !strings.Contains(help(command), flag[1]+" "):
			return flag[1]
		case strings.Contains(below, "\n  "+word+" "):
			command += " " + word
		case i == 0 && plainWord.MatchString(word):
			return word
		}
	}
	return ""
}

func (p *product) checkGoNames(t *testing.T) {
	declared := map[string]bool{}
	for _, pkg := range []string{"verbs", "stream", "pmem"} {
		for _, name := range must(filepath.Glob(filepath.Join(p.module, pkg, "*.go"))) {
			file := must(parser.ParseFile(token.NewFileSet(), name, nil, 0))
			ast.Inspect(file, func(n ast.Node) bool {
				switch n := n.(type) {
				case *ast.FuncDecl:
					declared[pkg+"."+n.Name.Name] = true
					return false
				case *ast.TypeSpec:
					declared[pkg+"."+n.Name.Name] = true
				case *ast.ValueSpec:
					for _, name := range n.Names {
						declared[pkg+"."+name.Name] = true
					}
				}
				return true
			})
		}
	}
	for _, page := range p.pages {
		for _, name := range goName.FindAllString(strings.Join(page.code("go"), "\n"), -1) {
			if !declared[name] && page.name != "CHANGELOG.md" {
				t.Errorf("%s shows %s, which does not exist", page.name, name)
			}
		}
	}
}

var (
	link    = regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]*))?\)`)
	heading = regexp.MustCompile(`(?m)^#+ (.*)`)
	dropped = regexp.MustCompile(`[^\w -]`)
)

func TestLinksLeadSomewhere(t *testing.T) {
	pages, anchors := readPages(t), map[string]bool{}
	for _, p := range pages {
		for _, match := range heading.FindAllStringSubmatch(p.prose(), -1) {
			anchors[p.name+"#"+strings.ReplaceAll(dropped.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-")] = true
		}
	}
	for _, p := range pages {
		for _, match := range link.FindAllStringSubmatch(p.prose(), -1) {
			target := p.name
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(p.name), match[1])
			}
			if _, err := os.Stat(filepath.Join(testenv.ModuleDir(t), target)); err != nil || match[2] != "" && !anchors[target+"#"+match[2]] {
				t.Errorf("%s links to nothing: %s", p.name, match[0])
			}
		}
	}
}

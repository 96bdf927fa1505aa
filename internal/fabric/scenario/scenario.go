// Package scenario reads the simulator's own input, a short YAML file, into models.
package scenario

import (
	"cmp"
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/text"
)

// Scenario is a file that has been parsed. It may build models on several goroutines at once.
type Scenario struct {
	Name, About string
	// Variants names its variants in order. Without any it is one empty name.
	Variants []string

	file     text.File
	root     *yaml.Node
	variants map[string]*yaml.Node
	settings layers
}

//go:embed builtin/*.yaml
var builtins embed.FS

// Builtins lists the built-in scenarios.
func Builtins() []string {
	entries, _ := builtins.ReadDir("builtin") // it is compiled in
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = strings.TrimSuffix(entry.Name(), ".yaml")
	}
	return names
}

// Builtin returns the text of a built-in scenario.
func Builtin(name string) (text.File, error) {
	data, err := builtins.ReadFile("builtin/" + name + ".yaml")
	if err != nil {
		return text.File{}, text.Unknown("built-in scenario", name, Builtins())
	}
	return text.Decode(name, data), nil
}

// Load reads a file, or if there is none of that name, a built-in scenario.
func Load(name string) (*Scenario, error) {
	file, err := text.Read(name)
	// A folder of results is often named after its scenario.
	if err != nil && filepath.Ext(name) == "" && filepath.Base(name) == name {
		missing := errors.Is(err, fs.ErrNotExist)
		if file, err = Builtin(name); err != nil && missing {
			err = fmt.Errorf("there is no file %q, and it is an %w", name, err)
		}
	}
	if err != nil {
		return nil, err
	}
	return Parse(file)
}

var indentation = regexp.MustCompile(`(?m)^[ \t]+`)

// Parse reads a scenario. Files that it names are found beside it.
func Parse(file text.File) (*Scenario, error) {
	// YAML forbids tabs in indentation, but editors put them there.
	spaced := indentation.ReplaceAllStringFunc(file.Text, strings.NewReplacer("\t", "  ").Replace)
	decoder := yaml.NewDecoder(strings.NewReader(spaced))
	var tree, second yaml.Node
	if err := decoder.Decode(&tree); errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("%s is empty; 'farwire fabric scenarios incast' prints an example", file.Name)
	} else if err != nil {
		return nil, fmt.Errorf("%s is not valid YAML: %s", file.Name, strings.TrimPrefix(err.Error(), "yaml: "))
	}
	if err := decoder.Decode(&second); !errors.Is(err, io.EOF) && (err != nil || second.Content[0].Tag != "!!null") {
		return nil, fmt.Errorf("%s holds more than one YAML document; make the others variants of the first", file.Name)
	}
	s := &Scenario{file: file, root: tree.Content[0], variants: map[string]*yaml.Node{}}
	doc := defaultDocument()
	if err := s.decodeAll(layers{s.root}, doc, "a scenario"); err != nil {
		return nil, err
	}
	s.Name = cmp.Or(doc.Name, strings.TrimSuffix(filepath.Base(file.Name), filepath.Ext(file.Name)))
	s.About = strings.TrimSpace(doc.About)
	return s, s.readVariants(doc.Variants)
}

func (s *Scenario) readVariants(blocks layers) error {
	for _, n := range blocks {
		if n.Kind != yaml.MappingNode {
			return s.errorAt(n.Line, "variants needs names, each with the keys that it changes")
		}
		for pair := range slices.Chunk(n.Content, 2) {
			name := pair[0].Value
			if name == "" || slices.Contains(s.Variants, name) {
				return s.errorAt(pair[0].Line, "each variant needs a name of its own")
			}
			if s.Variants = append(s.Variants, name); pair[1].Tag != "!!null" {
				s.variants[name] = pair[1]
			}
		}
	}
	if len(s.Variants) == 0 {
		s.Variants = []string{""}
	}
	return nil
}

// With returns the scenario with settings such as "switch.ecn.kmin=100KB", which
// override the file and its variants.
func (s *Scenario) With(settings ...string) (*Scenario, error) {
	changed := *s
	changed.settings = slices.Clone(s.settings)
	for _, setting := range settings {
		path, value, _ := strings.Cut(setting, "=")
		var tree yaml.Node
		if err := yaml.Unmarshal([]byte(value), &tree); err != nil || len(tree.Content) == 0 {
			return nil, fmt.Errorf("--set %q: want KEY=VALUE, such as switch.ecn.kmin=100KB", setting)
		}
		n := tree.Content[0]
		clearLines(n)
		for _, key := range slices.Backward(strings.Split(strings.TrimSpace(path), ".")) {
			n = &yaml.Node{Kind: yaml.MappingNode, Content: []*yaml.Node{{Kind: yaml.ScalarNode, Value: key}, n}}
		}
		changed.settings = append(changed.settings, n)
	}
	return &changed, nil
}

func clearLines(n *yaml.Node) {
	n.Line = 0
	for _, child := range n.Content {
		clearLines(child)
	}
}

// Build returns the model of a variant, with traffic drawn from seed or, if that
// is nil, from the scenario's own. The caller validates it.
func (s *Scenario) Build(variant string, seed *uint64) (*model.Model, error) {
	b, err := s.newBuilder(variant)
	if err != nil {
		return nil, err
	}
	b.m = &model.Model{Name: cmp.Or(variant, s.Name), Seed: uint64(b.doc.Seed), Limit: b.doc.Limit, Notes: b.notes}
	if seed != nil {
		b.m.Seed = *seed
	}
	return b.m, b.build()
}

func (s *Scenario) newBuilder(variant string) (*builder, error) {
	if !slices.Contains(s.Variants, variant) {
		return nil, text.Unknown("variant", variant, slices.DeleteFunc(slices.Clone(s.Variants), func(v string) bool { return v == "" }))
	}
	all := layers{s.root}
	if n := s.variants[variant]; n != nil {
		all = append(all, n)
	}
	b := &builder{Scenario: s, doc: defaultDocument(), nodes: map[string]int{}}
	return b, b.read(append(all, s.settings...))
}

func (s *Scenario) beside(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(filepath.Dir(s.file.Name), name)
}

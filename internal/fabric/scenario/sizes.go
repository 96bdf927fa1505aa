package scenario

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sort"

	"go.yaml.in/yaml/v3"

	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

// distribution is a cumulative distribution of sizes, linear between its points.
type distribution []point

type point struct{ size, share float64 }

func (d distribution) mean() (mean float64) {
	before := point{size: d[0].size}
	for _, p := range d {
		mean += (p.size + before.size) / 2 * (p.share - before.share)
		before = p
	}
	return max(mean, 1)
}

func (d distribution) draw(random *rand.Rand) units.Size {
	share := random.Float64()
	i := sort.Search(len(d)-1, func(i int) bool { return d[i].share > share })
	size := d[i].size
	if i > 0 {
		size -= (size - d[i-1].size) * (d[i].share - share) / (d[i].share - d[i-1].share)
	}
	return max(units.Size(size), 1)
}

func (d distribution) checkLast() error {
	if n := len(d); n > 1 && (d[n-1].size < d[n-2].size || d[n-1].share < d[n-2].share) {
		return errors.New("sizes and their cumulative shares must both rise")
	}
	return nil
}

// readDistribution reads lines of bytes and a cumulative percentage, or a share of 1.
func readDistribution(f text.File) (distribution, error) {
	var d distribution
	last := 1
	for _, line := range f.Lines() {
		r := f.Row(line)
		d = append(d, point{r.Float("the size", 0, 1e13), r.Float("the cumulative percentage", 0, 100)})
		if err := d.checkLast(); err != nil {
			r.Failf("%w", err)
		}
		if last = line.Number; r.End() != nil {
			return nil, r.Err
		}
	}
	if len(d) == 0 || d[len(d)-1].share != 100 && d[len(d)-1].share != 1 {
		return nil, f.Errorf(last, "a distribution of sizes must end at 100 percent")
	}
	for i, whole := 0, d[len(d)-1].share; i < len(d); i++ {
		d[i].share /= whole
	}
	return d, nil
}

// sizes returns a workload's one size, the file that it names, or its table of
// sizes and cumulative shares.
func (b *builder) sizes(t *traffic) (distribution, error) {
	if len(t.Sizes) == 0 {
		return distribution{{float64(t.Size), 1}}, nil
	}
	n := t.Sizes[len(t.Sizes)-1]
	if n.Kind == yaml.ScalarNode {
		file, err := b.readNamed(n.Value, n.Line)
		if err != nil {
			return nil, err
		}
		return readDistribution(file)
	}
	const form = "sizes needs a file, or sizes with cumulative shares that end at 100%%, such as {4KB: 50%%, 1MB: 100%%}"
	if n.Kind != yaml.MappingNode {
		return nil, b.errorAt(n.Line, form)
	}
	var d distribution
	for pair := range slices.Chunk(n.Content, 2) {
		var size units.Size
		share, err := parseNumber(pair[1].Value)
		err = errors.Join(err, size.UnmarshalText([]byte(pair[0].Value)))
		d = append(d, point{float64(size), share})
		if err = errors.Join(err, d.checkLast()); err != nil {
			return nil, b.errorAt(pair[0].Line, "sizes: %w", err)
		}
		if !(share >= 0 && share <= 1) {
			return nil, b.errorAt(n.Line, form)
		}
	}
	if len(d) == 0 || d[len(d)-1].share != 1 {
		return nil, b.errorAt(n.Line, form)
	}
	return d, nil
}

package report

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// Plot is lines on shared axes. One without a point is left out.
type Plot struct {
	Title string
	X, Y  Axis
	Lines []Line
}

// Axis runs from zero, or if logarithmic between powers of ten.
type Axis struct {
	Label  string
	Log    bool
	Format func(float64) string // of ticks; nil for plain numbers
}

// Line has a Y for each X. Points that its axes cannot show are skipped.
type Line struct {
	Name string
	X, Y []float64
}

// The edges of the plotting area, which page.html draws.
const left, right, top, bottom = 60, 540, 10, 250

// colours is how many of them page.html defines.
const colours = 8

type drawing struct {
	Plot
	XTicks, YTicks []tick
	Paths          []path
}

type tick struct {
	At    int
	Label string
}

type path struct {
	Name, Points string
	Colour       int
}

func (a Axis) shows(v float64) bool { return (v > 0 || v == 0 && !a.Log) && !math.IsInf(v, 0) }

func draw(p Plot) *drawing {
	xs, ys := make([][]float64, len(p.Lines)), make([][]float64, len(p.Lines))
	empty := true
	for i, line := range p.Lines {
		for j, x := range line.X {
			if p.X.shows(x) && p.Y.shows(line.Y[j]) {
				xs[i], ys[i], empty = append(xs[i], x), append(ys[i], line.Y[j]), false
			}
		}
	}
	if empty {
		return nil
	}
	placeX, xTicks := p.X.fit(xs, left, right)
	placeY, yTicks := p.Y.fit(ys, bottom, top)
	d := &drawing{Plot: p, XTicks: xTicks, YTicks: yTicks}
	for i, line := range p.Lines {
		var points strings.Builder
		for j := range xs[i] {
			fmt.Fprintf(&points, "%.1f,%.1f ", placeX(xs[i][j]), placeY(ys[i][j]))
		}
		if len(xs[i]) == 1 { // a line needs two points to show
			fmt.Fprintf(&points, "%.1f,%.1f", placeX(xs[i][0])+4, placeY(ys[i][0]))
		}
		d.Paths = append(d.Paths, path{line.Name, points.String(), i % colours})
	}
	return d
}

// fit returns where values go between two edges, and round ticks that span them all.
func (a Axis) fit(values [][]float64, from, to float64) (place func(float64) float64, ticks []tick) {
	least, most := math.Inf(1), 0.0
	for _, line := range values {
		for _, v := range line {
			least, most = min(least, v), max(most, v)
		}
	}
	same := func(v float64) float64 { return v }
	scale, unscale := same, same
	low, step := 0.0, roundStep(most)
	if a.Log {
		scale, unscale = math.Log10, func(v float64) float64 { return math.Pow(10, v) }
		low, step = math.Floor(scale(least)), 1
	}
	steps := max(math.Ceil((scale(most)-low)/step-1e-9), 1)
	place = func(v float64) float64 { return from + (to-from)*(scale(v)-low)/(steps*step) }
	for i := range int(steps) + 1 {
		v := unscale(low + float64(i)*step)
		label := strconv.FormatFloat(v, 'g', 6, 64)
		if a.Format != nil {
			label = a.Format(v)
		}
		ticks = append(ticks, tick{int(math.Round(place(v))), label})
	}
	return place, ticks
}

// roundStep returns 1, 2 or 5 times a power of ten, that reaches most in six steps or fewer.
func roundStep(most float64) float64 {
	if most == 0 {
		return 1
	}
	power := math.Pow(10, math.Floor(math.Log10(most/6)))
	for _, factor := range []float64{1, 2, 5} {
		if 6*factor*power >= most {
			return factor * power
		}
	}
	return 10 * power
}

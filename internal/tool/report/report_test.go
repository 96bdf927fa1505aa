package report

import (
	"math"
	"strings"
	"testing"
)

func TestPageEscapesTextAndPlacesPoints(t *testing.T) {
	const hostile = `"><script>x</script>`
	page := Page{Title: hostile, Intro: hostile, Sections: []Section{{
		Heading: hostile, Warnings: []string{hostile}, Text: []string{hostile},
		Tables: []Table{{Header: []string{hostile}, Rows: [][]string{{hostile}}}},
		Plots: []Plot{
			{Title: hostile, X: Axis{Label: hostile, Log: true}, Lines: []Line{{hostile, []float64{0, 1, 10, 50, 100}, []float64{1, 0, 5, math.NaN(), 10}}}},
			{Title: "no points"},
		},
	}}}
	var out strings.Builder
	if err := page.Write(&out); err != nil {
		t.Fatal(err)
	}
	if html := out.String(); strings.Contains(html, "<script") || strings.Contains(html, "no points") ||
		!strings.Contains(html, `points="60.0,250.0 300.0,130.0 540.0,10.0 "`) {
		t.Error(html)
	}
}

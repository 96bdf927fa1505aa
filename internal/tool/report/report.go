// Package report writes a self-contained HTML page of text, tables and line
// plots. All text is escaped, and the page runs no script and loads nothing.
package report

import (
	_ "embed"
	"html/template"
	"io"
)

// Page is a whole report.
type Page struct {
	Title, Intro string
	Sections     []Section
}

// Section shows its parts in this order, and leaves out those that are empty.
type Section struct {
	Heading  string
	Warnings []string
	Text     []string
	Tables   []Table
	Plots    []Plot
}

// Table has a header, and rows whose first cell names them.
type Table struct {
	Header []string
	Rows   [][]string
}

//go:embed page.html
var source string

// Write writes the page.
func (p *Page) Write(w io.Writer) error {
	page, err := template.New("").Funcs(template.FuncMap{"draw": draw}).Parse(source)
	if err != nil {
		return err
	}
	return page.Execute(w, p)
}

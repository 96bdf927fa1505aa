// Package extended tests extended mode between processes in network namespaces,
// on paths that translate, mark, lose and change. It holds only tests.
package extended

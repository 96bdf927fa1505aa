//go:build !linux

package pmem

func openFile(string, int64) (*storage, error) {
	return nil, unsupported("only Linux can serve a file; clients run anywhere")
}

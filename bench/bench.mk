# Pass flags with BENCHFLAGS, as in: make bench BENCHFLAGS='-rows standard/write -rounds 9'
.PHONY: bench bench-build

bench: bench-build
	dist/bench/bench $(BENCHFLAGS)

bench-build:
	go build -o dist/bench/ ./bench/... ./cmd/...
